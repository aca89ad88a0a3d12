"""Measures a step: the memory in use from each pass of a unit to the next."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..context import keeps_graph
from ..device.base import Reading
from ..graph.joint import OutputUse
from ..graph.sizes import tensors_in
from ..tape.schedule import NOTHING_HELD
from .snapshot import (
    MemorySnapshot,
    parameters_in,
    storages_of,
    take_snapshot,
    trained_by,
    updated,
)
from .timeline import Interval, Ran
from .tracker import CallObserver


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..device.base import Device
    from .tracker import CallTracker, GraphCall


class MeasuredStep(NamedTuple):
    """The intervals of one step, each with what the meter read."""

    intervals: list[Interval]
    readings: list[Reading]
    before: MemorySnapshot
    after: MemorySnapshot
    reserved_before: int

    @property
    def peak(self) -> Reading:
        return Reading(*map(max, zip(*self.readings)))

    @property
    def drift(self) -> int:
        """What the meter missed, as when DDP frees its first buckets."""
        return abs(self.readings[-1].level - self.after.total)


class StepRecorder(CallObserver):
    """Has the meter mark where each pass begins and ends, for as long as it runs."""

    def __init__(self, device: Device, tracker: CallTracker) -> None:
        self.device, self.meter, self._tracker = device, device.new_meter(), tracker
        self.snapshot = MemorySnapshot()
        # Whether the script has traced a graph or shown an optimizer since the last
        # walk over Python's objects.
        self.has_news = True
        self._optimizers: list[weakref.ref[Any]] = []
        # By the id of each trained parameter, which the script may delete at any time.
        self._gradient_sizes: dict[int, int] = {}
        self._was_alive: tuple[GraphCall, ...] = ()
        self._in_snapshot: set[GraphCall] = set()
        self._intervals: list[Interval] = []
        self._readings: list[Reading] = []
        self._before, self._reserved_before = self.snapshot, 0
        # What the tape holds.
        self.held = NOTHING_HELD

    def start(self, has_collected: bool = False) -> None:
        self.meter.stop()
        if self.has_news and not has_collected:
            # Tracing leaves garbage that holds real tensors.
            gc.collect()
        storages = self.update_snapshot()
        self._intervals, self._readings, self._before = [], [], self.snapshot
        self._was_alive = tuple(self._tracker.alive)
        trained = trained_by(self._live_optimizers(), self.device.where)
        self._gradient_sizes = {id(x): size for x, size in trained}
        self.meter.start(self.snapshot.total, storages)
        self._reserved_before = self.meter.glance().reserved

    def stop(self) -> None:
        self.meter.stop()
        self._gradient_sizes, self._intervals, self.held = {}, [], NOTHING_HELD

    def update_snapshot(self) -> list[torch.UntypedStorage]:
        """Return the storages that are alive, if the meter needs to be told of them."""
        where, now = self.device.where, self.device.in_use()
        storages: list[torch.UntypedStorage] = []
        self._in_snapshot = set(self._tracker.alive)
        if self.has_news or now is None:
            self.snapshot, storages, optimizers = take_snapshot(where)
            self._optimizers, self.has_news = [*map(weakref.ref, optimizers)], False
        else:
            self.snapshot = updated(self.snapshot, self._live_optimizers(), where)
        if now is not None and now.level:
            # It includes what libraries hold.
            self.snapshot = self.snapshot._replace(total=now.level)
        return storages

    def held_since_snapshot(self) -> int:
        """Return what the calls that have been made since then keep in memory."""
        calls = [*self._tracker.alive]
        return sum(call.held_bytes for call in calls if call not in self._in_snapshot)

    def end_step(self) -> MeasuredStep | None:
        """Return the step if the meter ran throughout. The next one is measured too."""
        if self.has_news:
            gc.collect()
        self.mark(Ran.EAGER)
        intervals, readings = self._intervals, self._readings + self.meter.read()
        is_whole = self.meter.is_running and len(readings) == len(intervals)
        before, reserved_before = self._before, self._reserved_before
        self.start(has_collected=True)
        step = MeasuredStep(intervals, readings, before, self.snapshot, reserved_before)
        return step if is_whole else None

    def eager_peak(self) -> int:
        """Return the most that has been in use in this step while eager code ran."""
        self.mark(Ran.EAGER)
        self.flush()
        pairs = zip(self._intervals, self._readings)
        return max((r.high for each, r in pairs if each.ran is Ran.EAGER), default=0)

    def last_reading(self) -> Reading | None:
        """End the present interval, and return what was measured in it."""
        self.mark(Ran.EAGER)
        self.flush()
        return self._readings[-1] if self.meter.is_running and self._readings else None

    def flush(self) -> None:
        """Take the meter's readings, which would pile up over a long accumulation."""
        self._readings += self.meter.read()

    def mark(
        self, ran: Ran, call: GraphCall | None = None, is_retained: bool = False
    ) -> None:
        if self.meter.is_running:
            alive = tuple(c for c in self._was_alive if is_retained or c is not call)
            found, sizes = parameters_in(self._live_optimizers()), self._gradient_sizes
            gradients = sum(
                [
                    sizes[k]
                    for k, x in found.items()
                    if k in sizes and x.grad is not None
                ]
            )
            self._intervals.append(Interval(ran, alive, call, gradients, self.held))
            self.meter.mark()
            self._was_alive = tuple(self._tracker.alive)

    def run_forward(
        self, call: GraphCall, forward: Callable[..., Any], *args: Any
    ) -> Any:
        self.mark(Ran.EAGER)
        outputs = forward(*args)
        if self.meter.is_running and call.graph.output_use is None:
            call.outputs = self._references(outputs)
        self.mark(Ran.FORWARD, call)
        return outputs

    def before_backward(self, call: GraphCall, gradients: Any) -> None:
        if self.meter.is_running:
            given = storages_of(tensors_in(gradients), self.device.where).values()
            call.incoming = sum(storage.nbytes() for storage in given)
            _learn_output_use(call)
            self.mark(Ran.EAGER)

    def after_backward(self, call: GraphCall) -> None:
        self.mark(Ran.BACKWARD, call, keeps_graph())

    def _live_optimizers(self) -> list[Any]:
        return [x for ref in self._optimizers if (x := ref()) is not None]

    def _references(self, outputs: Any) -> list[list[tuple[StorageWeakRef, int]]]:
        """For each output: its memory, and how many hold that beside the outputs."""
        each = {
            id(x): [
                *map(
                    StorageWeakRef,
                    storages_of(tensors_in(x), self.device.where).values(),
                )
            ]
            for x in outputs
        }
        holders = Counter(ref for refs in each.values() for ref in refs)
        return [
            [(ref, _holders(ref) - holders[ref]) for ref in each[id(x)]]
            for x in outputs
        ]


def _holders(ref: StorageWeakRef) -> int:
    return 0 if ref.expired() else int(torch._C._storage_Use_Count(ref.cdata))


def _learn_output_use(call: GraphCall) -> None:
    """See which outputs the script has let go of, as the backward pass begins."""
    graph, table, plan = call.graph, call.compiled.table, call.compiled.plan
    if graph.output_use is not None or not (table and plan and call.outputs):
        return
    graph.output_use = OutputUse()
    simulation, saved, _ = table.entry(plan)
    # A tensor subclass is several outputs in the graph, so places would not match.
    if len(call.outputs) == len(simulation.outputs):
        released = tuple(
            k
            for k, refs in enumerate(call.outputs)
            if all(_holders(ref) <= own for ref, own in refs)
        )
        measured = tuple(k for k in released if simulation.outputs[k] in saved)
        graph.output_use = OutputUse(released, measured)
