"""Sorts the ops that scripts apply to logits, as nodes of Dynamo's graphs.

The last axis of the logits is the wide one, and the others number their rows.
"""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import fx

from ..graph.sizes import tensors_in


if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence


MATMULS = ("linear", "matmul", "mm")
TRANSPOSES = ("t", "T", "mT", "transpose")
RESHAPES = ("view", "reshape")
SELECTIONS = ("getitem", "flatten", "unbind", "chunk", "split", *RESHAPES)
ELEMENTWISE = (
    *("float", "double", "half", "bfloat16", "to", "contiguous", "clone", "detach"),
    *("mul", "div", "truediv", "add", "sub", "neg", "tanh"),
)
_SOFTMAXES = ("softmax", "log_softmax")

_NAMES = {
    function: name
    for name in (*MATMULS, *TRANSPOSES, *SELECTIONS, *ELEMENTWISE, *_SOFTMAXES)
    for owner in (operator, torch, torch.Tensor, F)
    for function in (getattr(owner, name, None), getattr(owner, f"__{name}__", None))
    if callable(function) and not isinstance(function, (type, torch.dtype))
}
# Newer releases trace these two attributes as ops.
_NAMES |= {torch.ops.aten.numpy_T: "T", torch.ops.aten.mT: "mT"}


def name_of(target: Any, args: Sequence[Any] = ()) -> str:
    """Return the name of a function or a method, if it may be one of those above."""
    if target is getattr:
        return str(args[1])
    return target if isinstance(target, str) else _NAMES.get(target, "")


def node_name(node: fx.Node) -> str:
    is_call = node.op in ("call_function", "call_method") and "out" not in node.kwargs
    return name_of(node.target, node.args) if is_call else ""


def value_of(x: Any) -> Any:
    """Return x with each node replaced by the value that Dynamo traced it with."""
    return fx.map_arg(x, lambda node: node.meta.get("example_value"))


def is_plain(x: object) -> bool:
    """Whether it is a dense tensor, real or fake, and of no subclass."""
    kinds = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
    return type(x) in kinds and x.layout == torch.strided  # type: ignore[attr-defined]


def is_row_wise(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], x: torch.Tensor
) -> bool:
    """Whether the call does the same to each row of x, whichever rows x holds."""
    if name in _SOFTMAXES:
        return bool(kwargs.get("dim", args[1] if len(args) > 1 else None) == -1)
    others = [y for y in tensors_in([*args, *kwargs.values()]) if y is not x]
    return name in ELEMENTWISE and not any(y.dim() for y in others)


def selects_rows(name: str, args: Sequence[Any], x: torch.Tensor, result: Any) -> bool:
    """Whether the call picks or rearranges whole rows of x, its first argument."""
    if name not in SELECTIONS or args[0] is not x or tensors_in([*args[1:]]):
        return False
    # In a list, an index picks by value, and the sizes of a split name the width.
    index = args[1] if len(args) > 1 else ()
    parts = index if isinstance(index, tuple) else (index,)
    if name not in RESHAPES and any(isinstance(part, list) for part in parts):
        return False
    return all(
        y.dim()
        and isinstance(y.shape[-1], int)
        and (y.shape[-1], y.stride(-1), y.dtype) == (x.shape[-1], 1, x.dtype)
        for y in tensors_in(result)
    )


def reshaped_rows(args: Sequence[Any], width: int) -> list[Any]:
    """Given the arguments of a view of the logits, return its shape at this width."""
    sizes = args[1] if isinstance(args[1], (tuple, list)) else args[1:]
    return [*sizes[:-1], width]
