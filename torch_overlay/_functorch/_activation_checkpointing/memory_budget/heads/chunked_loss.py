"""Computes a head and a loss on each of its rows, a chunk of rows at a time.

It needs no compiler. No logits are saved: the backward pass makes each chunk again.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
import torch.nn.functional as F

from ..device.lookup import device_for


if TYPE_CHECKING:
    from collections.abc import Callable

    # Given some rows of logits and those rows of the target, returns a result for each.
    RowLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


# Each chunk reads the whole weight, so very many would be slow.
_MOST_CHUNKS = 64


def row_losses(
    loss: RowLoss,
    chunk_bytes: int,
    target: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return loss(F.linear(hidden, weight, bias), target), in the dtype of hidden."""
    row_bytes = len(weight) * max(hidden.element_size(), 4)
    rows = max(chunk_bytes, hidden.nbytes) // row_bytes
    rows = max(rows, -(-len(hidden) // _MOST_CHUNKS), 1)
    device = hidden.device.type
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def loss_as_called(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, *autocast):
            return loss(logits, target)

    tensors = target, hidden, weight, bias
    return _RowLosses.apply(loss_as_called, rows, *tensors)  # type: ignore[no-any-return]


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: RowLoss, rows: int, *tensors: Any) -> torch.Tensor:
        target, hidden, *weights = tensors
        ctx.loss, ctx.rows = loss, rows
        ctx.save_for_backward(*tensors)
        with _without_autocast(hidden):
            weight, bias = _cast(weights, hidden.dtype)
            chunks = zip(hidden.split(rows), target.split(rows))
            return torch.cat([loss(F.linear(x, weight, bias), y) for x, y in chunks])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        target, hidden, *weights = ctx.saved_tensors
        needs = ctx.needs_input_grad[3:]
        with _without_autocast(hidden):
            weight, bias = _cast(weights, hidden.dtype)
            if torch.is_grad_enabled():
                # A second derivative needs the graph of this pass, and so the logits.
                losses = ctx.loss(F.linear(hidden, weight, bias), target)
                wanted = [x for x, need in zip([hidden, *weights], needs) if need]
                found = iter(
                    torch.autograd.grad(losses, wanted, gradient, create_graph=True)
                )
                return None, None, None, *[next(found) if n else None for n in needs]
            wide = torch.promote_types(hidden.dtype, torch.float32)
            of_hidden = torch.empty_like(hidden) if needs[0] else None
            of_weight = weight.new_zeros(weight.shape, dtype=wide) if needs[1] else None
            of_bias = weight.new_zeros(len(weight), dtype=wide) if needs[2] else None
            for start in range(0, len(hidden), ctx.rows):
                rows = slice(start, start + ctx.rows)
                x = hidden[rows]
                logits = F.linear(x, weight, bias)
                of_logits = _gradient_of(ctx.loss, logits, target[rows], gradient[rows])
                del logits
                if of_hidden is not None:
                    of_hidden[rows] = of_logits @ weight
                if of_weight is not None:
                    _add_product(of_weight, of_logits.T, x)
                if of_bias is not None:
                    of_bias += of_logits.sum(0, dtype=wide)
                del of_logits
        return None, None, None, of_hidden, of_weight, of_bias


def _gradient_of(
    loss: RowLoss, logits: torch.Tensor, target: torch.Tensor, gradient: torch.Tensor
) -> torch.Tensor:
    with torch.enable_grad():
        losses = loss(logits.requires_grad_(), target)
    return torch.autograd.grad(losses, logits, gradient)[0]


def _add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif device_for(total.device).has_mixed_precision_matmul(a.dtype):
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b


def _cast(weights: list[Any], dtype: torch.dtype) -> list[Any]:
    return [x if x is None else x.to(dtype) for x in weights]


def _without_autocast(x: torch.Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)
