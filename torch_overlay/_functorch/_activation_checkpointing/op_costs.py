"""The FLOPs of an op, and the scratch memory that its kernel uses."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree, flop_counter

from .saved_set import wrapped_nodes


aten = torch.ops.aten

# What the partitioner takes an unbacked size to be.
_UNKNOWN_SIZE = 4096

_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_CPU_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_NEED_CONTIGUOUS = (
    aten._log_softmax,
    aten._log_softmax_backward_data,
    aten._safe_softmax,
    aten._softmax,
    aten._softmax_backward_data,
    aten.convolution,
    aten.convolution_backward,
    aten.embedding_dense_backward,
    aten.native_group_norm,
    aten.native_group_norm_backward,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
)


def flops(node: fx.Node) -> int:
    op = getattr(node.target, "overloadpacket", node.target)
    registry = flop_counter.flop_registry
    if op is _CPU_ATTENTION and op not in registry:
        op = aten._scaled_dot_product_flash_attention
    if op not in registry:
        return sum(map(flops, wrapped_nodes(node, recurse=False)))
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))
    values = (args, kwargs, node.meta.get("val"))
    # A formula may branch on sizes, which must not add guards.
    args, kwargs, result = pytree.tree_map(_without_symbols, values)
    return int(registry[op](*args, **kwargs, out_val=result))


def scratch_bytes(node: fx.Node) -> int:
    """Estimate how far an eager CPU kernel's allocations rise above its results.

    The terms follow allocator traces on one thread. Other devices' workspaces are
    not known.
    """
    inputs = _tensors([arg.meta.get("val") for arg in node.all_input_nodes])
    results = _tensors(node.meta.get("val"))
    if not inputs or not results or results[0].device.type != "cpu":
        return 0
    if not isinstance(node.target, torch._ops.OpOverload):
        return 0
    op, first = node.target.overloadpacket, inputs[0]
    scratch = 0
    if op in _NEED_CONTIGUOUS:
        scratch = sum(_bytes(x) for x in inputs if not _is_contiguous(x))
    if op is aten.convolution or op is aten.convolution_backward:
        scratch += _convolution_bytes(node) - sum(map(_bytes, results))
    elif op in (aten.native_dropout, aten.native_batch_norm_backward):
        scratch += _bytes(first)
    elif op is aten._safe_softmax:
        scratch += _numel(first)
    elif op in (_CPU_ATTENTION, _CPU_ATTENTION_BACKWARD):
        rows = _hint(first.shape[-2])
        tile = 4 * (256 if rows >= 768 else 64 if rows >= 192 else 32) * min(rows, 512)
        scratch += tile if op is _CPU_ATTENTION else 2 * tile
    elif op in _MATMULS:
        matrices = inputs[-2:]
        scratch += sum(_bytes(x) for x in matrices if 1 not in map(_hint, x.stride()))
    elif torch.Tag.pointwise in node.target.tags and op is not aten.where:
        # Operands are cast to the result's type first.
        dtype = results[0].dtype
        if dtype.is_floating_point and op is not aten.masked_fill:
            scratch += dtype.itemsize * sum(
                _numel(x) for x in inputs if x.dtype != dtype
            )
    return max(scratch, 0)


def _convolution_bytes(node: fx.Node) -> int:
    """oneDNN copies each operand to a blocked layout and each result back."""
    args: Any = fx.map_arg(node.args, lambda n: n.meta["val"])
    if node.target is aten.convolution.default:
        image, weight, out, transposed = args[0], args[1], node.meta["val"], args[6]
    else:
        out, image, weight, transposed = args[0], args[1], args[2], args[7]
    i, w, o = _bytes(image), _bytes(weight), _bytes(out)
    # An image of up to three channels is read in place.
    blocked = i if _hint(image.shape[1]) > 3 else 0
    if node.target is aten.convolution.default:
        return max(blocked + w + o, (3 if transposed else 2) * o)
    image_grad = i if args[10][0] else 0
    is_strided = not transposed and any(step != 1 for step in args[4])
    return max(
        image_grad + max(o + blocked, w) + w, (3 if is_strided else 2) * image_grad
    )


def _hint(size: Any) -> int:
    if isinstance(size, int):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def _without_symbols(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return _hint(value)
    if isinstance(value, torch.Tensor) and not all(type(n) is int for n in value.shape):
        return value.new_empty([_hint(size) for size in value.shape])
    return value


def _tensors(values: Any) -> list[torch.Tensor]:
    return [
        x
        for x in pytree.tree_leaves(values)
        if isinstance(x, torch.Tensor) and x.layout == torch.strided
    ]


def _numel(x: torch.Tensor) -> int:
    return math.prod(map(_hint, x.shape))


def _bytes(x: torch.Tensor) -> int:
    return _numel(x) * x.dtype.itemsize


def _is_contiguous(x: torch.Tensor) -> bool:
    """In any of the usual memory formats. Asking the tensor would add guards."""
    dims = [(_hint(size), _hint(step)) for size, step in zip(x.shape, x.stride())]

    def is_packed(order: list[tuple[int, int]]) -> bool:
        sizes = [size for size, _ in order]
        return all(
            size == 1 or step == math.prod(sizes[k + 1 :])
            for k, (size, step) in enumerate(order)
        )

    return is_packed(dims) or (
        len(dims) > 3 and is_packed([dims[0], *dims[2:], dims[1]])
    )
