"""The bytes that a budget allows on a device, and how many of them plans may use.

On an accelerator the budget bounds what the allocator reserves, but plans are made in
allocated bytes. The difference is measured, and more is allowed for a plan that has yet
to run. On the CPU the two are the same.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from ..device.base import Device
    from ..settings import Budget
    from .snapshot import MemorySnapshot


# A card with less than this share to spare beyond the budget may refuse a request.
_NEAR = 0.15


class Limit:
    """A budget for the whole run, in bytes of one device."""

    def __init__(self, budget: Budget, device: Device, in_use: int) -> None:
        self.setting, self._device = budget.text, device
        if budget.size is None:
            most, total = device.capacity(in_use)
            self.asked = most if budget.share is None else int(budget.share * total)
        else:
            self.asked = budget.size
        # What may be reserved: less than was asked for, if the process cannot get that.
        self.reserved = self.asked
        # To pass this is to break the budget. Under "auto" only the card says no.
        is_auto = budget.size is None and budget.share is None
        self.hard = math.inf if is_auto and device.is_accelerator else self.asked
        # The most by which a step's reserved peak has exceeded its allocated peak.
        self.overhead = 0
        self.update()

    @property
    def allocated(self) -> int:
        return self.reserved - self.overhead

    def update(self) -> None:
        """Allow for what libraries and other processes have taken of a card."""
        self._fragmentation: float | None = None
        self.is_near_capacity = False
        if self._device.is_accelerator:
            capacity = self._device.capacity(0)[0]
            self.reserved = min(self.asked, capacity)
            self.is_near_capacity = capacity < (1 + _NEAR) * self.reserved

    def margin(self, snapshot: MemorySnapshot) -> int:
        """Return what a new plan should leave unused, for fragmentation."""
        varying = self.reserved - snapshot.parameters - snapshot.optimizer_state
        return int(self.fragmentation * max(varying, 0))

    @property
    def fragmentation(self) -> float:
        # Finding it out walks all of the allocator's blocks, and every pass may ask.
        if self._fragmentation is None:
            self._fragmentation = self._device.fragmentation()
        return self._fragmentation
