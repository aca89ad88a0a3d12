"""The memory that a call takes beyond its results: measured, or else estimated."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet

from ..joint_graph import does_work, subgraphs_of, viewed_node
from ..sizes import tensors_in
from .call import Call
from .kernels import measure_usage, Usage
from .scratch_formulas import estimate_scratch


if TYPE_CHECKING:
    from torch import fx

    from ..sizes import Sizes


aten = torch.ops.aten

_MATMULS_WITH_OUT = (aten.mm.out, aten.addmm.out, aten.bmm.out, aten.baddbmm.out)


class Scratch:
    """Runs each distinct kernel once. Where tensors are fake, it runs none."""

    def __init__(self, may_measure: bool) -> None:
        self.may_measure = may_measure
        # The ops whose figure is only an estimate.
        self.unmeasured: OrderedSet[str] = OrderedSet()
        self._known: dict[Call, Usage] = {}

    def usage(self, call: Call, result_bytes: int) -> Usage:
        """Return what call allocates beyond result_bytes, the size of new results."""
        if call.op in _MATMULS_WITH_OUT:
            # The same kernel as without out=, which has probably been run already.
            kwargs = tuple(pair for pair in call.kwargs if pair[0] != "out")
            call = call._replace(op=call.packet.default, kwargs=kwargs)
            result_bytes = call.result.nbytes
        if call not in self._known:
            usage = measure_usage(call) if self.may_measure else None
            if usage is None:
                self.unmeasured.add(str(call.op))
                usage = Usage(result_bytes + estimate_scratch(call), result_bytes)
            self._known[call] = usage
        return Usage(*(max(n - result_bytes, 0) for n in self._known[call]))


def scratch_of(node: fx.Node, sizes: Sizes, scratch: Scratch, made: int) -> Usage:
    """Return what node allocates beyond made, the bytes of its results."""
    if subgraphs := [*subgraphs_of(node)]:
        highest = max(_highest(graph, sizes, scratch) for graph in subgraphs)
        return Usage(max(highest - made, 0), 0)
    if not does_work(node) or not tensors_in(node.meta.get("val")):
        return Usage(0, 0)
    return scratch.usage(Call.of_node(node, sizes), made)


def _highest(graph: fx.Graph, sizes: Sizes, scratch: Scratch) -> int:
    """Return the peak of a subgraph, walking back so as to meet last uses first."""
    alive: dict[fx.Node, int] = {}
    peak = 0
    for node in reversed(graph.nodes):
        for arg in node.all_input_nodes:
            while (base := viewed_node(arg)) is not None:
                arg = base
            if arg.op == "call_function":
                alive.setdefault(arg, sizes.nbytes(arg.meta.get("val")))
        if does_work(node):
            made = alive.setdefault(node, sizes.nbytes(node.meta.get("val")))
            extra = scratch_of(node, sizes, scratch, made).highest
            peak = max(peak, sum(alive.values()) + extra)
        alive.pop(node, None)
    return peak
