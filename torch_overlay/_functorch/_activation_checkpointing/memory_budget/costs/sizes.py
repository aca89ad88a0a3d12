"""Reads the sizes of fake tensors without adding guards."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils import _pytree as pytree


# What the partitioner takes an unbacked size to be.
_UNKNOWN_SIZE = 4096


def hint(size: Any) -> int:
    if isinstance(size, int):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def without_symbols(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return hint(value)
    if isinstance(value, torch.Tensor) and not all(type(n) is int for n in value.shape):
        return value.new_empty([hint(size) for size in value.shape])
    return value


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [
        x
        for x in pytree.tree_leaves(values)
        if isinstance(x, torch.Tensor) and x.layout == torch.strided
    ]


def numel(x: torch.Tensor) -> int:
    return math.prod(map(hint, x.shape))


def nbytes(x: torch.Tensor) -> int:
    return numel(x) * x.dtype.itemsize
