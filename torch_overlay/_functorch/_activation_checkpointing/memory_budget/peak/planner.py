"""Proposes plans by simulation, and has the backend check them."""

from __future__ import annotations

import functools
import logging
import math
from fractions import Fraction
from typing import NamedTuple, TYPE_CHECKING

from ..strict import is_strict
from .frontier import choose, find_frontier, Limits
from .search import staircase
from .seeds import stock_plans


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch import fx

    from ..backends.eager import Check
    from ..options import Options, Partitioner, PeakBudget
    from ..sizes import Formula, Sizes
    from .model import GraphModel
    from .simulation import Buffers, Plan
    from .splitting import Splitter


log = logging.getLogger(__name__)

# A check takes about a fifth of a cold compile, so they are rationed. The first
# mostly fits, and the next knows by how much the simulation was off.
_MAX_CHECKS = 3
# The simulation is mostly within 5% of a backend's own figure. If it puts the default
# plan further than this over the budget, that is not worth a check.
_LIKELY_ERROR = 1.1
# It has not been seen further than this below the backend's figure, bar the copies
# that Inductor makes of a CNN's weights, which do not grow with the batch.
_WORST_ERROR = 1.5
# A check is not worth it for less than this factor in the peak.
_WORTH_A_CHECK = 1.03
# Rows of the trade-off where each takes a check: enough to see the curve's shape.
_ROWS_CHECKED = 8


class Verdict(NamedTuple):
    """A plan, with the peak that it will really have."""

    plan: Plan
    peak: int
    # If not, it is what happens with no peak budget, and is compiled as such.
    is_binding: bool
    check: Check | None


class Decision(NamedTuple):
    verdict: Verdict
    # If not, verdict has the lowest peak found.
    fits: bool
    meets_held: bool = True


class Planner:
    """Leaves the graph as it is, and searches and checks only on demand.

    stock is what activation_memory_budget alone would save. A graph that has been
    rewritten has no default plan, and may come with the plans that are best for it.
    """

    def __init__(
        self,
        model: GraphModel,
        splitter: Splitter,
        stock: list[fx.Node],
        options: Options,
        partitioner: Partitioner,
        is_rewritten: bool = False,
        known: Iterable[Buffers] = (),
    ) -> None:
        self.is_rewritten, self._known = is_rewritten, list(known)
        self.model, self.splitter = model, splitter
        self._options, self._partitioner = options, partitioner
        joint = model.joint
        self._stock = self._default = stock
        if options.memory_budget != 1 and not is_rewritten:
            self._default = joint.default_plan
        inputs = sum(map(joint.size_of, joint.node_info.inputs))
        self._budget_range = sum(map(joint.size_of, self._default)) - inputs
        self._checked_default: Verdict | None = None
        self._default_exceeds = -1
        self._verdicts: dict[Plan, Verdict] = {}
        # Why the backend could not check a plan, if it could not.
        self.check_failure: Exception | None = None

    @functools.cached_property
    def frontier(self) -> list[Plan]:
        if self._known:
            return [self.model.simulation.run(saved).plan for saved in self._known]
        return find_frontier(self.model.simulation, self._seeds)

    def frontier_at(self, sizes: Sizes) -> list[Plan]:
        return find_frontier(self.model.resized(sizes), self._seeds)

    @functools.cached_property
    def _seeds(self) -> list[Buffers]:
        model, bans = self.model, self._options.ban_reductions
        # Stock budgets are there to be matched, and their solver takes real memory.
        is_rival = self._options.allowance is None and not self.is_rewritten
        budget_range = self._budget_range * is_rival
        more = stock_plans(model, self._partitioner, budget_range, bans)
        return [*map(model.buffers_of, [self._stock, self._default, *more])]

    @property
    def default(self) -> Verdict:
        self._checked_default = self._checked_default or self._check_default(math.inf)
        return self._checked_default

    @functools.cached_property
    def stock(self) -> Verdict:
        """What happens with no peak budget."""
        if self._options.memory_budget == 1:
            return self.default
        return self._check(self.stock_plan, lambda: self._stock, False)

    def limits(self, budget: PeakBudget) -> Limits:
        share, total = self._options.memory_budget, self._budget_range
        held = share * total if share < 1 and total > 0 else math.inf
        if allowance := self._options.allowance:
            return Limits(allowance.peak, min(held, allowance.held), is_shared=True)
        needs_default = budget.is_share and budget.amount > 0
        return Limits(budget.in_bytes(self.default.peak if needs_default else 0), held)

    @property
    def default_plan(self) -> Plan:
        return self.model.plan_of(self._default)

    @property
    def stock_plan(self) -> Plan:
        return self.model.plan_of(self._stock)

    def default_if_within(self, limits: Limits, trust: float = 1) -> Verdict | None:
        """A budget that is not needed changes nothing. trust scales the simulation."""
        if self._options.memory_budget != 1 or self.is_rewritten:
            return None
        verdict, plan, limit = self._checked_default, self.default_plan, limits.peak
        is_near = trust * plan.peak <= _LIKELY_ERROR * limit
        is_near = is_near and plan.held <= min(limit, limits.held)
        if verdict is None and is_near and limit > self._default_exceeds:
            verdict, self._default_exceeds = self._check_default(enough=limit), limit
        if verdict is None or verdict.peak > limit:
            return None
        self._checked_default = verdict
        is_too_much = verdict.check and verdict.check.held > limits.held
        return None if is_too_much else verdict

    def default_floor(self) -> list[Formula]:
        """Return moments that are within a limit only where the default plan is too."""
        moments = self.model.moments(self.default_plan)
        return [moment * Fraction(_WORST_ERROR) for moment in moments]

    def decide(self, limits: Limits) -> Decision:
        if default := self.default_if_within(limits):
            return Decision(default, fits=True)
        stock = self.stock_plan
        allowed = int(limits.peak * self.model.backend.first_aim)
        best: Decision | None = None
        for attempt in range(_MAX_CHECKS):
            choice = choose(self.frontier, limits._replace(peak=allowed), stock)
            if best and choice.plan.cost >= best.verdict.plan.cost:
                break
            verdict = self.verdict(choice.plan)
            error, excess = verdict.peak - choice.plan.peak, verdict.peak - limits.peak
            trust = verdict.peak / max(choice.plan.peak, 1)
            if trust < 1 and (default := self.default_if_within(limits, trust)):
                return Decision(default, fits=True)
            if excess <= 0:
                meets_held = choice.plan == stock or choice.plan.held <= limits.held
                best = Decision(verdict, True, meets_held)
                if attempt or trust * _WORTH_A_CHECK > 1:
                    break
                allowed -= error
            elif best or not choice.fits:
                break
            else:
                # The next plan is likely to be off by as much, or by more if this was.
                allowed = (
                    choice.plan.peak - max(excess, limits.peak // 100) * 2**attempt
                )
        if best:
            return best
        lowest = self.lowest(enough=limits.peak)
        return Decision(
            lowest, lowest.peak <= limits.peak, lowest.plan.held <= limits.held
        )

    def lowest(self, enough: int = -1) -> Verdict:
        """Stop at a peak that is enough. Otherwise the result is always the same."""
        stock = self.stock_plan
        best = self.verdict(choose(self.frontier, Limits(-1), stock).plan)
        if best.peak > max(enough, best.plan.peak * _WORTH_A_CHECK):
            # The simulation missed something, which a cheaper plan may be spared.
            between = Limits((best.plan.peak + best.peak) // 2)
            other = self.verdict(choose(self.frontier, between, stock).plan)
            best = min(other, best, key=lambda verdict: verdict.peak)
        if (
            best.peak > enough
            and best.check
            and not self.is_rewritten
            and stock.peak < best.peak * _WORTH_A_CHECK
        ):
            best = min(self.stock, best, key=lambda verdict: verdict.peak)
        return best

    def tradeoff(self) -> list[Verdict]:
        """Return, by rising peak, plans that recompute ever fewer FLOPs."""
        plans = [p for p in staircase(self.frontier) if p.peak < self.default.plan.peak]
        if self.default.check and plans:
            low, span = plans[0].peak, self.default.plan.peak - plans[0].peak
            levels = [
                low + k * span // (_ROWS_CHECKED - 1) for k in range(_ROWS_CHECKED - 1)
            ]
            plans = [choose(plans, Limits(level)).plan for level in levels]
        lowest = self.lowest()
        verdicts = [lowest, self.default, *map(self.verdict, plans)]
        rows, least = [], math.inf
        for verdict in sorted(verdicts, key=lambda verdict: verdict.peak):
            share = self.model.flops_share(verdict.plan)
            if share < least and verdict.peak >= lowest.peak:
                rows.append(verdict)
                least = share
        return rows

    def verdict(self, plan: Plan) -> Verdict:
        if plan not in self._verdicts:
            self._verdicts[plan] = self._check(
                plan, lambda: self.saved_values(plan), True
            )
        return self._verdicts[plan]

    def moments(self, verdict: Verdict) -> list[Formula]:
        check = verdict.check
        return self.model.moments(verdict.plan) if check is None else check.moments

    def saved_values(self, plan: Plan) -> list[fx.Node]:
        """The model saves a view's base, so the stock plan is kept as it was given."""
        is_stock = plan == self.stock_plan
        if is_stock and not self.splitter.rules.is_broken_by(self._stock):
            return self._stock
        return self.model.saved_values(plan)

    def _check_default(self, enough: float) -> Verdict:
        return self._check(self.default_plan, lambda: self._default, False, enough)

    def _check(
        self,
        plan: Plan,
        saved: Callable[[], list[fx.Node]],
        is_binding: bool,
        enough: float = math.inf,
    ) -> Verdict:
        check, peak = None, plan.peak
        if self.check_failure is None:
            try:
                check = self.model.backend.check(
                    lambda: self.splitter.split(saved(), is_binding),
                    is_binding,
                    enough,
                )
            except Exception as error:
                if is_strict():
                    raise
                log.debug("The backend could not check a plan", exc_info=True)
                self.check_failure = error
        if check is not None:
            peak = max(map(self.model.sizes.value, check.moments))
            log.debug("Cost %.4g: simulated %d, checked %d", plan.cost, plan.peak, peak)
        return Verdict(plan, peak, is_binding, check)
