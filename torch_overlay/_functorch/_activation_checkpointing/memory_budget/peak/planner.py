"""Puts the model, the seeds and the search together for one graph."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from ..costs.flops import flops
from .frontier import Choice, choose, find_frontier, Limits
from .model import GraphModel
from .seeds import stock_plans


if TYPE_CHECKING:
    from torch import fx

    from ..backends.eager import Eager
    from ..options import Options, Partitioner, PeakBudget
    from ..rules.recompute import RecomputeRules
    from .simulation import Plan


class Planner:
    """Changes nothing, and searches only on demand.

    stock is what activation_memory_budget alone would save.
    """

    def __init__(
        self,
        rules: RecomputeRules,
        num_fwd_outputs: int,
        stock: list[fx.Node],
        backend: Eager,
        options: Options,
        partitioner: Partitioner,
    ) -> None:
        self._options, self._partitioner = options, partitioner
        joint = rules.joint
        self.model = GraphModel(rules, num_fwd_outputs, backend, self._cost)
        default = stock
        if options.memory_budget != 1:
            default = partitioner.choose(joint.graph, joint.node_info, 1)
        inputs = sum(map(joint.size_of, joint.node_info.inputs))
        self._budget_range = sum(map(joint.size_of, default)) - inputs
        self._seeds = [stock, default]
        self.default = self.model.plan_of(default)
        (self.stock,) = self._with_headroom([self.model.plan_of(stock)])

    @functools.cached_property
    def frontier(self) -> list[Plan]:
        model, bans = self.model, self._options.ban_reductions
        more = stock_plans(model, self._partitioner, self._budget_range, bans)
        seeds = map(model.buffers_of, [*self._seeds, *more])
        return self._with_headroom(find_frontier(model.simulation, seeds))

    def limits(self, budget: PeakBudget) -> Limits:
        share, total = self._options.memory_budget, self._budget_range
        held = share * total if share < 1 and total > 0 else math.inf
        return Limits(budget.in_bytes(self.default.peak), held)

    def keeps_default(self, limits: Limits) -> bool:
        return self._options.memory_budget == 1 and self.stock.peak <= limits.peak

    def choose(self, limits: Limits) -> Choice:
        if self.keeps_default(limits):
            return Choice(self.stock, fits=True, meets_held=True)
        return choose(self.frontier, limits, favorite=self.stock)

    def _with_headroom(self, plans: list[Plan]) -> list[Plan]:
        model = self.model
        return model.backend.with_headroom(plans, model.simulation, self.default)

    def _cost(self, node: fx.Node) -> float:
        count = flops(node)
        if count and self._options.uses_estimator:
            return self._partitioner.estimate_runtime(node)
        return count
