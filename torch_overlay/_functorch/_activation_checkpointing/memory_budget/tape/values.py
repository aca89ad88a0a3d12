"""Names the contents of each storage, and keeps a copy of those that a replay needs.

Version counters miss an edit through .data and a kernel that takes a raw pointer, but
copy-on-write misses neither. A storage is marked by cloning it lazily, and whatever
asks for a writable pointer takes the mark off. If the clone is still alive it keeps the
old contents, and until then it costs no memory.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, TYPE_CHECKING

import torch

from ..heads.borrowed import BorrowedTensor, observing_resizes
from ..offload import mapped
from ..storages import (
    bytes_of,
    is_dense,
    is_marked,
    lazy_clone,
    StorageRef,
    try_lazy_clone,
)


if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..offload.saved_tensors import OffloadedStorage


# The position of a value that no recorded op has made.
UNRECORDED = -1

# The present value of each storage, by the id of its Python object.
_values: dict[int, Value] = {}


def _nothing() -> Any:
    return None


def _forget(ref: StorageRef, values: dict[int, Value] = _values) -> None:
    values.pop(ref.key, None)


class Value:
    """The contents of a storage between two writes. It keeps no memory alive."""

    __slots__ = (
        *("size", "storage", "position", "is_temporary", "is_current", "is_watched"),
        *("is_volatile", "activation", "snapshot", "mark"),
    )

    def __init__(
        self, storage: torch.UntypedStorage, is_temporary: bool, position: int
    ) -> None:
        self.size = storage.nbytes()
        # Of the op that made it, among all recorded ops.
        self.position = position
        # Whether a forward pass allocated it, so that to keep it costs memory.
        self.is_temporary = is_temporary
        self.is_current = True
        # Whether its storage has been marked, so that a missing mark means a write.
        self.is_watched = False
        # Whether it is in a buffer that is written piece by piece, as a cache is. To
        # replay its readers would take a copy of the whole for each piece.
        self.is_volatile = False
        # Weak references.
        self.activation: Any = _nothing
        self.snapshot: Any = _nothing
        self.mark: Any = _nothing
        self.move_to(storage)

    def move_to(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if (old := _values.get(key)) is not None:
            old.is_current = False
        self.storage = StorageRef(storage, _forget)
        self.storage.key, self.is_current = key, True
        _values[key] = self


def value_of(x: torch.Tensor) -> Value:
    storage = x.untyped_storage()
    value = _values.get(id(storage))
    if value is None:
        # It may be a result of compiled code, or of a checkpoint.
        is_result = (x if x._base is None else x._base).grad_fn is not None
        return Value(storage, is_result, UNRECORDED)
    if value.is_watched and not is_marked(x):
        return Value(storage, value.is_temporary, UNRECORDED)
    return value


def is_known(storage: torch.UntypedStorage) -> bool:
    return id(storage) in _values


class Snapshot:
    """Keeps a value as it is, whatever becomes of its storage."""

    __slots__ = (
        *("tensor", "offloaded", "first_read", "last_read", "is_trained"),
        *("_original", "_borrowed", "__weakref__"),
    )

    def __init__(
        self, value: Value, x: torch.Tensor, position: int, is_sharded: bool
    ) -> None:
        """Hold the value that x is a view of. A sharded weight is left to FSDP."""
        self.first_read = self.last_read = position
        self.is_trained = x.requires_grad and is_weight(x)
        self.offloaded: OffloadedStorage | None = None
        self._borrowed: BorrowedTensor | None = None
        # Returns the storage whose memory it shares, if it does.
        self._original: Any = _nothing
        storage = x.untyped_storage()
        self.tensor: torch.Tensor | None
        if is_sharded:
            self.tensor = x.detach()
        elif mapped.home_of(storage) is not None:
            # While any weight is on the host, a mode sees every write.
            self.tensor, self._original = bytes_of(storage), lambda: storage
        elif (clone := try_lazy_clone(x, storage)) is not None:
            self.tensor, self._original, value.is_watched = clone, value.storage, True
        elif is_weight(x):
            # It is mapped from a file or shared with other processes.
            self._borrowed = BorrowedTensor(bytes_of(storage))
            self.tensor = self._borrowed.tensor
        else:
            # No write to it would show, so the next reader takes a copy of its own.
            self.tensor = bytes_of(storage).clone()
            Value(storage, value.is_temporary, UNRECORDED)
        value.snapshot = weakref.ref(self)

    def share_again(self, x: torch.Tensor) -> None:
        """Share memory with x again, after an op that only read x had it copied."""
        if self._original() is not None and self.tensor is not None:
            self.tensor = lazy_clone(x)

    def follow(self, storage: torch.UntypedStorage) -> None:
        """Follow a storage that is about to move, so that its old memory is freed."""
        if self._original() is storage and self.tensor is not None:
            self.tensor, self._original = bytes_of(storage), lambda: storage

    def separate(self) -> None:
        """Take a real copy, so that the script's tensor keeps its address."""
        is_shared = self._original() is not None or self._borrowed is not None
        if is_shared and self.tensor is not None:
            self.tensor = bytes_of(self.get().untyped_storage()).clone()
            self._original, self._borrowed = _nothing, None

    def get(self) -> torch.Tensor:
        """Return some view of the value."""
        if self.offloaded is not None:
            # An activation may be given the same storage.
            self.tensor = lazy_clone(bytes_of(self.offloaded.on_device()))
            self.offloaded = None
        if self._borrowed is not None and self._borrowed.has_changed:
            raise RuntimeError(
                "A weight in shared or mapped memory was modified between the forward "
                "and the backward pass, and the memory budget needs its old value. "
                "Give it memory of its own: weight.data = weight.data.clone()"
            )
        return self.tensor  # type: ignore[return-value]

    def __del__(self) -> None:
        self.tensor = None
        _unmark(self._original(), self)


class Mark:
    """While it lives, any write to a value's storage shows. It holds no memory."""

    __slots__ = ("value", "__weakref__")

    def __init__(self, value: Value) -> None:
        self.value, value.mark = value, weakref.ref(self)

    def __del__(self) -> None:
        _unmark(self.value.storage(), self)


def mark_of(x: torch.Tensor) -> Mark:
    """Return a mark, which stays the same until x is written."""
    value = value_of(x)
    if not value.is_watched:
        value.is_watched = try_lazy_clone(x, x.untyped_storage()) is not None
    return value.mark() or Mark(value)


def _unmark(storage: Any, leaving: object, values: dict[int, Value] = _values) -> None:
    """Take the mark off, unless something else needs it, as a recorded value does."""
    if (value := values.get(id(storage))) is not None and value.is_watched:
        if value.position == UNRECORDED and not {value.snapshot(), value.mark()} - {
            None,
            leaving,
        }:
            storage.data_ptr()


def is_weight(x: torch.Tensor) -> bool:
    return isinstance(x if x._base is None else x._base, torch.nn.Parameter)


def before_write(x: torch.Tensor) -> Value:
    """Let x be written or resized, and return the value that it has had."""
    value = value_of(x)
    if (snapshot := value.snapshot()) is not None:
        snapshot.separate()
    if value.is_watched:
        x.untyped_storage().data_ptr()
    return value


def _before_move(storage: torch.UntypedStorage) -> None:
    if (value := _values.get(id(storage))) is None:
        return
    snapshot = value.snapshot()
    if mapped.home_of(storage) is not None:
        if snapshot is not None:
            snapshot.separate()
    elif value.is_watched and is_marked(bytes_of(storage)):
        value.is_watched = False
        if snapshot is not None:
            snapshot.follow(storage)


mapped.move_observers.append(_before_move)


@contextlib.contextmanager
def guarding_marks() -> Iterator[None]:
    """Take the mark off for the ops that cannot handle one, wherever they are called.

    A marked storage cannot grow, and the CUDA allocator ignores its other streams.
    """

    def guard(op: Any) -> Any:
        def kernel(keys: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_dense(x) and is_marked(x):
                before_write(x)
            return op.redispatch(keys & _BELOW_BACKEND_SELECT, x, *args, **kwargs)

        return kernel

    aten = torch.ops.aten
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        observing_resizes(_before_resize),
    ):
        for op in (aten.resize_, aten.resize_as_, aten.record_stream):
            kernel = guard(op.default)
            library.impl(op.default, kernel, "BackendSelect", with_keyset=True)
        try:
            yield
        finally:
            for value in [*_values.values()]:
                if value.snapshot() is None:
                    _before_resize(value.storage())


def _before_resize(storage: Any) -> None:
    if (value := _values.get(id(storage))) is not None and value.is_watched:
        storage.data_ptr()


_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(
    torch._C.DispatchKey.BackendSelect
)
