"""Moves the gradients of a loss into the forward pass, where its logits are at hand.

Gradients are linear in the one that flows in. If that is a single number, they can be
computed as if it were 1, and be multiplied by it later. Then nothing is recomputed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import fx
from torch.utils._ordered_set import OrderedSet

from ..joint_graph import tangents_of
from ..sizes import tensors_in
from .axes import argument, packet_of, RESHAPES, TOTALS


if TYPE_CHECKING:
    from collections.abc import Container, Iterable

    from .regions import Region


aten, prims = torch.ops.aten, torch.ops.prims

# Linear in their first operand.
_UNARY = (
    *(*RESHAPES, *TOTALS, aten.permute, aten.t, aten.transpose, aten.expand),
    *(aten.alias, aten.detach, aten.clone, aten._to_copy, prims.convert_element_type),
    *(aten.neg, aten.slice, aten.gather, aten.div, aten.tanh_backward),
    *(aten._log_softmax_backward_data, aten._softmax_backward_data),
    *(aten.sigmoid_backward, aten.gelu_backward, aten.silu_backward),
)
# Linear in the operands at these positions taken together.
_SUMS = {
    **dict.fromkeys((aten.add, aten.sub, aten.slice_scatter), (0, 1)),
    **dict.fromkeys((aten.scatter, aten.scatter_add), (0, 3)),
    aten.where: (1, 2),
    aten.masked_fill: (0, 2),
}


def descendants(nodes: Iterable[fx.Node]) -> OrderedSet[fx.Node]:
    """With nodes themselves."""
    found = OrderedSet(nodes)
    pending = list(found)
    for node in pending:
        pending += [user for user in node.users if user not in found]
        found.update(node.users)
    return found


def hoist(region: Region) -> dict[fx.Node, fx.Node]:
    """Rewrite the graph if that is right. Return the factor that each sink lacks."""
    graph = region.seed.graph
    backward = descendants(tangents_of(graph))
    chain = OrderedSet(node for node in region.ops if node in backward)
    pending, later = list(chain), descendants(region.ops)
    for node in pending:
        for arg in node.all_input_nodes:
            if arg in backward and arg not in chain:
                if arg in later:
                    return {}
                chain.add(arg)
                pending.append(arg)
    tangents = [node for node in chain if node.op == "placeholder"]
    if len(tangents) != 1 or tangents[0].meta["val"].dim():
        return {}
    (tangent,) = tangents
    if not all(_is_linear(node, chain) for node in chain if node is not tangent):
        return {}

    # Whatever else reads the chain outside the region goes on reading the true values.
    value = tangent.meta["val"]
    with graph.inserting_before(region.seed):
        options = {"dtype": value.dtype, "device": value.device}
        copies = {tangent: graph.call_function(aten.full.default, ([], 1), options)}
    with value.fake_mode:
        copies[tangent].meta["val"] = value.new_ones(())
    for node in sorted(chain):
        if node in region.ops:
            reading = region.ops[node]
            operands = {copies.get(n, n): r for n, r in reading.operands.items()}
            region.ops[node] = reading._replace(operands=operands)
            for arg in node.all_input_nodes:
                if arg in copies:
                    node.replace_input_with(arg, copies[arg])
        elif node is not tangent:
            with graph.inserting_before(node):
                copies[node] = graph.node_copy(node, lambda n: copies.get(n, n))
    return {sink: tangent for sink in region.sinks if sink in chain}


def _is_linear(node: fx.Node, chain: Container[fx.Node]) -> bool:
    # In float16 it is the factor, a loss scale, that keeps gradients from vanishing.
    dtypes = [x.dtype for x in tensors_in(node.meta.get("val"))]
    if not dtypes or any(t == torch.float16 or not t.is_floating_point for t in dtypes):
        return False
    if any(dtype.itemsize == 1 for dtype in dtypes) or "rounding_mode" in node.kwargs:
        return False
    op, args = packet_of(node), node.args
    varying = [k for k, x in enumerate(args) if isinstance(x, fx.Node) and x in chain]
    if len({args[k] for k in varying}) < sum(n in chain for n in node.all_input_nodes):
        return False
    if op in (aten.mul, aten.mm):
        return len(varying) == 1
    if op is getattr(prims, "fma", None):
        return varying in ([0, 2], [1, 2])
    if op is aten.constant_pad_nd:
        return is_zero(argument(node, "value"))
    if op in _SUMS:
        return (
            set(varying) <= set(_SUMS[op])
            and "reduce" not in str(node.target)
            and all(k in varying or is_zero(args[k]) for k in _SUMS[op])
        )
    return op in _UNARY and varying == [0]


def is_zero(x: object) -> bool:
    if not isinstance(x, fx.Node):
        return x == 0
    op = packet_of(x)
    if op in (aten.full, aten.full_like):
        return is_zero(x.args[1])
    if op is aten.scalar_tensor:
        return is_zero(x.args[0])
    return op in (aten.zeros, aten.zeros_like, aten.new_zeros)
