"""Adds up the estimated time that one step spends on replays, for the report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .schedule import Item


if TYPE_CHECKING:
    from .activations import Activation


class ReplayCosts:
    """The estimated time of one step's forward passes, and of its replays."""

    def __init__(self) -> None:
        # Of the ops that were recorded, and of those that were run again.
        self.forward_seconds = self.seconds = 0.0
        self.batches = 0
        self._restored: list[Item] = []

    def add(self, seconds: float, restored: list[Activation]) -> None:
        """Count one replay, and share its time among the activations it restored."""
        items = [
            Item(x.stretch.seconds.get(x.value, 0), x.value.size) for x in restored
        ]
        scale = seconds / (sum([x.seconds for x in items]) or 1)
        self._restored += [Item(x.seconds * scale, x.size) for x in items if x.size]
        self.seconds += seconds

    def saved_by(self, size: float) -> float:
        """Return the time saved if each batch could keep so many more bytes."""
        saved, left = 0.0, size * self.batches
        for x in sorted(self._restored, key=lambda x: -x.density):
            saved += x.density * min(x.size, max(left, 0))
            left -= x.size
        return saved
