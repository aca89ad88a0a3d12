"""What the planner is told: its settings, and the tools that it may borrow."""

from __future__ import annotations

import math
import re
from numbers import Real
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from torch.utils._ordered_set import OrderedSet

    from ...partitioners import MinCutOptions


_SIZE = re.compile(
    r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgt])(i?)b?|(b|bytes?))?\s*",
    re.IGNORECASE | re.ASCII,
)


class PeakBudget(NamedTuple):
    amount: float
    is_share: bool
    # As the user wrote it, for messages.
    text: str

    def in_bytes(self, peak_at_budget_1: int) -> int:
        return int(self.amount * peak_at_budget_1 if self.is_share else self.amount)


class Options(NamedTuple):
    peak_budget: PeakBudget | None
    # activation_memory_budget, or the region's own.
    memory_budget: float
    estimator: object
    ban_reductions: bool
    may_donate: bool
    # The settings that are on, of those that rewrite the graph after it is planned.
    later_passes: tuple[str, ...]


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
    amount, unit = math.nan, 0
    if isinstance(setting, Real) and not isinstance(setting, bool):
        # A float cannot hold every integer, nor repr show it.
        try:
            amount = float(setting)
        except OverflowError:
            setting = amount = math.inf
    elif isinstance(setting, str) and (match := _SIZE.fullmatch(setting)):
        number, prefix, is_binary, plain_bytes = match.groups()
        amount, unit = float(number), int(bool(plain_bytes))
        if prefix:
            unit = (1024 if is_binary else 1000) ** (1 + "kmgt".index(prefix.lower()))
    if not 0 <= amount * (unit or 1) < math.inf:
        raise ValueError(
            f"activation_peak_memory_budget is {setting!r}, but must be None, a number "
            f"of bytes (8e9), a size ('8GiB', '8 GB', '512mib', '1.5G') or a number "
            f"from 0 to 1, as a share of the peak at activation_memory_budget=1."
        )
    text = f"activation_peak_memory_budget={setting!r}"
    if unit:
        return PeakBudget(round(amount * unit), False, text)
    return PeakBudget(amount, amount <= 1, text)
