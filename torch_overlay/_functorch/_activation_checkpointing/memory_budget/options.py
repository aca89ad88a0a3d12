"""What the planner is told: its settings, and the tools that it may borrow."""

from __future__ import annotations

import contextlib
import math
import re
import sys
from numbers import Real
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from torch.utils._ordered_set import OrderedSet

    from ...partitioners import MinCutOptions
    from .joint_graph import Caller


_SIZE = re.compile(
    r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgt])(i?)b?|(b|bytes?))?\s*",
    re.IGNORECASE | re.ASCII,
)


# As good as any number of calls: all that then counts is the bytes held.
MANY_CALLS = 1 << 10


class PeakBudget(NamedTuple):
    amount: float
    is_share: bool
    # As the user wrote it, for messages.
    text: str

    def in_bytes(self, peak_at_budget_1: int) -> int:
        return int(self.amount * peak_at_budget_1 if self.is_share else self.amount)


class Allowance(NamedTuple):
    """What one graph may take of a budget that it shares. It is in the cache's key."""

    # The whole budget, as the user wrote it.
    setting: str
    peak: int
    held: int
    # None unless the budget is for the whole step.
    caller: Caller | None = None
    # The most that a kernel may be given in order to measure it.
    room: int = 0
    # The values of the sizes to plan for, by name, if not those of the present call.
    sizes: tuple[tuple[str, int], ...] = ()
    # If the step has yet to be seen: the calls that are expected to be alive together.
    # The lowest plan for so many is taken, and rows are split only to get under peak.
    calls: int = 0
    # Otherwise, the widths of region that the plan in mind splits.
    widths: int = 0
    # And the peak and calls that gave the first plan, which is known to fit.
    first: tuple[int, int] = (0, MANY_CALLS)


class Options(NamedTuple):
    peak_budget: PeakBudget | None
    # activation_memory_budget, or the region's own.
    memory_budget: float
    estimator: object
    ban_reductions: bool
    may_donate: bool
    # The settings that are on, of those that rewrite the graph after it is planned.
    later_passes: tuple[str, ...]
    may_split: bool = False
    allowance: Allowance | None = None


class Partitioner(NamedTuple):
    """What the planner borrows from partitioners.py."""

    estimate_runtime: Callable[[fx.Node], float]
    choose: Callable[..., list[fx.Node]]
    min_cut: Callable[..., tuple[list[fx.Node], OrderedSet[fx.Node]]]
    min_cut_options: type[MinCutOptions]
    # The stages of splitting the graph, in order.
    extract: Callable[..., tuple[fx.GraphModule, fx.GraphModule]]
    has_replays: Callable[[fx.GraphModule], bool]
    add_replays: Callable[..., tuple[fx.GraphModule, fx.GraphModule]]
    reorder: Callable[[fx.GraphModule], fx.GraphModule]
    raise_getitems: Callable[[fx.GraphModule], fx.GraphModule]


def parse_peak_budget(setting: object) -> PeakBudget:
    amount, has_unit = read_size(setting)
    if math.isnan(amount):
        raise ValueError(
            f"activation_peak_memory_budget is {shown(setting)}, but must be None, a "
            f"number of bytes (8e9), a size ('8GiB', '8 GB', '512mib', '1.5G') or a "
            f"number from 0 to 1, as a share of the peak at activation_memory_budget=1."
        )
    text = f"activation_peak_memory_budget={setting!r}"
    return PeakBudget(amount, amount <= 1 and not has_unit, text)


def read_size(setting: object) -> tuple[float, bool]:
    """Return its number, which is NaN if it is not valid, and whether it had a unit."""
    amount, unit = math.nan, 0
    if isinstance(setting, Real) and not isinstance(setting, bool):
        with contextlib.suppress(OverflowError):
            amount = float(setting)
    elif isinstance(setting, str) and (match := _SIZE.fullmatch(setting)):
        number, prefix, is_binary, plain_bytes = match.groups()
        amount, unit = float(number), int(bool(plain_bytes))
        if prefix:
            unit = (1024 if is_binary else 1000) ** (1 + "kmgt".index(prefix.lower()))
    if not 0 <= amount * (unit or 1) < math.inf:
        return math.nan, False
    return round(amount * unit) if unit else amount, bool(unit)


def shown(setting: object) -> str:
    """repr refuses the longest integers."""
    is_huge = isinstance(setting, int) and abs(setting) > sys.float_info.max
    return "inf" if is_huge else repr(setting)
