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
# With AVX-512; no CPU's is larger.
_CHANNEL_BLOCK = 16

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
    is_forward = node.target is aten.convolution.default
    out, image, weight = (node.meta["val"], *args[:2]) if is_forward else args[:3]
    stride, _, _, transposed, _, groups = args[3:9] if is_forward else args[4:10]
    i, w, o = _bytes(image), _bytes(weight), _bytes(out)
    image_grad = i if not is_forward and args[10][0] else 0
    groups, outs, ins, *kernel = map(_hint, (groups, *weight.shape))
    window: int = math.prod(kernel) * weight.dtype.itemsize
    if image.dtype == torch.float64:
        # Not oneDNN's: every window is copied out, and the groups' results joined.
        windows = _numel(image if transposed else out) // max(outs, 1)
        results = o if is_forward else image_grad + w
        return windows * ins * window + results * min(groups, 2)

    blocked_image, blocked_out = _blocked_bytes(image), _blocked_bytes(out)
    # An image of up to three channels is read in place.
    read = blocked_image if _hint(image.shape[1]) > 3 else 0
    is_channels_last = 1 in (_hint(image.stride(1)), _hint(out.stride(1)))
    blocked_weight = w
    # Channels last, each group is padded by itself, bar small depthwise kernels.
    if read and (groups == 1 or (is_channels_last and (ins > 1 or max(kernel) > 3))):
        blocked_weight = groups * _padded(outs // groups) * _padded(ins) * window
    if is_channels_last:
        blocked_weight += w
    if is_forward:
        return max(read + blocked_weight, (2 if transposed else 1) * o) + blocked_out
    usage = image_grad + max(blocked_out + read, w) + blocked_weight
    if not image_grad:
        return usage
    is_strided = not transposed and any(_hint(step) != 1 for step in stride)
    return max(usage, blocked_image + (2 if is_strided else 1) * i)


def _padded(channels: int) -> int:
    return -(-channels // _CHANNEL_BLOCK) * _CHANNEL_BLOCK


def _blocked_bytes(image: torch.Tensor) -> int:
    channels = _hint(image.shape[1])
    return _bytes(image) // max(channels, 1) * _padded(channels)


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
