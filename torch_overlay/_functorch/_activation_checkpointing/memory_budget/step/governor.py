"""Decides when to measure a step, when to plan again, and when to warn."""

from __future__ import annotations

import logging
import warnings
import weakref
from typing import Any, TYPE_CHECKING

import torch

from ..joint_graph import Caller
from ..options import Allowance, MANY_CALLS
from ..promise import is_rehearsal
from ..sizes import format_bytes
from ..strict import is_strict
from .graphs import is_in_backward
from .limit import Limit
from .meters import Meter, Reading
from .report import MemoryReport, with_timeline
from .sharing import growth_allowed, predict, share_out
from .timeline import Timeline
from .watch import Watch


if TYPE_CHECKING:
    from collections.abc import Callable

    from .budget import StepBudget
    from .graphs import Graph
    from .watch import Step


log = logging.getLogger(__name__)

# Each is a compile. After these, a batch that outgrows the plans takes the first ones.
_MAX_ROUNDS = 5
# What a parameter may yet bring: two moments, and an accumulated gradient.
_STATE_PER_PARAMETER = 3
# Early figures are rounded down to this part of the budget, for the cache's sake.
_COARSE_GRID = 16
# A meter that is off by more than this share of the peak is given one more step.
_DRIFT = 0.01
# With no torch.optim optimizer in the process, so many batches count as a step.
_BATCHES_IN_A_STEP = 2


class Governor:
    """With no budget it only measures."""

    def __init__(self, budget: StepBudget | None, device: torch.device) -> None:
        self.budget, self.watch, self.timeline = budget, Watch(device), Timeline()
        self.graphs: dict[object, Graph] = {}
        self.is_watching = True
        # The highest step, in bytes allocated and in bytes reserved.
        self.measured = self.reserved = 0
        # On an accelerator, a step that compiles or tunes is not like the others.
        self.is_warming_up = True
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._steps = self._rounds = self._penalty = 0
        self._has_news, self._has_drifted = True, False
        self._only_just_fits = False
        self._said: set[str] = set()
        self.watch.start()
        self.limit = budget and Limit(budget, device, self.watch.census.total)

    def first_allowance(
        self, parameters: int, is_whole_model: bool
    ) -> Allowance | None:
        """parameters are the bytes of those that the graph reads.

        It is expected to be called as often as it takes to read all parameters, unless
        it goes from the data to a loss: the others are then another model's.
        """
        if self.limit is None:
            return None
        census = self.watch.census
        step = max(self.limit.reserved // _COARSE_GRID, 1)
        room = self.limit.reserved - census.total
        spare = room + census.optimizer_state - _STATE_PER_PARAMETER * census.gradients
        calls = max(round(census.model / parameters), 1) if parameters else MANY_CALLS
        return Allowance(
            self.limit.setting,
            peak=max(spare, 0) // 2 // step * step,
            held=0,
            caller=Caller(),
            room=max(room, 0) // step * step,
            calls=min(calls, 2) if is_whole_model else calls,
        )

    def run(
        self,
        graph: Graph,
        allowance: Allowance | None,
        forward: Callable[..., Any],
        *args: Any,
    ) -> Any:
        # What a checkpoint runs again is part of the backward pass around it.
        if is_in_backward() or is_rehearsal():
            return forward(*args)
        graph.latest = allowance
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        graph.is_under_hooks |= hooks is not None
        watch = self.watch
        if not watch.census.has_optimizer and not self._optimizers:
            if watch.batches >= _BATCHES_IN_A_STEP and watch.is_between_batches:
                self.safely(self.end_step)
        self.is_warming_up |= graph.starts_cudnn_trials()
        if graph.is_new_ground():
            self.safely(self.be_cautious)
        return watch.run(graph, allowance, forward, args)

    def be_cautious(self) -> None:
        """Something has changed, so go back to the first plans until it is measured."""
        self._has_news = True
        for graph in self.graphs.values():
            graph.is_suspended = True
        self.look_again()

    def look_again(self) -> None:
        if not self.is_watching:
            self.is_watching = True
            if not is_in_backward():
                self.watch.start()

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """A step ends when an optimizer steps for a second time."""
        is_first = not self._optimizers
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self.be_cautious()
        if is_first or optimizer in self._stepped:
            self._stepped.clear()
            self.end_step()
        self._stepped.add(optimizer)

    def end_step(self) -> None:
        self._steps += 1
        self.watch.batches = 0
        is_warm_up = self._end_warm_up()
        if type(self.watch.meter) is Meter:
            self._say("failed", _NO_STATISTICS)
        if not self.is_watching:
            reading = self.watch.meter.glance()
            if is_warm_up:
                self._judge_warm_up(reading.high)
                self.watch.meter.release_cache()
                self.watch.meter.glance()
            else:
                self._judge(reading)
            if self._only_just_fits:
                # Each step then starts as the one did that was seen to fit.
                self.watch.meter.release_cache()
            return
        if (step := self.watch.end_step()) is None:
            return
        is_typical = (
            self._steps > 1
            and step.before.optimizer_state == step.after.optimizer_state
        )
        if is_warm_up:
            self._judge_warm_up(step.peak.high)
            if is_typical and not torch.backends.cudnn.benchmark:
                self.timeline.add_step(step.events, step.readings, step.after, True)
            return
        drifts = step.drift > _DRIFT * step.peak.high and not self._has_drifted
        self._has_drifted = drifts and self._steps > 1
        if drifts:
            return
        self._record(step.peak)
        if is_typical:
            self._learn_from(step)

    def _end_warm_up(self) -> bool:
        """Return whether the step that ends now compiled or tuned on an accelerator."""
        was_warming_up, self.is_warming_up = self.is_warming_up, False
        return was_warming_up and self.watch.device.type != "cpu"

    def _learn_from(self, step: Step) -> None:
        self.timeline.add_step(step.events, step.readings, step.after)
        has_calls = any(event.call for event in step.events)
        if self.limit is not None and has_calls and not self.has_faster_plans:
            # Free blocks that were reserved all along may yet be of use.
            overhead = step.peak.reserved - max(self.measured, step.reserved_before)
            self.limit.overhead = max(self.limit.overhead, overhead)
        self._judge(step.peak)
        if not self.graphs:
            self.say_nothing_is_compiled()
        if self.limit is not None:
            had_pools = self.limit.has_private_pools
            self.limit.update()
            if self.limit.has_private_pools and not had_pools:
                # That step recorded CUDA graphs. Replaying them reserves more.
                return
        has_changed = self._has_news and self._plan()
        self._has_news = False
        for graph in self.graphs.values():
            graph.is_suspended = False
        if not has_changed:
            self.is_watching = False
            self.watch.meter.stop()

    def _record(self, peak: Reading) -> None:
        self.measured = max(self.measured, peak.high)
        self.reserved = max(self.reserved, peak.reserved)

    def _judge_warm_up(self, allocated: int) -> None:
        """Inductor's trials stay within the limit, but cuDNN's take what is free."""
        is_over = self.limit is not None and allocated > self.limit.reserved
        if is_over and not torch.backends.cudnn.benchmark:
            # The first step lacks the optimizer's state, so the next says more.
            judge = self._judge if self._steps > 1 else self._record
            judge(Reading(0, allocated, allocated))

    def _judge(self, peak: Reading) -> None:
        self._record(peak)
        if self.limit is None or "cannot" in self._said:
            return
        limit = self.limit
        if peak.reserved > limit.reserved and self.has_faster_plans:
            # On a card of that size, the allocator would have given its cache back.
            is_cache = limit.can_release_cache and peak.high <= limit.allocated
            message = (
                f"is {format_bytes(limit.reserved)}, but a step took "
                f"{format_bytes(peak.reserved)}{' with its cache' * is_cache}, which "
                f"is more than was predicted. Lower plans are being made."
            )
            if is_cache or peak.reserved <= limit.promised:
                log.warning("%s %s", limit.setting, message)
            else:
                self._say("over", message)
            # Fragmentation does not fall in step with a plan's peak.
            excess = peak.reserved - limit.reserved
            self.retreat(max(excess, limit.margin(self.watch.census)))
        elif (peak.reserved if self._penalty else self.reserved) > limit.promised:
            self.say_it_cannot_be_met()

    @property
    def has_faster_plans(self) -> bool:
        return any(g.grant and not g.is_suspended for g in self.graphs.values())

    def retreat(self, excess: int) -> None:
        """Go back to the first plans, and have the next ones take excess bytes less."""
        self._penalty += excess
        self.be_cautious()

    def _plan(self) -> bool:
        """Return whether any graph has a new plan, which is then to be measured."""
        if self.limit is None:
            return False
        census, timeline = self.watch.census, self.timeline
        limit, margin = self.limit.allocated, self.limit.margin(census)
        if self._rounds >= _MAX_ROUNDS or not _may_recompile():
            # A plan is of use only where it is known to fit.
            if self._penalty or predict(timeline, census).peak > limit:
                for graph in self.graphs.values():
                    graph.grant = None
            return False
        first = predict(timeline, census, with_grants=False).peak
        fits = self.reserved <= self.limit.promised
        self._only_just_fits = margin > 0 and fits and first + margin > limit
        if self._only_just_fits:
            # Any other plan would fragment memory differently.
            for graph in self.graphs.values():
                graph.grant = None
            return False
        grants = share_out(
            timeline, census, self.limit.setting, limit, self._penalty + margin
        )
        changed = [graph for graph, grant in grants.items() if grant != graph.grant]
        for graph in grants:
            graph.grant, graph.reach = grants[graph], graph.largest
        growth = growth_allowed(predict(timeline, census).peak, census, limit - margin)
        for graph in grants:
            graph.reach = graph.largest and graph.largest * growth
        if names := [graph.name for graph in changed if graph.grant]:
            self._rounds += 1
            log.warning(
                "%s is %s, and a step has been measured at %s. Compiling again, to be "
                "as fast as that allows: %s.",
                self.limit.setting,
                format_bytes(self.limit.reserved),
                format_bytes(self.reserved),
                ", ".join(names),
            )
        return bool(changed)

    def report(self) -> MemoryReport:
        census, limit = self.watch.census, self.limit
        is_accelerator = self.watch.device.type != "cpu"
        is_ours = bool(limit and limit.segments and limit.segments.is_our_doing)
        report = MemoryReport(
            str(self.watch.device),
            limit.asked if limit else None,
            self.measured or None,
            census.parameters,
            census.gradients,
            census.optimizer_state,
            is_final=not self.is_watching,
            limit=limit.reserved if limit else None,
            reserved_peak=self.reserved if self.reserved and is_accelerator else None,
            allocator_settings="expandable_segments:True" * is_ours,
        )
        return with_timeline(report, self.timeline, census)

    def finish(self) -> None:
        """A run may end before it has been judged."""
        if self.watch.meter.is_running and (step := self.watch.end_step()):
            if self._end_warm_up():
                self._judge_warm_up(step.peak.high)
            elif step.drift <= _DRIFT * step.peak.high:
                self._record(step.peak)
        self.watch.meter.stop()
        has_reacted = self._said or self._penalty
        if self.limit and self.reserved > self.limit.promised and not has_reacted:
            self.say_it_cannot_be_met()

    def say_it_cannot_be_met(self) -> None:
        parts = self.report().parts()
        parts.append(("reserved but free", self.reserved - self.measured))
        sizes = [f"{name}: {format_bytes(size)}" for name, size in parts if size]
        self._say(
            "cannot",
            f"cannot be met on {self.watch.device}. The lowest that would do is "
            f"{format_bytes(self.reserved)} ({self.reserved} bytes). Its parts are "
            f"{'; '.join(sizes)}. Use a smaller batch, or train fewer parameters.",
        )

    def say_nothing_is_compiled(self) -> None:
        self._say("idle", NOTHING_IS_COMPILED)

    def safely(self, action: Callable[..., object], *args: Any) -> None:
        """A failure to measure or to plan must not cost the user a right result."""
        try:
            action(*args)
        except Warning:
            raise
        except Exception as error:
            if is_strict():
                raise
            log.debug("The memory budget failed", exc_info=True)
            for graph in self.graphs.values():
                graph.grant = None
            self._say(
                "failed",
                f"may be exceeded: a step could not be measured or planned "
                f"({type(error).__name__}: {error}). Graphs keep their lowest plans.",
            )

    def _say(self, cause: str, message: str) -> None:
        if self.budget is not None and cause not in self._said:
            self._said.add(cause)
            warnings.warn(f"{self.budget.text} {message}", stacklevel=2)


NOTHING_IS_COMPILED = (
    "has no effect, because nothing has been compiled for training. Wrap the model, "
    "or its blocks, in torch.compile."
)
_NO_STATISTICS = (
    "may be exceeded: this device's allocator keeps no statistics, so no step can be "
    "measured. Graphs keep their lowest plans."
)


def _may_recompile() -> bool:
    from torch._dynamo import config, eval_frame

    return eval_frame._stance.stance == "default" and not config.error_on_recompile
