"""Partitions a joint graph at some saved values, as the partitioner later will."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.types import py_sym_types

from .... import partitioners
from ..rules.random_ops import keep_random_draws, RandomOps


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ..graph.joint import JointGraph


def trial_partition(
    joint: JointGraph, num_fwd_outputs: int, saved: Callable[[], list[fx.Node]]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Return both passes, and leave the joint graph as it was.

    saved returns the values to save, and may add copies of inputs to the graph.
    """
    before = set(joint.graph.nodes)
    may_be_wrapped = {
        node: (node.target, node.args, node.kwargs, dict(node.meta))
        for node in joint.analysis(RandomOps).replayable
    }
    try:
        return _partition(joint, num_fwd_outputs, saved())
    finally:
        for node, was in may_be_wrapped.items():
            node.target, node.args, node.kwargs, node.meta = was
        for node in reversed(list(joint.graph.nodes)):
            if node not in before:
                # Only the copy of an input is still in use.
                if node.users:
                    node.replace_all_uses_with(node.all_input_nodes[0])
                joint.graph.erase_node(node)


def _partition(
    joint: JointGraph, num_fwd_outputs: int, saved: list[fx.Node]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    module: Any = joint.graph.owning_module
    symbols = [n for n in saved if isinstance(n.meta.get("val"), py_sym_types)]
    tensors = [n for n in saved if isinstance(n.meta.get("val"), torch.Tensor)]
    keep_random_draws(joint, tensors, symbols)
    forward, backward = partitioners._extract_fwd_bwd_modules(
        module,
        tensors,
        saved_sym_nodes=symbols,
        num_fwd_outputs=num_fwd_outputs,
        static_lifetime_input_nodes=joint.node_info.static_lifetime_input_nodes,
    )
    if partitioners.has_recomputable_rng_ops(module):
        forward, backward = partitioners.functionalize_rng_ops(
            module, forward, backward, len(symbols)
        )
    backward = partitioners.reordering_to_mimic_autograd_engine(backward)
    return partitioners.raise_getitems(forward), partitioners.raise_getitems(backward)
