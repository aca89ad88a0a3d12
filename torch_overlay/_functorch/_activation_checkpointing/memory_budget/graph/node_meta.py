"""Carries what goes with a plan from the joint graph to its two passes.

It travels in the nodes' meta, because the backward graph may be compiled long after
the planner has returned. Every node has it, so reading the first is enough.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from torch import fx


# The keys for what the backend must keep to, and for the planner's record.
CONSTRAINTS, RECORD = "memory_constraints", "memory_plan_record"


def write(graph: fx.Graph, kind: str, value: object) -> None:
    for node in graph.nodes:
        node.meta[kind] = value


def constraints_of(module: fx.GraphModule | None) -> Any:
    return _read(module, CONSTRAINTS)


def record_of(module: fx.GraphModule | None) -> Any:
    return _read(module, RECORD)


def _read(module: fx.GraphModule | None, kind: str) -> Any:
    graph = getattr(module, "graph", None)
    first = None if graph is None else next(iter(graph.nodes), None)
    return None if first is None else first.meta.get(kind)
