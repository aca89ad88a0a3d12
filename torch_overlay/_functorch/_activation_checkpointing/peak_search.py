"""Searches for the plans that trade peak memory against recomputation best.

The search never sees the budget. Every budget picks from the same plans, so a lower
one cannot raise the predicted peak. Its effort is counted, not timed.
"""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left
from functools import partial
from typing import TYPE_CHECKING

from .peak_moves import Moves


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from .peak_simulation import Outcome, Plan, Step


# Simulations, times the square of the ops. A large graph repeats its layers, so the
# sweep does well on it with few, and a small one needs its neighbors tried.
_EFFORT = 8 * 10**9
_MIN_SIMULATIONS = 250
_MAX_SIMULATIONS = 6000
_FIRST_LEVELS = (0, 1 / 16, 1 / 4, 1 / 2, 1)
_FINEST_GAP = 0.001
_LAG_PENALTY = 2
_BATCH = 16


def frontier(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Return, by rising peak, the plans that every lower peak pays more for."""
    best: list[Outcome] = []
    for outcome in sorted(outcomes, key=lambda o: o[:3]):
        if not best or outcome.runtime < best[-1].runtime:
            best.append(outcome)
    return best


def search(step: Step, seeds: list[Plan]) -> list[Outcome]:
    """Return the outcome of every plan tried, seeds first."""
    state = _Search(step)
    for plan in seeds:
        state.judge(plan)
    state.sweep()
    state.polish()
    return list(state.tried.values())


class _Search:
    def __init__(self, step: Step) -> None:
        self.step, self.moves = step, Moves(step)
        self.tried: dict[Plan, Outcome] = {}
        self.front: list[Outcome] = []
        affordable = _EFFORT // max(len(step.ops), 1) ** 2
        self.effort = min(max(affordable, _MIN_SIMULATIONS), _MAX_SIMULATIONS)

    def judge(self, plan: Plan) -> Outcome:
        self.effort -= 1
        if plan not in self.tried:
            self.tried[plan] = outcome = self.step.simulate(plan).outcome
            self.front = frontier([*self.front, outcome])
        return self.tried[plan]

    def lag(self, outcome: Outcome) -> float:
        """Return by what share a peak exceeds the best for so little runtime."""
        k = bisect_left(self.front, -outcome.runtime, key=lambda o: -o.runtime)
        return outcome.peak / max(self.front[k].peak, 1) - 1

    def sweep(self) -> None:
        """Fill each segmentation to various levels, more finely where it does well."""
        reserve = self.effort // 3
        curves: list[tuple[Callable[[int], Plan], dict[int, Outcome]]] = []
        for cuts in dict.fromkeys([frozenset(), *self.moves.segmentations()]):
            base = self.step.simulate(cuts)
            items = self.moves.items(base)
            make: Callable[[int], Plan]
            if cuts:
                low, make = base.outcome.peak, partial(self.moves.fill, base, items)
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
                    if a.runtime != b.runtime and promise > _FINEST_GAP:
                        gaps.append((-promise, k, (low + high) // 2))
            if not gaps:
                return
            for _, k, level in heapq.nsmallest(_BATCH, gaps):
                make, curve = curves[k]
                curve[level] = self.judge(make(level))

    def polish(self) -> None:
        """Try the neighbors of the best plans in turn, for as long as effort lasts."""
        pending: dict[Plan, Iterator[Plan]] = {}
        while self.effort > 0:
            effort = self.effort
            for outcome in self.front[::-1]:
                if outcome.plan not in pending:
                    self.effort -= 1
                    pending[outcome.plan] = self.moves.neighbors(
                        self.step.simulate(outcome.plan)
                    )
                untried = (p for p in pending[outcome.plan] if p not in self.tried)
                for plan in itertools.islice(untried, 1):
                    self.judge(plan)
                if self.effort <= 0:
                    return
            if self.effort == effort:
                return
