"""Decides what goes to the host: only what nothing else can make fit.

It needs no plan. Before each pass of a call, the memory in use and the peak of the
call's plan tell whether it fits. If it does not, the saved tensors that are needed last
are moved. An optimizer's state stays on the device as far as the step's peak allows.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..graph.sizes import format_bytes, tensors_in
from ..heads.ops import is_plain
from ..offload import optimizer_state, saved_tensors
from ..offload.host import Host
from ..offload.optimizer_state import OptimizerStates
from .tracker import CallObserver


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..device.base import Device
    from ..offload.saved_tensors import OffloadedStorage
    from .tracker import CallTracker, GraphCall


# The most state that an element-wise optimizer keeps, in sizes of a parameter.
_STATE_PER_PARAMETER = 3
# The optimizer steps on this part of the budget at a time, or on one parameter.
_PART = 1 / 128
# Once some state must move, so much more of the budget is left free. That costs a few
# copies, and lets the graphs have faster plans, which fragment memory differently.
_SLACK = 0.05
# The share of the budget that weights, gradients and a loaded state may fill.
_LOADED_SHARE = 1 / 2


class Offloader(CallObserver):
    """One for a run's budget. limit returns the bytes that may be allocated."""

    def __init__(
        self,
        device: Device,
        tracker: CallTracker,
        host_limit: int,
        limit: Callable[[], int],
    ) -> None:
        self._device, self._tracker, self._limit = device, tracker, limit
        self.host = Host(device.where, host_limit)
        self._states = OptimizerStates(self.host)
        # Whether calls have their lowest plans, so that moving is all that is left.
        self.may_move: Callable[[], bool] = lambda: True
        # Whether the run is being measured, as it is whenever something has changed.
        self.is_measuring: Callable[[], bool] = lambda: True
        # The peak of this step's eager code, as far as it has been measured.
        self.eager_peak: Callable[[], int] = int
        # The bytes to keep free, for what measured steps took beyond their plans.
        self.reserve = 0
        # The optimizers whose state had to stay, each with the reason.
        self._whole: dict[str, str] = {}
        # Of the last whole step: the bytes that were moved, and those waited for.
        self.moved = self.waited_for = 0
        # The room that was left at that step's highest pass, going by the plans.
        self.unused = 0
        # Whether a compile has left garbage, which holds tensors.
        self.has_garbage = False
        # Whether any step has moved saved tensors.
        self.has_moved_activations = False

        self._peak = self._highest_pass = self._moved = self._waited_for = 0
        self._parameters: weakref.WeakKeyDictionary[GraphCall, list[Any]]
        self._parameters = weakref.WeakKeyDictionary()
        self._offloaded: weakref.WeakKeyDictionary[GraphCall, list[Any]]
        self._offloaded = weakref.WeakKeyDictionary()
        self._storages: weakref.WeakValueDictionary[object, OffloadedStorage]
        self._storages = weakref.WeakValueDictionary()
        self._leaving: list[OffloadedStorage] = []
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        # The parameters whose state has been loaded, and has had no step since.
        self._unplaced = WeakIdKeyDictionary()

    @property
    def left_alone(self) -> list[str]:
        """Describe what it would have moved, but could not."""
        found = [
            f"the state of {name} stays on the device, as {why}"
            for name, why in self._whole.items()
        ]
        if self.host.is_full:
            limit = format_bytes(self.host.limit)
            found.append(
                f"more stays on the device because TORCH_MEMORY_HOST_BUDGET is {limit}"
            )
        return found

    @property
    def activation_bytes(self) -> int:
        """The saved tensors that are only on the host now."""
        storages = [*self._storages.values()]
        return sum(each.size for each in storages if each.is_needed_from_host)

    @property
    def _is_idle(self) -> bool:
        """A run that has been seen to fit pays nothing for each call."""
        return not (self.host.size or self.reserve or self.is_measuring())

    @property
    def room(self) -> int:
        """The bytes that may be allocated before something has to move."""
        return self._limit() - self.reserve

    def lacking(self, size: int) -> int:
        """Return what has to move for a pass to allocate size more bytes."""
        return self._level() + size - self.room

    def note_moved(self, size: int) -> None:
        self.has_moved_activations |= size > 0
        self._moved += size

    def end_step(self) -> None:
        self.moved, self.waited_for = self._moved, self._waited_for
        self.unused = self.room - self._peak
        self._peak = self._highest_pass = self._moved = self._waited_for = 0

    def run_forward(
        self, call: GraphCall, forward: Callable[..., Any], *args: Any
    ) -> Any:
        if self._is_idle:
            return forward(*args)
        self._parameters[call] = [x for x in args if isinstance(x, torch.nn.Parameter)]
        cost = call.compiled.cost(call.values, call.graph.use)
        # What must go before this pass has to be waited for.
        self._make_room(cost.forward, args)
        self._finish_leaving()
        # What must go before its backward pass or the next call overlaps with it.
        self._highest_pass = max(self._highest_pass, cost.peak)
        # The eager code between two graphs, such as a last norm, is not known. Once
        # tensors are moving, it is left as much room as any pass takes.
        needed = self._highest_pass + call.held_bytes if self._storages else cost.peak
        self._make_room(needed, args)
        leaving = sum(each.size for each in self._leaving)
        self._peak = max(self._peak, self._level() - leaving + cost.peak)
        try:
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
        peak = self._level() + cost.backward - cost.saved_bytes - _incoming(gradients)
        self._peak = max(self._peak, peak)
        # The call before it comes next, and can be fetched while it runs.
        earlier = [
            *itertools.takewhile(lambda c: c is not call, [*self._tracker.alive])
        ]
        coming = self._stored_for(earlier[-1]) if earlier else []
        size = sum(each.size for each in coming if each.is_needed_from_host)
        if earlier and earlier[-1].graph is not call.graph:
            peak = max(peak, self._level() + self._highest_pass)
        if peak + size <= self.room:
            for storage in coming:
                storage.fetch()

    def step(
        self, optimizer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run an optimizer's step method, a part at a time if that is needed."""
        if self._is_idle and optimizer in self._seen:
            return step(*args, **kwargs)
        self._seen.add(optimizer)
        parameters = [
            x
            for x in optimizer_state.parameters_of(optimizer)
            if x.device == self._device.where
        ]
        new = sum(
            x.nbytes
            for x in parameters
            if x.requires_grad and not optimizer.state.get(x)
        )
        is_away = any(
            self._states.is_on_host(x, optimizer.state.get(x, {})) for x in parameters
        )
        self._peak = max(self._peak, self.eager_peak() if new or self.reserve else 0)
        peak = max(self._peak, self._level())
        is_short = peak + _STATE_PER_PARAMETER * new > self.room
        if not is_away and not (is_short and (new or self.reserve) and self.host.limit):
            return step(*args, **kwargs)
        if why := optimizer_state.why_left_alone(optimizer):
            self._whole[type(optimizer).__name__] = why
            return step(*args, **kwargs)
        closure, loss = kwargs.get("closure", args[1] if len(args) > 1 else None), None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._optimizers.add(optimizer)
        try:
            self._step_in_parts(optimizer, step)
        finally:
            self._states.wait()
        return loss

    def place_loaded(
        self, optimizer: Any, parameter: Any, state: dict[str, Any]
    ) -> None:
        """load_state_dict has just put one parameter's state on the device.

        If the device is filling up, it waits on the host for a step to show the peak.
        """
        trained = sum(x.nbytes for x in optimizer_state.parameters_of(optimizer))
        is_tight = self._level() + trained > _LOADED_SHARE * self.room
        if is_tight and parameter.device == self._device.where:
            if not optimizer_state.why_left_alone(optimizer):
                self._optimizers.add(optimizer)
                self._unplaced[parameter] = None
                self._states.offload(state)
                self._states.wait()

    def bring_back(self) -> None:
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                self._states.fetch(parameter, state)

    def _step_in_parts(self, optimizer: Any, step: Callable[..., Any]) -> None:
        states, room = self._states, self.room
        trained = [
            x for x in optimizer_state.parameters_of(optimizer) if x.grad is not None
        ]
        parts = optimizer_state.parts_of(trained, int(_PART * self._limit()))
        # How much more state may stay on the device while the passes run.
        spare, slack = room - self._peak, 0.0
        # The most state that one part has on the host, and so brings back at once.
        largest = 0
        state = optimizer.state
        # The state of a parameter on another device is not the budget's to move.
        is_new = {
            x: not state.get(x) or x in self._unplaced
            for x in trained
            if x.device == self._device.where
        }
        left = sum(x.nbytes for x in is_new if is_new[x])
        for part, coming in zip(parts, [*parts[1:], []]):
            is_away = {x: states.is_on_host(x, state.get(x, {})) for x in part}
            try:
                self._fetch(optimizer, part)
                with optimizer_state.only(optimizer, part):
                    step(optimizer)
            finally:
                left -= sum(x.nbytes for x in part if is_new.get(x))
                # The next part has to fit as well, with its temporaries.
                following = min(left, 1.5 * sum(x.nbytes for x in coming))
                away = 0
                for x in filter(is_new.__contains__, part):
                    size = states.bytes_of(state.get(x, {}))
                    if is_new[x]:
                        self._unplaced.pop(x, None)
                        level = self._level() + max(
                            following * size / max(x.nbytes, 1), largest
                        )
                        to_come = left * size / max(x.nbytes, 1)
                        if to_come + size > spare or level > room:
                            slack = _SLACK * room
                        # The peak may be that of the passes, or that of this step.
                        stays = size <= spare - slack and level <= room - slack
                        spare -= size * stays
                    else:
                        stays = not is_away[x] and not (spare < 0 and self.reserve)
                        spare += size * (not stays and not is_away[x])
                    if stays:
                        states.keep(state.get(x, {}))
                    else:
                        states.offload(state.get(x, {}))
                        away += size
                        largest = max(largest, away)
                        self._moved += size
                        self._waited_for += 2 * size

    def _fetch(self, optimizer: Any, part: list[torch.Tensor]) -> None:
        """If fragmentation has taken the room for this state, all other state goes."""
        states, wanted = self._states, {*map(id, part)}
        for x in part:
            try:
                states.fetch(x, optimizer.state.get(x, {}))
            except torch.OutOfMemoryError:
                for other, state in optimizer.state.items():
                    if id(other) not in wanted and other.device == x.device:
                        if not states.is_on_host(other, state):
                            states.offload(state)
                states.fetch(x, optimizer.state[x])

    def _level(self) -> int:
        now = self._device.in_use()
        return now.level if now else 0

    def _stored_for(self, call: GraphCall) -> list[OffloadedStorage]:
        return [*filter(None, (ref() for ref in self._offloaded.get(call, ())))]

    def _make_room(self, size: int, args: tuple[Any, ...]) -> None:
        """Start to move the oldest calls' tensors, until size more bytes will fit."""
        lacking = self.lacking(size)
        if lacking <= 0 or not self.host.limit or not self.may_move():
            return
        if self._collect_garbage():
            lacking = self.lacking(size)
        # What this call takes, such as a mask, stays on the device in any case.
        staying = {_address(x) for x in args}
        for call in [*self._tracker.alive]:
            if lacking <= 0:
                return
            # Reading what a checkpoint has packed would compute it again.
            is_movable = call not in self._offloaded and not call.graph.is_under_hooks
            if is_movable and (node := call.node()) is not None:
                weights = {*map(_address, self._parameters.get(call, ()))}
                moved = saved_tensors.offload(
                    node, self.host, staying | weights, self._storages
                )
                self._offloaded[call] = [*map(weakref.ref, moved)]
                self._leaving += moved
                self.note_moved(sum(each.size for each in moved))
                lacking -= sum(each.size for each in moved)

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
    """A plan's backward pass counts these, and they are in memory already."""
    return sum(x.nbytes for x in tensors_in(gradients) if is_plain(x))
