"""Runs the budget for a whole run: decides when to measure a step and when to plan.

It plans units. A unit is a call of a compiled graph, or a stretch of uncompiled code on
the tape. Stage has the states that a run passes through.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..context import is_in_backward
from ..device.base import Meter
from .eager_planner import EagerPlanner
from .graph_planner import GraphPlanner
from .judge import DRIFT, StepJudge
from .memory_report import build_report, largest_eager_allocations
from .placement import Weights
from .state import RunState, Stage


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..device.base import Device
    from ..settings import Budget
    from .limit import Limit
    from .placement import Placement
    from .recorder import MeasuredStep
    from .report import MemoryReport
    from .tracker import CallTracker


# After so many steps in a row that could not be measured, the user is told.
_MOST_UNMEASURED = 8
# Beside compiled graphs, eager code is traced if it takes this share of the peak.
_WORTH_TRACING = 0.1
# So many steps after running out of memory, a run gets its room back. If it then runs
# out again, it waits twice as long.
_PATIENCE = 8


class BudgetController:
    """Takes the process's run through its stages. With no budget it only measures."""

    def __init__(
        self,
        budget: Budget | None,
        device: Device,
        tracker: CallTracker,
        placement: Placement | None = None,
    ) -> None:
        self.run = RunState(budget, device, tracker, placement)
        self.graphs = GraphPlanner(self.run, self._before_unit)
        self.eager = EagerPlanner(self.run, self._before_unit)
        self._judge = StepJudge(self.run, self.graphs, self.eager, self.report)
        # Describes what the budget has no say in.
        self.left_alone: Callable[[], tuple[str, ...]] = tuple
        # The backward passes since its last batch began. None before the first.
        self.backward_passes: int | None = None
        self._unmeasured = 0
        self._has_drifted = self._has_private_pools = False
        self._eager_allocations: list[tuple[str, int]] | None = None
        self._reading_lines: set[str] = set()
        # What running out of memory has added to the penalty and to the offloader's
        # reserve, and the step at which they get it back.
        self._lent = 0, 0
        self._lent_until, self._patience = 0, _PATIENCE

    @property
    def is_in_batch(self) -> bool:
        return bool(self.run.tracker.alive) or self.eager.is_in_batch

    @property
    def has_faster_plans(self) -> bool:
        return self.graphs.has_faster_plans or self.eager.plan.is_faster

    def before_read(self, line: str, size: int) -> None:
        """Measure again when a new line of the script reads a lazy output."""
        self.run.monitor.read = line, size
        if line not in self._reading_lines:
            self._reading_lines.add(line)
            self.run.safely(self.run.observe)

    def before_backward(self) -> None:
        if self.is_in_batch:
            self.backward_passes = 1
        elif self.backward_passes is not None:
            self.backward_passes += 1

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if is_in_backward():
            self.run.steps.optimizes_in_backward = True
        else:
            self.run.safely(self._after_optimizer, optimizer)

    def after_out_of_memory(self, excess: int) -> None:
        """Let a script that catches the error try again under the lowest plans."""
        run, (penalty, reserve) = self.run, self._lent
        if not (self.is_in_batch or is_in_backward()):
            # No plan has any memory to give back.
            return
        if self.has_faster_plans:
            self.graphs.give_up_stock_plans()
            run.retreat(excess)
            self._lent = penalty + excess, reserve
        elif not self.eager.restore_checkpoints() and run.placement is not None:
            run.placement.reserve += excess
            self._lent = penalty, reserve + excess
        self._lent_until = run.steps.count + self._patience

    def report(self, with_assignments: bool = True) -> MemoryReport:
        snapshot = self.run.recorder.snapshot
        return build_report(
            self.run,
            self.graphs.sharing.predict(snapshot, with_assignments),
            self._eager_allocations or [],
            self.left_alone(),
            self.eager.dropped_bytes,
            self.eager.costs,
        )

    def judge_last_step(self) -> None:
        """Judge the step in progress, as a run may end before its plans are final."""
        self.run.safely(self._judge.judge_last_step)

    def close(self) -> None:
        self.run.recorder.stop()

    def _before_unit(self) -> None:
        run, recorder = self.run, self.run.recorder
        if self.is_in_batch:
            return
        if run.steps.ends_before_a_batch(recorder.snapshot.has_optimizer):
            self._end_step()
        if self._judge.empties_cache and not run.steps.batches:
            # The last step's gradients have been freed since it ended.
            run.device.release_cache()
        if run.offloader is not None:
            run.offloader.before_batch()
            if not (run.steps.count or run.steps.batches):
                run.move_weights_before_a_batch(
                    run.offloader.placement.before_first_batch
                )
        if recorder.meter.is_running:
            recorder.flush()
        elif run.is_measuring and not run.steps.batches:
            # The script has moved to another thread, or its own profiler has ended.
            recorder.start()
        run.steps.batches += 1

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.eager.end_batch()
        if optimizer not in self.run.steps.optimizers:
            self.run.recorder.has_news = True
            self.run.observe()
        if self.run.steps.ends_with(optimizer):
            self._end_step()

    def _end_step(self) -> None:
        run = self.run
        run.steps.count += 1
        if run.offloader is not None:
            run.offloader.end_step()
        is_warm_up = run.is_warming_up and run.device.is_accelerator
        if type(run.recorder.meter) is Meter:
            run.monitor.say_it_may_be_exceeded(
                "this device's allocator keeps no statistics to measure a step by"
            )
        try:
            if not run.is_measuring:
                self._end_steady_step(is_warm_up)
            elif (step := run.recorder.end_step()) is not None:
                self._unmeasured = 0
                self._end_measured_step(step, is_warm_up)
            elif (
                run.recorder.meter.is_running or not torch.autograd._profiler_enabled()
            ):
                self._unmeasured += 1
                if self._unmeasured == _MOST_UNMEASURED:
                    run.monitor.say_it_may_be_exceeded(
                        "a step in several threads cannot be measured on the CPU"
                    )
            if any(self._lent) and run.steps.count >= self._lent_until:
                self._give_room_back()
        finally:
            self.eager.end_step()
            run.monitor.judge_pace(run.placement, not run.is_measuring)
            run.steps.begin_next()
            run.monitor.read, run.is_warming_up = None, False

    def _give_room_back(self) -> None:
        (penalty, reserve), self._lent = self._lent, (0, 0)
        self._patience *= 2
        if self.run.placement is not None:
            self.run.placement.reserve -= reserve
        self.run.retreat(-penalty)

    def _end_steady_step(self, is_warm_up: bool) -> None:
        meter, device = self.run.recorder.meter, self.run.device
        if trace := meter.read_trace():
            self._eager_allocations = largest_eager_allocations(trace)
        if is_warm_up:
            self._judge.judge_warm_up(meter.glance().high)
            device.release_cache()
            meter.glance()
        else:
            self._judge.judge_steady(meter.glance())
        if self.graphs.only_just_fits or self._judge.empties_cache:
            # Each step then starts as the one did that was seen to fit.
            device.release_cache()
            meter.glance()

    def _end_measured_step(self, step: MeasuredStep, is_warm_up: bool) -> None:
        run = self.run
        has_state = step.before.optimizer_state == step.after.optimizer_state
        is_typical = run.steps.count > 1 and has_state
        if is_warm_up:
            if is_typical and not torch.backends.cudnn.benchmark:
                run.timeline.add_step(step.intervals, step.readings, step.after, True)
            self._judge.judge_warm_up(step.peak.high)
            return
        drifts = step.drift > DRIFT * step.peak.high and not self._has_drifted
        self._has_drifted = drifts and run.steps.count > 1
        if is_typical and not (drifts or run.steps.has_moved_weights):
            self._learn_from(step)
        elif not drifts:
            run.monitor.record(step.peak, run.steps.shows_need)

    def _learn_from(self, step: MeasuredStep) -> None:
        run, limit = self.run, self.run.limit
        run.timeline.add_step(step.intervals, step.readings, step.after)
        is_whole = self.eager.learn_from(step)
        if limit is not None and run.steps.batches and not run.steps.ran_faster_plans:
            # Free blocks that were reserved all along may yet be of use.
            used = max(run.monitor.measured, step.peak.high, step.reserved_before)
            limit.overhead = max(limit.overhead, step.peak.reserved - used)
        had_checkpoints = not self.eager.checkpoints.is_skipping
        self._judge.judge(step.peak)
        if limit is not None:
            limit.update()
            if not self._has_private_pools and run.device.has_private_pools():
                # That step recorded CUDA graphs. Replaying them reserves more.
                self._has_private_pools = True
                return
            has_restored = not (had_checkpoints or self.eager.checkpoints.is_skipping)
            if not is_whole or has_restored or self._moves_weights(step):
                return
            if self.eager.skips_checkpoints_from_now(limit):
                run.observe()
                return
        is_new = (
            limit is not None and self.graphs.keeps_base_plans and self._plan(limit)
        )
        latest = run.timeline.latest
        self.graphs.waits_for_a_plan = any(graph.wants_lower_plan for graph in latest)
        run.stage = Stage.VERIFY if is_new else Stage.STEADY
        if not is_new:
            run.recorder.stop()
            self._trace_if_worthwhile()

    def _moves_weights(self, step: MeasuredStep) -> bool:
        """Bring back those that step has left room for, and say if any has moved."""
        run, placement = self.run, self.run.placement
        if placement is None or run.limit is None or run.steps.has_moved_weights:
            # The step's judge may just have moved them.
            return run.steps.has_moved_weights
        if placement.state is Weights.ON_HOST:
            spare = self.eager.target(run.limit) - placement.reserve - step.peak.high
            # A stretch that is replayed in parts has its weights fetched more often.
            return placement.settle(spare - run.steps.divided_bytes)
        return False

    def _plan(self, limit: Limit) -> bool:
        """Share out the room, and return whether the next step will differ.

        Uncompiled code comes first, since it has to run an op again for each tensor
        that it drops, where a compiled graph can fuse that op into the next.
        """
        has_graphs = bool(self.graphs.graphs)
        taken = self.eager.make_plan(limit, has_graphs)
        has_changed = has_graphs and self.graphs.plan(limit, taken)
        if has_graphs:
            self.eager.limit_reach(self.graphs.reach)
        return has_changed or self.eager.has_new_plan

    def _trace_if_worthwhile(self) -> None:
        """Trace a step if eager code takes much, for the report to name its lines."""
        is_on_tape = self.run.limit is not None and not self.graphs.graphs
        if self._eager_allocations is None and not is_on_tape:
            report = self.report()
            if (report.rest or 0) > _WORTH_TRACING * (report.predicted_peak or 0):
                self.run.recorder.meter.start_trace()
