"""Runs an optimizer's step, and keeps as much of its state on the device as fits."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.utils.weak import TensorWeakRef

from ..offload import mapped, optimizers
from ..offload.optimizers import parameters_of, state_of
from ..tape import stacks
from ..tape.spilling import Spiller


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .placement import Placement


# The most that an optimizer keeps or needs for a while, in sizes of a parameter.
_STATE_PER_PARAMETER = 3
# The optimizer steps on this part of the budget at a time, or on one parameter.
_PART = 1 / 128
# Once some state must move, so much more of the budget is left free. That costs a few
# copies, and lets the graphs have faster plans, which fragment memory differently.
_SLACK = 0.05
# The share of the budget that weights, gradients and a loaded state may fill.
_LOADED_SHARE = 1 / 2


class OptimizerSteps:
    """Runs each optimizer's step for a run, and places its state."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._host = placement, placement.host
        # The optimizers that have stepped, and those whose state has gone to the host
        # for want of knowing a step's peak.
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unplaced: weakref.WeakSet[Any] = weakref.WeakSet()
        # The state that will come back before the next batch.
        self._returning: list[TensorWeakRef] = []
        # The bytes that steps have taken from the host and given back.
        self.crossed_bytes = 0

    def is_new(self, optimizer: Any) -> bool:
        return optimizer not in self._seen

    def before_batch(self) -> None:
        """Bring state back now. Among the gradients it would have fragmented memory."""
        if self._returning:
            tensors, self._returning = [ref() for ref in self._returning], []
            self._placement.device.release_cache()
            alive = [x for x in tensors if x is not None]
            if size := sum(map(self._placement.bring_back, alive)):
                self._host.trim()
                self._placement.on_move(size)

    def step(
        self,
        optimizer: Any,
        step: Callable[..., Any],
        args: Any,
        kwargs: Any,
        peak: Callable[[], int],
    ) -> Any:
        """Run one step. peak returns the most that the passes are known to take."""
        placement, where = self._placement, self._host.where
        self._seen.add(optimizer)
        parameters = [x for x in parameters_of(optimizer) if x.device == where]
        state = state_of(optimizer, parameters)
        fresh = [x for x in parameters if not optimizer.state.get(x)]
        new = sum([x.nbytes for x in fresh if x.requires_grad])
        is_placing = new or placement.reserve or optimizer in self._unplaced
        spare = placement.room - max(peak() if is_placing else 0, placement.level)
        is_short = is_placing and spare < _STATE_PER_PARAMETER * new
        trained = [x for x in parameters if x.grad is not None]
        away = [x for x in (*trained, *state) if mapped.is_on_host(x)]
        if not (away or is_short) or not _may_move_state(optimizer):
            return step(*args, **kwargs)
        self.crossed_bytes += sum([x.nbytes for x in away])
        spare += self._size(state)
        try:
            return self._step(optimizer, step, args, kwargs, state)
        finally:
            if is_placing:
                self._place(optimizer, state_of(optimizer, parameters), spare)

    def place_loaded(self, optimizer: Any, state: dict[str, Any]) -> None:
        """Move a parameter's loaded state to the host if the device is filling up.

        It stays there until a step has shown the peak.
        """
        placement = self._placement
        trained = sum([x.nbytes for x in parameters_of(optimizer)])
        is_tight = placement.level + trained > _LOADED_SHARE * placement.room
        if is_tight and _may_move_state(optimizer):
            self._unplaced.add(optimizer)
            placement.move([x for x in state.values() if isinstance(x, torch.Tensor)])

    def _step(
        self, optimizer: Any, step: Any, args: Any, kwargs: Any, state: list[Any]
    ) -> Any:
        placement, part_bytes = self._placement, int(_PART * self._placement.room)
        slack = int(_SLACK * placement.room)

        def lacking(size: int) -> int:
            return placement.lacking(size + slack)

        spiller = Spiller(self._host, lacking, part_bytes)
        spiller.note(state)
        closure, loss = kwargs.get("closure", args[1] if len(args) > 1 else None), None
        if not optimizers.may_step_in_parts(optimizer):
            if closure is not None:
                # It runs whole passes, which make room by themselves.
                return step(*args, **kwargs)
            with placement.streamer.switched(True), _under(spiller):
                return step(*args, **kwargs)
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        trained = [x for x in parameters_of(optimizer) if x.grad is not None]
        for part in optimizers.parts_of(trained, part_bytes):
            used: list[Any] = [*part, *(x.grad for x in part)]
            away = [*filter(mapped.is_on_host, used + state_of(optimizer, part))]
            size = sum([x.nbytes for x in away])
            size += _STATE_PER_PARAMETER * sum([x.nbytes for x in part]) * bool(size)
            with (
                optimizers.only(optimizer, part),
                optimizers.on_device(away if lacking(size) <= 0 else []),
                _under(spiller),
            ):
                step(optimizer)
        return loss

    def _place(self, optimizer: Any, state: list[torch.Tensor], room: int) -> None:
        """Leave no more than room of state on the device. Weights come first there."""
        placement = self._placement
        if placement.has_weights_on_host:
            self._unplaced.add(optimizer)
            placement.move(state)
            return
        is_unplaced = optimizer in self._unplaced
        self._unplaced.discard(optimizer)
        away = [x for x in state if mapped.is_on_host(x)]
        spare = room - self._size(state)
        if spare < sum([x.nbytes for x in away]) * is_unplaced:
            spare -= int(_SLACK * placement.room)
        for x in state:
            if spare < 0:
                spare += placement.move([x])
        for x in away if is_unplaced else ():
            if x.nbytes <= spare:
                spare -= x.nbytes
                self._returning.append(TensorWeakRef(x))
        placement.track(state)

    def _size(self, tensors: list[torch.Tensor]) -> int:
        return sum([mapped.size_on(self._host.where, x) for x in tensors])


def _may_move_state(optimizer: Any) -> bool:
    """Whether neither a CUDA graph nor autograd depends on where the state is."""
    groups = optimizer.param_groups
    return not any(x.get("capturable") or x.get("differentiable") for x in groups)


@contextlib.contextmanager
def _under(mode: Spiller) -> Iterator[None]:
    stacks.add_mode(mode)
    try:
        yield
    finally:
        stacks.remove_mode(mode)
