"""Counts the FLOPs of an op."""

from __future__ import annotations

import logging

import torch
from torch import fx
from torch.utils import _pytree as pytree, flop_counter

from ..joint_graph import wrapped_nodes
from .sizes import hint, numel, tensors_in, without_symbols


log = logging.getLogger(__name__)
aten = torch.ops.aten

_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu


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
    args, kwargs, result = pytree.tree_map(without_symbols, values)
    try:
        return int(registry[op](*args, **kwargs, out_val=result))
    except Exception:
        log.debug("The FLOP formula of %s failed", node.target, exc_info=True)
        return _as_matmul(tensors_in(args), tensors_in(result))


def _as_matmul(inputs: list[torch.Tensor], results: list[torch.Tensor]) -> int:
    """Guess that each result sums products along the first operand's last axis."""
    depth = hint(inputs[0].shape[-1]) if inputs and inputs[0].dim() else 1
    return 2 * depth * sum(map(numel, results))
