"""Counts the FLOPs of an op."""

from __future__ import annotations

import torch
from torch import fx
from torch.utils import _pytree as pytree, flop_counter

from ..joint_graph import wrapped_nodes
from .sizes import without_symbols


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
    return int(registry[op](*args, **kwargs, out_val=result))
