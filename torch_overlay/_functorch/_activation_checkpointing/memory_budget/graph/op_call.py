"""One call of one op, at concrete sizes. Equal calls cost the same."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch import fx


if TYPE_CHECKING:
    from collections.abc import Callable

    from .sizes import Sizes


_PLAIN = (int, float, complex, str, type(None))
_OPTIONS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Operand:
    """The shape, layout, type and device of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The elements of storage that it reaches over."""
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides))
        return reach + 1 if self.numel else 0

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class OpCall(NamedTuple):
    """An op with descriptions of its arguments. One that has none is `...`."""

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Any

    @classmethod
    def of(cls, op: Any, args: Any, kwargs: Any, result: Any, sizes: Sizes) -> OpCall:
        def describe(x: Any) -> Any:
            if isinstance(x, fx.Node):
                return describe(x.meta.get("val", ...))
            if isinstance(x, (tuple, list)):
                return tuple(map(describe, x))
            if isinstance(x, dict):
                # The arguments and results of a user's Triton kernel, by name.
                return describe([*x.values()])
            if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                shape, strides = (
                    tuple(map(sizes.value, s)) for s in (x.shape, x.stride())
                )
                return Operand(shape, strides, x.dtype, x.device)
            if isinstance(x, torch.SymInt):
                return sizes.value(x)
            if isinstance(x, (torch.SymFloat, torch.SymBool)):
                return 1.0 if isinstance(x, torch.SymFloat) else True
            return x if isinstance(x, _PLAIN + _OPTIONS) else ...

        return cls(op, describe(args), describe([*kwargs.items()]), describe(result))

    @classmethod
    def of_node(cls, node: fx.Node, sizes: Sizes) -> OpCall:
        return cls.of(node.target, node.args, node.kwargs, node, sizes)

    @property
    def packet(self) -> Any:
        return getattr(self.op, "overloadpacket", self.op)

    @property
    def inputs(self) -> list[Operand]:
        return [x for x in leaves((self.args, self.kwargs)) if isinstance(x, Operand)]

    @property
    def results(self) -> list[Operand]:
        return [x for x in leaves(self.result) if isinstance(x, Operand)]

    @property
    def device(self) -> torch.device:
        devices = [x.device for x in self.results + self.inputs]
        return next((d for d in devices if d.type != "cpu"), torch.device("cpu"))

    @property
    def is_builtin(self) -> bool:
        return getattr(self.op, "namespace", None) in ("aten", "prims")

    def arguments(
        self, make: Callable[[Operand], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        return build(self.args, make), {k: build(v, make) for k, v in self.kwargs}


def build(value: Any, make: Callable[[Operand], Any]) -> Any:
    if isinstance(value, tuple):
        return [build(part, make) for part in value]
    return make(value) if isinstance(value, Operand) else value


def frozen(value: Any) -> Any:
    return tuple(map(frozen, value)) if isinstance(value, (list, tuple)) else value


def leaves(value: Any) -> list[Any]:
    if not isinstance(value, tuple):
        return [value]
    return [leaf for part in value for leaf in leaves(part)]
