"""Transposes and ops along columns, as a contrastive loss's second direction needs."""

from __future__ import annotations

from typing import Any

import torch

from .nodes import Given, Head, Held, Node, Pass, RowOp


aten = torch.ops.aten
_ELEMENTWISE = aten._to_copy, aten.zeros_like, aten.ones_like, aten.masked_fill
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
    if not isinstance(node, RowOp) or not is_elementwise(node.op):
        return None
    args = [*node.args]
    for k, x in enumerate(args):
        if isinstance(x, Node):
            if (found := transposed(x)) is None:
                return None
            args[k] = found
        elif isinstance(x, Held) and x.tensor.dim():
            args[k] = Given(x.tensor[:, None].expand(node.sample.shape[1], 1))
    return RowOp(node.op, *args, **node.kwargs)


def logsumexp(node: Node) -> torch.Tensor:
    top, rest = _top_and_rest(node)
    return top.where(top.isinf(), top + rest).to(node.sample.dtype)


def softmax(node: Node, is_logarithm: bool, dtype: torch.dtype) -> Node:
    for x in _top_and_rest(node):
        node = RowOp(aten.sub.Tensor, node, Held(x))
    return _cast(node if is_logarithm else RowOp(aten.exp.default, node), dtype)


def softmax_backward(
    gradient: Node, result: Node, is_logarithm: bool, dtype: torch.dtype
) -> Node:
    gradient, result = (_cast(x, _wide(x)) for x in (gradient, result))
    if is_logarithm:
        result = RowOp(aten.exp.default, result)
    else:
        gradient = RowOp(aten.mul.Tensor, gradient, result)
    run = Pass(gradient)
    total: Any = sum(run.get(gradient, *chunk).sum(0) for chunk in run.chunks())
    share = RowOp(aten.mul.Tensor, result, Held(total))
    return _cast(RowOp(aten.sub.Tensor, gradient, share), dtype)


def _top_and_rest(node: Node) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each column's maximum, and what its logsumexp adds to that."""
    total = node.sample.new_zeros(node.sample.shape[1], dtype=_wide(node))
    top, run = total + torch.finfo(total.dtype).min, Pass(node)
    for start, stop in run.chunks():
        rows = run.get(node, start, stop)
        before, top = top, top.maximum(rows.amax(0))
        total = total * (before - top).exp() + (rows - top).exp_().sum(0)
    return top, total.log()


def _wide(node: Node) -> torch.dtype:
    return torch.promote_types(node.sample.dtype, torch.float32)


def _cast(node: Node, dtype: torch.dtype) -> Node:
    is_cast = node.sample.dtype != dtype
    return RowOp(aten._to_copy.default, node, dtype=dtype) if is_cast else node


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


def is_elementwise(op: Any) -> bool:
    is_known = torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE
    return is_known and torch.Tag.nondeterministic_seeded not in op.tags


def _is_scalar(x: object) -> bool:
    return not x.tensor.dim() if isinstance(x, Held) else isinstance(x, (int, float))
