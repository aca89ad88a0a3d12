"""Keeps an optimizer's state on the host, and brings a part of it back at a time.

The state stays where the script expects it, in optimizer.state, as tensors on the host.
Its copies run on the current stream, and have ended when the step returns.
"""

from __future__ import annotations

import contextlib
from typing import Any, TYPE_CHECKING

import torch
from torch import optim
from torch.utils.weak import WeakIdKeyDictionary

from ..heads.ops import is_plain


if TYPE_CHECKING:
    from collections.abc import Iterator

    from .host import Host


# Each updates a parameter from its own gradient and state alone.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop, optim.ASGD),
)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def why_left_alone(optimizer: Any) -> str:
    """Return why an optimizer's state cannot be moved, or "" if it can."""
    if type(optimizer) not in _ELEMENTWISE:
        return "it is not one of torch.optim's element-wise optimizers"
    groups = optimizer.param_groups
    if any(group.get("capturable") or group.get("differentiable") for group in groups):
        return "it is capturable or differentiable"
    if not all(map(is_plain, parameters_of(optimizer))):
        return "its parameters are sharded, or of a tensor subclass"
    return ""


def parts_of(parameters: list[torch.Tensor], size: int) -> list[list[torch.Tensor]]:
    """Group parameters into parts of at most size bytes, the largest first."""
    parts: list[list[torch.Tensor]] = []
    total = 0
    for x in sorted(parameters, key=lambda x: -x.nbytes):
        total += x.nbytes
        if not parts or total > size:
            parts.append([])
            total = x.nbytes
        parts[-1].append(x)
    return parts


@contextlib.contextmanager
def only(optimizer: Any, part: list[torch.Tensor]) -> Iterator[None]:
    """Hide all other parameters from the optimizer."""
    wanted, before = {*map(id, part)}, [g["params"] for g in optimizer.param_groups]
    try:
        for group in optimizer.param_groups:
            group["params"] = [x for x in group["params"] if id(x) in wanted]
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, before):
            group["params"] = parameters


class OptimizerStates:
    """Moves the state of single parameters. state is optimizer.state[parameter]."""

    def __init__(self, host: Host) -> None:
        self._host = host
        # By tensor on the host: its device.
        self._homes = WeakIdKeyDictionary()
        # By tensor on the device: the memory on the host that it came from.
        self._slots = WeakIdKeyDictionary()

    def is_on_host(self, parameter: torch.Tensor, state: dict[str, Any]) -> bool:
        return any(self._is_away(x, parameter) for x in _tensors(state).values())

    def bytes_of(self, state: dict[str, Any]) -> int:
        return sum(x.nbytes for x in _tensors(state).values())

    def fetch(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        for name, x in _tensors(state).items():
            if self._is_away(x, parameter):
                state[name] = x.to(parameter.device, non_blocking=True, copy=True)
                if x in self._homes:
                    self._slots[state[name]] = x

    def offload(self, state: dict[str, Any]) -> None:
        """Move as much as the host has room for."""
        for name, x in _tensors(state).items():
            slot = self._slots.pop(x, None)
            if slot is None and (memory := self._host.empty(x.nbytes)) is not None:
                # Fused kernels want the layout of the parameter.
                strides = torch.empty_like(x, device="meta").stride()
                slot = memory.view(x.dtype).as_strided(x.shape, strides)
                self._homes[slot] = x.device
            if slot is not None:
                state[name] = slot.copy_(x, non_blocking=True)

    def keep(self, state: dict[str, Any]) -> None:
        """Leave it on the device, and let go of the memory that it had on the host."""
        for x in _tensors(state).values():
            self._slots.pop(x, None)

    def wait(self) -> None:
        """Wait for the copies, since the script may read the state next."""
        if self._host.where.type != "cpu":
            torch.accelerator.current_stream(self._host.where).synchronize()

    def _is_away(self, x: torch.Tensor, parameter: torch.Tensor) -> bool:
        # A copy of the optimizer has its state on the host too.
        return x in self._homes or x.device != parameter.device


def _tensors(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Counters, which have no axes, stay where the optimizer has put them."""
    return {k: x for k, x in state.items() if is_plain(x) and x.dim() and x.numel()}
