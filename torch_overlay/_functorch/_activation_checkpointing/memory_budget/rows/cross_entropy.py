"""Computes a negative log-likelihood by chunks, and with it the head's gradients.

For a plain cross-entropy, the gradient of the logits is known in the forward pass but
for a factor. To take its products there saves computing the logits again. They are used
only if the gradient that autograd later builds is that same expression.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .nodes import Given, Head, Held, identity_of, Node, Pass, RowOp
from .products import Products


aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


class _Guess(NamedTuple):
    head: Head
    labels: object
    # It keeps the tensors of labels alive, and so their identities theirs.
    held: object
    products: Products


def negative_log_likelihood(
    node: Node, target: Any, weight: Any, reduction: int, ignored: int, trains: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return what nll_loss_forward does. trains is whether a backward pass may come."""
    labels = Given(target), None if weight is None else Held(weight)
    dtype, head, products = node.sample.dtype, _head_below(node), None
    # In float16, a gradient would underflow without the scaler's factor.
    if trains and reduction != _NONE and head and head.sample.dtype != torch.float16:
        products = Products.for_head(head, head)
    run, found, counts = Pass(node), [], target != ignored
    places = target.long() * counts
    factors = counts if weight is None else weight[places] * counts
    for start, stop in run.chunks():
        rows, mine = run.get(node, start, stop), slice(start, stop)
        found.append(
            aten.nll_loss_forward(rows, target[mine], weight, _NONE, ignored)[0]
        )
        if products is not None:
            rows = _gradient(rows, places[mine], factors[mine], products.dtype)
            products.add(rows, start, stop)
        del rows
    if products is not None and head is not None and isinstance(node, RowOp):
        node.guess = _Guess(head, _identity(*labels, ignored), labels, products)
    if reduction == _NONE:
        return torch.cat(found), node.sample.new_zeros(())
    wide = torch.promote_types(dtype, torch.float32)
    total, count = torch.cat(found).sum(dtype=wide), factors.sum(dtype=wide)
    return (total / count if reduction == _MEAN else total).to(dtype), count.to(dtype)


def _gradient(logarithms: Any, places: Any, factors: Any, dtype: torch.dtype) -> Any:
    """Return the logits' gradient for a summed loss. It may overwrite logarithms."""
    rows = logarithms.to(torch.promote_types(logarithms.dtype, torch.float32)).exp_()
    rows.scatter_add_(1, places[:, None], rows.new_full((len(rows), 1), -1))
    result = rows if rows.dtype == dtype else torch.empty_like(rows, dtype=dtype)
    return torch.mul(rows, factors[:, None], out=result)


def guessed_products(gradient: Node, head: Head) -> dict[object, torch.Tensor] | None:
    """Return the head's products, if the forward pass has taken them for gradient."""
    outer = _without_casts(gradient)
    if not _is_op(outer, aten._log_softmax_backward_data.default):
        return None
    inner, logarithms = outer.args[:2]
    if not _is_op(inner, aten.nll_loss_backward.default):
        return None
    scale, _, target, weight, reduction, ignored, count = inner.args
    guess = getattr(logarithms, "guess", None)
    if reduction == _NONE or guess is None or guess.head is not head:
        return None
    if guess.labels != _identity(target, weight, ignored):
        return None
    logarithms.guess, factor = None, scale.tensor
    if reduction == _MEAN:
        factor = torch.where(count.tensor == 0, 0, factor.double() / count.tensor)
    return guess.products.results(factor)  # type: ignore[no-any-return]


def _identity(target: Given, weight: Held | None, ignored: int) -> object:
    return (
        identity_of(target.held.tensor),
        weight and identity_of(weight.tensor),
        ignored,
    )


def _head_below(node: Node) -> Head | None:
    """Return the head if node is the log_softmax of its logits."""
    if not _is_op(node, aten._log_softmax.default):
        return None
    below = _without_casts(node.inputs[0])
    return below if isinstance(below, Head) else None


def _without_casts(node: Node) -> Any:
    while _is_op(node, aten._to_copy.default) and node.sample.is_floating_point():
        node = node.inputs[0]
    return node


def _is_op(node: object, op: Any) -> bool:
    return isinstance(node, RowOp) and node.op is op
