"""Guesses which results Inductor will inline, and says which it should not.

Inductor computes a pointwise result inside each kernel that reads it. That saves
the result's memory, but keeps its operands alive: a residual stream, or a sum of
gradients, ends up holding a term from each of many layers.
"""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

import torch
from torch._inductor import lowering
from torch.utils._ordered_set import OrderedSet

from ...graph.joint import does_work, viewed_node
from ...graph.sizes import tensors_in


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from ...graph.sizes import Sizes


aten, prims = torch.ops.aten, torch.ops.prims

# Inductor has lowerings for these, but as a rule they call a library.
_LIBRARY_CALLS = (
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._int_mm, aten._scaled_mm),
    *(aten._grouped_mm, aten._scaled_grouped_mm, aten.convolution, aten.sort),
    *(aten.convolution_backward, aten.topk, aten.cumsum),
)
# Not tagged as pointwise, but each element of the result has a formula of its own.
_ELEMENTWISE = (
    *(prims.convert_element_type, prims.iota, prims.rev, aten.full, aten.scalar_tensor),
    *(aten.embedding, aten.gather, aten.index, aten._unsafe_index, aten.cat),
    *(aten.constant_pad_nd, aten.slice_scatter, aten.select_scatter, aten.copy),
)
# Storing takes time, so it must free half as much again as it takes. Then small
# operands, such as a bias or a norm's statistics, never tip the balance.
_WORTH_STORING = 1.5


class Inlining(NamedTuple):
    """The pointwise results of one pass, by whether they should reach memory."""

    inlined: OrderedSet[fx.Node]
    # Inlining these would hold more memory than storing them.
    better_stored: OrderedSet[fx.Node]


def is_generated(node: fx.Node) -> bool:
    return (
        isinstance(node.target, torch._ops.OpOverload)
        and node.target in lowering.lowerings
        and node.target not in lowering.fallbacks
        and node.target.overloadpacket not in _LIBRARY_CALLS
    )


def is_library_call(node: fx.Node) -> bool:
    return (
        does_work(node)
        and not is_generated(node)
        and bool(tensors_in(node.meta.get("val")))
    )


def find_inlining(nodes: Iterable[fx.Node], sizes: Sizes) -> Inlining:
    """Sort the pointwise results of one pass, whose nodes are given in order."""
    # Fusion between two library calls can fuse, so time is counted in those calls.
    time: dict[fx.Node, int] = {}
    base: dict[fx.Node, fx.Node] = {}
    readers: dict[fx.Node, list[fx.Node]] = {}
    clock = 0
    for node in nodes:
        if (viewed := viewed_node(node)) is not None:
            base[node] = base.get(viewed, viewed)
            continue
        clock += is_library_call(node)
        time[node] = clock
        for arg in node.all_input_nodes:
            readers.setdefault(base.get(arg, arg), []).append(node)

    result = Inlining(OrderedSet(), OrderedSet())
    needed_until = {node: time[users[-1]] for node, users in readers.items()}
    operands: dict[fx.Node, OrderedSet[fx.Node]] = {}
    for node in filter(_is_elementwise, time):
        users = readers.get(node, [])
        if not all(map(is_generated, users)):
            continue
        stored: OrderedSet[fx.Node] = OrderedSet()
        for arg in (base.get(arg, arg) for arg in node.all_input_nodes):
            if arg in operands:
                stored |= operands[arg]
            elif not arg.name.startswith("primals_"):
                stored.add(arg)
        until = needed_until.get(node, 0)
        prolonged = [arg for arg in stored if needed_until[arg] < until]
        extra = sum(sizes.nbytes(arg.meta.get("val")) for arg in prolonged)
        is_far = until > time[node]
        if is_far and extra >= _WORTH_STORING * sizes.nbytes(node.meta.get("val")) > 0:
            result.better_stored.add(node)
        else:
            result.inlined.add(node)
            operands[node] = stored
    return result


def _is_elementwise(node: fx.Node) -> bool:
    op = node.target
    return (
        isinstance(op, torch._ops.OpOverload)
        and is_generated(node)
        and isinstance(node.meta.get("val"), torch.Tensor)
        and (
            torch.Tag.pointwise in op.tags
            or op.overloadpacket in _ELEMENTWISE
            or op.name().startswith("prims::inductor_rand")
            # A one-hot tensor, as in a loss's gradient, becomes a comparison.
            or (
                op is aten.scatter.value
                and node.all_input_nodes[0].target is aten.full.default
            )
        )
    )
