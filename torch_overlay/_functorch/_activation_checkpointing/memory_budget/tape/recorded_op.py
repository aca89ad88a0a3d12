"""One call of an op, in a form that holds no tensor and can be run again."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch

from ..costs.flops import flops
from ..graph.op_call import OpCall, Operand
from ..offload import fetching
from . import kernel_settings


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..device.base import Device
    from ..storages import Layout
    from .values import Value


_MOST_CACHED = 4096
# By the op and what it was called on.
_flops: dict[object, int] = {}


class View:
    """Stands for a tensor: a value, and how its elements are laid out."""

    __slots__ = ("value", "layout")

    def __init__(self, value: Value, layout: Layout) -> None:
        self.value, self.layout = value, layout


class RecordedOp:
    """One call of an op, with a View in place of each tensor among its arguments."""

    __slots__ = (
        *("op", "args", "kwargs", "reads", "writes", "results", "moved_bytes"),
        *("position", "draw", "settings", "default_dtype", "estimate"),
    )

    def __init__(self, op: Any) -> None:
        self.op = op
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.reads: list[View] = []
        # Each value that it overwrites, with the one that it leaves.
        self.writes: list[tuple[Value, Value]] = []
        # The new tensors among its results, each with its place.
        self.results: list[tuple[int, View]] = []
        self.position = self.moved_bytes = 0
        # Its generator, and the state in which it found that.
        self.draw: tuple[torch.Generator, torch.Tensor] | None = None
        # Only for an op whose kernel they choose.
        self.settings: kernel_settings.Settings | None = None
        self.default_dtype = torch.get_default_dtype()
        # Its time, once its stretch has been closed.
        self.estimate = 0.0

    @property
    def made(self) -> list[Value]:
        return [x.value for _, x in self.results] + [new for _, new in self.writes]

    def run(self, tensor_for: Callable[[View], Any], device_type: str) -> list[Any]:
        args = [_build(x, tensor_for) for x in self.args]
        kwargs = {name: _build(x, tensor_for) for name, x in self.kwargs.items()}
        if fetching.active is not None and not self.writes:
            args = fetching.active.operands(self.op, args)
        dtype = torch.get_default_dtype()
        if self.draw is not None:
            generator, state = self.draw
            present = generator.get_state()
            generator.set_state(state)
        if dtype is not self.default_dtype:
            torch.set_default_dtype(self.default_dtype)
        try:
            if self.settings is None:
                return flattened(self.op._op(*args, **kwargs))
            with kernel_settings.applied(device_type, self.settings):
                return flattened(self.op._op(*args, **kwargs))
        finally:
            if dtype is not self.default_dtype:
                torch.set_default_dtype(dtype)
            if self.draw is not None:
                generator.set_state(present)

    def seconds(self, device: Device) -> float:
        """Estimate its time from its sizes and the device's nominal speeds."""
        if self.settings is None or not self.reads:
            return device.launch_seconds + device.seconds(self.moved_bytes)
        views = [*self.reads, *(x for _, x in self.results)]
        flags = [x for x in self.args if type(x) is bool]
        key = self.op, *[x.layout[1] for x in views], *flags
        if (count := _flops.get(key)) is None:
            if len(_flops) == _MOST_CACHED:
                _flops.clear()
            count = _flops[key] = flops(self._as_call(device.where))
        dtype = self.reads[0].layout[0]
        return device.launch_seconds + device.seconds(self.moved_bytes, count, dtype)

    def _as_call(self, where: torch.device) -> OpCall:
        def describe(x: Any) -> Any:
            if isinstance(x, View):
                return Operand(tuple(x.layout[1]), x.layout[2], x.layout[0], where)
            return tuple(map(describe, x)) if isinstance(x, (list, tuple)) else x

        results = describe([x for _, x in self.results] or self.reads[:1])
        result = results[0] if len(results) == 1 else results
        return OpCall(
            self.op, describe(self.args), describe([*self.kwargs.items()]), result
        )


def flattened(result: Any) -> list[Any]:
    if not isinstance(result, (tuple, list)):
        return [result]
    return [x for each in result for x in flattened(each)]


def _build(x: Any, tensor_for: Callable[[View], Any]) -> Any:
    if type(x) is View:
        return tensor_for(x)
    if type(x) is list:
        return [tensor_for(each) if type(each) is View else each for each in x]
    return x
