"""Carries what goes with a plan from the joint graph to both passes.

It travels on the nodes, because the backward graph may be compiled after the config
that planned it has been restored. Every node bears it, so one look is enough.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from torch import fx


# What the backend must keep to, and what the user has been promised.
SCHEDULE, PROMISE = "memory_schedule", "memory_promise"


def write(graph: fx.Graph, kind: str, value: object) -> None:
    for node in graph.nodes:
        node.meta[kind] = value


def read(module: fx.GraphModule | None, kind: str) -> Any:
    graph = getattr(module, "graph", None)
    first = None if graph is None else next(iter(graph.nodes), None)
    return None if first is None else first.meta.get(kind)
