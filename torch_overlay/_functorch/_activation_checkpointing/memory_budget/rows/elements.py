"""Reads single elements of a matrix that is not in memory, and adds to them.

A contrastive loss reads its diagonal so, and its backward pass adds to it.
"""

from __future__ import annotations

from typing import Any

import torch

from .nodes import Node, Pass


def positions(node: Node, rows: Any, columns: Any) -> tuple[Any, Any] | None:
    """Return two indices as vectors with no negative number, if they are that plain."""
    where = node.sample.device
    for x in rows, columns:
        if not isinstance(x, torch.Tensor) or x.dtype != torch.int64 or x.dim() != 1:
            return None
    if len(rows) != len(columns):
        return None
    # This fails for a number that is out of range, as the op would have.
    rows = torch.arange(node.count, device=where)[rows]
    return rows, torch.arange(node.sample.shape[1], device=where)[columns]


def picked(node: Node, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    result, run = node.sample.new_empty(len(rows)), Pass(node)
    for start, stop in run.chunks():
        places, is_inside = _within(rows, start, stop)
        result = run.get(node, start, stop)[places, columns].where(is_inside, result)
    return result  # type: ignore[no-any-return]


class Scattered(Node):
    """Another node, with values added at some positions."""

    def __init__(self, base: Node, rows: Any, columns: Any, values: Any) -> None:
        super().__init__(base.count, [base])
        self._rows, self._columns, self._values = rows, columns, values.clone()
        self.sample = base.sample

    def compute(self, run: Pass, start: int, stop: int) -> Any:
        places, is_inside = _within(self._rows, start, stop)
        base, values = run.get(self.inputs[0], start, stop), self._values
        values = values.where(is_inside, values.new_zeros(()))
        return base.index_put((places, self._columns), values, accumulate=True)


def _within(rows: torch.Tensor, start: int, stop: int) -> tuple[Any, Any]:
    """Return each row's place in a chunk, and a mask, which takes no device sync."""
    return (rows - start) % (stop - start), (start <= rows) & (rows < stop)
