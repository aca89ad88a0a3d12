"""How long it takes to run an op again."""

from __future__ import annotations

import functools
from typing import NamedTuple, TYPE_CHECKING

import torch

from ..device.base import whole_ticks
from ..device.lookup import device_for
from ..graph.joint import does_work, wrapped_nodes
from ..graph.op_call import OpCall
from . import kernels
from .flops import flops, guess_flops


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch import fx

    from ..graph.sizes import Sizes

    # It is given a node, its call and whether that is cheap. It returns a time in any
    # unit, or None if it has none for this op.
    Estimator = Callable[[fx.Node, OpCall, bool], float | None]


aten = torch.ops.aten

# A fused op moves no memory. Its arithmetic is a small part of what it takes alone,
# but not nothing, or a long chain would be inlined for free.
FUSED_SHARE = 1 / 8
# The key in node.meta under which a node that no formula covers gives its own OpCost.
DECLARED_COST = "declared_cost"
# They read only the rows that they return.
_GATHERS = (aten.embedding, aten.gather, aten.index, aten.index_select)


class OpCost(NamedTuple):
    """The time and the matmul FLOPs of one op."""

    seconds: float
    flops: int
    # It only moves memory, as far as is known.
    is_cheap: bool


def op_costs(
    nodes: Iterable[fx.Node], sizes: Sizes, estimator: Estimator | None
) -> dict[fx.Node, OpCost]:
    """Return the cost of each node that runs a kernel.

    With no estimator no clock is read: an op takes the time of its FLOPs plus that of
    its bytes. An estimator's figures are scaled to have the same total as those.
    """
    calls: dict[fx.Node, OpCall] = {}
    known = functools.cache(roofline)

    def cost_of(node: fx.Node) -> OpCost:
        if declared := node.meta.get(DECLARED_COST):
            return OpCost(*declared)
        call = calls[node] = OpCall.of_node(node, sizes)
        # The subgraphs of flex attention are only what it does to one score.
        inner = [*filter(does_work, wrapped_nodes(node, recurse=False))]
        if inner and not flops(call):
            seconds, counts, _ = zip(*map(cost_of, inner))
            return OpCost(sum(seconds), sum(counts), is_cheap=False)
        return known(call)

    costs = {node: cost_of(node) for node in nodes if does_work(node)}
    estimates = {
        node: estimate
        for node, cost in costs.items()
        if estimator and node in calls
        if (estimate := estimator(node, calls[node], cost.is_cheap)) is not None
    }
    scale = sum(costs[n].seconds for n in estimates) / (sum(estimates.values()) or 1)
    for node, estimate in estimates.items():
        costs[node] = costs[node]._replace(seconds=whole_ticks(scale * estimate))
    return costs


def profiler() -> Estimator:
    """Time every op. Equal calls are timed once, so equal layers cost the same."""
    measure = functools.cache(kernels.measure_seconds)
    return lambda node, call, is_cheap: measure(call)


def for_expensive_ops(estimate_runtime: Callable[[fx.Node], float]) -> Estimator:
    """Adapt a user's estimator, which the partitioner never shows cheap ops either."""
    return lambda node, _, is_cheap: None if is_cheap else estimate_runtime(node)


def roofline(call: OpCall) -> OpCost:
    count = flops(call)
    # A custom op may do anything, so it is taken to be as slow as a matmul.
    work = count or (0 if call.is_builtin else guess_flops(call))
    written = sum(x.nbytes for x in call.results)
    read = [min(x.numel, x.span) * x.dtype.itemsize for x in call.inputs]
    if call.packet in _GATHERS:
        read = [min(size, written) for size in read]
    dtype = next((x.dtype for x in call.inputs), torch.float32)
    seconds = device_for(call.device).seconds(written + sum(read), work, dtype)
    return OpCost(seconds, count, is_cheap=not work)
