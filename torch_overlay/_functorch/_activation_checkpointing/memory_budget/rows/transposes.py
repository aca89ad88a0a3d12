"""Turns an op on transposed matrices into one that rules.py knows."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree

from . import rules
from .columns import Columns, is_elementwise, transposed
from .rules import (
    BACKWARDS,
    by_rows,
    has_one_tensor,
    Lazy,
    SMALL_RESULTS,
    SOFTMAXES,
    Transposed,
)


aten = torch.ops.aten


def apply(op: Any, args: Any, kwargs: Any, trains: bool) -> Any:
    """As rules.apply, but any argument may be transposed."""
    if op is aten.mm.default or not any(isinstance(x, Transposed) for x in args):
        return rules.apply(op, args, kwargs, trains)
    if any(isinstance(x, torch.Tensor) for x in kwargs.values()):
        return None
    is_loss = op is aten.nll_loss_forward.default or op in BACKWARDS
    is_copy = kwargs.get("memory_format") == torch.contiguous_format
    if is_loss or is_copy or op in SOFTMAXES:
        # Their results are contiguous, whatever their arguments are.
        args = [*args]
        for k, x in enumerate(args):
            if isinstance(x, Transposed):
                node = transposed(x.node)
                if node is None and op not in BACKWARDS:
                    return None
                args[k] = by_rows(node or Columns(x.node))
        return rules.apply(op, args, kwargs, trains)
    if op in SMALL_RESULTS and has_one_tensor(args):
        args, place = [by_rows(args[0].node), *args[1:]], SMALL_RESULTS[op]
        axis = args[place] if place < len(args) else None
        if axis not in (0, 1, -1, [0], [1], [-1]):
            return None
        other = int(axis in (0, [0]))
        args[place] = [other] if isinstance(axis, list) else other
        found = rules.apply(op, args, kwargs, trains)
        return pytree.tree_map_only(torch.Tensor, lambda y: y.t().contiguous(), found)
    if op is aten.add.Tensor and {*map(type, args[:2])} == {Lazy, Transposed}:
        args = [by_rows(Columns(x.node)) if type(x) is Transposed else x for x in args]
        return rules.apply(op, args, kwargs, trains)
    if not is_elementwise(op) or not all(map(_leaves_it_transposed, args)):
        return None
    args = [by_rows(x.node) if isinstance(x, Transposed) else x for x in args]
    args = [torch.atleast_2d(x).T if _has_axes(x) else x for x in args]
    found = rules.apply(op, args, kwargs, trains)
    return found and Transposed(found.node)


def _leaves_it_transposed(x: object) -> bool:
    """An operand that is a whole matrix has a say in the layout of the result."""
    if isinstance(x, torch.Tensor) and x.dim() >= 2:
        return x.dim() == 2 and 1 in x.shape
    return not isinstance(x, Lazy)


def _has_axes(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dim() > 0
