"""Builds the table of a graph's plans, and picks the one that a request asks for.

It reads no config, gives no warning and leaves the graph as it is. It searches and
checks only as far as a request needs.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from typing import NamedTuple, TYPE_CHECKING

from .... import partitioners
from ..chunking.stages import CannotChunk
from ..costs.workspace import WorkspaceEstimator
from ..plan.plan import Plan, PlanCost
from ..plan.search import find_frontier
from ..plan.select import Doubt, fastest, lowest_for_calls, NEARLY_EQUAL, select
from ..plan.table import ChunkSize, PlanTable
from ..rules.known_ops import is_collective
from ..strict import may_fail
from .seeds import stock_plans
from .trial import trial_partition
from .variants import GraphVariants, LEAST_ROWS


if TYPE_CHECKING:
    from torch import fx

    from ..backends.eager import EagerBackend, Partition
    from ..costs.op_costs import Estimator
    from ..plan.plan import CheckResult, Chunking
    from ..plan.request import Lowest
    from ..rules.recompute import RecomputeRules


log = logging.getLogger(__name__)

# A backward pass takes about twice as long as the forward.
_FORWARDS_IN_A_CALL = 3
# Each takes a search. A head, then the MLPs; or three stages of a vision model.
_MAX_WIDTHS = 3
# The simulation is mostly within 5% of a backend's own figure. If it puts stock's
# plan further than this over the budget, that is not worth a check.
_LIKELY_ERROR = 1.1
# Another check is worth it for this share of a call's time.
_WORTH_A_CHECK = 0.01


class PlannerOptions(NamedTuple):
    """The settings of PyTorch's config that the planner goes by."""

    # activation_memory_budget, or the region's own.
    memory_budget: float = 1
    estimator: Estimator | None = None
    may_chunk: bool = False
    ban_reductions: bool = True
    # Whether the search also starts from plans of activation_memory_budget, so as to
    # be at least as good. Their solver takes real memory.
    matches_stock_budgets: bool = False


class Planner:
    """Plans one graph. stock is what activation_memory_budget alone would save."""

    def __init__(
        self,
        rules: RecomputeRules,
        backend: EagerBackend,
        stock: list[fx.Node],
        options: PlannerOptions,
    ) -> None:
        self.backend, self.options, self._joint = backend, options, rules.joint
        self.variants = GraphVariants(rules, backend, options.estimator)
        self.stock, self._stock_nodes = self._unbound(stock), stock
        # The plan of no budget of either kind.
        self.default = self._unbound(rules.joint.default_plan)
        inputs = sum(map(rules.joint.size_of, rules.node_info.inputs))
        # The bytes that activation_memory_budget=1 stands for.
        self._saved_range = sum(map(rules.joint.size_of, rules.joint.default_plan))
        self._saved_range -= inputs
        self.checks: dict[Plan, CheckResult] = {}
        # Why the backend could not check a plan, if it could not.
        self.check_failure = ""

    @functools.cached_property
    def table(self) -> PlanTable:
        """The plans so far. Until estimates is read, only those that need no search."""
        original = self.variants.original
        seconds = sum(cost.seconds for cost in original.model.costs.values())
        table = PlanTable(self.stock, _FORWARDS_IN_A_CALL * seconds, self.backend.error)
        for plan in (self.stock, self.default):
            table.add(plan, original.model.symbolic, original.buffers(plan))
        return table

    @functools.cached_property
    def estimates(self) -> dict[Plan, PlanCost]:
        """Search every variant, and return the simulated cost of all plans."""
        chunking: Chunking = ()
        lowest_peak = self._search(chunking, [ChunkSize()])
        # Ranks that chunked differently would not issue the same collectives.
        nodes = self._joint.graph.nodes
        if self.options.may_chunk and not any(is_collective(n.target) for n in nodes):
            with may_fail(lambda why: log.warning("Could not chunk a graph: %s", why)):
                self._search_chunked(lowest_peak)
        if self.options.memory_budget == 1:
            self.table.favor_stock(self.backend.sizes)
        self.table.saved_limit = self.saved_limit
        self.table.is_estimate = bool(self.backend.workspace.unmeasured)
        return self.table.costs(self.backend.sizes, self.backend.output_use)

    @property
    def saved_limit(self) -> float:
        """The bytes that activation_memory_budget allows to be saved."""
        share, total = self.options.memory_budget, self._saved_range
        return share * total if share < 1 and total > 0 else math.inf

    def estimate(self, plan: Plan) -> PlanCost:
        return self.table.cost(plan, self.backend.sizes, self.backend.output_use)

    def fastest_within(self, peak: float, saved_bytes: float) -> Plan | None:
        """Return the fastest plan whose checked peak fits, if there is one."""
        checked, stock = {}, self.estimate(self.stock)
        # A budget that is not needed changes nothing, and takes no search.
        if stock.peak <= _LIKELY_ERROR * peak and stock.saved_bytes <= saved_bytes:
            if self.options.memory_budget == 1:
                checked[self.stock] = self.check(self.stock, enough=peak)
                if checked[self.stock].peak <= peak:
                    return self.stock
        estimates = {
            plan: cost
            for plan, cost in self.estimates.items()
            if plan.is_binding
            or (plan == self.stock and cost.saved_bytes <= saved_bytes)
        }
        limit = min(saved_bytes, self.saved_limit)
        doubt = Doubt(self.backend.error, _WORTH_A_CHECK * self.table.call_seconds)
        return select(
            estimates,
            checked,
            lambda costs: fastest(costs, peak, limit),
            self.check,
            doubt,
        )

    def lowest(self, enough: float = -1) -> Plan:
        """Return the plan with the lowest checked peak, or any that is enough.

        It does not depend on a budget, so its peak can be given back as one.
        """
        costs = {plan: cost for plan, cost in self.estimates.items() if plan.is_binding}
        by_peak = sorted(
            costs, key=lambda plan: (costs[plan].peak, costs[plan].seconds)
        )
        level = NEARLY_EQUAL * costs[by_peak[0]].peak
        each_lowest = {p.chunking: p for p in by_peak[::-1] if costs[p].peak <= level}
        plans = [min(each_lowest.values(), key=lambda plan: costs[plan].seconds)]
        expected, peak = costs[plans[0]].peak, self.check(plans[0]).peak
        if peak > max(enough, NEARLY_EQUAL * expected):
            # The simulation missed something, which a faster plan may be spared.
            plans[:0] = filter(None, [fastest(costs, (expected + peak) // 2, math.inf)])
        if peak > enough and self.estimate(self.stock).peak < NEARLY_EQUAL * peak:
            plans.insert(0, self.stock)
        return min(plans, key=lambda plan: self.check(plan).peak)

    def if_stock_is_small(self, goal: Lowest) -> Planner | None:
        """Return a planner that runs no kernel, if it finds that stock's plan fits."""
        saved = [n for n in self._stock_nodes if n.op != "placeholder"]
        least = self.backend.sizes.nbytes([n.meta.get("val") for n in saved]) // 2
        if not goal.allows_stock(PlanCost(least, least, least, 0)):
            return None
        backend = dataclasses.replace(self.backend, workspace=WorkspaceEstimator(False))
        rough = type(self)(
            self.variants.original.rules, backend, self._stock_nodes, self.options
        )
        return rough if goal.allows_stock(rough.estimate(rough.stock)) else None

    def first_plan(self, goal: Lowest) -> Plan:
        """It is not checked, since there would be no lower plan to turn to."""
        goal = goal._replace(may_use_stock=False)
        return lowest_for_calls(self.table, self.backend.sizes, goal, self.estimates)

    def has_plan(self, plan: Plan) -> bool:
        """Whether a plan from an earlier compile is for this very graph."""
        try:
            return self.variants.get(plan.chunking).fingerprint == plan.fingerprint
        except CannotChunk:
            return False

    def check(self, plan: Plan, enough: float = math.inf) -> PlanCost:
        """Return what the plan's code takes. A peak above enough may be too low."""
        result = self.checks.get(plan)
        if result is None and not self.check_failure:
            with may_fail(functools.partial(setattr, self, "check_failure")):
                result = self.backend.check(plan, self.partition(plan), enough)
        result = result or self.simulated(plan)
        estimate = self.estimate(plan) if plan in self.table.entries else None
        cost = result.cost(self.backend.sizes, estimate.seconds if estimate else 0)
        if cost.peak <= enough:
            self.checks[plan] = result
        log.debug("Simulated %s, checked %s", estimate, cost)
        return cost

    def simulated(self, plan: Plan) -> CheckResult:
        """Stand in for a check, with the plan's own size of chunk."""
        variant = self.variants.get(plan.chunking)
        use = self.backend.output_use
        return variant.model.symbolic.formulas(variant.buffers(plan), use)

    def saved_values(self, plan: Plan) -> list[fx.Node]:
        """Return what to save. This may add copies of inputs to the plan's graph."""
        variant = self.variants.get(plan.chunking)
        saved = variant.saved_values(plan)
        if plan.is_binding:
            return variant.rules.copy_changing(saved)
        return variant.rules.obey(saved, self.options.memory_budget)

    def partition(self, plan: Plan) -> Partition:
        joint = self.variants.get(plan.chunking).joint
        saved = functools.partial(self.saved_values, plan)
        return lambda: trial_partition(joint, self.backend.num_fwd_outputs, saved)

    def _unbound(self, saved: list[fx.Node]) -> Plan:
        names = frozenset(node.name for node in saved)
        return Plan(names, (), self.variants.original.fingerprint, is_binding=False)

    def _search_chunked(self, lowest_peak: int) -> None:
        names: list[str] = []
        for _ in range(_MAX_WIDTHS):
            if not (more := self.variants.widest_regions(names, lowest_peak)):
                return
            names += more
            chunking = tuple((name, LEAST_ROWS) for name in names)
            try:
                sizes = self.variants.chunk_sizes(chunking)
            except CannotChunk as obstacle:
                log.debug("The regions stay whole: %s", obstacle)
                return
            lowest_peak = self._search(chunking, sizes)

    def _search(self, chunking: Chunking, sizes: list[ChunkSize]) -> int:
        """Add one variant's best plans to the table, and return its lowest peak."""
        variant, options = self.variants.get(chunking), self.options
        model, joint = variant.model, variant.joint
        if chunking:
            choose = partitioners.choose_saved_values_set
            saved = [choose(joint.graph, joint.node_info, options.memory_budget)]
        else:
            saved = [*map(variant.saved_values, (self.stock, self.default))]
        saved_range = self._saved_range * (
            options.matches_stock_budgets and not chunking
        )
        saved += stock_plans(model, saved_range, options.ban_reductions)
        frontier = find_frontier(model.simulation, map(model.buffers_of, saved))
        for candidate in frontier:
            plan = Plan(model.names_of(candidate.saved), (), variant.fingerprint)
            self.table.add(plan, model.symbolic, candidate.saved, sizes)
        if variant.chunked and variant.chunked.optional_gradients:
            self.table.has_optional_gradients = True
        return frontier[0].peak
