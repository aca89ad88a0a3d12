"""Moves what compiled calls have saved to the host, if nothing else makes them fit.

It needs no plan. Before each pass of a call, the memory in use and the peak of the
call's plan tell whether it fits. If it does not, the saved tensors that are needed last
are moved.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from typing import Any, TYPE_CHECKING

import torch

from ..graph.sizes import tensors_in
from ..heads.ops import is_plain
from ..offload import saved_tensors
from .optimizer_steps import OptimizerSteps
from .placement import Weights
from .tracker import CallObserver


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..offload.saved_tensors import OffloadedStorage
    from .placement import Placement
    from .tracker import CallTracker, GraphCall


class Offloader(CallObserver):
    """Moves saved tensors and optimizer state for a run, and counts what it moves."""

    def __init__(self, placement: Placement, tracker: CallTracker) -> None:
        self.placement, self.host, self._tracker = placement, placement.host, tracker
        self._steps = OptimizerSteps(placement)
        # Whether calls have their lowest plans, so that moving is all that is left.
        self.may_move: Callable[[], bool] = lambda: True
        # Whether the run is being measured, as it is whenever something has changed.
        self.is_measuring: Callable[[], bool] = lambda: True
        # The peak of this step's eager code, as far as it has been measured.
        self.eager_peak: Callable[[], int] = int
        # Of the last whole step: the bytes that were moved, and those waited for.
        self.moved = self.waited_for = 0
        # The room that was left at that step's highest pass, going by the plans.
        self.unused = 0
        # Whether a compile has left garbage, which holds tensors.
        self.has_garbage = False
        # Whether any step has moved saved tensors.
        self.has_moved_activations = False

        self._peak = self._highest_pass = self._moved = self._waited_for = 0
        # The addresses of each call's weights. A measured call outlives its model.
        self._weights: weakref.WeakKeyDictionary[GraphCall, set[int]]
        self._weights = weakref.WeakKeyDictionary()
        self._offloaded: weakref.WeakKeyDictionary[GraphCall, list[Any]]
        self._offloaded = weakref.WeakKeyDictionary()
        self._storages: weakref.WeakValueDictionary[object, OffloadedStorage]
        self._storages = weakref.WeakValueDictionary()
        self._leaving: list[OffloadedStorage] = []
        # What had crossed the link for the optimizers and for late weights before.
        self._crossed = 0
        # The steps since the last that was measured.
        self._steady = 0

    @property
    def activation_bytes(self) -> int:
        """The saved tensors that are only on the host now."""
        storages = [*self._storages.values()]
        return sum(each.size for each in storages if each.is_needed_from_host)

    @property
    def _is_idle(self) -> bool:
        """Whether the run has been seen to fit, so that calls need no attention."""
        return not (self.host.size or self.placement.reserve or self.is_measuring())

    def note_moved(self, size: int) -> None:
        self.has_moved_activations |= size > 0
        self._moved += size

    def end_step(self) -> None:
        placement, before = self.placement, self._crossed
        late = placement.streamer.fetcher.late_bytes
        self._crossed = 2 * self._steps.crossed_bytes + late
        self.moved = self._moved + placement.state_bytes
        self.waited_for = self._waited_for + self._crossed - before
        # Ever more rarely, so that a rare long batch finds its memory pinned.
        self._steady = 0 if self.is_measuring() else self._steady + 1
        if self._steady.bit_count() <= 1:
            self.host.trim_idle()
        self.unused = placement.room - self._peak
        self._peak = self._highest_pass = self._moved = self._waited_for = 0

    def run_forward(
        self, call: GraphCall, forward: Callable[..., Any], *args: Any
    ) -> Any:
        if self._is_idle:
            return forward(*args)
        weights = [x for x in args if isinstance(x, torch.nn.Parameter)]
        self._weights[call] = {*map(_address, weights)}
        self.placement.note(weights if self.is_measuring() else ())
        cost = call.compiled.cost(call.values, call.graph.use)
        # What must go before this pass has to be waited for.
        self._make_room(cost.forward, args, is_certain=True)
        self._finish_leaving()
        # What must go before its backward pass or the next call overlaps with it.
        self._highest_pass = max(self._highest_pass, cost.peak)
        # The eager code between two graphs, such as a last norm, is not known. Once
        # tensors are moving, it is left as much room as any pass takes.
        needed = self._highest_pass + call.held_bytes if self._storages else cost.peak
        self._make_room(needed, args, is_certain=needed == cost.peak)
        leaving = sum(each.size for each in self._leaving)
        self._peak = max(self._peak, self.placement.level - leaving + cost.peak)
        try:
            with self.placement.streamer.switched(self.placement.has_weights_on_host):
                return forward(*args)
        finally:
            self._finish_leaving()

    def before_backward(self, call: GraphCall, gradients: Any) -> None:
        if self._is_idle:
            return
        if self._storages:
            self._collect_garbage()
        for storage in self._stored_for(call):
            self._waited_for += storage.size * storage.is_needed_from_host
            storage.fetch()
        cost = call.compiled.cost(call.values, call.graph.use)
        peak = (
            self.placement.level
            + cost.backward
            - cost.saved_bytes
            - _incoming(gradients)
        )
        self._peak = max(self._peak, peak)
        self.placement.streamer.fetcher.give_way(peak - self.placement.room)
        # The call before it comes next, and can be fetched while it runs.
        earlier = [
            *itertools.takewhile(lambda c: c is not call, [*self._tracker.alive])
        ]
        coming = self._stored_for(earlier[-1]) if earlier else []
        size = sum(each.size for each in coming if each.is_needed_from_host)
        if earlier and earlier[-1].graph is not call.graph:
            peak = max(peak, self.placement.level + self._highest_pass)
        size += self.placement.streamer.fetcher.window
        if peak + size <= self.placement.room:
            for storage in coming:
                storage.fetch()

    def before_batch(self) -> None:
        self.placement.streamer.fetcher.begin_batch()
        self._steps.before_batch()

    def step(self, optimizer: Any, step: Any, args: Any, kwargs: Any) -> Any:
        """Run an optimizer's step method."""
        if self._is_idle and not self._steps.is_new(optimizer):
            return step(*args, **kwargs)
        with self.placement.streamer.switched(False):
            return self._steps.step(optimizer, step, args, kwargs, self._peak_so_far)

    def place_loaded(self, optimizer: Any, state: dict[str, Any]) -> None:
        self._steps.place_loaded(optimizer, state)

    def _peak_so_far(self) -> int:
        self._peak = max(self._peak, self.eager_peak())
        return self._peak

    def _stored_for(self, call: GraphCall) -> list[OffloadedStorage]:
        return [*filter(None, (ref() for ref in self._offloaded.get(call, ())))]

    def _make_room(self, size: int, args: tuple[Any, ...], is_certain: bool) -> None:
        """Start to move the oldest calls' tensors, until size more bytes will fit.

        If that is not enough and the bytes are certain to be needed, weights go too.
        """
        lacking = self.placement.lacking(size)
        if lacking <= 0 or not self.host.limit or not self.may_move():
            return
        if self._collect_garbage():
            lacking = self.placement.lacking(size)
        # What this call takes, such as a mask, stays on the device in any case.
        staying = {_address(x) for x in args}
        for call in [*self._tracker.alive]:
            if lacking <= 0:
                return
            # Reading what a checkpoint has packed would compute it again.
            is_movable = call not in self._offloaded and not call.graph.is_under_hooks
            if is_movable and (node := call.node()) is not None:
                weights = self._weights.get(call, set())
                moved = saved_tensors.offload(
                    node, self.host, staying | weights, self._storages
                )
                self._offloaded[call] = [*map(weakref.ref, moved)]
                self._leaving += moved
                self.note_moved(sum(each.size for each in moved))
                lacking -= sum(each.size for each in moved)
        if lacking > 0 and is_certain and self.placement.state is Weights.ON_DEVICE:
            self.placement.move_weights()

    def _collect_garbage(self) -> bool:
        had_garbage, self.has_garbage = self.has_garbage, False
        if had_garbage:
            gc.collect()
        return had_garbage

    def _finish_leaving(self) -> None:
        while self._leaving:
            self._leaving.pop().finish_copy()


def _address(x: Any) -> int:
    return int(x.untyped_storage()._cdata) if is_plain(x) else 0


def _incoming(gradients: Any) -> int:
    """Return the bytes of incoming gradients, which must not be counted twice."""
    return sum(x.nbytes for x in tensors_in(gradients) if is_plain(x))
