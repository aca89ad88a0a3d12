"""Adds an embedding's gradient into the head's that it is tied to, and not into zeros.

Once the logits are chunked, a second tensor of the weight's size would be the peak.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch

from .axes import argument
from .hoisting import is_zero
from .inlining import replace_by
from .row_ops import CASTS


if TYPE_CHECKING:
    from torch import fx


aten, prims = torch.ops.aten, torch.ops.prims

_SCATTERS = (
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten._unsafe_masked_index_put_accumulate.default,
)


def add_in_place(total: fx.Node) -> None:
    """Add an embedding's gradient into the other term of total, if it has one."""
    terms = total.all_input_nodes
    values = [n.meta["val"] for n in (total, *terms)]
    if not (
        len(terms) == 2
        and argument(total, "alpha") == 1
        and all(isinstance(x, torch.Tensor) for x in values)
        and len({str((x.shape, x.stride(), x.dtype)) for x in values}) == 1
    ):
        return
    for term, other in (terms, terms[::-1]):
        scatter = term.all_input_nodes[0] if term.target in CASTS else term
        if not (
            scatter.target in _SCATTERS
            and argument(scatter, "accumulate") is not False
            and is_zero(scatter.args[0])
            and len(scatter.users) == len(term.users) == 1
        ):
            continue
        if scatter is term:
            total.prepend(scatter)
            scatter.update_arg(0, other)
            total.replace_all_uses_with(scatter)
        elif len(indices := argument(scatter, "indices")) == 1:
            rows, mask = argument(scatter, "values"), argument(scatter, "mask")
            tokens, weight = indices[0].meta["val"], other.meta["val"]
            is_plain = str(rows.meta["val"].shape) == str(
                tokens.shape + weight.shape[1:]
            )
            if is_plain and weight.dim() == 2 and tokens.dtype != torch.bool:
                operands = [other, indices[0], rows, *filter(None, [mask])]
                replace_by(total, _add_rows, operands)
        return


def _add_rows(total: Any, tokens: Any, rows: Any, mask: Any = None) -> Any:
    """Add rows into a narrower total, having summed those of each token in their dtype.

    The sums are kept at one of each token's places in the batch, so they take no more
    memory than rows does.
    """
    count, where = total.shape[0], total.device
    if mask is not None:
        zero = aten.full.default([], 0, dtype=rows.dtype, device=where)
        rows = aten.where.self(mask, rows, zero)
    tokens = aten.remainder.Scalar(tokens, count)
    places = prims.iota.default(
        tokens.numel(),
        start=0,
        step=1,
        dtype=torch.int64,
        device=where,
        requires_grad=False,
    )
    places = aten.view.default(places, tokens.shape)
    by_token = aten.full.default([count], 0, dtype=torch.int64, device=where)
    by_token = aten.index_put.default(by_token, [tokens], places)
    places = aten.index.Tensor(by_token, [tokens])
    shape = [tokens.numel(), total.shape[1]]
    sums = aten.full.default(shape, 0, dtype=rows.dtype, device=where)
    sums = aten.index_put.default(sums, [places], rows, True)
    new = aten.add.Tensor(
        aten.index.Tensor(sums, [places]), aten.index.Tensor(total, [tokens])
    )
    new = prims.convert_element_type.default(new, total.dtype)
    return aten.index_put.default(total, [tokens], new)
