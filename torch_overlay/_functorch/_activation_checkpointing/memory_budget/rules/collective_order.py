"""Makes the collectives of the backward pass the same for every plan.

Ranks plan alone, for their own batches, and may compile at different times, so they
cannot agree on a plan. They need not. A checkpoint region runs its collectives again
just before their results are first used, and a plan that recomputes more uses them
sooner. So the gradient ops get a twin of each such collective, and of what the region
computes from it, fixed in its place. What a plan recomputes besides must start from
the forward pass's own result, as for any collective outside a region.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.joint import is_checkpointed, results_of, tangents_of
from .known_ops import is_collective, may_draw


if TYPE_CHECKING:
    from torch import fx

    from ..graph.joint import JointGraph


def fix_collectives_in_place(joint: JointGraph) -> bool:
    """Return whether that changed anything that the partitioner goes by."""
    graph, info = joint.graph, joint.node_info
    collectives = [node for node in graph.nodes if is_collective(node.target)]
    first_users = [user for node in tangents_of(graph) for user in node.users]
    if not collectives or not first_users:
        return False
    nodes = list(graph.nodes)
    start = nodes.index(min(first_users))
    repeated = _repeated_with_collectives(joint, nodes, start)
    twins: dict[fx.Node, fx.Node] = {}
    for node in nodes[start:]:
        if node.op != "output" and not info.is_required_fw(node):
            for arg in filter(repeated.__contains__, node.all_input_nodes):
                _add_twins(arg, repeated, twins, before=node)
                node.replace_input_with(arg, twins[arg])
    for node in reversed(list(repeated)):
        node.meta.pop("recompute", None)
        if not node.users:
            graph.erase_node(node)
    unmarked = [
        node
        for node in filter(info.is_required_fw, collectives)
        if node.meta.get("recompute") != CheckpointPolicy.MUST_SAVE
    ]
    for node in unmarked:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in nodes:
        if is_checkpointed(node) and not repeated.isdisjoint(node.all_input_nodes):
            for part in (node, *results_of(node)):
                part.meta.pop("recompute", None)

    # No plan may move one of the backward pass's collectives into the forward pass.
    later = OrderedSet(twins.values())
    for node in graph.nodes:
        is_own = is_collective(node.target) and not info.is_required_fw(node)
        if node.op != "output" and (
            is_own or not later.isdisjoint(node.all_input_nodes)
        ):
            later.add(node)
    moved = later - info.required_bw_nodes
    for node in moved:
        node.dist_from_bw = 0
    info.required_bw_nodes.update(later)
    getattr(info, "tangents_closure", later).update(later)
    return bool(moved or unmarked)


def _repeated_with_collectives(
    joint: JointGraph, nodes: list[fx.Node], start: int
) -> OrderedSet[fx.Node]:
    """Return the checkpointed collectives, and what must be run again after them.

    A twin would draw or size its result anew, so random ops and the like end that.
    """
    repeated: OrderedSet[fx.Node] = OrderedSet()
    for position, node in enumerate(nodes):
        if joint.node_info.is_required_fw(node):
            is_repeated = is_checkpointed(node) or node.target is operator.getitem
        else:
            # Noted during the forward pass for the backward pass, as an alias is.
            is_repeated = position < start
        follows = not repeated.isdisjoint(node.all_input_nodes)
        if (
            is_repeated
            and (follows or is_collective(node.target))
            and isinstance(node.meta.get("val"), (torch.Tensor, tuple, list))
            and not may_draw(node)
            and not node.meta.get("unbacked_bindings")
        ):
            repeated.add(node)
    return repeated


def _add_twins(
    wanted: fx.Node,
    repeated: OrderedSet[fx.Node],
    twins: dict[fx.Node, fx.Node],
    before: fx.Node,
) -> None:
    missing, pending = OrderedSet[torch.fx.Node](), [wanted]
    for node in pending:
        if node in repeated and node not in twins and node not in missing:
            missing.add(node)
            pending += node.all_input_nodes
    with before.graph.inserting_before(before):
        for node in sorted(missing):
            twin = twins[node] = before.graph.node_copy(node, lambda n: twins.get(n, n))
            twin.meta.pop("recompute", None)
            if "partitioner_tag" in twin.meta:
                twin.meta["partitioner_tag"] = "is_backward"
