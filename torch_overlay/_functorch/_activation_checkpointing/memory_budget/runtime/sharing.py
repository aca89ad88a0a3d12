"""Shares what a measured step leaves of the budget among the graphs.

Plans are first assigned by their estimates. Each is compiled when its graph is next
called, and the check of that code then decides how many calls get it, if any.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..plan.request import Given
from ..plan.select import corrected, Doubt, select
from .allocation import Allocation, Demand
from .graph import Assignment


if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..plan.plan import Plan, PlanCost
    from ..plan.table import PlanTable
    from .graph import CompiledGraph, CompiledPlan
    from .snapshot import MemorySnapshot
    from .timeline import Timeline


# Measurements are rounded up to this part of the budget, so that a run which measures a
# few bytes more than the last still finds its plans in the cache.
_GRID = 512
# For what differs between one step and the next.
_MARGIN = 0.01
# Compiling every graph again has to gain this share of a step's time. Each graph has to
# gain a part of that, in proportion to its number of ops.
_WORTH_COMPILING = 0.02


class BudgetSharing:
    """Sets the assignment of each graph."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._allocation = Allocation({}, {})
        self._estimates: dict[CompiledGraph, dict[Plan, PlanCost]] = {}
        self._limit = self._target = 0

    def assign(
        self, snapshot: MemorySnapshot, limit: int, unused: int, may_compile: bool
    ) -> None:
        """Give each graph its plans. unused is the margin that faster ones leave."""
        self._limit, self._target = limit, int(limit * (1 - _MARGIN)) - unused
        allocation = self._allocation = self._with_choices(snapshot, limit, may_compile)
        self._improve(list(allocation.demands))
        for graph, assignment in allocation.assignments.items():
            graph.assignment = assignment

    def compile(self, graph: CompiledGraph, table: PlanTable) -> None:
        """Compile the plan that graph was assigned, and others if its check fails."""
        allocation, values = self._allocation, self._timeline.graphs[graph].values
        estimates, request = self._estimates[graph], graph.base.request

        def choose(costs: Mapping[Plan, PlanCost]) -> Plan | None:
            allocation.demands[graph] = allocation.demands[graph]._replace(others=costs)
            allocation.assign(graph, None)
            self._improve([graph])
            assignment = allocation.assignments[graph]
            return assignment and assignment.plan

        def check(plan: Plan) -> PlanCost:
            estimate = estimates[plan]
            compiled = request and graph.compile(
                request._replace(
                    goal=Given(plan, estimate.peak, estimate.saved_bytes),
                    sizes=graph.named(values),
                    output_use=graph.use,
                    room=min(request.room, estimate.peak),
                    retains_graph=graph.retains_graph,
                )
            )
            if not compiled:
                raise RuntimeError(f"{graph.name} keeps its first plan")
            graph.faster_plans[plan] = compiled
            return self._figures(graph, compiled)

        graph.assignment = None
        select(estimates, self._checked(graph), choose, check, Doubt(table.error))
        graph.assignment = allocation.assignments[graph]

    def predict(
        self, snapshot: MemorySnapshot, with_assignments: bool = True
    ) -> Allocation:
        """Return a step under the present assignments, or under base plans alone."""
        demands = {graph: self._demand(graph) for graph in self._planned()}
        allocation = Allocation(self._timeline.other_bytes(snapshot), demands)
        for graph in demands if with_assignments else ():
            if assignment := graph.assignment:
                if compiled := graph.faster_plans.get(assignment.plan):
                    assignment = assignment._replace(
                        cost=self._figures(graph, compiled)
                    )
                allocation.assign(graph, assignment)
        return allocation

    def lowest_peak(self, snapshot: MemorySnapshot) -> int:
        """Return the peak of a step in which each graph has its lowest plan for it."""
        allocation = self._with_choices(snapshot, 0, may_compile=True)
        allocation.lower(0, list(allocation.demands))
        return max(allocation.peak, self._timeline.idle)

    def rise_with(
        self, snapshot: MemorySnapshot, plans: Mapping[CompiledGraph, Plan]
    ) -> int:
        """Return how much higher a step would be with these as the base plans."""
        allocation = self.predict(snapshot, with_assignments=False)
        before = max(allocation.peak, self._timeline.idle)
        for graph, plan in plans.items():
            if graph.table and graph in allocation.demands and plan != graph.base.plan:
                history = self._timeline.graphs[graph]
                cost = graph.table.cost(plan, graph.sizes(history.values), graph.use)
                allocation.assign(graph, Assignment(plan, cost, range(history.deepest)))
        return max(allocation.peak - before, 0)

    def set_reach(self, snapshot: MemorySnapshot, limit: int) -> float:
        """Work out how far batches may grow under the present plans.

        All but the parameters and the optimizers' state is taken to grow with them.
        """
        fixed = snapshot.parameters + snapshot.optimizer_state
        room, used = limit * (1 - _MARGIN) - fixed, self.predict(snapshot).peak - fixed
        growth = max(room / used, 1) if used > 0 else math.inf
        for history in self._timeline.graphs.values():
            history.reach = history.largest and history.largest * growth
        return growth

    def _improve(self, graphs: list[CompiledGraph]) -> None:
        allocation = self._allocation
        allocation.lower(self._limit, graphs)
        # A step that is over the budget is not made any faster.
        if max(allocation.peak, self._timeline.idle) <= self._limit:
            allocation.fill(self._target, graphs)

    def _planned(self) -> dict[CompiledGraph, PlanTable]:
        return {g: g.table for g in self._timeline.graphs if g.table and g.is_shared}

    def _with_choices(
        self, snapshot: MemorySnapshot, limit: int, may_compile: bool
    ) -> Allocation:
        """Return an allocation that knows each graph's plans, and assigns none."""
        tables = self._planned()
        demands = {graph: self._demand(graph) for graph in tables}
        ops = {g: len(table.unchunked.workspace) for g, table in tables.items()}
        seconds = sum(sum(demands[g].calls) * t.call_seconds for g, t in tables.items())
        for graph, table in tables.items():
            self._estimates[graph] = (
                self._estimated(graph, table) if may_compile else {}
            )
            costs = corrected(
                self._estimates[graph], self._checked(graph), Doubt(table.error)
            )
            share = ops[graph] / (sum(ops.values()) or 1)
            demands[graph] = demands[graph]._replace(
                others=costs, least_gain=_WORTH_COMPILING * seconds * share
            )
        step = max(limit // _GRID, 1)
        other_bytes = self._timeline.other_bytes(snapshot)
        return Allocation(
            {p: -(-n // step) * step for p, n in other_bytes.items()}, demands
        )

    def _demand(self, graph: CompiledGraph) -> Demand:
        history = self._timeline.graphs[graph]
        return Demand(
            self._figures(graph, graph.base),
            {},
            [history.calls[depth] for depth in range(history.deepest)],
            may_mix=not graph.is_under_hooks,
            compiled=graph.faster_plans,
        )

    def _estimated(
        self, graph: CompiledGraph, table: PlanTable
    ) -> dict[Plan, PlanCost]:
        sizes = graph.sizes(self._timeline.graphs[graph].values)
        costs = table.costs(sizes, graph.use, table.permitted())
        costs.pop(graph.base.plan, None)  # type: ignore[arg-type]
        unseen = self._unexplained(graph)
        return {plan: cost.higher_by(*unseen) for plan, cost in costs.items()}

    def _checked(self, graph: CompiledGraph) -> dict[Plan, PlanCost]:
        """Return the cost of each faster plan that has been compiled."""
        plans = graph.faster_plans
        return {
            plan: self._figures(graph, compiled) for plan, compiled in plans.items()
        }

    def _unexplained(self, graph: CompiledGraph) -> tuple[int, int]:
        """Return what the base plan took in each pass beyond its simulation.

        If a kernel could not be measured, any other plan may take as much unseen.
        """
        if graph.table is None or not graph.table.is_estimate:
            return 0, 0
        seen = self._figures(graph, graph.base)
        expected = graph.base.simulated(self._timeline.graphs[graph].values, graph.use)
        return (
            max(seen.forward - expected.forward, 0),
            max(seen.backward - expected.backward, 0),
        )

    def _figures(self, graph: CompiledGraph, compiled: CompiledPlan) -> PlanCost:
        """Prefer a measurement to the backend's check, and that to the simulation."""
        history = self._timeline.graphs[graph]
        cost = compiled.cost(history.values, graph.use)
        if compiled is not graph.base:
            cost = cost.higher_by(*self._unexplained(graph))
        return cost._replace(
            forward=history.taken.get((compiled, history.values, False), cost.forward),
            backward=history.taken.get((compiled, history.values, True), cost.backward),
        )
