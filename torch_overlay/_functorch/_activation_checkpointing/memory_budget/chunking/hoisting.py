"""Moves the gradients of a loss into the forward pass, where its logits are at hand.

Gradients are linear in the one that flows in. If that is a single number, they can be
computed as if it were 1, and be scaled later. Then nothing is recomputed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import fx
from torch.utils._ordered_set import OrderedSet

from ..graph.joint import descendants, tangents_of
from ..graph.sizes import tensors_in
from ..rules.known_ops import arguments_of
from .regions import width_of
from .row_ops import CASTS, COPIES, PERMUTES, RESHAPES, TOTALS
from .scaling import GradientScale


if TYPE_CHECKING:
    from collections.abc import Container

    from .regions import Region


aten = torch.ops.aten

# For each op, the sets of positions in whose operands, taken together, it is linear.
LINEAR: dict[object, tuple[tuple[int, ...], ...]] = {
    **dict.fromkeys(
        (
            *(*RESHAPES, *TOTALS, *PERMUTES, *COPIES, *CASTS, aten.expand.default),
            *(
                aten.neg.default,
                aten.slice.Tensor,
                aten.gather.default,
                aten.select.int,
            ),
            *(aten.div.Tensor, aten.div.Scalar, aten.mul.Scalar),
            *(aten.tanh_backward.default, aten.sigmoid_backward.default),
            *(aten.gelu_backward.default, aten.silu_backward.default),
            aten._log_softmax_backward_data.default,
            aten._softmax_backward_data.default,
        ),
        ((0,),),
    ),
    **dict.fromkeys((aten.mul.Tensor, aten.mm.default), ((0,), (1,))),
    **dict.fromkeys(
        (aten.add.Tensor, aten.sub.Tensor, aten.slice_scatter.default), ((0, 1),)
    ),
    **dict.fromkeys(
        (aten.scatter.src, aten.scatter.value, aten.scatter_add.default), ((0, 3),)
    ),
    **dict.fromkeys(
        (
            aten.masked_fill.Scalar,
            aten.masked_fill.Tensor,
            aten.constant_pad_nd.default,
        ),
        ((0, 2),),
    ),
    aten.where.self: ((1, 2),),
}
# Only Inductor defines this op.
_FMA = "prims.fma.default"
_MASKS = (aten.where.self, aten.masked_fill.Scalar, aten.masked_fill.Tensor)


def hoist(region: Region) -> dict[fx.Node, GradientScale]:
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

    entries = _entries(region, chain)

    # Whatever else reads the chain outside the region goes on mapping the true values.
    value = tangent.meta["val"]
    with graph.inserting_before(region.seed):
        options = {"dtype": value.dtype, "device": value.device}
        copies = {tangent: graph.call_function(aten.full.default, ([], 1), options)}
    with value.fake_mode:
        copies[tangent].meta["val"] = value.new_ones(())
    for node in sorted(chain):
        if node in region.ops:
            mapping = region.ops[node]
            operands = {copies.get(n, n): r for n, r in mapping.operands.items()}
            region.ops[node] = mapping._replace(operands=operands)
            for arg in node.all_input_nodes:
                if arg in copies:
                    node.replace_input_with(arg, copies[arg])
        elif node is not tangent:
            with graph.inserting_before(node):
                copies[node] = graph.node_copy(node, lambda n: copies.get(n, n))
    return {
        sink: GradientScale(tangent, entries[sink], region.ops[sink].result is None)
        for sink in region.sinks
        if sink in chain
    }


def _entries(
    region: Region, chain: OrderedSet[fx.Node]
) -> dict[fx.Node, list[fx.Node] | None]:
    """Return GradientScale.entries for each node. Twins keep the true values."""
    true: dict[fx.Node, fx.Node] = {}
    entries: dict[fx.Node, list[fx.Node] | None] = {}
    for node in sorted(chain):
        args = [arg for arg in node.all_input_nodes if arg in chain]
        rows = region.ops[node].result if node in region.ops else None
        if node not in region.ops:
            true[node] = node
        elif rows and width_of(node, rows) == 1 and all(arg in true for arg in args):
            with node.graph.inserting_before(node):
                true[node] = node.graph.node_copy(node, lambda n: true.get(n, n))
        if node in true:
            entries[node] = [true[node]]
        elif node.target in _MASKS or any(entries[arg] is None for arg in args):
            entries[node] = None
        else:
            found = (entry for arg in args for entry in entries[arg] or ())
            entries[node] = [*dict.fromkeys(found)]
    return entries


def _is_linear(node: fx.Node, chain: Container[fx.Node]) -> bool:
    # In float16 it is the factor, a loss scale, that keeps gradients from vanishing.
    dtypes = [x.dtype for x in tensors_in(node.meta.get("val"))]
    if not dtypes or any(t == torch.float16 or not t.is_floating_point for t in dtypes):
        return False
    if any(dtype.itemsize == 1 for dtype in dtypes):
        return False
    args = node.args
    varying = {k for k, x in enumerate(args) if isinstance(x, fx.Node) and x in chain}
    if len({args[k] for k in varying}) < sum(n in chain for n in node.all_input_nodes):
        return False
    groups = (
        ((0, 2), (1, 2)) if str(node.target) == _FMA else LINEAR.get(node.target, ())
    )
    values = list(arguments_of(node).values())
    return any(
        varying <= set(group) and all(k in varying or is_zero(values[k]) for k in group)
        for group in groups
    )


def is_zero(x: object) -> bool:
    if not isinstance(x, fx.Node):
        return x == 0
    if x.target in (aten.full.default, aten.full_like.default):
        return is_zero(x.args[1])
    if x.target is aten.scalar_tensor.default:
        return is_zero(x.args[0])
    return x.target in (
        aten.zeros.default,
        aten.zeros_like.default,
        aten.new_zeros.default,
    )
