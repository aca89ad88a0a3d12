"""Follows the calls of compiled graphs, and measures a step while it is asked to."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..joint_graph import Caller
from ..sizes import tensors_in
from .census import Census, storages_of, take_census
from .graphs import Call
from .meters import meter_for, Reading
from .timeline import Event, Ran


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..options import Allowance
    from .graphs import Graph


class Step(NamedTuple):
    events: list[Event]
    readings: list[Reading]
    # At its start and at its end.
    before: Census
    after: Census
    reserved_before: int

    @property
    def peak(self) -> Reading:
        return Reading(*map(max, zip(*self.readings)))

    @property
    def drift(self) -> int:
        """What the meter missed, as when DDP frees its first buckets."""
        return abs(self.readings[-1].level - self.after.total)


class Watch:
    def __init__(self, device: torch.device) -> None:
        self.device, self.meter = device, meter_for(device)
        self.census = Census()
        # The batches since the last step ended.
        self.batches = 0
        self._alive: dict[Call, None] = {}
        self._was_alive: tuple[Call, ...] = ()
        self._events: list[Event] = []
        self._readings: list[Reading] = []
        self._before, self._reserved_before = self.census, 0

    @property
    def is_between_batches(self) -> bool:
        return not self._alive

    def saved_bytes(self, graph: Graph) -> int:
        """Return what the calls of graph that await their backward pass have saved."""
        calls = [call for call in self._alive if call.graph is graph]
        return sum(graph.offer(call.allowance, call.values).held for call in calls)

    def count(self, collect: bool = True) -> Any:
        """Take a census, and return the storages. Garbage would make runs differ."""
        if collect:
            gc.collect()
        census, storages = take_census(self.device)
        self.census = census._replace(total=self.meter.level(census.total))
        return storages

    def start(self) -> None:
        self.meter.stop()
        self._begin(self.count())

    def _begin(self, storages: Any) -> None:
        self._events, self._readings, self._before = [], [], self.census
        self._was_alive = tuple(self._alive)
        self.meter.start(self.census.total, storages)
        self._reserved_before = self.meter.glance().reserved

    def end_step(self) -> Step | None:
        """Return it if the meter ran throughout. The next step is measured too."""
        if self.meter.is_blocked:
            return None
        gc.collect()
        self.mark(Ran.EAGER)
        is_whole = self.meter.is_running
        readings = self._readings + self.meter.read()
        self.meter.stop()
        storages = self.count(collect=False)
        step = Step(
            self._events, readings, self._before, self.census, self._reserved_before
        )
        self._begin(storages)
        return step if is_whole and len(readings) == len(step.events) else None

    def mark(
        self, ran: Ran, call: Call | None = None, is_retained: bool = False
    ) -> None:
        if self.meter.is_running:
            alive = tuple(c for c in self._was_alive if is_retained or c is not call)
            self._events.append(Event(ran, alive, call))
            self.meter.mark()
            self._was_alive = tuple(self._alive)

    def run(
        self,
        graph: Graph,
        allowance: Allowance | None,
        forward: Callable[..., Any],
        args: Any,
    ) -> Any:
        """forward is the apply method of the graph's autograd function."""
        call = Call(graph, allowance, graph.depth, graph.values)
        if self.is_between_batches:
            self.batches += 1
            if self.meter.is_running:
                # A profiler's events would pile up over a long accumulation.
                self._readings += self.meter.read()
        self.mark(Ran.EAGER)
        outputs = forward(*args)
        nodes = (getattr(x, "grad_fn", None) for x in outputs)
        if (node := next(filter(None, nodes), None)) is not None:
            self._follow(call, node)
        if self.meter.is_running and graph.caller is None:
            call.outputs = self._references(outputs)
        self.mark(Ran.FORWARD, call)
        return outputs

    def _references(self, outputs: Any) -> list[list[tuple[StorageWeakRef, int]]]:
        """For each output: its memory, and how many hold that beside the outputs."""
        each = {id(x): self._storages(x) for x in outputs}
        holders = Counter(ref for refs in each.values() for ref in refs)
        return [
            [(ref, _holders(ref) - holders[ref]) for ref in each[id(x)]]
            for x in outputs
        ]

    def _storages(self, x: Any) -> list[StorageWeakRef]:
        return [*map(StorageWeakRef, storages_of(tensors_in(x), self.device).values())]

    def _follow(self, call: Call, node: Any) -> None:
        def end() -> None:
            if self._alive.pop(call, False) is None:
                call.graph.depth -= 1

        def before_backward(gradients: Any) -> None:
            if self.meter.is_running:
                given = storages_of(tensors_in(gradients), self.device).values()
                call.incoming = sum(storage.nbytes() for storage in given)
                _learn_caller(call)
                self.mark(Ran.EAGER)

        def after_backward() -> None:
            is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
            if not is_retained:
                end()
            self.mark(Ran.BACKWARD, call, is_retained)

        self._alive[call] = None
        call.graph.depth += 1
        weakref.finalize(node, end).atexit = False
        # Compiled autograd would trace the hooks.
        if not torch._dynamo.compiled_autograd.compiled_autograd_enabled:
            node.register_prehook(before_backward)
            _call_after_backward(node, after_backward)


def _call_after_backward(node: Any, hook: Callable[[], None]) -> None:
    """For a hook of its own, autograd would hold the node's gradients to the end."""
    node.after_backward, function = hook, node._forward_cls
    if "is_followed" not in vars(function):
        backward = function.backward

        def followed(ctx: Any, *args: Any) -> Any:
            gradients = backward(ctx, *args)
            if hasattr(ctx, "after_backward"):
                ctx.after_backward()
            return gradients

        function.is_followed, function.backward = True, staticmethod(followed)


def _holders(ref: StorageWeakRef) -> int:
    return 0 if ref.expired() else int(torch._C._storage_Use_Count(ref.cdata))


def _learn_caller(call: Call) -> None:
    graph = call.graph
    if graph.caller is None and graph.menu and call.outputs:
        # A tensor subclass is several outputs in the graph, so places would not match.
        is_plain = len(call.outputs) == len(graph.menu.default.scalable.outputs)
        released = [
            k
            for k, refs in enumerate(call.outputs)
            if all(_holders(ref) <= own for ref, own in refs)
        ]
        graph.caller = Caller()
        if is_plain and call.allowance in graph.menus:
            sheet = graph.menus[call.allowance].chosen
            saved = [k for k in released if sheet.scalable.outputs[k] in sheet.plans[0]]
            graph.caller = Caller(tuple(released), measured=tuple(saved))
        graph.offer.cache_clear()
