"""Turns a budget into a checked plan, the guards on its sizes, and a promise."""

from __future__ import annotations

import logging
from typing import NamedTuple, TYPE_CHECKING

import torch

from ..._aot_autograd import descriptors
from . import compiles
from .promise import Promise
from .report import messages
from .report.text import graph_name
from .shapes import ladder


if TYPE_CHECKING:
    from torch import fx

    from .options import Options, PeakBudget
    from .peak.planner import Planner, Verdict
    from .shapes.bounds import Shapes
    from .sizes import Formula, Sizes


log = logging.getLogger(__name__)

# With any of these inputs, arguments are not where their descriptions say.
_REARRANGED = (
    *(descriptors.ParamAOTInput, descriptors.BufferAOTInput),
    *(descriptors.SyntheticBaseAOTInput, descriptors.ViewBaseAOTInput),
)


class Commitment(NamedTuple):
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
    planner: Planner, budget: PeakBudget, shapes: Shapes, options: Options
) -> Commitment:
    limits, sizes = planner.limits(budget), shapes.sizes
    # A share picks a plan, which then serves all sizes.
    is_limited = bool(sizes.values) and not budget.is_share
    positions = _positions(planner.model.joint.graph, sizes) if is_limited else {}
    if is_limited:
        earlier = compiles.earlier()
        decision, has_next = ladder.climb(planner, limits, earlier, shapes.may_guard)
    else:
        decision, has_next = planner.decide(limits), False
    verdict, moments = decision.verdict, [decision.verdict.peak]
    held: Formula = verdict.plan.held
    if is_limited:
        moments, held = planner.moments(verdict), planner.model.held(verdict.plan)
    if is_limited and shapes.may_guard:
        # Sizes that the promise cannot see have to be guarded, even on the top rung.
        if has_next or (decision.fits and positions.keys() != sizes.values.keys()):
            ladder.guard_within(shapes, moments, limits.peak)
        if verdict.is_binding and options.memory_budget == 1:
            ladder.guard_beyond(shapes, planner.default_floor(), limits.peak)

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
    )
    return Commitment(verdict, promise, sizes)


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
