"""Moves what a stretch holds to the host, when dropping has not made enough room."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..offload.host import SMALLEST_PIECE
from ..offload.saved_tensors import OffloadedStorage


if TYPE_CHECKING:
    import torch

    from ..offload.host import Host
    from .stretch import Stretch


def offload(stretch: Stretch, host: Host) -> list[OffloadedStorage]:
    """Start to copy all that only stretch holds. Finishing the copies frees it."""
    moved = []

    def copy(x: torch.Tensor) -> OffloadedStorage | None:
        storage = x.untyped_storage()
        if storage.nbytes() < SMALLEST_PIECE or x.device != host.where:
            return None
        if (pieces := host.take_pieces(storage.nbytes())) is None:
            return None
        moved.append(OffloadedStorage(storage, host, pieces))
        return moved[-1]

    for activation in stretch.activations:
        # Whoever has marked a value keeps its memory, as a head does its input's.
        is_own = activation.value.is_temporary and activation.value.mark() is None
        if is_own and activation.is_sole_holder():
            snapshot, is_intact = activation.value.snapshot(), activation.is_intact
            if (stored := copy(activation.tensors[0])) is not None:
                activation.drop()
                activation.offloaded = stored
                if snapshot is not None and is_intact:
                    snapshot.tensor, snapshot.offloaded = None, stored
    for value, snapshot in stretch.own_sources:
        if snapshot.tensor is not None and value.storage() is None:
            if (stored := copy(snapshot.tensor)) is not None:
                snapshot.tensor, snapshot.offloaded = None, stored
    stretch.count()
    return moved


def on_host(stretch: Stretch) -> list[OffloadedStorage]:
    holders = [*stretch.activations, *stretch.sources.values()]
    return [stored for x in holders if (stored := x.offloaded) is not None]  # type: ignore[attr-defined]


def release_fetched(stretches: list[Stretch]) -> bool:
    """Free what has come back ahead of its use, and return whether there was any."""
    return sum([stored.release() for x in stretches for stored in on_host(x)]) > 0
