"""Runs the calls of uncompiled modules: on the tape, or as they are, given room."""

from __future__ import annotations

import contextlib
import math
from typing import Any, TYPE_CHECKING

import torch

from ..context import current_node
from ..tape import host_copies
from ..tape.replay_costs import ReplayCosts
from ..tape.schedule import LOWEST, Sample
from ..tape.tape import Tape, TapeObserver
from .call_sizes import CallSizes
from .eager_profile import EagerPlan, EagerProfile, Logits
from .first_request import fixed_bytes
from .placement import Weights
from .script_checkpoints import ScriptCheckpoints
from .state import Stage
from .timeline import Ran


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..offload.saved_tensors import OffloadedStorage
    from .limit import Limit
    from .recorder import MeasuredStep
    from .state import RunState


# For what differs between one step and the next.
_MARGIN = 0.01
# A head is chunked if its logits take this part of the room. An eager loss holds three
# tensors of that size, and all other activations would lose that memory.
_LARGE = 1 / 32
# A layer holds about four tensors of its result's size, so this is the most that fits.
_TOO_LARGE = 1 / 4
# With less of the room in use, to move it to the host would not save a step.
_TIGHT = 1 / 4
_LOWEST_PLAN = EagerPlan()


class EagerPlanner(TapeObserver):
    """Gives each call of an uncompiled module its plan.

    before_unit is called before each call that will have a backward pass.
    """

    def __init__(self, run: RunState, before_unit: Callable[[], None]) -> None:
        self._run, self._before_unit = run, before_unit
        self.tape, self.checkpoints = Tape(run.device, self), ScriptCheckpoints()
        self._profile, self._sizes = EagerProfile(), CallSizes()
        self._planned = EagerPlan()
        self._inference_sizes = CallSizes()
        # The calls that are running, and whether one awaits its backward pass.
        self._depth, self._awaits_backward = 0, False
        # Whether a call of the present batch has run under any but the lowest plan.
        self._is_planned = False
        # Whether the present step has had calls. Of the part that is measured: whether
        # it had some under the lowest plan, and some under another.
        self._has_calls = self._was_lowest = self._was_faster = False
        # Of the present batch, and the most of any in this step.
        self._logits = self._most_logits = Logits()
        self._largest_logits = 0
        # The node of a backward pass for which all that is held last went to the host.
        self._emptied_for: object = None
        self._leaving: list[OffloadedStorage] = []
        # The bytes that the last whole step has dropped, and the total before it ended.
        self.dropped_bytes = self._dropped_before = 0
        # The estimated time of that step's replays.
        self.costs = ReplayCosts()
        run.fallbacks.append(self.use_lowest_plan)
        run.on_move = self._on_move
        if run.placement is not None:
            run.placement.streamer.make_room = self.tape.make_room

    @property
    def plan(self) -> EagerPlan:
        return _LOWEST_PLAN if self._run.stage is Stage.OBSERVE else self._planned

    @property
    def is_in_batch(self) -> bool:
        if self._depth or not self._awaits_backward:
            return self._depth > 0
        return not self.tape.is_batch_gone

    @property
    def has_graph_calls(self) -> bool:
        """Whether the run has compiled code, whose plans cover its own wide matmuls."""
        return self._run.tracker.count > 0

    @property
    def has_new_plan(self) -> bool:
        """Whether the plan that has been made differs from the one observed."""
        return self._planned.is_faster or self._planned.allowance is not None

    def run_training(
        self, kind: object, tensors: list[torch.Tensor], forward: Callable[[], Any]
    ) -> Any:
        """Run a module's call that autograd records. tensors are its arguments."""
        with self._run.planning():
            self._before_training(kind, tensors)
        self._depth += 1
        self._start_streaming()
        try:
            if (allowance := self.plan.allowance) is not None:
                self.tape.holdings.allowance = allowance
                if self.tape.may_start():
                    return self.tape.run(forward)
            return forward()
        finally:
            self._depth -= 1
            self._finish_leaving()
            self._retry_ops_after_forward()

    def run_inference(
        self, kind: object, tensors: list[torch.Tensor], forward: Callable[[], Any]
    ) -> Any:
        """Run a call that saves nothing. One of a new size is measured."""
        run, is_new = self._run, False
        with run.planning():
            is_new = self._inference_sizes.growth(kind, tensors) > 1
            self._inference_sizes.end_step(is_measured=True)
            if is_new and (self.is_in_batch or run.tracker.alive):
                # Its peak comes on top of the activations that are held.
                run.observe()
                is_new = False
            elif run.recorder.meter.is_running and not self.is_in_batch:
                run.recorder.flush()
        with contextlib.ExitStack() as stack:
            if (placement := run.placement) and placement.has_weights_on_host:
                if is_new and placement.state is not Weights.PLACED:
                    # Loading has left the device as full as it could be.
                    run.safely(placement.move_weights)
                if self.is_in_batch:
                    stack.enter_context(placement.streamer.switched(True))
                else:
                    stack.enter_context(placement.inference(kind, tensors))
            if is_new:
                stack.enter_context(self._measuring_alone())
            return forward()

    def chunk_bytes(self, elements: int, element_size: int) -> int | None:
        """Return how much of a head's logits to make at a time, or None for all."""
        plan, room = self.plan, self._room
        # As a rule, the loss widens the logits to float32.
        if not self.is_large(elements * max(element_size, 4)):
            return None
        if not plan.chunks_heads and elements <= self._largest_logits * plan.reach:
            return None
        if torch.is_grad_enabled():
            count, size = self._logits
            self._logits = Logits(count + elements, size + elements * element_size)
            self._most_logits = max(self._most_logits, self._logits)
        return max(int(_LARGE * room), 0)

    def is_large(self, size: int) -> bool:
        return size > _LARGE * self._room

    def sample_bytes(self, size: int) -> int | None:
        """Return how much of a frozen layer's result to make at a time, or None."""
        room = self._room
        return max(int(_LARGE * room), 0) if size > _TOO_LARGE * room else None

    @property
    def _room(self) -> int:
        limit, snapshot = self._run.limit, self._run.recorder.snapshot
        return limit.reserved - fixed_bytes(snapshot) if limit else 0

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Surround a backward pass. One inside a forward pass does not end a batch."""
        self._run.safely(self.tape.before_backward)
        self._finish_leaving()
        placement = self._run.placement
        self._start_streaming()
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self.tape.paused())
                if placement is not None and placement.streamer.is_on:
                    stack.enter_context(placement.backward())
                yield
        finally:
            self._run.safely(self.tape.after_backward)
            if not self._depth:
                self.end_batch()

    def end_batch(self) -> None:
        self._was_faster |= self._is_planned and self._run.is_measuring
        self._awaits_backward, self._is_planned, self._logits = False, False, Logits()
        self._sizes.end_batch()
        # A graph that waits may replay from weights, whose edits must be seen.
        if self._run.placement is not None and not self.tape.holdings.stretches:
            self._run.placement.streamer.stop()

    def learn_from(self, step: MeasuredStep) -> bool:
        """Return whether a plan can be made: that takes a step under the lowest."""
        if self._was_faster or (self._has_calls and not self._was_lowest):
            return self._run.stage is not Stage.OBSERVE
        if self._was_lowest:
            pairs = zip(step.intervals, step.readings)
            peaks = [(x.held, y.high) for x, y in pairs if x.ran is not Ran.COMPILER]
            self._profile.add_step(peaks, self._most_logits)
            self._largest_logits = max(self._largest_logits, self._most_logits.elements)
        self._sizes.end_step(is_measured=True)
        return True

    def end_step(self) -> None:
        self._sizes.end_step(is_measured=False)
        self._has_calls = self._was_lowest = self._was_faster = False
        self._most_logits, total = Logits(), self.tape.holdings.dropped_bytes
        self.dropped_bytes, self._dropped_before = total - self._dropped_before, total
        self.costs, self.tape.costs = self.tape.costs, ReplayCosts()

    def skips_checkpoints_from_now(self, limit: Limit) -> bool:
        """Start to skip checkpoints if there is room, and say whether it has."""
        room = self.target(limit) - self._profile.lowest_peak
        if self._run.uses_the_host or not self.checkpoints.start_skipping(room):
            return False
        self._forget_measurements()
        return True

    def restore_checkpoints(self) -> bool:
        """Stop skipping checkpoints, and return whether any had been skipped."""
        if not self.checkpoints.stop_skipping():
            return False
        self._forget_measurements()
        self._run.observe()
        return True

    def make_plan(self, limit: Limit, has_graphs: bool) -> int:
        """Return how much of the room that the lowest plans leave it has taken."""
        snapshot = self._run.recorder.snapshot
        fixed = snapshot.parameters + snapshot.optimizer_state
        plan = self._profile.plan(self.target(limit), fixed)
        if has_graphs:
            # They take whatever room is left.
            is_faster = plan.is_faster and self._profile.saved_bytes > 0
            plan = plan._replace(chunks_heads=True, is_faster=is_faster)
        self._planned = plan
        return self._profile.saved_bytes if plan.allowance is None else limit.reserved

    def limit_reach(self, reach: float) -> None:
        self._planned = self._planned._replace(reach=min(self._planned.reach, reach))

    def use_lowest_plan(self) -> None:
        self._planned = _LOWEST_PLAN

    @property
    def is_sampling(self) -> bool:  # type: ignore[override]
        return self._run.is_measuring or bool(self._run.steps.offloaded_bytes)

    def on_sample(self, sample: Sample) -> None:
        if self._run.is_measuring:
            self._run.recorder.mark(Ran.EAGER)
            self._run.recorder.held = sample

    def on_failure(self) -> Any:
        return self._run.planning()

    def after_fit(self, excess: float) -> None:
        """Move the oldest stretches to the host, if nothing else will make room."""
        self._finish_leaving()
        offloader, steps = self._run.offloader, self._run.steps
        holdings = self.tape.holdings
        if offloader is None or not offloader.host.limit or offloader.host.refused:
            holdings.largest_join, holdings.may_join = None, True
            return
        stretches, placement = holdings.stretches, offloader.placement
        # A join replays more ops, and fetches any weights of theirs once more.
        holdings.may_join = not (placement.has_weights_on_host or self._hides_copies)
        steps.taped_bytes = max(steps.taped_bytes, holdings.held_bytes)
        if excess == math.inf and placement.has_weights_on_host:
            gains = [x.full_bytes - x.part_bytes for x in stretches[-2:]]
            steps.divided_bytes = max([steps.divided_bytes, *gains])
            # The measured step then shows how many weights may come back.
            self._offload(excess)
            return
        if excess == math.inf:
            # No step has been measured. A part's gradients are taken to be of its size.
            passing = max([x.part_bytes for x in stretches], default=0)
            passing += sum([x.gradient_bytes for x in stretches[-1:]])
            spare = -placement.lacking(passing - self.tape.open_bytes)
            holdings.largest_join = spare + holdings.held_bytes
            excess = max([x.least_bytes for x in stretches], default=0) - spare
        elif (
            offloader.has_moved_activations
            or placement.reserve
            or not holdings.may_join
        ):
            excess += placement.reserve
        else:
            # The lowest plan was seen to fit, and only the margin is in question.
            return
        if self._offload(excess) > 0 and placement.state is Weights.ON_DEVICE:
            # That estimate is high. Weights go only if not even one part would fit.
            needed = 2 * max([x.part_bytes for x in stretches], default=0)
            needed -= self.tape.open_bytes + sum([x.size for x in self._leaving])
            if placement.lacking(needed) > 0:
                self._move_weights(placement.move_weights)

    @property
    def _hides_copies(self) -> bool:
        """Whether a planned step has computed for longer than it has copied.

        A run that fits without the host is not made to use it.
        """
        run, seconds = self._run, self.tape.costs.forward_seconds
        hidden = seconds * run.device.host_bytes_per_second
        is_planned = self.tape.holdings.allowance is not LOWEST
        return is_planned and run.uses_the_host and run.steps.offloaded_bytes <= hidden

    def on_shortage(self) -> bool:
        moved, has_freed = self._run.steps.offloaded_bytes, False
        # A second time, a node would fetch the same tensors again, and fail again.
        if (node := current_node()) is None or node != self._emptied_for:
            self._emptied_for = node
            has_freed = host_copies.release_fetched(self.tape.holdings.stretches)
            self._offload(math.inf)
        self._finish_leaving()
        has_freed |= self._run.steps.offloaded_bytes > moved
        if has_freed or self._run.placement is None:
            return has_freed
        return self._move_weights(self._run.placement.make_room)

    def _on_move(self, returned: int) -> None:
        if returned:
            self._profile.add_fixed(returned)
        else:
            self._forget_measurements()

    def _forget_measurements(self) -> None:
        """Start afresh, as the next batches may be smaller than those measured."""
        self._profile, self._largest_logits = EagerProfile(), 0
        self._sizes.forget()

    def _move_weights(self, move: Callable[[], bool]) -> bool:
        offloader = self._run.offloader
        return offloader is not None and offloader.may_move() and move()

    def _start_streaming(self) -> None:
        """Start the streamer if it is needed. It stays on through the backward pass."""
        run, placement = self._run, self._run.placement
        if placement is None:
            return
        # Under it, an op that runs out of memory gets room and is tried again.
        may_move = run.is_measuring and placement.host.limit > 0
        is_tight = may_move and placement.level > _TIGHT * placement.room
        if placement.has_weights_on_host or is_tight or run.steps.offloaded_bytes:
            placement.streamer.start()

    def _retry_ops_after_forward(self) -> None:
        """Start the streamer, which retries an op that runs out of memory.

        A plan fills the card, and how memory fragments varies from step to step. The
        recorder retries the forward pass's ops, but not the loss's or the backward's.
        """
        placement, limit = self._run.placement, self._run.limit
        if placement and limit and limit.is_near_capacity and not self._depth:
            if self.plan.allowance is not None:
                placement.streamer.start()

    def _offload(self, excess: float) -> float:
        """Move the oldest stretches to the host, and return the bytes still over."""
        offloader, steps = self._run.offloader, self._run.steps
        for stretch in self.tape.holdings.stretches:
            if excess <= 0 or offloader is None or not offloader.may_move():
                break
            moved = host_copies.offload(stretch, offloader.host)
            size = sum([each.size for each in moved])
            self._leaving += moved
            offloader.note_moved(size)
            steps.offloaded_bytes += size
            excess -= size
        return excess

    def _before_training(self, kind: object, tensors: list[torch.Tensor]) -> None:
        run = self._run
        if is_first := not self.is_in_batch:
            self._is_planned = False
            self._before_unit()
            self.tape.begin_batch()
        self._awaits_backward = self._has_calls = True
        growth = self._sizes.growth(kind, tensors) * self._sizes.repeats(kind)
        placement = run.placement
        if growth > self.plan.reach and placement and placement.has_weights_on_host:
            if is_first:
                run.move_weights_before_a_batch(placement.move_weights)
            else:
                placement.move_weights()
        if growth > self.plan.reach and run.stage is not Stage.OBSERVE:
            run.observe()
            self.tape.holdings.allowance = LOWEST
            # cuDNN tries its algorithms on each new shape.
            run.is_warming_up |= torch.backends.cudnn.benchmark
        plan = self.plan
        self._is_planned |= plan is not _LOWEST_PLAN
        run.steps.has_kept_more |= plan.is_faster
        self._was_lowest |= run.is_measuring and plan is _LOWEST_PLAN

    @contextlib.contextmanager
    def _measuring_alone(self) -> Iterator[None]:
        """Measure a call between batches, and leave the meter as it was found."""
        run, recorder = self._run, self._run.recorder
        was_running = recorder.meter.is_running
        with run.planning():
            if was_running:
                recorder.mark(Ran.EAGER)
            else:
                recorder.start()
        yield
        with run.planning():
            peak = recorder.last_reading()
            # A script that only runs inference never ends a step.
            if not was_running or not (run.steps.count or run.steps.batches):
                recorder.stop()
            if peak is not None:
                run.monitor.judge_inference(peak)

    def target(self, limit: Limit) -> int:
        return int(limit.allocated * (1 - _MARGIN)) - self._run.unused

    def _finish_leaving(self) -> None:
        while self._leaving:
            self._leaving.pop().finish_copy()
