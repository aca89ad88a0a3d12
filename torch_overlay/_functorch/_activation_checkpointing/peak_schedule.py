"""Keeps Inductor close to the order of ops that a peak memory plan assumes.

Inductor fuses kernels that share a tensor, however far apart they are. In a backward
graph that ties one layer's recomputation to another's, so that many layers' results
are alive at once. The mark travels on the graph, because the backward graph may be
compiled after the config that planned it has been restored.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .saved_set import tangents_of


if TYPE_CHECKING:
    from torch import fx
    from torch._inductor.scheduler import BaseSchedulerNode


_MARK = "has_peak_memory_plan"
# In scheduler nodes: enough for a normalization and the pointwise ops around it.
_WIDEST_GAP = 8


def mark_backward(joint_graph: fx.Graph) -> None:
    for node in tangents_of(joint_graph):
        node.meta[_MARK] = True


def is_marked(module: fx.GraphModule | None) -> bool:
    graph = getattr(module, "graph", None)
    inputs = graph.find_nodes(op="placeholder", sort=False) if graph is not None else []
    return any(_MARK in node.meta for node in inputs)


def fusion_breaks_plan(
    module: fx.GraphModule, a: BaseSchedulerNode, b: BaseSchedulerNode
) -> bool:
    gap = max(a.min_order - b.max_order, b.min_order - a.max_order)
    return gap > _WIDEST_GAP and is_marked(module)
