"""Points a storage at pinned memory, which a card's kernels can use over the link.

A tensor that has moved keeps its device, its values and its identity, so any code can
read or write it at any time. Fetching it for an op is only a matter of speed.
"""

from __future__ import annotations

import functools
import platform
import sys
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..storages import (
    bytes_of,
    holders_of,
    is_dense,
    is_marked,
    layout_of,
    try_lazy_clone,
    unobserved,
    view_of,
)
from .host import Host, SMALLEST_PIECE


if TYPE_CHECKING:
    from collections.abc import Callable

    from .host import Copy, Pinned


# Before 2.13 a tensor has to be given another storage, so it must have no other view.
CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
# Each is shown a storage just before that moves, either way.
move_observers: list[Callable[[torch.UntypedStorage], None]] = []


class Home:
    """The pinned memory of one storage."""

    def __init__(self, host: Host, memory: Pinned) -> None:
        self.bytes = memory.bytes
        # How often it has been written while a mode was watching.
        self.version = 0
        weakref.finalize(self, host.give_back, [memory]).atexit = False


# By the address of the storage.
_homes: dict[int, Home] = {}
# The storages that have outlived their Python objects. A reference keeps the address
# from being reused. Only these get one: before 2.10 it stops _release from running.
_orphans: dict[int, StorageWeakRef] = {}


def home_of(storage: torch.UntypedStorage) -> Home | None:
    return _homes.get(storage._cdata)


def is_on_host(x: torch.Tensor) -> bool:
    return is_dense(x) and home_of(torch._C.TensorBase.untyped_storage(x)) is not None


def size_on(where: torch.device, x: torch.Tensor) -> int:
    """Return the bytes that a move of x would free on that device."""
    with unobserved():
        if not is_dense(x) or x.device != where:
            return 0
        storage = x.untyped_storage()
        is_movable = storage.resizable() and not hasattr(storage, "_stays_on_device")
        return storage.nbytes() * (is_movable and storage.nbytes() >= SMALLEST_PIECE)


def keep_on_device(storage: Any) -> None:
    """Never move a storage that its owner resizes, as FSDP does."""
    if CAN_SWAP and home_of(storage) is not None:
        bring_back(bytes_of(storage))
    storage._stays_on_device = True


class Departure:
    """A tensor that is being copied to the host. Until finish, it may still be used."""

    def __init__(self, x: torch.Tensor, host: Host, home: Home) -> None:
        self._x, self._host, self._home = x, host, home
        self._storage, self.size = x.untyped_storage(), len(home.bytes)
        self._copy, self._is_watched = self._start(), False

    def watch(self) -> Departure:
        """Have finish notice any write from now on, even by a raw kernel."""
        with unobserved():
            self._is_watched = True
            try_lazy_clone(self._x, self._storage)
        return self

    def finish(self) -> bool:
        """Free its memory on the device, and return whether that could be done."""
        x, storage = self._x, self._storage
        with unobserved():
            self._copy.finish()
            if x.untyped_storage() is not storage or size_on(x.device, x) != self.size:
                return False
            if self._is_watched and not is_marked(x):
                self._start().finish()
            return _point(x, _mapping(self._home, x.device), self._home)

    def _start(self) -> Copy:
        return self._host.stream.copy([(self._home.bytes, bytes_of(self._storage))])


def depart(x: torch.Tensor, host: Host) -> Departure | None:
    """Start to move x, unless it cannot move or the host has no room."""
    with unobserved():
        if not (size := size_on(host.where, x)) or not _may_point(x):
            return None
        home = _new_home(host, size)
        return Departure(x, host, home) if home else None


def move(x: torch.Tensor, host: Host) -> int:
    """Move x to the host, and return the bytes that are now there."""
    departure = depart(x, host)
    return departure.size if departure and departure.finish() else 0


def bring_back(x: torch.Tensor) -> int:
    """Move x to its device if it is on the host, and return the bytes that came."""
    with unobserved():
        if not is_on_host(x) or not _may_point(x):
            return 0
        source = home_of(x.untyped_storage()).bytes  # type: ignore[union-attr]
        target = torch.empty_like(source, device=x.device)
        target.copy_(source, non_blocking=True)
        return len(source) * _point(x, target.untyped_storage(), None)


def empty_like(like: torch.Tensor, host: Host) -> torch.Tensor | None:
    """Return a tensor of the host's device that has never taken any of its memory."""
    if (home := _new_home(host, like.untyped_storage().nbytes())) is None:
        return None
    storage = _mapping(home, host.where)
    _set_home(storage, home)
    return view_of(storage, layout_of(like))


@functools.cache
def why_not_mapped(where: torch.device) -> str:
    """Return why the kernels of a device cannot use the host's memory, or ""."""
    # There the card has another address for it, and to try ours would end the process.
    if sys.platform == "win32" or "microsoft" in platform.release().lower():
        return "a card under Windows cannot use the host's addresses"
    host = Host(where, lambda _: SMALLEST_PIECE)
    if (memory := host.take(SMALLEST_PIECE)) is None:
        return f"the host's memory cannot be pinned ({host.failure})"
    with unobserved():
        x = bytes_of(_mapping(Home(host, memory), where))[:8]
        on_device = torch.zeros_like(x).add_(x.fill_(7))
        # A driver that runs no kernel reads all memory as zeros, and passes too.
        is_right = on_device.tolist() == torch.full_like(x, 7).tolist()
    return "" if is_right else "its kernels do not read back what they write there"


def _new_home(host: Host, size: int) -> Home | None:
    if not host.limit or why_not_mapped(host.where):
        return None
    for key, ref in [*_orphans.items()]:
        if ref.expired():
            _homes.pop(key, None)
            del _orphans[key]
    memory = host.take(size)
    return Home(host, memory) if memory else None


def _mapping(home: Home, where: torch.device) -> Any:
    return torch._C._construct_storage_from_data_pointer(
        home.bytes.data_ptr(), where, len(home.bytes)
    )


def _may_point(x: torch.Tensor) -> bool:
    return CAN_SWAP or holders_of(x.untyped_storage()) == 1


def _point(x: torch.Tensor, memory: torch.UntypedStorage, home: Home | None) -> bool:
    """Give the storage of x that memory, which has its values already."""
    if not _may_point(x):
        return False
    storage: Any = x.untyped_storage()
    for observer in move_observers:
        observer(storage)
    if CAN_SWAP:
        storage._swap_data_ptr_(memory)
    else:
        with torch.inference_mode(x.is_inference()):
            x.data, storage = view_of(memory, layout_of(x)), memory
    _set_home(storage, home)
    return True


def _set_home(storage: torch.UntypedStorage, home: Home | None) -> None:
    if home is None:
        _homes.pop(storage._cdata, None)
    else:
        _homes[storage._cdata] = home
        weakref.finalize(storage, _release, storage._cdata).atexit = False


def _release(key: int) -> None:
    """Forget a storage's home, unless only its Python object has been collected."""
    if key in _homes and torch._C._storage_Use_Count(key) > 1:
        _orphans[key] = StorageWeakRef(torch.UntypedStorage._new_with_weak_ptr(key))
    else:
        _homes.pop(key, None)
