"""Records forward passes, takes what autograd saves, and gives it back on request."""

from __future__ import annotations

import bisect
import contextlib
import math
import threading
import weakref
from typing import Any, TYPE_CHECKING

import torch

from ..context import (
    current_stream,
    is_in_backward,
    is_plain_eager,
    keeps_graph,
    saved_tensors_hooks,
)
from ..storages import is_dense, unobserved
from . import host_copies, stacks
from .activations import Activation, checked, may_be_output
from .cuts import Cutter
from .holdings import Holdings, may_drop
from .recorder import Recorder
from .replay_costs import ReplayCosts
from .retry import retrying
from .schedule import LOWEST, NOTHING_HELD, Sample
from .values import is_weight, UNRECORDED, value_of


if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..device.base import Device
    from .stretch import Stretch
    from .values import Value


_native: Any = torch._C


class TapeObserver:
    """Is told of a tape's progress. Every method is optional."""

    # Whether it wants samples, which take time to work out.
    is_sampling = False

    def on_sample(self, sample: Sample) -> None:
        """One interval of a step has ended, and the next begins."""

    def after_fit(self, excess: float) -> None:
        """The tape has dropped what it should, or all that it can."""

    def on_shortage(self) -> bool:
        """An op lacks memory, and the tape has no more to drop. Say if any is freed."""
        return False

    def on_failure(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for work that only saves memory."""
        return contextlib.nullcontext()


class Tape:
    """Records and replays the forward passes on one device, in one thread at a time."""

    def __init__(self, device: Device, observer: TapeObserver | None = None) -> None:
        self.device, self.observer = device, observer or TapeObserver()
        self.holdings = Holdings(device)
        self._cutter = Cutter(self._close, self.holdings.release)
        self.recorder = Recorder(device.where, self._cutter, self._may_record)
        self.recorder.make_room = self.make_room
        self._hooks = self._pack, self._unpack
        # The thread that is in a forward pass, its stream, and whether the mode and the
        # hooks are in force there.
        self._thread: int | None = None
        self._stream: object = None
        self._is_on = False
        # The stretch that ended the last call, if that returned a loss.
        self._spared: Any = lambda: None
        self._has_loss = False
        # Where the parts of this batch's stretches begin.
        self._starts: list[int] = []
        # In a backward pass: the part of the tape that it has reached.
        self._reached: tuple[Any, float] = (lambda: None), math.inf
        self._restored: list[weakref.ref[Activation]] = []
        # Of the whole run.
        self.replays = 0
        # The planner replaces this at the end of each step.
        self.costs = ReplayCosts()

    @property
    def is_recording(self) -> bool:
        return self._is_on and self._thread == threading.get_ident()

    @property
    def open_bytes(self) -> int:
        """What the stretch that is being recorded holds."""
        return sum([x.value.size for x in self._cutter.open.activations if x.tensors])

    @property
    def is_batch_gone(self) -> bool:
        """Whether the script has let go of all that was saved since the batch began."""
        return len(self._starts) > 1 and not self.holdings.stretches

    @property
    def has_hooks_on_top(self) -> bool:
        hooks = saved_tensors_hooks()
        return hooks is not None and hooks[0] is self._hooks[0]

    def may_start(self) -> bool:
        where = self.device.where
        return (
            self._thread is None
            and where.type in ("cpu", "cuda")
            and _native._autograd._saved_tensors_hooks_is_enabled()
            and saved_tensors_hooks() is None
            and is_plain_eager()
            and not (where.type == "cuda" and torch.cuda.is_current_stream_capturing())
        )

    def begin_batch(self) -> None:
        position = self._cutter.open.end
        self.holdings.begin_batch(position)
        self._starts = [position]
        self.costs.batches += 1

    def run(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Record a call. may_start must hold."""
        self._thread, self._stream = (
            threading.get_ident(),
            current_stream(self.device.where),
        )
        self._spared, self._has_loss = (lambda: None), False
        self._fit(self._cutter.open.end)
        self._switch(True)
        try:
            result = forward(*args, **kwargs)
            self._has_loss = _has_loss(result)
            return result
        finally:
            self._switch(False)
            self._cutter.cut()
            self._thread = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let code run with neither the mode nor the hooks."""
        was_recording = self.is_recording
        if was_recording:
            self._switch(False)
        try:
            yield
        finally:
            if was_recording:
                self._switch(True)

    @contextlib.contextmanager
    def sharded_unit(self) -> Iterator[None]:
        """Give an FSDP unit its own stretches, as its weights come and go with it."""
        outer = self.recorder.has_sharded_weights
        self._cut_at_unit()
        self.recorder.has_sharded_weights = True
        try:
            yield
        finally:
            self._cut_at_unit()
            self.recorder.has_sharded_weights = outer

    def before_checkpoint(self) -> None:
        """Count a checkpoint as one op, whose stretch will hold its saved inputs."""
        self._cutter.cut()
        self._cutter.open.end += 1

    def before_backward(self) -> None:
        """Drop what the script has let go of since, and release unneeded sources."""
        if self._thread is None:
            self._fit(self._cutter.open.end, is_last=True)
            for stretch in self.holdings.stretches:
                if not any(x.is_dropped for x in stretch.activations):
                    stretch.forget()
                    stretch.count()

    def after_backward(self) -> None:
        if self._thread is None:
            self._drop_restored()
            self._reached = (lambda: None), math.inf
            for stretch in self.holdings.stretches:
                stretch.remade = {}
                stretch.count()
            if self.holdings.held_bytes:
                self._sample(self._cutter.open.end)
            else:
                self.observer.on_sample(NOTHING_HELD)

    def before_update(self) -> None:
        """Copy the trained weights that a waiting graph needs, before they change."""
        for stretch in self.holdings.stretches:
            for snapshot in stretch.sources.values():
                if snapshot.is_trained:
                    snapshot.separate()

    def _switch(self, is_on: bool) -> None:
        if is_on:
            stacks.add_mode(self.recorder)
            stacks.add_hooks(self._hooks)
        else:
            stacks.remove_mode(self.recorder)
            stacks.remove_hooks(self._hooks)
        self._is_on = is_on

    def _may_record(self) -> bool:
        """Whether the op is on this tape's thread and stream, and under its hooks."""
        return (
            self.has_hooks_on_top
            and self._thread == threading.get_ident()
            and current_stream(self.device.where) == self._stream
        )

    def _cut_at_unit(self) -> None:
        self._cutter.cut()
        self._cutter.open.starts_a_unit = True

    def _close(self, stretch: Stretch) -> None:
        if not stretch.activation_refs:
            return
        with unobserved(), self.observer.on_failure():
            self.holdings.add(stretch)
        self.costs.forward_seconds += sum([op.estimate for op in stretch.ops])
        self._starts += [*stretch.joints, stretch.end]
        if self._has_loss and stretch.end == self._cutter.open.end:
            self._spared = weakref.ref(stretch)
        self._fit(stretch.end)

    def _fit(self, position: int, is_last: bool = False) -> None:
        with unobserved(), self.observer.on_failure():
            spared, excess = self._spared(), -math.inf
            if is_last:
                excess = self.holdings.fit_for_backward(spared)
            excess = max(excess, self.holdings.fit(position, spared, self._is_on))
            self.observer.after_fit(excess)
            self._sample(position)

    def make_room(self) -> bool:
        """Go to the lowest plan at once, and return whether that has freed anything."""
        holdings = self.holdings
        if is_in_backward():
            return self._make_room_in_backward()
        before = holdings.held_bytes - holdings.dropped_bytes
        with unobserved(), self.observer.on_failure():
            holdings.allowance = LOWEST
            holdings.drop_waiting()
            holdings.fit(self._cutter.open.end, None, is_recording=False)
            if holdings.held_bytes - holdings.dropped_bytes == before:
                return self.observer.on_shortage()
        return holdings.held_bytes - holdings.dropped_bytes < before

    def _sample(self, position: int, current: Stretch | None = None) -> None:
        if not self.observer.is_sampling:
            return
        others = [x for x in self.holdings.stretches if x is not current]
        held = sum([x.held_bytes for x in others])
        full = sum([x.eager_bytes for x in others])
        own = None
        if current is not None:
            part = current.part_at(position + 1)
            end = [*current.joints, current.end][part]
            remade = {*current.sources_before(part)}
            held, own = held + sum([value.size for value in remade]), 0
            for value, snapshot in current.own_sources:
                if snapshot.first_read < position:
                    held += value.size * (snapshot.tensor is not None)
                else:
                    own += value.size
            for x in current.activations:
                if x.value.is_temporary and current.part_at(x.last_use) < part:
                    held += x.value.size * bool(x.tensors and x.value not in remade)
                    full += x.value.size
                elif x.value.is_temporary and x.first_use < end:
                    # What only a later op has saved is freed before this part's peak.
                    own += x.value.size
        position = max(position - self.holdings.origin, 0)
        self.observer.on_sample(Sample(position, held, full, own))

    def _pack(self, x: torch.Tensor) -> tuple[Any, int, int]:
        """Return an activation, a place and a position, or a tensor and its version."""
        with _native._DisableTorchDispatch(), _native.DisableTorchFunction():
            if is_dense(x) and self._may_record() and not is_weight(x):
                value = value_of(x)
                if value.is_temporary:
                    return self._hold(value, x)
        with _native.DisableTorchFunction():
            return x.detach() if may_be_output(x) else x, x._version, UNRECORDED

    def _hold(self, value: Value, x: torch.Tensor) -> tuple[Activation, int, int]:
        cutter, activation = self._cutter, value.activation()
        position = cutter.open.end
        if activation is not None and activation.tensors:
            activation.last_use = position
            return activation, activation.add(x), position
        stretch, closed = cutter.open, None
        if UNRECORDED < value.position < stretch.start:
            if cutter.on_trial is not None and value.position >= cutter.on_trial.start:
                stretch = cutter.on_trial
            elif (closed := self.holdings.stretch_of(value.position)) is not None:
                stretch = closed
        activation = Activation(value, stretch, position)
        stretch.activation_refs.append(weakref.ref(activation))
        place = activation.add(x)
        if closed is not None:
            self.holdings.adopt(activation)
        elif stretch is cutter.open:
            cutter.saved_bytes += value.size
        return activation, place, position

    def _unpack(self, packed: tuple[Any, int, int]) -> torch.Tensor:
        activation, place, position = packed
        if position == UNRECORDED:
            return checked(activation, place)
        stretch = activation.stretch
        if not activation.tensors or self.observer.is_sampling:
            with unobserved():
                self._reach(stretch, position, activation.is_dropped)
                return activation.get(place)  # type: ignore[no-any-return]
        return activation.get(place)  # type: ignore[no-any-return]

    def _reach(self, stretch: Stretch, position: int, is_dropped: bool) -> None:
        """Restore what the backward pass needs, now that it has come to position."""
        is_backward = is_in_backward()
        if is_backward and self._thread is None:
            with self.observer.on_failure():
                self._note_progress(stretch, position)
        if is_dropped:
            self._drop_restored()
            restored = self._replay(stretch, stretch.part_at(position))
            self.replays += 1
            if not is_backward or keeps_graph():
                self._restored = [*map(weakref.ref, restored)]
            elif not any(x.is_dropped for x in stretch.activations):
                stretch.forget()

    def _replay(self, stretch: Stretch, last: int) -> list[Activation]:
        first, where = self.holdings.first_part(stretch, last), self.device.where

        def make_room() -> bool:
            nonlocal first
            had_others, first = first < last, last
            return had_others or self._make_room_in_backward()

        return retrying(
            lambda: stretch.replay(first, last, where.type, self.costs), make_room
        )

    def _make_room_in_backward(self) -> bool:
        """Free memory without joining stretches, as one is being differentiated."""
        has_freed = False
        with unobserved(), self.observer.on_failure():
            has_freed = self.holdings.drop_closed() or self.observer.on_shortage()
        return has_freed

    def _note_progress(self, stretch: Stretch, position: int) -> None:
        place = bisect.bisect_left(self._starts, position) - 1
        start = self._starts[place] if place >= 0 else 0
        previous, previous_start = self._reached
        if start >= previous_start or not stretch.start <= position <= stretch.end:
            return
        self._reached = weakref.ref(stretch), start
        if (left := previous()) is not None:
            left.count()
        self._sample(start, stretch)
        if left is not stretch and (
            coming := self.holdings.stretch_of(stretch.start - 1)
        ):
            for stored in host_copies.on_host(coming):
                stored.fetch()

    def _drop_restored(self) -> None:
        """Drop again what a replay has restored, which retain_graph would keep."""
        for ref in self._restored:
            if (x := ref()) is not None and may_drop(x):
                x.drop()
        self._restored = []


def _has_loss(result: Any) -> bool:
    values = result.values() if isinstance(result, dict) else result
    found = values if isinstance(result, (dict, tuple, list)) else [result]
    return any(
        type(x) is torch.Tensor and x.dim() == 0 and x.requires_grad for x in found
    )
