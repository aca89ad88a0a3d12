"""What it costs, in time, to run an op again."""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

import torch

from ..joint_graph import does_work, wrapped_nodes
from .call import Call
from .flops import flops, guess_flops
from .kernels import measure_milliseconds


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch import fx

    from ..sizes import Sizes

    # Returns None for an op that it has no price for.
    Estimator = Callable[[fx.Node, Call, bool], float | None]


aten = torch.ops.aten

# The FLOPs that a matmul does in the time that one byte is moved. A CPU core does
# about 70 GFLOP/s and 7 GB/s. Accelerators range from 15 in float32 to 300 in
# bfloat16. Only the order of magnitude matters, since it ranks cheap ops.
_CPU_FLOPS_PER_BYTE = 10
_ACCELERATOR_FLOPS_PER_BYTE = 100
# A fused op moves no memory. Its arithmetic is a small part of what it takes alone,
# but not nothing, or a long chain would be inlined for free.
FUSED_COST = 1 / 8
# They read only the rows that they return.
_GATHERS = (aten.embedding, aten.gather, aten.index, aten.index_select)


class Price(NamedTuple):
    # In FLOPs' worth of time, or in the estimator's unit.
    cost: float
    flops: int
    # It only moves memory, as far as is known.
    is_cheap: bool


def price_ops(
    nodes: Iterable[fx.Node], sizes: Sizes, estimator: Estimator | None
) -> dict[fx.Node, Price]:
    """With no estimator no clock is read: an op costs its FLOPs plus its bytes.

    A node that no estimator could know may declare a price in those terms.
    """
    known: dict[Call, Price] = {}

    def price(node: fx.Node) -> Price:
        if declared := node.meta.get("price"):
            return Price(*declared)
        call = calls[node] = Call.of_node(node, sizes)
        # The subgraphs of flex attention are only what it does to one score.
        inner = [*filter(does_work, wrapped_nodes(node, recurse=False))]
        if inner and not flops(call):
            costs, counts, _ = zip(*map(price, inner))
            return Price(sum(costs), sum(counts), is_cheap=False)
        if call not in known:
            known[call] = roofline(call)
        return known[call]

    calls: dict[fx.Node, Call] = {}
    prices = {node: price(node) for node in nodes if does_work(node)}
    if estimator is None:
        return prices
    costs = {
        n: estimator(n, calls[n], p.is_cheap) for n, p in prices.items() if n in calls
    }
    # The rest are put into the estimator's unit at the rate of those that it priced.
    priced = {n: cost for n, cost in costs.items() if cost is not None}
    rate = sum(priced.values()) / (sum(prices[n].cost for n in priced) or 1) or 1
    return {n: p._replace(cost=priced.get(n, rate * p.cost)) for n, p in prices.items()}


def profiler() -> Estimator:
    """Time every op. Equal calls are timed once, so equal layers cost the same."""
    times: dict[Call, float | None] = {}

    def estimate(node: fx.Node, call: Call, is_cheap: bool) -> float | None:
        if call not in times:
            times[call] = measure_milliseconds(call)
        return times[call]

    return estimate


def for_expensive_ops(estimate_runtime: Callable[[fx.Node], float]) -> Estimator:
    """The partitioner never shows a user's estimator the cheap ops either."""
    return lambda node, _, is_cheap: None if is_cheap else estimate_runtime(node)


def roofline(call: Call) -> Price:
    count = flops(call)
    # A custom op may do anything, so it is taken to be as dear as a matmul.
    work = count or (0 if call.is_builtin else guess_flops(call))
    written = sum(x.nbytes for x in call.results)
    read = [min(x.numel, x.span) * x.dtype.itemsize for x in call.inputs]
    if call.packet in _GATHERS:
        read = [min(size, written) for size in read]
    moving = cost_of_moving(written + sum(read), call.device)
    return Price(work + moving, count, is_cheap=not work)


def cost_of_moving(size: int, device: torch.device) -> int:
    on_cpu = device.type == "cpu"
    return size * (_CPU_FLOPS_PER_BYTE if on_cpu else _ACCELERATOR_FLOPS_PER_BYTE)
