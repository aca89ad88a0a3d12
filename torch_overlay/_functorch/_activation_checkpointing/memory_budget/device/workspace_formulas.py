"""Estimates the workspace of a kernel that cannot be run, from its shapes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from ..graph.op_call import OpCall, Operand


aten = torch.ops.aten

# With AVX-512; no CPU's is larger.
_CHANNEL_BLOCK = 16

_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_CPU_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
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


def on_accelerator(call: OpCall) -> int:
    """Estimate a kernel's workspace, but not a convolution's, which is up to cuDNN."""
    inputs = call.inputs
    if call.packet in MATMULS:
        return sum(x.nbytes for x in inputs[-2:] if not _suits_blas(x))
    name = call.op.name()
    if "attention" in name and "backward" in name:
        # The output and its gradient may be copied, and the query's gradient is summed
        # in float32. Grouped keys and values get a gradient for each head of the query.
        query, key = inputs[1:3]
        return 4 * query.numel + (4 if key.numel < query.numel else 2) * query.nbytes
    if call.packet in _NEED_CONTIGUOUS:
        return sum(x.nbytes for x in inputs if not _is_contiguous(x))
    return 0


def _suits_blas(x: Operand) -> bool:
    """Whether its matrices are dense along one axis, and do not overlap themselves."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    return (
        1 in (rows, columns)
        or (across == 1 and down >= columns)
        or (down == 1 and across >= rows)
    )


def on_cpu(call: OpCall) -> int:
    """Estimate a kernel's workspace, by terms taken from traces on one thread."""
    inputs, results = call.inputs, call.results
    op, first = call.packet, inputs[0]
    workspace = 0
    if op in _NEED_CONTIGUOUS:
        workspace = sum(x.nbytes for x in inputs if not _is_contiguous(x))
    if op is aten.convolution or op is aten.convolution_backward:
        workspace += _convolution_bytes(call) - sum(x.nbytes for x in results)
    elif op in (aten.native_dropout, aten.native_batch_norm_backward):
        workspace += first.nbytes
    elif op is aten._safe_softmax:
        workspace += first.numel
    elif op in (_CPU_ATTENTION, _CPU_ATTENTION_BACKWARD):
        rows = first.shape[-2]
        tile = 4 * (256 if rows >= 768 else 64 if rows >= 192 else 32) * min(rows, 512)
        workspace += tile if op is _CPU_ATTENTION else 2 * tile
    elif op in MATMULS:
        matrices = inputs[-2:]
        workspace += sum(x.nbytes for x in matrices if 1 not in x.strides)
    elif torch.Tag.pointwise in call.op.tags and op is not aten.where:
        # Operands are cast to the result's type first.
        dtype = results[0].dtype
        if dtype.is_floating_point and op is not aten.masked_fill:
            workspace += dtype.itemsize * sum(
                x.numel for x in inputs if x.dtype != dtype
            )
    return max(workspace, 0)


def _convolution_bytes(call: OpCall) -> int:
    """oneDNN copies each operand to a blocked layout and each result back."""
    args, is_forward = call.args, call.packet is aten.convolution
    out, image, weight = (call.result, *args[:2]) if is_forward else args[:3]
    stride, _, _, transposed, _, groups = args[3:9] if is_forward else args[4:10]
    i, w, o = map(int, (image.nbytes, weight.nbytes, out.nbytes))
    image_grad = i if not is_forward and args[10][0] else 0
    outs, ins, *kernel = weight.shape
    window: int = math.prod(kernel) * weight.dtype.itemsize
    if image.dtype == torch.float64:
        # Not oneDNN's: every window is copied out, and the groups' results joined.
        windows: int = (image if transposed else out).numel // max(outs, 1)
        results = o if is_forward else image_grad + w
        return int(windows * ins * window + results * min(groups, 2))

    blocked_image, blocked_out = _blocked_bytes(image), _blocked_bytes(out)
    # An image of up to three channels is read in place.
    read = blocked_image if image.shape[1] > 3 else 0
    is_channels_last = 1 in (image.strides[1], out.strides[1])
    blocked_weight: int = w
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
    is_strided = not transposed and any(s != 1 for s in stride)
    return max(usage, blocked_image + (2 if is_strided else 1) * i)


def _padded(channels: int) -> int:
    return -(-channels // _CHANNEL_BLOCK) * _CHANNEL_BLOCK


def _blocked_bytes(image: Operand) -> int:
    channels = image.shape[1]
    return image.nbytes // max(channels, 1) * _padded(channels)


def _is_contiguous(x: Operand) -> bool:
    """In any of the usual memory formats."""
    dims = list(zip(x.shape, x.strides))

    def is_packed(order: list[tuple[int, int]]) -> bool:
        sizes = [size for size, _ in order]
        return all(
            size == 1 or stride == math.prod(sizes[k + 1 :])
            for k, (size, stride) in enumerate(order)
        )

    return is_packed(dims) or (
        len(dims) > 3 and is_packed([dims[0], *dims[2:], dims[1]])
    )
