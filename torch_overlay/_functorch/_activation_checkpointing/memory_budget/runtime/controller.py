"""Runs the budget for a whole run: decides when to measure a step and when to plan.

Every graph starts on a low plan. Once a typical step has been measured, what is left is
shared out, and the step is measured again under the faster plans. Whenever something
new comes, graphs go back to their base plans until it has been measured too.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from typing import Any, TYPE_CHECKING

import torch

from ..device.base import Meter
from ..graph.sizes import format_bytes
from ..heads import borrowed
from ..strict import may_fail
from .first_request import FirstRequest, fixed_bytes
from .judge import DRIFT, StepJudge
from .limit import Limit
from .memory_report import build_report, largest_eager_allocations
from .monitor import Monitor, NOTHING_IS_COMPILED
from .offloading import Offloader
from .recorder import StepRecorder
from .sharing import BudgetSharing
from .steps import StepCounter
from .timeline import Ran, Timeline
from .tracker import CallObserver, is_in_backward, saved_tensors_hooks


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx

    from ..device.base import Device
    from ..plan.request import PlanRequest
    from ..settings import Budget
    from .graph import CompiledGraph, CompiledPlan
    from .memory_report import MemoryReport
    from .recorder import MeasuredStep
    from .tracker import CallTracker, GraphCall


log = logging.getLogger(__name__)

# After so many rounds of compiling, graphs make do with the plans that they have.
_MAX_ROUNDS = 5
# After so many steps in a row that could not be measured, the user is told.
_MOST_UNMEASURED = 8
# Eager code's allocations are traced if they are this share of the peak.
_WORTH_TRACING = 0.1


class BudgetController(CallObserver):
    """One for the process. With no budget it only measures."""

    def __init__(
        self,
        budget: Budget | None,
        device: Device,
        tracker: CallTracker,
        host_limit: int = 0,
    ) -> None:
        self.device, self.tracker = device, tracker
        self.recorder, self.timeline = StepRecorder(device, tracker), Timeline()
        self.recorder.start()
        self.limit = budget and Limit(budget, device, self.recorder.snapshot.total)
        self.monitor = Monitor(self.limit, device)
        self.sharing, self.steps = BudgetSharing(self.timeline), StepCounter()
        self._judge = StepJudge(self)
        self.offloader: Offloader | None = None
        if self.limit is not None and device.host_bytes_per_second:
            self.offloader = Offloader(device, tracker, host_limit, self._offload_above)
            self.offloader.may_move = self._may_offload
            self.offloader.is_measuring = lambda: self.is_measuring
            self.offloader.eager_peak = self.recorder.eager_peak
        # The graphs that have been called, and how the first request of each was made.
        self.graphs: dict[CompiledGraph, None] = {}
        self.first_requests: dict[CompiledGraph, FirstRequest] = {}

        self.is_measuring = True
        # Whether something has changed that the faster plans do not allow for.
        self._is_cautious = True
        # Whether the base plans leave too little room to try any others.
        self._only_just_fits = False
        # Bytes that plans must leave unused, because earlier ones were too high.
        self.penalty = 0
        self._rounds = self._unmeasured = 0
        self._has_drifted = self._has_private_pools = False
        self._eager_allocations: list[tuple[str, int]] | None = None
        self._tuned: set[object] = set()
        self._reading_lines: set[str] = set()
        # The varying bytes of the largest call of each graph that has no backward pass.
        self._largest: dict[CompiledGraph, int] = {}
        # Describes what the budget has no say in.
        self.left_alone: Callable[[], tuple[str, ...]] = tuple

        # Of the present step. On an accelerator, one that compiles or tunes is not
        # like the others.
        self.is_warming_up = True

    def add(
        self, graph: CompiledGraph, module: fx.GraphModule, inputs: list[torch.Tensor]
    ) -> PlanRequest | None:
        """Follow a graph that is about to be compiled, and return its first request."""
        graph.observers += filter(None, [self.recorder, self, self.offloader])
        graph.before_call = functools.partial(self._safely, self._before_call)
        graph.around_compile = self._compiling
        if graph.is_shared:
            graph.choose_plan = self.choose_plan
        # It may be an evaluation pass, which must fit too.
        self._safely(self.measure_again)
        if self.limit is None:
            return None
        away = self.offloader.activation_bytes if self.offloader else 0
        first = FirstRequest.of(module, inputs, self.recorder, away)
        self.first_requests[graph] = first
        return first.at(self.limit.reserved, self.limit.setting)

    def choose_plan(self, graph: CompiledGraph) -> CompiledPlan:
        if not graph.has_backward:
            return graph.safe_plan([graph.base])
        if is_in_backward() or (graph.is_under_hooks and graph.depth):
            return graph.latest
        if graph.assignment and not self._is_cautious:
            if graph.assignment.plan not in graph.faster_plans:
                self._safely(self.sharing.compile, graph, graph.table)
            if graph.assignment and graph.depth in graph.assignment.depths:
                faster = graph.faster_plans[graph.assignment.plan]
                if faster.is_valid(graph.values):
                    return faster
        base = graph.base
        compiled = graph.safe_plan([base])
        if compiled is not base and graph.base is not base:
            self._be_cautious()
        return compiled

    def run_forward(
        self, call: GraphCall, forward: Callable[..., Any], *args: Any
    ) -> Any:
        self.steps.calls.append(call)
        return forward(*args)

    def before_backward(self, call: GraphCall, gradients: Any) -> None:
        borrowed.before_backward()

    def before_read(self, line: str, size: int) -> None:
        """The script is about to read a lazy output. Plans must allow for that."""
        self.monitor.read = line, size
        if line not in self._reading_lines:
            self._reading_lines.add(line)
            self._safely(self._be_cautious)

    @property
    def room(self) -> int:
        """What the budget leaves beside the weights and all that they will bring."""
        return (
            self.limit.reserved - fixed_bytes(self.recorder.snapshot)
            if self.limit
            else 0
        )

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if is_in_backward():
            self.steps.optimizes_in_backward = True
        else:
            self._safely(self._after_optimizer, optimizer)

    @property
    def has_faster_plans(self) -> bool:
        is_assigned = not self._is_cautious and bool(self._assignments())
        return is_assigned or any(graph.has_stock_plan for graph in self.graphs)

    def after_out_of_memory(self, excess: int) -> None:
        """Let a script that catches the error try again under the lowest plans."""
        if self.has_faster_plans:
            for graph in self.graphs:
                graph.give_up_stock_plan()
            self.retreat(excess)
        elif self.offloader is not None:
            self.offloader.reserve += excess

    def retreat(self, excess: int) -> None:
        """Go back to the base plans, and have the next ones take excess bytes less."""
        self.penalty += excess
        self._be_cautious()

    def report(self, with_assignments: bool = True) -> MemoryReport:
        prediction = self.sharing.predict(self.recorder.snapshot, with_assignments)
        return build_report(self, prediction, self._eager_allocations or [])

    def finish(self) -> None:
        """Judge the last step, since a run may end before its plans are final."""
        self._safely(self._judge.judge_last_step)
        self.close()
        self._say_if_idle()

    def close(self) -> None:
        self.recorder.stop()

    def _offload_above(self) -> int:
        limit = self.limit
        return limit.reserved - limit.margin(self.recorder.snapshot) if limit else 0

    def _may_offload(self) -> bool:
        """CUDA graphs need their tensors to stay where they are."""
        is_lowest = self._is_cautious or not self._assignments()
        return is_lowest and not any(graph.has_cuda_graphs for graph in self.graphs)

    def _say_if_idle(self) -> None:
        # A block that could not be compiled has had its own warning.
        if not self.graphs and not any("not compiled" in x for x in self.left_alone()):
            self.monitor.warn("idle", NOTHING_IS_COMPILED)

    def _before_call(self, graph: CompiledGraph) -> None:
        if is_in_backward():
            return
        if not graph.has_backward:
            self._before_inference(graph)
            return
        self.graphs[graph] = None
        graph.is_under_hooks |= saved_tensors_hooks() is not None
        if not self.tracker.alive:
            self._begin_batch()
        if graph.has_convolutions and torch.backends.cudnn.benchmark:
            # cuDNN tries its algorithms on each new shape.
            self.is_warming_up |= (graph, graph.values) not in self._tuned
            self._tuned.add((graph, graph.values))
        if not self.timeline.covers(graph):
            self._be_cautious()

    def _before_inference(self, graph: CompiledGraph) -> None:
        """Such a call is measured as eager code is."""
        if (size := graph.varying_bytes(graph.values)) > self._largest.get(graph, 0):
            self._largest[graph] = size
            self.measure_again()
        if not self.tracker.alive:
            self.recorder.flush()

    def _begin_batch(self) -> None:
        if self.steps.ends_before_a_batch(self.recorder.snapshot.has_optimizer):
            self._end_step()
        if self.recorder.meter.is_running:
            self.recorder.flush()
        elif self.is_measuring and not self.steps.batches:
            # The script has moved to another thread, or its own profiler has ended.
            self.recorder.start()
        self.steps.batches += 1

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self.steps.optimizers:
            self.recorder.has_news = True
            self._be_cautious()
        if self.steps.ends_with(optimizer):
            self._end_step()

    @contextlib.contextmanager
    def _compiling(self, is_first: bool) -> Iterator[None]:
        if is_in_backward():
            yield
            return
        self._safely(self.measure_again)
        self.is_warming_up = True
        self.recorder.mark(Ran.EAGER)
        try:
            yield
        finally:
            self.recorder.has_news |= is_first
            if self.offloader is not None:
                self.offloader.has_garbage = True
            self.device.release_cache()
            self.recorder.mark(Ran.COMPILER)

    def _be_cautious(self) -> None:
        self._is_cautious = True
        self.measure_again()

    def measure_again(self) -> None:
        if not self.is_measuring:
            self.is_measuring = True
            if not is_in_backward():
                self.recorder.start()

    def _end_step(self) -> None:
        self.steps.count += 1
        if self.offloader is not None:
            self.offloader.end_step()
        is_warm_up = self.is_warming_up and self.device.is_accelerator
        if type(self.recorder.meter) is Meter:
            self.monitor.say_it_may_be_exceeded(
                "this device's allocator keeps no statistics to measure a step by"
            )
        try:
            if not self.is_measuring:
                self._end_final_step(is_warm_up)
            elif (step := self.recorder.end_step()) is not None:
                self._unmeasured = 0
                self._end_measured_step(step, is_warm_up)
            elif (
                not torch.autograd._profiler_enabled() or self.recorder.meter.is_running
            ):
                self._unmeasured += 1
                if self._unmeasured == _MOST_UNMEASURED:
                    self.monitor.say_it_may_be_exceeded(
                        "a step in several threads cannot be measured on the CPU"
                    )
        finally:
            self.steps.begin_next()
            self.monitor.read = None
            self.is_warming_up = False

    def _end_final_step(self, is_warm_up: bool) -> None:
        meter = self.recorder.meter
        if trace := meter.read_trace():
            self._eager_allocations = largest_eager_allocations(trace)
        if is_warm_up:
            self._judge.judge_warm_up(meter.glance().high)
            self.device.release_cache()
            meter.glance()
        else:
            self._judge.judge(meter.glance())
        if self._only_just_fits:
            # Each step then starts as the one did that was seen to fit.
            self.device.release_cache()

    def _end_measured_step(self, step: MeasuredStep, is_warm_up: bool) -> None:
        has_state = step.before.optimizer_state == step.after.optimizer_state
        is_typical = self.steps.count > 1 and has_state
        if is_warm_up:
            if is_typical and not torch.backends.cudnn.benchmark:
                self.timeline.add_step(step.intervals, step.readings, step.after, True)
            self._judge.judge_warm_up(step.peak.high)
            return
        drifts = step.drift > DRIFT * step.peak.high and not self._has_drifted
        self._has_drifted = drifts and self.steps.count > 1
        if is_typical and not drifts:
            self._learn_from(step)
        elif not drifts:
            self.monitor.record(step.peak, self.steps.shows_need)

    def _learn_from(self, step: MeasuredStep) -> None:
        self.timeline.add_step(step.intervals, step.readings, step.after)
        if (
            self.limit is not None
            and self.steps.calls
            and not self.steps.ran_faster_plans
        ):
            # Free blocks that were reserved all along may yet be of use.
            used = max(self.monitor.measured, step.peak.high, step.reserved_before)
            self.limit.overhead = max(self.limit.overhead, step.peak.reserved - used)
        self._judge.judge(step.peak)
        self._say_if_idle()
        if self.limit is not None:
            self.limit.update()
            if not self._has_private_pools and self.device.has_private_pools():
                # That step recorded CUDA graphs. Replaying them reserves more.
                self._has_private_pools = True
                return
        has_changed = self._is_cautious and self.limit and self._plan(self.limit)
        self._is_cautious = any(
            graph.wants_lower_plan for graph in self.timeline.latest
        )
        if not has_changed:
            self.is_measuring = False
            self.recorder.stop()
            report = self.report()
            is_large = (report.rest or 0) > _WORTH_TRACING * (
                report.predicted_peak or 0
            )
            if is_large and self._eager_allocations is None:
                self.recorder.meter.start_trace()

    def _plan(self, limit: Limit) -> bool:
        """Return whether any graph has a new plan, which is then to be measured."""
        snapshot, before = self.recorder.snapshot, self._assignments()
        margin = limit.margin(snapshot)
        base_peak = self.sharing.predict(snapshot, with_assignments=False).peak
        too_high = base_peak > limit.allocated - self.penalty
        too_high |= bool(self.offloader and self.offloader.moved)
        if too_high and any(graph.has_stock_plan for graph in self.timeline.latest):
            for graph in self.graphs:
                graph.give_up_stock_plan()
            return True
        fits = self.monitor.needed <= limit.hard
        self._only_just_fits = (
            margin > 0 and fits and base_peak + margin > limit.allocated
        )
        is_offloading = self.offloader and self.offloader.has_moved_activations
        if self._only_just_fits or is_offloading:
            # Any other plan would fragment memory differently, or have more offloaded.
            self._drop_assignments()
            return False
        may_compile = self._rounds < _MAX_ROUNDS and _may_recompile()
        self.sharing.assign(
            snapshot, limit.allocated, self.penalty + margin, may_compile
        )
        self.sharing.set_reach(snapshot, limit.allocated - margin)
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
                format_bytes(self.monitor.needed),
                "take less memory"
                if base_peak > limit.allocated
                else "be as fast as that allows",
                ", ".join(dict.fromkeys(new)),
            )
        return self._assignments() != before

    def _assignments(self) -> list[object]:
        return [(a.plan, a.depths) for graph in self.graphs if (a := graph.assignment)]

    def _drop_assignments(self) -> None:
        for graph in self.graphs:
            graph.assignment = None

    def _safely(self, action: Callable[..., object], *args: Any) -> None:
        with may_fail(self.monitor.on_failure(self._drop_assignments)):
            action(*args)


def _may_recompile() -> bool:
    from torch._dynamo import config, eval_frame

    return eval_frame._stance.stance == "default" and not config.error_on_recompile
