"""Gives each call of a compiled graph its plan, under the budget of a whole run.

Every graph starts on a low plan, its base plan. Once a typical step has been measured,
what is left is shared out among the graphs.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from typing import Any, TYPE_CHECKING

import torch

from ..context import is_in_backward, saved_tensors_hooks
from ..graph.sizes import format_bytes
from .first_request import FirstRequest
from .sharing import BudgetSharing
from .state import Stage
from .timeline import Ran
from .tracker import CallObserver


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx

    from ..plan.request import PlanRequest
    from .graph import CompiledGraph, CompiledPlan
    from .limit import Limit
    from .state import RunState
    from .tracker import GraphCall


log = logging.getLogger(__name__)

# After so many rounds of compiling, graphs make do with the plans that they have.
_MAX_ROUNDS = 5


class GraphPlanner(CallObserver):
    """Gives each call of a compiled graph its plan.

    before_unit is called before each call that will have a backward pass.
    """

    def __init__(self, run: RunState, before_unit: Callable[[], None]) -> None:
        self._run, self._before_unit = run, before_unit
        self.sharing = BudgetSharing(run.timeline)
        # The graphs that have been called, and how the first request of each was made.
        self.graphs: dict[CompiledGraph, None] = {}
        self.first_requests: dict[CompiledGraph, FirstRequest] = {}
        # Whether the base plans leave too little room to try any others.
        self.only_just_fits = False
        # Whether a graph's base plan is yet to be replaced by a lower one.
        self.waits_for_a_plan = False
        # How far a batch may grow under the present plans.
        self.reach = 1.0
        self._rounds = 0
        self._tuned: set[object] = set()
        # The varying bytes of the largest call of each graph that has no backward pass.
        self._largest: dict[CompiledGraph, int] = {}
        run.fallbacks.append(self._drop_assignments)
        if run.offloader is not None:
            run.offloader.may_move = self._may_offload

    def add(
        self, graph: CompiledGraph, module: fx.GraphModule, inputs: list[torch.Tensor]
    ) -> PlanRequest | None:
        """Follow a graph that is about to be compiled, and return its first request."""
        run = self._run
        graph.observers += filter(None, [run.recorder, self, run.offloader])
        graph.before_call = functools.partial(run.safely, self._before_call)
        graph.around_compile = self._compiling
        if graph.is_shared:
            graph.choose_plan = self.choose_plan
        # It may be an evaluation pass, which must fit too.
        run.safely(run.measure_again)
        if run.limit is None:
            return None
        away = run.offloader.activation_bytes if run.offloader else 0
        first = FirstRequest.of(module, inputs, run.recorder, away)
        self.first_requests[graph] = first
        return first.at(run.limit.reserved, run.limit.setting)

    def choose_plan(self, graph: CompiledGraph) -> CompiledPlan:
        if not graph.has_backward:
            return graph.safe_plan([graph.base])
        if is_in_backward() or (graph.is_under_hooks and graph.depth):
            return graph.latest
        if graph.assignment and not self.keeps_base_plans:
            if graph.assignment.plan not in graph.faster_plans:
                self._run.safely(self.sharing.compile, graph, graph.table)
            if graph.assignment and graph.depth in graph.assignment.depths:
                faster = graph.faster_plans[graph.assignment.plan]
                if faster.is_valid(graph.values):
                    return faster
        base = graph.base
        compiled = graph.safe_plan([base])
        if compiled is not base and graph.base is not base:
            self._run.observe()
        return compiled

    def run_forward(
        self, call: GraphCall, forward: Callable[..., Any], *args: Any
    ) -> Any:
        self._run.steps.calls.append(call)
        return forward(*args)

    @property
    def keeps_base_plans(self) -> bool:
        return self._run.stage is Stage.OBSERVE or self.waits_for_a_plan

    @property
    def has_faster_plans(self) -> bool:
        is_assigned = not self.keeps_base_plans and bool(self._assignments())
        return is_assigned or any(graph.has_stock_plan for graph in self.graphs)

    def give_up_stock_plans(self) -> None:
        for graph in self.graphs:
            graph.give_up_stock_plan()

    def plan(self, limit: Limit, taken: int) -> bool:
        """Return whether any graph has a new plan, which is then to be measured.

        taken is what uncompiled code has been given of the room that a step left.
        """
        run, before = self._run, self._assignments()
        snapshot, offloader = run.recorder.snapshot, run.offloader
        margin = limit.margin(snapshot)
        base_peak = self.sharing.predict(snapshot, with_assignments=False).peak
        too_high = base_peak > limit.allocated - run.penalty
        too_high |= bool(offloader and offloader.moved)
        if too_high and any(graph.has_stock_plan for graph in run.timeline.latest):
            self.give_up_stock_plans()
            return True
        fits = run.monitor.needed <= limit.hard
        self.only_just_fits = (
            margin > 0 and fits and base_peak + margin > limit.allocated
        )
        if self.only_just_fits or (offloader and offloader.has_moved_activations):
            # Any other plan would fragment memory differently, or have more offloaded.
            self._drop_assignments()
            return False
        may_compile = self._rounds < _MAX_ROUNDS and _may_recompile()
        self.sharing.assign(snapshot, limit.allocated, run.unused + taken, may_compile)
        self.reach = self.sharing.set_reach(snapshot, limit.allocated - margin - taken)
        new = [
            graph.name
            for graph in self.graphs
            if graph.assignment and graph.assignment.plan not in graph.faster_plans
        ]
        if new:
            self._rounds += 1
            log.warning(
                "%s is %s, and a step has been measured at %s. "
                "Compiling again, to %s: %s.",
                limit.setting,
                format_bytes(limit.reserved),
                format_bytes(run.monitor.needed),
                "take less memory"
                if base_peak > limit.allocated
                else "be as fast as that allows",
                ", ".join(dict.fromkeys(new)),
            )
        return self._assignments() != before

    def _may_offload(self) -> bool:
        """CUDA graphs need their tensors to stay where they are."""
        is_lowest = self.keeps_base_plans or not self._assignments()
        return is_lowest and not any(graph.has_cuda_graphs for graph in self.graphs)

    def _before_call(self, graph: CompiledGraph) -> None:
        if is_in_backward():
            return
        if not graph.has_backward:
            self._before_inference(graph)
            return
        self.graphs[graph] = None
        graph.is_under_hooks |= saved_tensors_hooks() is not None
        self._before_unit()
        if graph.has_convolutions and torch.backends.cudnn.benchmark:
            # cuDNN tries its algorithms on each new shape.
            self._run.is_warming_up |= (graph, graph.values) not in self._tuned
            self._tuned.add((graph, graph.values))
        if not self._run.timeline.covers(graph):
            self._run.observe()

    def _before_inference(self, graph: CompiledGraph) -> None:
        """Such a call is measured as eager code is."""
        if (size := graph.varying_bytes(graph.values)) > self._largest.get(graph, 0):
            self._largest[graph] = size
            self._run.measure_again()
        if not self._run.tracker.alive:
            self._run.recorder.flush()

    @contextlib.contextmanager
    def _compiling(self, is_first: bool) -> Iterator[None]:
        run = self._run
        if is_in_backward():
            yield
            return
        run.safely(run.measure_again)
        run.is_warming_up = True
        run.recorder.mark(Ran.EAGER)
        try:
            yield
        finally:
            run.recorder.has_news |= is_first
            if run.offloader is not None:
                run.offloader.has_garbage = True
            run.device.release_cache()
            run.recorder.mark(Ran.COMPILER)

    def _assignments(self) -> list[object]:
        return [(a.plan, a.depths) for graph in self.graphs if (a := graph.assignment)]

    def _drop_assignments(self) -> None:
        for graph in self.graphs:
            graph.assignment = None


def _may_recompile() -> bool:
    from torch._dynamo import config, eval_frame

    return eval_frame._stance.stance == "default" and not config.error_on_recompile
