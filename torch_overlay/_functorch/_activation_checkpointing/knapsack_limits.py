"""Keeps the exact knapsack solver from hanging or failing a compile."""

from __future__ import annotations

import contextlib
import logging
from contextvars import ContextVar
from typing import TYPE_CHECKING

from .hirschberg_tensors import KnapsackTooHardError, Workspace
from .knapsack_problem import shrink_values
from .knapsack_reductions import by_ratio, fractional_bound, Kind, solve


if TYPE_CHECKING:
    from collections.abc import Iterator


log = logging.getLogger(__name__)

# In dense cell updates: a second or two. Counted, not timed, so that ranks agree.
COMPILE_WORK = 1 << 31
_FINEST_GRID = 1 << 20

_bound: ContextVar[tuple[int, int] | None] = ContextVar("knapsack_bound", default=None)


@contextlib.contextmanager
def bounded_work(
    max_work: int = COMPILE_WORK, log_level: int = logging.WARNING
) -> Iterator[None]:
    """Within this, a solve that needs more work returns a near-optimal set."""
    token = _bound.set((max_work, log_level))
    try:
        yield
    finally:
        _bound.reset(token)


def solve_within_limits(kinds: list[Kind], capacity: int) -> dict[int, int]:
    if (bound := _bound.get()) is None:
        return solve(kinds, capacity, Workspace())
    max_work, log_level = bound
    with contextlib.suppress(KnapsackTooHardError):
        return solve(kinds, capacity, Workspace(max_work))
    return _approximate(kinds, capacity, max_work, log_level)


def _approximate(
    kinds: list[Kind], capacity: int, max_work: int, log_level: int
) -> dict[int, int]:
    """Solve on a grid with weights rounded up, so that the set still fits."""
    grid = max(1, min(_FINEST_GRID, max_work // (8 * len(kinds))))
    unit = -(-capacity // grid)
    coarse = [(-(-w // unit), value, count, tag) for w, value, count, tag in kinds]
    coarse = shrink_values(coarse, capacity // unit)
    on_grid = solve(coarse, capacity // unit, Workspace())
    value, counts = max(
        (_top_up(start, kinds, capacity) for start in (on_grid, {})),
        key=lambda result: result[0],
    )
    bound = fractional_bound(kinds, capacity)
    log.log(
        log_level,
        "The activation knapsack is too hard to solve exactly, so sizes were rounded "
        "up to multiples of %d. The plan fits, and saves at most %.3g%% less runtime "
        "than the best one.",
        unit,
        100 * (bound - value) / bound,
    )
    return counts


def _top_up(
    start: dict[int, int], kinds: list[Kind], capacity: int
) -> tuple[int, dict[int, int]]:
    """Add to start, greedily, what still fits at its true weight."""
    room = capacity - sum(w * start.get(tag, 0) for w, _, _, tag in kinds)
    total, counts = 0, {}
    for weight, value, count, tag in by_ratio(kinds):
        extra = min(count - start.get(tag, 0), room // weight)
        room -= extra * weight
        counts[tag] = start.get(tag, 0) + extra
        total += counts[tag] * value
    return total, counts
