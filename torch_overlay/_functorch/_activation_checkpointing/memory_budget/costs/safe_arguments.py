"""Says which kernels may be run on made-up tensors, and makes those tensors.

A wrong index, offset or seed can crash the process or, on an accelerator, trip an
assert that ends it. So a kernel runs only if all that it is given is known to be valid.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch

from ..graph.op_call import leaves
from ..rules.known_ops import is_collective


if TYPE_CHECKING:
    from ..graph.op_call import OpCall, Operand


aten = torch.ops.aten

# Their integer operands are plain numbers, masks, or indices for which 0 is in range.
_TAKE_ZEROS = (
    *(aten.embedding, aten.embedding_dense_backward, aten.gather, aten.index_select),
    *(aten.index, aten._unsafe_index, aten.index_put, aten._unsafe_index_put),
    *(aten.index_add, aten.index_copy, aten.index_fill, aten.scatter, aten.scatter_add),
    *(aten.scatter_reduce, aten.nll_loss_forward, aten.nll_loss_backward),
    *(aten.nll_loss2d_forward, aten.nll_loss2d_backward, aten.native_dropout_backward),
    *(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward),
    *(aten.adaptive_max_pool2d_backward, aten.adaptive_max_pool3d_backward),
    *(aten.sort, aten.topk, aten.cumsum, aten.sum, aten.mean, aten.any, aten.all),
    *(aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin, aten.cat),
    *(aten._to_copy, aten.copy, aten.clone, aten.constant_pad_nd, aten._int_mm),
    *(aten.slice_scatter, aten.select_scatter, aten.tril, aten.triu, aten.nonzero),
    *(aten.masked_fill, aten.masked_select, torch.ops.prims.convert_element_type),
)
# Their only integer operands are a seed and an offset, which they read only for
# dropout. Some kernels want those on the host, wherever the graph says that they are.
_ATTENTION_BACKWARD = (
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_cudnn_attention_backward,
)


def may_run(call: OpCall) -> bool:
    op, operands = call.op, call.inputs + call.results
    if not isinstance(op, torch._ops.OpOverload) or is_collective(op):
        return False
    if any(x is ... for x in leaves((call.args, call.kwargs))):
        return False
    if not operands or any(x.device.type == "meta" for x in operands):
        return False
    # An empty operand may stand for a workspace whose real size is not known.
    if "assert" in op.name() or not all(x.numel for x in call.inputs):
        return False
    has_integers = not all(
        x.dtype.is_floating_point or x.dtype.is_complex for x in call.inputs
    )
    if call.is_builtin:
        return (
            not has_integers
            or torch.Tag.pointwise in op.tags
            or call.packet in (*_TAKE_ZEROS, *_ATTENTION_BACKWARD)
        )
    # A custom op may assert anything, draw from a generator of its own, or talk to
    # other ranks. On the CPU a failed assert is only an exception.
    return not (
        has_integers
        or call.device.type != "cpu"
        or torch.Tag.nondeterministic_seeded in op.tags
        or op._schema.is_mutable
        or not call.results
        or (torch.distributed.is_available() and torch.distributed.is_initialized())
    )


def made_up_arguments(call: OpCall) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = call.arguments(_made_up)
    if call.packet in _ATTENTION_BACKWARD:
        names = [argument.name for argument in call.op._schema.arguments]
        return [], dict(zip(names, args)) | kwargs | {"dropout_p": 0.0}
    return args, kwargs


def _made_up(x: Operand) -> torch.Tensor:
    """Index 0 is always in range, 0.5 in every domain, and True selects the most."""
    value = 0.5 if x.dtype.is_floating_point else x.dtype == torch.bool
    flat = torch.full((x.span,), value, dtype=x.dtype, device=x.device)
    return flat.as_strided(x.shape, x.strides)
