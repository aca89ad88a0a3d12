"""Searches for the plans that trade peak memory against recomputation best.

The search never sees the budget. Every budget picks from the same candidates, so a
lower one cannot raise the predicted peak. Its effort is counted, not timed.
"""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left, bisect_right
from functools import partial
from typing import TYPE_CHECKING

from .candidates import CandidateGenerator


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from .simulation import Buffers, Candidate, Simulation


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


def _pareto_front(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return, by rising peak, the candidates that are faster than all lower ones."""
    best: list[Candidate] = []
    for candidate in sorted(candidates, key=_by_peak):
        if not best or candidate.seconds < best[-1].seconds:
            best.append(candidate)
    return best


def find_frontier(sim: Simulation, seeds: Iterable[Buffers]) -> list[Candidate]:
    """Return, by rising peak, the candidates that none beats in every respect.

    Those are the peak, the bytes saved and the time. seeds are tried along with the
    search's own candidates.
    """
    search = _Search(sim)
    for saved in seeds:
        search.evaluate(saved)
    search.sweep()
    search.polish()
    frontier: list[Candidate] = []
    for new in sorted(search.tried.values(), key=_by_peak):
        if not any(
            old.saved_bytes <= new.saved_bytes
            and (old.seconds, old.rewritten) <= (new.seconds, new.rewritten)
            for old in reversed(frontier)
        ):
            frontier.append(new)
    return frontier


def _by_peak(candidate: Candidate) -> tuple[int, float, int]:
    return candidate.peak, candidate.seconds, candidate.rewritten


def _spread(front: list[Candidate]) -> list[Candidate]:
    """Thin out a dense front, so that each plan left gets several tries."""
    candidates = front[:1]
    gap = (front[-1].peak - front[0].peak) / _PLANS_POLISHED
    for candidate in front[1:]:
        if candidate.peak >= candidates[-1].peak + gap:
            candidates.append(candidate)
    return candidates


class _Search:
    """The candidates tried so far, and the number of simulations that are left."""

    def __init__(self, sim: Simulation) -> None:
        self.sim, self.generator = sim, CandidateGenerator(sim)
        self.tried: dict[Buffers, Candidate] = {}
        self.front: list[Candidate] = []
        affordable = _EFFORT // max(len(sim.ops), 1)
        self.effort = min(max(affordable, _MIN_SIMULATIONS), _MAX_SIMULATIONS)

    def evaluate(self, saved: Buffers) -> Candidate:
        self.effort -= 1
        if saved not in self.tried:
            self.tried[saved] = candidate = self.sim.run(saved).candidate
            k = bisect_right(self.front, candidate.peak, key=lambda p: p.peak)
            if not k or candidate.seconds <= self.front[k - 1].seconds:
                self.front = _pareto_front([*self.front, candidate])
        return self.tried[saved]

    def lag(self, candidate: Candidate) -> float:
        """Return by what share a peak exceeds the best for so little cost."""
        k = bisect_left(self.front, -candidate.seconds, key=lambda o: -o.seconds)
        return candidate.peak / max(self.front[k].peak, 1) - 1

    def sweep(self) -> None:
        """Fill each segmentation to various levels, more finely where it does well."""
        reserve = self.effort // _POLISH_PART
        curves: list[tuple[Callable[[int], Buffers], dict[int, Candidate]]] = []
        for cuts in dict.fromkeys([frozenset(), *self.generator.segmentations()]):
            base = self.sim.run(cuts)
            items = self.generator.items(base)
            make: Callable[[int], Buffers]
            if cuts:
                low, make = (
                    base.candidate.peak,
                    partial(self.generator.fill, base, items),
                )
            else:
                low, make = 0, partial(self.generator.pack, items)
            span = sum(item.size for item in items)
            levels = [low + int(span * share) for share in _FIRST_LEVELS]
            self.evaluate(cuts)
            curves.append(
                (make, {level: self.evaluate(make(level)) for level in levels})
            )

        while self.effort > reserve:
            gaps = []
            for k, (_, curve) in enumerate(curves):
                for low, high in itertools.pairwise(sorted(curve)):
                    a, b = curve[low], curve[high]
                    width = (high - low) / max(b.peak, 1)
                    potential = width - _LAG_PENALTY * min(self.lag(a), self.lag(b))
                    if a.seconds != b.seconds and potential > _FINEST_GAP:
                        gaps.append((-potential, k, (low + high) // 2))
            if not gaps:
                return
            for _, k, level in heapq.nsmallest(_BATCH, gaps):
                make, curve = curves[k]
                curve[level] = self.evaluate(make(level))

    def polish(self) -> None:
        """Try the neighbors of the best plans in turn, for as long as effort lasts."""
        pending: dict[Buffers, Iterator[Buffers]] = {}
        while self.effort > 0:
            effort = self.effort
            for candidate in _spread(self.front):
                if candidate.saved not in pending:
                    self.effort -= 1
                    pending[candidate.saved] = self.generator.neighbors(
                        self.sim.run(candidate.saved)
                    )
                untried = (p for p in pending[candidate.saved] if p not in self.tried)
                for saved in itertools.islice(untried, 1):
                    self.evaluate(saved)
                if self.effort <= 0:
                    return
            if self.effort == effort:
                return
