"""Searches for the plans that trade peak memory against recomputation best.

The search never sees the budget. Every budget picks from the same plans, so a lower
one cannot raise the predicted peak. Its effort is counted, not timed.
"""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left, bisect_right
from functools import partial
from typing import TYPE_CHECKING

from .moves import Moves


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from .simulation import Buffers, Plan, Simulation


# Simulations, times the ops: a second or so, which is about what a stock budget adds
# to partitioning. A large graph repeats its layers, so the sweep does well on it
# with few simulations, and a small one needs its neighbors tried.
_EFFORT = 600_000
# The first levels of every segmentation take about half of the least. With the most,
# a graph small enough to get them has had nearly every neighbor tried.
_MIN_SIMULATIONS = 250
_MAX_SIMULATIONS = 3000
# The sweep finds most of the frontier, so polishing gets a third of the effort.
_POLISH_PART = 3
# Closer together at the low end, where cost falls fastest.
_FIRST_LEVELS = (0, 1 / 16, 1 / 4, 1 / 2, 1)
# As a share of the peak: finer than anyone sets a budget.
_FINEST_GAP = 0.001
# A curve that lags the best by half of a gap's width is unlikely to win inside it.
_LAG_PENALTY = 2
# Ranking the gaps costs about as much as a few simulations, so it is done in batches.
_BATCH = 16
# Evenly over the range of peaks, so about 4% of it apart.
_PLANS_POLISHED = 24


def staircase(plans: Iterable[Plan]) -> list[Plan]:
    """Return, by rising peak, the plans that every lower peak pays more for."""
    best: list[Plan] = []
    for plan in sorted(plans, key=lambda p: (p.peak, p.cost, p.rewritten)):
        if not best or plan.cost < best[-1].cost:
            best.append(plan)
    return best


def search(sim: Simulation, seeds: Iterable[Buffers]) -> list[Plan]:
    """Return every plan tried, seeds first."""
    state = _Search(sim)
    for saved in seeds:
        state.judge(saved)
    state.sweep()
    state.polish()
    return list(state.tried.values())


def _spread(front: list[Plan]) -> list[Plan]:
    """Thin out a dense front, so that each plan left gets several tries."""
    plans = front[:1]
    gap = (front[-1].peak - front[0].peak) / _PLANS_POLISHED
    for plan in front[1:]:
        if plan.peak >= plans[-1].peak + gap:
            plans.append(plan)
    return plans


class _Search:
    def __init__(self, sim: Simulation) -> None:
        self.sim, self.moves = sim, Moves(sim)
        self.tried: dict[Buffers, Plan] = {}
        self.front: list[Plan] = []
        affordable = _EFFORT // max(len(sim.ops), 1)
        self.effort = min(max(affordable, _MIN_SIMULATIONS), _MAX_SIMULATIONS)

    def judge(self, saved: Buffers) -> Plan:
        self.effort -= 1
        if saved not in self.tried:
            self.tried[saved] = plan = self.sim.run(saved).plan
            k = bisect_right(self.front, plan.peak, key=lambda p: p.peak)
            if not k or plan.cost <= self.front[k - 1].cost:
                self.front = staircase([*self.front, plan])
        return self.tried[saved]

    def lag(self, plan: Plan) -> float:
        """Return by what share a peak exceeds the best for so little cost."""
        k = bisect_left(self.front, -plan.cost, key=lambda o: -o.cost)
        return plan.peak / max(self.front[k].peak, 1) - 1

    def sweep(self) -> None:
        """Fill each segmentation to various levels, more finely where it does well."""
        reserve = self.effort // _POLISH_PART
        curves: list[tuple[Callable[[int], Buffers], dict[int, Plan]]] = []
        for cuts in dict.fromkeys([frozenset(), *self.moves.segmentations()]):
            base = self.sim.run(cuts)
            items = self.moves.items(base)
            make: Callable[[int], Buffers]
            if cuts:
                low, make = base.plan.peak, partial(self.moves.fill, base, items)
            else:
                low, make = 0, partial(self.moves.pack, items)
            span = sum(item.size for item in items)
            levels = [low + int(span * share) for share in _FIRST_LEVELS]
            self.judge(cuts)
            curves.append((make, {level: self.judge(make(level)) for level in levels}))

        while self.effort > reserve:
            gaps = []
            for k, (_, curve) in enumerate(curves):
                for low, high in itertools.pairwise(sorted(curve)):
                    a, b = curve[low], curve[high]
                    width = (high - low) / max(b.peak, 1)
                    promise = width - _LAG_PENALTY * min(self.lag(a), self.lag(b))
                    if a.cost != b.cost and promise > _FINEST_GAP:
                        gaps.append((-promise, k, (low + high) // 2))
            if not gaps:
                return
            for _, k, level in heapq.nsmallest(_BATCH, gaps):
                make, curve = curves[k]
                curve[level] = self.judge(make(level))

    def polish(self) -> None:
        """Try the neighbors of the best plans in turn, for as long as effort lasts."""
        pending: dict[Buffers, Iterator[Buffers]] = {}
        while self.effort > 0:
            effort = self.effort
            for plan in _spread(self.front):
                if plan.saved not in pending:
                    self.effort -= 1
                    pending[plan.saved] = self.moves.neighbors(self.sim.run(plan.saved))
                untried = (p for p in pending[plan.saved] if p not in self.tried)
                for saved in itertools.islice(untried, 1):
                    self.judge(saved)
                if self.effort <= 0:
                    return
            if self.effort == effort:
                return
