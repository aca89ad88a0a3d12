"""Expressions for the transpose of another, as a contrastive loss needs."""

from __future__ import annotations

from typing import Any

import torch

from .nodes import Head, Held, Node, Pass, RowOp


aten = torch.ops.aten
_SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar


class Columns(Node):
    """Any node's transpose. Each of its chunks takes a pass over all of that node."""

    def __init__(self, source: Node) -> None:
        super().__init__(source.sample.shape[1], (), source.chunk)
        self.source, self.sample = source, source.sample.new_empty(0, source.count)
        self.depth = source.depth + 1

    def compute(self, run: Pass, start: int, stop: int) -> Any:
        result = self.sample.new_empty(stop - start, self.source.count)
        own = Pass(self.source)
        for first, last in own.chunks():
            result[:, first:last] = own.get(self.source, first, last)[:, start:stop].T
        return result


def transposed(node: Node) -> Node | None:
    """Return the transpose of a head's result, or of an element-wise function of it."""
    if isinstance(node, Head) and node.bias is None:
        size = node.nbytes * node.chunk // node.count
        return Head(size, node.weight.tensor.T, node.hidden.tensor.T, None)
    if not isinstance(node, RowOp) or not _is_elementwise(node.op):
        return None
    args = [transposed(x) if isinstance(x, Node) else x for x in node.args]
    if all(isinstance(x, Node) or _is_scalar(x) for x in args):
        return RowOp(node.op, *args, **node.kwargs)
    return None


def terms_of(node: Node) -> list[tuple[Node, bool]]:
    """Return nodes that add up to node, each with whether it is to be transposed.

    A product with a term that is transposed is then the other product with its source.
    """
    if isinstance(node, Columns):
        return [(node.source, True)]
    terms = []
    if isinstance(node, RowOp) and not node.kwargs and len(node.args) == 2:
        a, b = node.args
        if node.op is aten.add.Tensor and len(node.inputs) == 2:
            terms = [*terms_of(a), *terms_of(b)]
        elif node.op in _SCALINGS and isinstance(a, Node) and _is_scalar(b):
            terms = terms_of(a)
            if any(is_transposed for _, is_transposed in terms):
                terms = [(RowOp(node.op, x, b), flag) for x, flag in terms]
    is_usual = all(x.sample.dtype == node.sample.dtype for x, _ in terms)
    return terms if is_usual and any(flag for _, flag in terms) else [(node, False)]


def _is_elementwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or op is aten._to_copy.default


def _is_scalar(x: object) -> bool:
    return not x.tensor.dim() if isinstance(x, Held) else isinstance(x, (int, float))
