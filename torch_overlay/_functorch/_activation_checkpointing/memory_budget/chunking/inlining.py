"""Replaces a node of a joint graph by the ops that a function calls."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._ordered_set import OrderedSet

from ..graph.sizes import tensors_in


if TYPE_CHECKING:
    from collections.abc import Callable


# What says where an op came from.
ORIGIN = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "custom")


def replace_by(
    node: fx.Node,
    function: Callable[..., Any],
    operands: list[fx.Node],
    decompositions: Any = None,
) -> None:
    """Do nothing if function makes a constant tensor, which would need an attribute."""
    graph, values = node.graph, [n.meta["val"] for n in operands]
    with tensors_in(values)[0].fake_mode, torch.no_grad():  # type: ignore[attr-defined]
        traced = make_fx(function, decompositions)(*values).graph
    traced.eliminate_dead_code()
    if any(n.op == "get_attr" for n in traced.nodes):
        return
    copies = dict(zip(traced.find_nodes(op="placeholder"), operands))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(traced, copies)
    for copy in OrderedSet(copies.values()) - OrderedSet(operands):
        kept = (*ORIGIN, "recompute", "ac_graph_id")
        copy.meta.update({k: node.meta[k] for k in kept if k in node.meta})
    if isinstance(results, fx.Node):
        node.replace_all_uses_with(results)
    for part in list(node.users):
        part.replace_all_uses_with(results[part.args[1]])
        graph.erase_node(part)
    graph.erase_node(node)
