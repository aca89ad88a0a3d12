"""Judges each step against the limit, and picks the remedy for one that is over.

The remedies, in order, are to go back to the base plans, to make lower ones, to empty
the cache after each step, to offload more, and to tell the user what budget would do.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from ..device.base import Reading
from ..plan.select import lowest_for_calls
from .placement import Weights


if TYPE_CHECKING:
    from collections.abc import Callable

    from .eager_planner import EagerPlanner
    from .graph_planner import GraphPlanner
    from .limit import Limit
    from .report import MemoryReport
    from .state import RunState


# Peaks that differ by less than this share count as equal.
DRIFT = 0.01


class StepJudge:
    """Acts on the peak of each step, for the controller of a run."""

    def __init__(
        self,
        run: RunState,
        graphs: GraphPlanner,
        eager: EagerPlanner,
        report: Callable[[bool], MemoryReport],
    ) -> None:
        self._run, self._monitor, self._report = run, run.monitor, report
        self._graphs, self._eager = graphs, eager
        # By how much a step was over when more was last offloaded.
        self._last_excess = math.inf
        # Whether each step has to begin with an empty cache, as a measured one does.
        self.empties_cache = False

    def judge_warm_up(self, allocated: int) -> None:
        """Judge a step that timed kernels, unless cuDNN's trials took what was free."""
        is_over = self._run.limit is not None and allocated > self._run.limit.reserved
        if is_over and not torch.backends.cudnn.benchmark:
            peak = Reading(0, allocated, allocated)
            # The first step lacks the optimizer's state, so the next says more.
            if self._run.steps.count > 1:
                self.judge(peak)
            else:
                self._monitor.record(peak, self._run.steps.shows_need)

    def judge_steady(self, peak: Reading) -> None:
        """Judge a steady step. If only its cache was over, empty that from now on."""
        run, limit = self._run, self._run.limit
        if (
            limit is not None
            and peak.high <= limit.allocated
            and peak.reserved > limit.reserved
            and run.device.can_release_cache()
            and not (run.steps.ran_faster_plans or self.empties_cache)
        ):
            self.empties_cache = True
            self._monitor.record(peak, shows_need=False)
            self._monitor.say_the_cache_is_emptied(limit, peak)
        else:
            self.judge(peak)

    def judge(self, peak: Reading) -> None:
        monitor, limit, shows_need = (
            self._monitor,
            self._run.limit,
            self._run.steps.shows_need,
        )
        monitor.record(peak, shows_need)
        if limit is None or "cannot" in monitor.warned:
            return
        if (
            shows_need
            and peak.reserved > limit.hard
            and self._eager.restore_checkpoints()
        ):
            monitor.say_plans_were_too_high(limit, peak)
            monitor.needed = monitor.needed_allocated = 0
        elif shows_need:
            if monitor.needs_more and (
                peak.reserved > limit.hard or not monitor.warned
            ):
                self._explain_need(limit, peak)
        elif self._run.steps.has_skipped and peak.reserved > limit.hard:
            monitor.say_a_batch_was_skipped(peak)
        elif peak.reserved > limit.reserved and self._run.steps.ran_faster_plans:
            monitor.say_plans_were_too_high(limit, peak)
            # Fragmentation does not fall in step with a plan's peak.
            excess = peak.reserved - limit.reserved
            self._run.retreat(max(excess, limit.margin(self._run.recorder.snapshot)))

    def _explain_need(self, limit: Limit, peak: Reading) -> None:
        """Make lower plans, offload more, or say what budget the base plans need."""
        snapshot = self._run.recorder.snapshot
        has_stock = any(graph.has_stock_plan for graph in self._run.timeline.latest)
        lowest = self._graphs.sharing.lowest_peak(snapshot)
        may_fall = (
            self._run.is_measuring
            and lowest < self._monitor.needed_allocated * (1 - DRIFT)
        )
        if has_stock or (may_fall and 0 < lowest <= limit.allocated):
            if "over" not in self._monitor.warned:
                self._monitor.say_plans_were_too_high(
                    limit, peak._replace(reserved=self._monitor.needed)
                )
                self._run.retreat(
                    max(self._monitor.needed - limit.reserved, 0) * has_stock
                )
                return
        if not self._offload_more(limit, peak):
            self._monitor.say_it_cannot_be_met(
                self._report(False), self._lowest_budget()
            )

    def _lowest_budget(self) -> int:
        """Return a budget that works, though a higher one gives higher first plans."""
        budget = needed = self._monitor.needed
        while True:
            plans = {
                graph: lowest_for_calls(
                    graph.table, graph.sizes(graph.traced_values), first.goal_at(budget)
                )
                for graph, first in self._graphs.first_requests.items()
                if graph in self._run.timeline.graphs
                and graph.table
                and graph.is_shared
            }
            peak = needed + self._graphs.sharing.rise_with(
                self._run.recorder.snapshot, plans
            )
            if peak <= budget:
                return budget
            budget = peak

    def judge_last_step(self) -> None:
        if self._run.recorder.meter.is_running and (
            step := self._run.recorder.end_step()
        ):
            if self._run.is_warming_up and self._run.device.is_accelerator:
                self.judge_warm_up(step.peak.high)
            elif step.drift <= DRIFT * step.peak.high:
                self._monitor.record(step.peak, self._run.steps.shows_need)
        if self._monitor.needs_more and not (self._monitor.warned or self._run.penalty):
            self._monitor.say_it_cannot_be_met(
                self._report(False), self._lowest_budget()
            )

    def _offload_more(self, limit: Limit, peak: Reading) -> bool:
        """After a step that was over, keep more room free if that may yet help."""
        offloader, excess = self._run.offloader, peak.reserved - limit.reserved
        if offloader is None or not offloader.host.limit or offloader.host.refused:
            return False
        # It has not helped if the step was about as high as the last.
        is_lower = excess < self._last_excess - DRIFT * limit.reserved
        steps, placement = self._run.steps, offloader.placement
        held = sum(call.held_bytes for call in steps.calls) + steps.taped_bytes
        snapshot = self._run.recorder.snapshot
        held = max(held, offloader.moved) + snapshot.optimizer_state
        weights = snapshot.parameters + snapshot.gradients
        more = excess + int(DRIFT * limit.reserved)
        if not 0 < excess < held + weights + placement.streamer.fetcher.window:
            return False
        if is_lower and excess < held and not placement.has_weights_on_host:
            self._last_excess = excess
            unused = min(offloader.unused, placement.room - peak.high)
            placement.reserve += more + max(unused, 0)
        elif placement.state is Weights.PLACED and placement.move_weights():
            placement.reserve += more
        elif not placement.make_room():
            return False
        self._monitor.say_more_is_offloaded(limit, peak)
        self._run.measure_again()
        return True
