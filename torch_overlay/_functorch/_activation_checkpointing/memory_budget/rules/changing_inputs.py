"""Finds the inputs whose value may differ by the time of the backward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import FakeTensor, get_plain_tensors
from torch.utils._ordered_set import OrderedSet

from ...._aot_autograd.descriptors import InputMutationAOTOutput
from ..joint_graph import is_checkpointed, viewed_node


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from ..joint_graph import JointGraph


def overwritten_inputs(joint: JointGraph) -> OrderedSet[fx.Node]:
    """An input is overwritten by a copy_ in the graph, or by AOTAutograd after it."""
    node_info = joint.node_info
    outputs = joint.graph.output_node().meta.get("desc", ())
    after = [d.mutated_input for d in outputs if isinstance(d, InputMutationAOTOutput)]
    return OrderedSet(
        node
        for node in node_info.inputs
        if node.meta.get("desc") in after
        or any(
            writes_to(u, node) and not node_info.is_required_bw(u) for u in node.users
        )
    )


def unread_buffers(joint: JointGraph) -> OrderedSet[fx.Node]:
    """Return the modules' buffers that eager autograd's backward would not read.

    A program is free to update those between the passes. Parameters are taken to
    stay as they are, since copying them would defeat a memory budget.
    """
    node_info = joint.node_info
    values = {
        node: node.meta["val"]
        for node in node_info.static_lifetime_input_nodes
        if isinstance(node.meta.get("val"), FakeTensor)
        and node.meta["val"].layout == torch.strided
    }
    if not values:
        return OrderedSet()
    # A node's value is detached, so only its storage tells that it is a parameter.
    converter = next(iter(values.values())).fake_mode.fake_tensor_converter
    parameters = {
        part.untyped_storage()._cdata
        for tensor in list(converter.tensor_memo.values())
        if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
        for part in get_plain_tensors(tensor, out=[])
        if isinstance(part, torch.Tensor) and part.layout == torch.strided
    }
    return OrderedSet(
        node
        for node, value in values.items()
        if value.untyped_storage()._cdata not in parameters
        and all(
            node_info.is_required_fw(user) and not is_checkpointed(user)
            for view in with_views([node])
            for user in view.users
        )
    )


def with_views(nodes: Iterable[fx.Node]) -> OrderedSet[fx.Node]:
    found = list(nodes)
    for node in found:
        found += [user for user in node.users if viewed_node(user) is node]
    return OrderedSet(found)


def writes_to(node: fx.Node, target: fx.Node) -> bool:
    return node.target is torch.ops.aten.copy_.default and node.args[0] is target
