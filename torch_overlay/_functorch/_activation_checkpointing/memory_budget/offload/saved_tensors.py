"""Moves what a call has saved to the host, and brings it back for its backward pass.

A saved tensor gets hooks only when it is moved, so a call that stays on the device
runs exactly as it would with no offloading.
"""

from __future__ import annotations

import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..heads.ops import is_plain
from ..storages import bytes_of
from .host import SMALLEST_PIECE
from .mapped import home_of


if TYPE_CHECKING:
    from collections.abc import Container

    from .host import Copy, Host, Pinned


class OffloadedStorage:
    """The memory behind one or more saved tensors, with a copy of it on the host."""

    def __init__(
        self, storage: torch.UntypedStorage, host: Host, pieces: list[Pinned]
    ) -> None:
        self.size, self._host, self._pieces = storage.nbytes(), host, pieces
        self.original = StorageWeakRef(storage)
        # None while it is only on the host.
        self._storage: torch.UntypedStorage | None = None
        self._copy: Copy = host.stream.copy(self._pairs(storage))
        weakref.finalize(self, host.give_back, pieces).atexit = False

    @property
    def is_needed_from_host(self) -> bool:
        return self._storage is None and self.original.expired()

    def finish_copy(self) -> None:
        """Have later kernels wait for the copy, and let go of what it was reading."""
        self._copy.finish()

    def fetch(self) -> None:
        """Start to bring it back, unless something has kept it on the device."""
        if self._storage is None:
            self._storage = torch.UntypedStorage._new_with_weak_ptr(self.original.cdata)
        if self._storage is None:
            where = self._host.where
            whole = torch.empty(self.size, dtype=torch.uint8, device=where)
            self._storage = whole.untyped_storage()
            pairs = [(b, a) for a, b in self._pairs(self._storage)]
            self._copy = self._host.stream.copy(pairs)

    def release(self) -> bool:
        """Free its copy on the device unless that is in use, and say if it has."""
        if self._storage is None:
            return False
        self.finish_copy()
        fetched, self._storage = StorageWeakRef(self._storage), None
        self._storage = torch.UntypedStorage._new_with_weak_ptr(fetched.cdata)
        return self._storage is None

    def on_device(self) -> torch.UntypedStorage:
        self.fetch()
        self.finish_copy()
        return self._storage  # type: ignore[return-value]

    def _pairs(self, storage: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pair each piece of the host's with its bytes on the device."""
        whole, pairs, start = bytes_of(storage), [], 0
        for piece in self._pieces:
            part = whole[start : start + len(piece.bytes)]
            pairs.append((piece.bytes[: len(part)], part))
            start += len(piece.bytes)
        return pairs


class _Packed:
    """Takes the place of one saved tensor."""

    def __init__(self, x: torch.Tensor, storage: OffloadedStorage) -> None:
        self._storage, self._layout = storage, (x.storage_offset(), x.shape, x.stride())
        # It goes on counting the edits of x, but holds none of its memory.
        self._twin, self._version = x.detach(), x._version
        self._twin.data = x.new_empty(0)

    def unpack(self) -> torch.Tensor:
        if self._twin._version != self._version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been "
                f"modified by an inplace operation: a tensor of shape "
                f"{list(self._layout[1])}."
            )
        return self._twin.new_empty(0).set_(self._storage.on_device(), *self._layout)


def saved_by(node: Any) -> dict[int, torch.Tensor]:
    """Return by place the tensors of an autograd node that can be moved."""
    try:
        tensors = node.saved_tensors
    except RuntimeError:
        # One has been edited, which the backward pass will report.
        return {}
    return {
        k: x
        for k, x in enumerate(tensors)
        if is_plain(x) and not (x.is_conj() or x.is_neg() or x.is_quantized)
        if x.untyped_storage().nbytes() >= SMALLEST_PIECE
    }


def offload(
    node: Any,
    host: Host,
    staying: Container[int],
    known: weakref.WeakValueDictionary[object, OffloadedStorage],
) -> list[OffloadedStorage]:
    """Start to move what node has saved, but for the storages at the staying addresses.

    known has the storages that other nodes have had copied, and gains the new ones.
    """
    moved: dict[OffloadedStorage, None] = {}
    for k, x in saved_by(node).items():
        storage = x.untyped_storage()
        if x.device != host.where or storage._cdata in staying or home_of(storage):
            continue
        key = StorageWeakRef(storage), x._version
        if (copy := known.get(key)) is None:
            if (pieces := host.take_pieces(storage.nbytes())) is None:
                continue
            copy = known[key] = OffloadedStorage(storage, host, pieces)
        # Autograd keeps the first hook too, which must not keep the storage alive.
        packed = [_Packed(x, copy)]
        node._raw_saved_tensors[k].register_hooks(
            lambda _, p=packed: p.pop(), _Packed.unpack
        )
        moved[copy] = None
    return [*moved]
