"""Chooses a plan for each graph, so that every phase of a step is within a limit.

This is a multiple-choice knapsack with a constraint for each phase. It is solved
greedily, by the time that a plan gains for each byte that it saves. A graph keeps its
base plan for some calls and may get one other for the rest, so that equal blocks can
use up the budget between them with a single compile. A plan that saves more goes to the
last calls, whose backward passes come first. One that only peaks higher may go to the
first calls instead, whose backward passes come when the others have freed their memory.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import Any, NamedTuple, TYPE_CHECKING

from .graph import Assignment


if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Iterator, Mapping

    from ..plan.plan import Plan, PlanCost


# A graph, and the number of its other calls that are alive when this one starts.
Slot = tuple[Any, int]
# A graph's plans are thinned to one for each of so many levels of memory.
_LEVELS = 96
# Each plan that the graph at the peak tries is lower than the last by this factor.
_LOWER = 0.8


class Phase(NamedTuple):
    """A part of a step: one pass of a call, or the eager code between two."""

    alive: tuple[Slot, ...]
    # None in eager code.
    running: Slot | None = None
    is_backward: bool = False


class Demand(NamedTuple):
    """What one graph takes under its base plan, and under each of the others."""

    base: PlanCost
    others: Mapping[Plan, PlanCost]
    # By depth, how often it is called in a step.
    calls: list[int]
    # Whether its calls may differ in their plans.
    may_mix: bool = True
    # The time that a plan must gain in each step, unless it is among those compiled.
    least_gain: float = 0
    compiled: Container[Plan] = ()


class Allocation:
    """The memory of each phase under some assignments, and ways to improve those.

    other_bytes is what each phase takes that no plan accounts for.
    """

    def __init__(
        self, other_bytes: Mapping[Phase, int], demands: Mapping[Any, Demand]
    ) -> None:
        self.phases, self.usage = list(other_bytes), list(other_bytes.values())
        self.demands = dict(demands)
        # By graph and phase: the depths of its calls that are alive.
        self._alive: dict[Any, dict[int, list[int]]] = {g: {} for g in demands}
        for k, phase in enumerate(self.phases):
            for graph, depth in sorted(phase.alive, key=lambda slot: slot[1]):
                self._alive.get(graph, {}).setdefault(k, []).append(depth)
            if phase.running:
                self._alive.get(phase.running[0], {}).setdefault(k, [])
        self.assignments: dict[Any, Assignment | None] = {}
        # By graph and phase: the bytes that its calls take.
        self.shares: dict[Any, dict[int, int]] = {g: {} for g in demands}
        for graph in demands:
            self.assign(graph, None)

    @property
    def peak(self) -> int:
        return max(self.usage, default=0)

    def assign(self, graph: Any, assignment: Assignment | None) -> None:
        share = self._share(graph, assignment)
        for k, size in share.items():
            self.usage[k] += size - self.shares[graph].get(k, 0)
        self.assignments[graph], self.shares[graph] = assignment, share

    def seconds(self, graph: Any, assignment: Assignment | None) -> float:
        """Return the time that a graph's plans add to a step."""
        demand: Demand = self.demands[graph]
        seconds = sum(demand.calls) * demand.base.seconds
        if assignment is None:
            return seconds
        plan, cost, depths = assignment.plan, assignment.cost, assignment.depths
        taking = sum(demand.calls[depths.start : depths.stop])
        seconds += demand.least_gain * (plan not in demand.compiled)
        return seconds + taking * (cost.seconds - demand.base.seconds)

    def lower(self, limit: int, graphs: Iterable[Any]) -> None:
        """Take any plan that lowers the peak, for as long as that is over limit."""
        for graph in graphs:
            demand = self.demands[graph]
            for plan, cost in _thinned(demand.others) if self.peak > limit else ():
                before, peak = self.assignments[graph], self.peak
                self.assign(graph, Assignment(plan, cost, range(len(demand.calls))))
                if self.peak >= peak:
                    self.assign(graph, before)

    def fill(self, limit: int, graphs: Iterable[Any]) -> None:
        """Give faster plans to as many calls of these graphs as limit allows.

        Bytes that a pass takes only while it runs have no price in the greedy order.
        So the graph that runs at the peak, often a head, then tries lower plans too.
        """
        graphs, start = list(graphs), dict(self.assignments)
        self._fill_greedily(limit, graphs)
        best, least = dict(self.assignments), self._total_seconds()
        running = self.usage and self.phases[self.usage.index(self.peak)].running
        if not running or running[0] not in graphs or len(graphs) == 1:
            return
        highest = running[0]
        for lower in [*self._with_lower_peaks(highest)]:
            self._assign_all(start)
            if self._fits(highest, lower, limit):
                self.assign(highest, lower)
                self._fill_greedily(limit, [g for g in graphs if g is not highest])
                if (seconds := self._total_seconds()) < least:
                    best, least = dict(self.assignments), seconds
        self._assign_all(best)

    def _with_lower_peaks(self, graph: Any) -> Iterator[Assignment]:
        """Yield the fastest plan at each of a few levels below the present one."""
        if (now := self.assignments[graph]) is None:
            return
        peak = now.cost.peak
        plans = _thinned(self.demands[graph].others)
        for plan, cost in sorted(plans, key=lambda pair: pair[1].seconds):
            if cost.peak < _LOWER * peak and cost.saved_bytes <= now.cost.saved_bytes:
                peak = cost.peak
                yield Assignment(plan, cost, now.depths)

    def _total_seconds(self) -> float:
        return sum(self.seconds(*pair) for pair in self.assignments.items())

    def _assign_all(self, assignments: Mapping[Any, Assignment | None]) -> None:
        for graph, assignment in assignments.items():
            self.assign(graph, assignment)

    def _fill_greedily(self, limit: int, graphs: list[Any]) -> None:
        bids = []
        for k, graph in enumerate(graphs):
            demand = self.demands[graph]
            plans = _thinned(
                {p: c for p, c in demand.others.items() if c.peak <= limit}
            )
            costs = [demand.base, *(cost for _, cost in plans)]
            bids += [
                (-_worth(cost, costs), k, graph, plan, cost) for plan, cost in plans
            ]
        for _, _, graph, plan, cost in sorted(bids, key=lambda bid: bid[:2]):
            for new in self._widest(graph, plan, cost, limit):
                if self._is_faster(graph, new):
                    self.assign(graph, new)

    def _is_faster(self, graph: Any, new: Assignment) -> bool:
        return self.seconds(graph, new) < self.seconds(graph, self.assignments[graph])

    def _widest(
        self, graph: Any, plan: Plan, cost: PlanCost, limit: int
    ) -> Iterator[Assignment]:
        """Yield the most of the last calls that can take plan, and of the first."""
        demand = self.demands[graph]
        count = len(demand.calls)
        options = [[range(k, count) for k in range(count if demand.may_mix else 1)]]
        if demand.may_mix and cost.saved_bytes <= demand.base.saved_bytes:
            options.append([range(k) for k in range(count - 1, 0, -1)])
        for ranges in options:
            found = [Assignment(plan, cost, depths) for depths in ranges]
            found = [each for each in found if self._is_faster(graph, each)]
            k = bisect_left(found, True, key=lambda a: self._fits(graph, a, limit))
            yield from found[k : k + 1]

    def _fits(self, graph: Any, assignment: Assignment, limit: int) -> bool:
        """A phase that is over the limit already may stay so, but not rise."""
        now = self.shares[graph]
        return all(
            size <= now[k] or self.usage[k] + size - now[k] <= limit
            for k, size in self._share(graph, assignment).items()
        )

    def _share(self, graph: Any, assignment: Assignment | None) -> dict[int, int]:
        base, share = self.demands[graph].base, {}
        other, depths = assignment[1:] if assignment else (base, range(0))
        for k, alive in self._alive[graph].items():
            inner = bisect_left(alive, depths.stop) - bisect_left(alive, depths.start)
            share[k] = (
                len(alive) - inner
            ) * base.saved_bytes + inner * other.saved_bytes
            _, running, is_backward = self.phases[k]
            if running and running[0] is graph:
                cost = other if running[1] in depths else base
                share[k] += cost.backward if is_backward else cost.forward
        return share


def _thinned(costs: Mapping[Plan, PlanCost]) -> list[tuple[Plan, PlanCost]]:
    """Keep the plans that are the fastest within some level of some kind of memory."""
    kept: dict[Plan, PlanCost] = {}
    for kind in ("saved_bytes", "peak", "forward", "backward"):
        sizes = {plan: getattr(cost, kind) for plan, cost in costs.items()}
        span = max(sizes.values(), default=0) - min(sizes.values(), default=0)
        levels: dict[int, Plan] = {}
        seconds = math.inf
        for plan in sorted(costs, key=lambda p: (sizes[p], costs[p].seconds)):
            if costs[plan].seconds < seconds:
                # The lowest of all has a level to itself.
                level = sizes[plan] * _LEVELS // (span + 1) if levels else -1
                levels[level], seconds = plan, costs[plan].seconds
        kept |= {plan: costs[plan] for plan in levels.values()}
    return [*kept.items()]


def _worth(cost: PlanCost, all_costs: list[PlanCost]) -> float:
    """Return the highest price of a byte at which cost beats all that save less."""
    return min(
        (
            (other.seconds - cost.seconds) / (cost.saved_bytes - other.saved_bytes)
            for other in all_costs
            if other.saved_bytes < cost.saved_bytes
        ),
        default=math.inf,
    )
