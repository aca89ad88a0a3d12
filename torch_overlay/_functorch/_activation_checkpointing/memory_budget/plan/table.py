"""The plans of a graph that are worth choosing from.

A table holds no graph, so it is stored in the compile cache with the compiled code. It
can give the cost of each plan at any sizes.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TYPE_CHECKING

from ..graph.joint import OutputUse
from .plan import Plan, PlanCost


if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..graph.sizes import Sizes
    from .plan import Chunking
    from .simulation import Buffers, SimulationResult
    from .symbolic import SymbolicSimulation


# The share of a call's time that a compiler gains when it need not keep to a plan.
_FREE_HAND = 0.02


class ChunkSize(NamedTuple):
    """One size of chunk for a variant's loops, and what it adds to the least size."""

    chunking: Chunking = ()
    # What chunking adds to a call.
    seconds: float = 0
    # For each loop: its op, its further workspace, and its further time if it is rerun.
    loops: tuple[tuple[int, int, float], ...] = ()


class _Entry(NamedTuple):
    """What it takes to simulate one plan."""

    simulation: SymbolicSimulation
    saved: Buffers
    size: ChunkSize


class PlanTable:
    """The plans of one graph, with what it takes to simulate each of them."""

    def __init__(self, stock: Plan, call_seconds: float, error: float) -> None:
        # What the partitioner saves with no peak budget.
        self.stock = stock
        # The time of both passes, with nothing recomputed.
        self.call_seconds = call_seconds
        # The share by which the backend's code is likely to exceed the simulation.
        self.error = error
        self.entries: dict[Plan, _Entry] = {}
        # The bytes that activation_memory_budget allows to be saved.
        self.saved_limit = math.inf
        # Whether the workspace of some kernel could not be measured.
        self.is_estimate = False
        # Whether some plan takes a returned tensor to have no gradient.
        self.has_optional_gradients = False

    def add(
        self,
        plan: Plan,
        simulation: SymbolicSimulation,
        saved: Buffers,
        sizes: Iterable[ChunkSize] = (ChunkSize(),),
    ) -> None:
        """Add plan once for each size of chunk."""
        for size in sizes:
            entry = _Entry(simulation, saved, size)
            self.entries[plan._replace(chunking=size.chunking)] = entry

    def entry(self, plan: Plan) -> _Entry:
        """Another compile may name what stock's plan saves differently."""
        return self.entries[
            plan if plan.is_binding or plan in self.entries else self.stock
        ]

    @property
    def unchunked(self) -> SymbolicSimulation:
        return self.entries[self.stock].simulation

    def cost(self, plan: Plan, sizes: Sizes, use: OutputUse = OutputUse()) -> PlanCost:  # noqa: B008
        return self.costs(sizes, use, [plan])[plan]

    def costs(
        self, sizes: Sizes, use: OutputUse, plans: Iterable[Plan] | None = None
    ) -> dict[Plan, PlanCost]:
        """Simulate these plans, or all. Sizes of chunk share one simulation."""
        simulations, results, costs = {}, {}, {}
        for plan in self.entries if plans is None else plans:
            symbolic, saved, size = self.entry(plan)
            if symbolic not in simulations:
                simulations[symbolic] = symbolic.at(sizes, use)
            if (symbolic, saved) not in results:
                results[symbolic, saved] = simulations[symbolic].run(saved)
            costs[plan] = _cost(results[symbolic, saved], size)
        return costs

    def favor_stock(self, sizes: Sizes) -> None:
        """Make stock's plan the fastest, since its compiler has a free hand."""
        costs, entry = self.costs(sizes, OutputUse()), self.entries[self.stock]
        least = min(cost.seconds for cost in costs.values())
        lead = least - costs[self.stock].seconds - _FREE_HAND * self.call_seconds
        self.entries[self.stock] = entry._replace(size=ChunkSize(seconds=lead))

    def permitted(self) -> list[Plan]:
        """Return stock's plan, and those that activation_memory_budget allows too."""
        return [
            plan
            for plan, (symbolic, saved, _) in self.entries.items()
            if plan == self.stock
            or plan.is_binding
            and sum(symbolic.structure.sizes[b] for b in saved) <= self.saved_limit
        ]


def _cost(result: SimulationResult, size: ChunkSize) -> PlanCost:
    _, saved_bytes, seconds, _, _ = result.candidate
    forward, backward = result.peaks
    for op, workspace, rerun_seconds in size.loops:
        if op in result.forward:
            forward = max(forward, result.forward[op] + workspace)
        if op in result.backward:
            backward = max(backward, result.backward[op] + workspace)
            seconds += rerun_seconds
    return PlanCost(forward, backward, saved_bytes, seconds + size.seconds)
