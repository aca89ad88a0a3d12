"""Scales gradients that were computed for an incoming gradient of 1.

A product is right while the true gradient is finite. It is not in a batch with no
labels, whose summed loss the script divides by a count of 0. Computed late, the masks
would turn that infinity into zeros, where the product gives 0 * inf. So the ops that
give one number a row are run again on the true gradient, to see what gets through.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx


aten = torch.ops.aten


class GradientScale(NamedTuple):
    """What one result of a loop has yet to be multiplied by."""

    tangent: fx.Node
    # The true gradients of the rows, where they enter the wide tensors. None if a wide
    # tensor is masked, since they then do not tell what gets through.
    entries: list[fx.Node] | None
    # Whether the result is a sum over all rows.
    is_total: bool


def scaled(
    part: fx.Node, factor: GradientScale, call: Callable[..., fx.Node]
) -> fx.Node:
    """Return part multiplied by factor. call adds an op to the graph."""

    def where(condition: fx.Node, x: fx.Node, y: fx.Node) -> fx.Node:
        return call(aten.where.self, condition, x, y)

    def is_finite(x: fx.Node) -> fx.Node:
        return call(aten.lt.Scalar, call(aten.abs.default, x), math.inf)

    def constant(value: float, like: fx.Node) -> fx.Node:
        x: Any = like.meta["val"]
        return call(aten.full.default, [], value, dtype=x.dtype, device=x.device)

    tangent = factor.tangent
    zero, nan = constant(0, tangent), constant(math.nan, tangent)
    # NaN if a gradient that is not finite gets past the masks in any row, or else 0.
    leak = zero
    for entry in factor.entries or ():
        is_bad = call(aten.logical_not.default, is_finite(entry))
        leak = where(call(aten.any.default, is_bad), nan, leak)
    if factor.is_total and factor.entries is not None:
        return call(aten.mul.Tensor, part, where(is_finite(tangent), tangent, leak))
    # The rows that were masked are zero, and stay so unless all are and some leak.
    is_set = call(aten.ne.Scalar, part, 0)
    filler = where(call(aten.any.default, is_set), zero, leak)
    product = call(aten.mul.Tensor, part, where(is_finite(tangent), tangent, nan))
    return where(is_set, product, filler)
