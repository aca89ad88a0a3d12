"""Carries a plan's demands on the backend from the joint graph to both passes.

They travel on the nodes, because the backward graph may be compiled after the config
that planned it has been restored. Every node bears them, so one look is enough.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from torch import fx


_KEY = "memory_plan"


def write(graph: fx.Graph, demands: object) -> None:
    for node in graph.nodes:
        node.meta[_KEY] = demands


def read(module: fx.GraphModule | None) -> Any:
    graph = getattr(module, "graph", None)
    first = None if graph is None else next(iter(graph.nodes), None)
    return None if first is None else first.meta.get(_KEY)
