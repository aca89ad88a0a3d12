"""A graph's best plans, kept with its compiled code, for a shared budget to weigh."""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

from .search import staircase


if TYPE_CHECKING:
    from ..joint_graph import Caller
    from ..sizes import Sizes
    from .scalable import Scalable
    from .simulation import Buffers, Plan


# Evenly over the range of peaks, and again over that of the bytes held: 3% apart.
_LEVELS = 32


class Offer(NamedTuple):
    """What one call takes under a plan, in bytes, and what it costs."""

    forward: int
    backward: int
    held: int
    cost: float
    widths: int = 0


class Sheet(NamedTuple):
    """The plans of the graph as it is, or of one way to split it by rows."""

    scalable: Scalable
    plans: list[Buffers]
    # What splitting adds to the cost of each.
    overhead: float = 0
    # It splits the regions of so many widths, from the widest down.
    widths: int = 0

    def offers(self, sizes: Sizes, caller: Caller | None) -> list[Offer]:
        return [
            Offer(
                t.forward_peak,
                max(t.usage, default=0),
                t.plan.held,
                t.plan.cost + self.overhead,
                self.widths,
            )
            for t in map(self.scalable.at(sizes, caller).run, self.plans)
        ]


class Menu(NamedTuple):
    sheets: list[Sheet]
    # Each of these has one plan: what no budget gives, and what was compiled.
    default: Sheet
    chosen: Sheet
    # The cost of the forward pass.
    work: float
    # The chosen plan's figures, if the backend has checked it.
    checked: Offer | None
    # Whether some sheet takes a returned tensor to have no gradient.
    spares_gradients: bool
    # Whether the scratch memory of some kernel could not be measured.
    is_estimate: bool


def thin_out(frontier: list[Plan]) -> list[Buffers]:
    """Keep the cheapest plan within each level of the peak, and of the bytes held."""
    kept = []
    by_held = sorted(frontier, key=lambda p: (p.held, p.peak))
    for plans, measure in ((staircase(frontier), "peak"), (by_held, "held")):
        low, high = (getattr(plan, measure) for plan in (plans[0], plans[-1]))
        kept.append(plans[0])
        for k in range(_LEVELS + 1):
            level = low + (high - low) * k // _LEVELS
            within = [plan for plan in plans if getattr(plan, measure) <= level]
            kept.append(min(within, key=lambda p: (p.cost, p.peak)))
    return [*dict.fromkeys(plan.saved for plan in kept)]
