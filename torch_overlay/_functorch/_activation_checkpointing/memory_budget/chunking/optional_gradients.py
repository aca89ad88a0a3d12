"""Spares a returned tensor, such as the logits, a gradient of zeros as large as it.

Autograd makes those for an output that the loss does not use. If only a loop reads
the gradient, the graph takes a number in its place, which carries the real gradient
in the rare case that there is one.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._C._functorch import is_legacy_batchedtensor


if TYPE_CHECKING:
    from collections.abc import Callable


class OptionalGradients(NamedTuple):
    """The incoming gradients that a graph can do without, by their outputs' places."""

    # All that the backward graph takes, in its order.
    taken: tuple[int, ...]
    optional: tuple[int, ...]

    def spare(
        self, apply: Any, on_gradient: Callable[[int], None]
    ) -> Callable[..., Any]:
        """Return the apply method of an autograd function that makes no such zeros.

        on_gradient is given the size of each real gradient that comes in their place.
        """
        stock = apply.__self__
        for k in self.optional:
            # Or else the number would be copied out to the gradient's shape.
            meta = stock.metadata.subclass_tangent_meta[self.taken.index(k)]
            meta.memory_format.memory_format = torch.contiguous_format

        def forward(ctx: Any, *args: Any) -> Any:
            outputs = stock.forward(ctx, *args)
            ctx.set_materialize_grads(False)
            ctx.output_types = {
                k: (outputs[k].shape, outputs[k].dtype, outputs[k].device)
                for k in self.taken
            }
            return outputs

        def backward(ctx: Any, *args: Any) -> Any:
            # From 2.13 they come in a list, for the callee to empty.
            is_boxed = isinstance(args[0], list)
            gradients = args[0] if is_boxed else list(args)
            for k, (shape, dtype, device) in ctx.output_types.items():
                if k in self.optional and not _is_batched(gradients[k]):
                    token = torch.zeros((), dtype=dtype, device=device)
                    if gradients[k] is not None:
                        on_gradient(gradients[k].nbytes)
                        token.gradient = gradients[k].contiguous()  # type: ignore[attr-defined]
                    gradients[k] = token
                elif gradients[k] is None:
                    gradients[k] = torch.zeros(shape, dtype=dtype, device=device)
            return stock.backward(ctx, *([gradients] if is_boxed else gradients))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        spared: Callable[..., Any] = type(stock)(
            stock.__name__, (stock,), methods
        ).apply
        return spared


def _is_batched(x: torch.Tensor | None) -> bool:
    return x is not None and is_legacy_batchedtensor(x)


def given_gradient(x: torch.Tensor) -> torch.Tensor | None:
    """Return the gradient that x carries. Compiled autograd passes it directly."""
    return x if x.dim() else getattr(x, "gradient", None)
