"""Finds the inputs that the forward pass itself overwrites."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet

from ...._aot_autograd.descriptors import InputMutationAOTOutput


if TYPE_CHECKING:
    from torch import fx

    from ..graph.joint import JointGraph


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


def writes_to(node: fx.Node, target: fx.Node) -> bool:
    return node.target is torch.ops.aten.copy_.default and node.args[0] is target
