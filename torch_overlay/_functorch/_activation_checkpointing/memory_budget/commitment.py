"""Turns a budget into a checked plan, the guards on its sizes, and a promise."""

from __future__ import annotations

import logging
import sys
from typing import NamedTuple, TYPE_CHECKING

import torch

from ..._aot_autograd import descriptors
from . import compiles
from .joint_graph import Caller
from .peak.menu import Menu, Offer, Sheet
from .peak.planner import Decision, Verdict
from .promise import Promise
from .report import messages
from .report.text import graph_name
from .shapes import ladder


if TYPE_CHECKING:
    from torch import fx

    from .options import Allowance, Options, PeakBudget
    from .shapes.bounds import Shapes
    from .sizes import Formula, Sizes
    from .split.family import Family, Member


log = logging.getLogger(__name__)

# The number of calls is a guess, so a plan must not hold much to gain a little.
_DOUBT = 0.1
# With any of these inputs, arguments are not where their descriptions say.
_REARRANGED = (
    *(descriptors.ParamAOTInput, descriptors.BufferAOTInput),
    *(descriptors.SyntheticBaseAOTInput, descriptors.ViewBaseAOTInput),
)


class Commitment(NamedTuple):
    member: Member
    verdict: Verdict
    promise: Promise
    sizes: Sizes

    def announce(self) -> None:
        self.promise.announce()
        if self.promise.overrun:
            self.promise.tell("overrun", self.promise.overrun)

    def verify(self, moments: list[Formula]) -> None:
        """Call if the code that was compiled is not the code that was checked."""
        promise = self.promise
        peak = max(map(self.sizes.value, moments))
        log.debug("Checked %d, compiled %d", self.verdict.peak, peak)
        if peak > promise.limit >= self.verdict.peak:
            message = messages.differs(
                promise.setting, promise.graph, promise.limit, peak
            )
            promise.add_remark(message)


def commit(
    family: Family, budget: PeakBudget, shapes: Shapes, options: Options
) -> Commitment:
    if options.allowance and options.allowance.caller:
        return _commit_to_step(family, budget, shapes, options, options.allowance)
    limits, sizes = family.whole.limits(budget), shapes.sizes
    # A share picks a plan, which then serves all sizes.
    is_limited = bool(sizes.values) and not budget.is_share
    positions = _positions(family.whole.model.joint.graph, sizes) if is_limited else {}
    if is_limited:
        earlier = compiles.earlier()
        member, decision, has_next = ladder.climb(
            family, limits, earlier, shapes.may_guard
        )
    else:
        (member, decision), has_next = family.decide(limits), False
    planner, verdict, moments = (
        member.planner,
        decision.verdict,
        [decision.verdict.peak],
    )
    scalable, saved = planner.model.scalable, verdict.plan.saved
    held, left = (
        scalable.bytes_of(b) for b in (saved, saved | scalable.simulation.outputs)
    )
    if is_limited:
        moments = planner.moments(verdict)
    if is_limited and shapes.may_guard:
        # Sizes that the promise cannot see have to be guarded, even on the top rung.
        if has_next or (decision.fits and positions.keys() != sizes.values.keys()):
            ladder.guard_within(shapes, moments, limits.peak)
        if verdict.is_binding and options.memory_budget == 1:
            ladder.guard_beyond(shapes, family.whole.default_floor(), limits.peak)

    overrun = None
    if not decision.fits:
        overrun = messages.nothing_fits(budget.text, limits.peak, planner, verdict)
    promise = Promise(
        setting=budget.text,
        graph=graph_name(),
        limit=limits.peak,
        moments=moments,
        held=held,
        planned=sizes.values,
        positions=positions,
        remarks=[*messages.remarks(budget.text, planner, decision, shapes, options)],
        overrun=overrun,
        is_limited=is_limited,
        is_binding=verdict.is_binding,
        left=left,
        together=None if budget.is_share else int(budget.amount),
        gradients=member.gradients,
    )
    return Commitment(member, verdict, promise, sizes)


def _commit_to_step(
    family: Family,
    budget: PeakBudget,
    shapes: Shapes,
    options: Options,
    allowance: Allowance,
) -> Commitment:
    """The step is measured as a whole, so the graph only says what else it could do."""
    if allowance.calls:
        member, decision = _start_cautiously(family, allowance)
    else:
        member, decision = family.decide(family.whole.limits(budget), allowance.widths)
        if not decision.meets_held or not decision.fits:
            # Other graphs count on it, and the lowest peak may hold a great deal.
            peak, calls = allowance.first
            first = allowance._replace(peak=peak, calls=calls)
            member, decision = _start_cautiously(family, first)
    planner, verdict, whole = member.planner, decision.verdict, family.whole
    check, cost = verdict.check, verdict.plan.cost + member.overhead
    menu = Menu(
        sheets=[way.sheet for way in family.ways()] if allowance.calls else [],
        default=Sheet(whole.model.scalable, [whole.default_plan.saved]),
        chosen=Sheet(planner.model.scalable, [verdict.plan.saved], member.overhead),
        work=sum(price.cost for price in whole.model.prices.values()),
        checked=check and Offer(check.forward, check.backward, check.held, cost),
        spares_gradients=family.spares_gradients,
        is_estimate=bool(whole.model.backend.scratch.unmeasured),
    )
    promise = Promise(
        setting=budget.text,
        graph=graph_name(),
        limit=sys.maxsize,
        planned=shapes.sizes.values,
        remarks=[*messages.remarks(budget.text, planner, decision, shapes, options)],
        is_binding=verdict.is_binding,
        gradients=member.gradients,
        menu=menu,
    )
    return Commitment(member, verdict, promise, shapes.sizes)


def _start_cautiously(family: Family, allowance: Allowance) -> tuple[Member, Decision]:
    """A check would change nothing, since there is no lower plan to turn to.

    The script may keep the outputs through the backward pass or let go of them, which
    moves the peak. The lowest plan is the one that is lowest over both.
    """
    sizes, candidates = family.whole.model.sizes, []
    others = allowance.calls - 1 + _DOUBT
    for way in family.ways():
        scalable = way.sheet.scalable
        keeps = scalable.at(sizes)
        lets_go = scalable.at(sizes, Caller(tuple(range(len(scalable.outputs)))))
        for saved in way.sheet.plans:
            plan = keeps.run(saved).plan
            height = plan.peak + others * plan.held
            mean = height - (plan.peak - lets_go.run(saved).plan.peak) / 2
            candidates.append((mean, height, way, plan))
    lowest = min(mean for mean, *_ in candidates)
    _, _, way, plan = min(
        (c for c in candidates if c[0] == lowest or c[1] <= allowance.peak),
        key=lambda c: (c[2].sheet.overhead, c[0], c[3].cost),
    )
    member = family.member(way)
    plan = member.planner.model.simulation.run(plan.saved).plan
    return member, Decision(Verdict(plan, plan.peak, True, None), fits=True)


def _positions(graph: fx.Graph, sizes: Sizes) -> dict[Formula, int]:
    """Find the sizes among the compiled function's arguments."""
    inputs = [
        (n.meta.get("desc"), n.meta.get("val"))
        for n in graph.find_nodes(op="placeholder")
    ]
    if any(isinstance(desc, _REARRANGED) for desc, _ in inputs):
        return {}
    return {
        value.node.expr: desc.idx
        for desc, value in inputs
        if isinstance(desc, descriptors.PlainAOTInput)
        and isinstance(value, torch.SymInt)
        and value.node.expr in sizes.values
    }
