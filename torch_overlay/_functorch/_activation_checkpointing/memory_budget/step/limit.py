"""The bytes that a budget allows on a device, and how many of them plans may use.

On an accelerator the budget bounds what the allocator reserves, but plans are made in
allocated bytes. The difference is measured, and more is allowed for a plan that has yet
to run. On the CPU the two are the same.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..device import allocator


if TYPE_CHECKING:
    import torch

    from .budget import StepBudget
    from .census import Census


# A new plan fragments memory in a new way. This share of all that comes and goes in a
# step is left for that, where free pages can be given back and where they cannot.
_FRAGMENTATION = {True: 0.04, False: 0.15}


class Limit:
    def __init__(self, budget: StepBudget, device: torch.device, in_use: int) -> None:
        self.setting, self._device = budget.text, device
        self.asked = budget.in_bytes(device, in_use)
        # Less than was asked for, if the process cannot get that much.
        self.reserved = self.asked
        # To pass this is to break the budget. Under "auto" only the card says no.
        self.promised = (
            math.inf if device.type != "cpu" and budget.is_auto else self.asked
        )
        # The most by which a step's reserved peak has exceeded its allocated peak.
        self.overhead = 0
        self.segments: allocator.ExpandableSegments | None = None
        self.has_private_pools = False
        self._fit_to_device()

    @property
    def allocated(self) -> int:
        return self.reserved - self.overhead

    @property
    def has_expandable_segments(self) -> bool:
        return self.segments is not None and self.segments.is_on

    @property
    def can_release_cache(self) -> bool:
        """Whether the allocator would give back every free page before it failed."""
        return self.has_expandable_segments and not self.has_private_pools

    def update(self) -> None:
        """Libraries and other processes take their part of a card as a run goes on."""
        self._fit_to_device()
        self.has_private_pools = allocator.has_private_pools(self._device)

    def _fit_to_device(self) -> None:
        if self._device.type != "cpu":
            self.reserved = min(self.asked, allocator.capacity(self._device)[0])

    def margin(self, census: Census) -> int:
        """Return what a new plan should leave unused."""
        if self._device.type == "cpu":
            return 0
        varying = self.reserved - census.parameters - census.optimizer_state
        return int(_FRAGMENTATION[self.can_release_cache] * max(varying, 0))
