"""The memory that a call takes beyond its results: measured, or else estimated."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet

from ..joint_graph import base_of, does_work, subgraphs_of
from ..rules import replay
from ..sizes import tensors_in
from .call import Call, frozen
from .kernels import measure_usage, Usage
from .scratch_formulas import estimate_scratch, has_exact_formula


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ..sizes import Sizes


aten = torch.ops.aten

_MATMULS_WITH_OUT = (aten.mm.out, aten.addmm.out, aten.bmm.out, aten.baddbmm.out)
# A graph is compiled again in the middle of a step, with little room to measure.
_measured_on_accelerators: dict[Call, Usage] = {}


class Scratch:
    """Runs each distinct kernel once. Where tensors are fake, it runs none.

    room is the most that measuring a kernel may take.
    """

    def __init__(self, may_measure: bool, room: float = math.inf) -> None:
        self.may_measure, self._room = may_measure, room
        # For ops whose scratch is known, and does not grow with their operands.
        self.declared: dict[object, Callable[[Call], int]] = {}
        # The ops whose figure is only an estimate.
        self.unmeasured: OrderedSet[str] = OrderedSet()
        self._known: dict[Call, Usage] = {}

    def is_declared(self, op: object) -> bool:
        return op in self.declared

    def usage(self, call: Call, result_bytes: int) -> Usage:
        """Return what call allocates beyond result_bytes, the size of new results."""
        if call.op in self.declared:
            return Usage(self.declared[call.op](call), 0)
        if call.op is replay.with_rng_state:
            _, tensors, sizes, text = call.args
            op, args, named = replay.parse(text).bind([*tensors, *sizes])
            call = Call(op, frozen(args), frozen([*named.items()]), call.result)
        if call.op in _MATMULS_WITH_OUT:
            # The same kernel as without out=, which has probably been run already.
            kwargs = tuple(pair for pair in call.kwargs if pair[0] != "out")
            call = call._replace(op=call.packet.default, kwargs=kwargs)
            result_bytes = call.result.nbytes
        if call not in self._known:
            self._known[call] = self._measured(call) or Usage(
                result_bytes + estimate_scratch(call), result_bytes
            )
        return Usage(*(max(n - result_bytes, 0) for n in self._known[call]))

    def _measured(self, call: Call) -> Usage | None:
        if has_exact_formula(call):
            return None
        size = sum(x.nbytes for x in call.inputs + call.results)
        usage = None
        if self.may_measure and call.device.type == "cpu":
            usage = measure_usage(call) if size <= self._room else None
        elif self.may_measure:
            usage = _measured_on_accelerators.get(call)
            # Running out is an error here, so there must be room for the scratch too.
            if usage is None and 2 * size <= self._room:
                if usage := measure_usage(call):
                    _measured_on_accelerators[call] = usage
        if usage is None:
            self.unmeasured.add(str(call.op))
        return usage


def scratch_of(node: fx.Node, sizes: Sizes, scratch: Scratch, made: int) -> Usage:
    """Return what node allocates beyond made, the bytes of its results."""
    if subgraphs := [*subgraphs_of(node)]:
        highest = max(peak_of_graph(graph, sizes, scratch) for graph in subgraphs)
        return Usage(max(highest - made, 0), 0)
    if not does_work(node) or not tensors_in(node.meta.get("val")):
        return Usage(0, 0)
    return scratch.usage(Call.of_node(node, sizes), made)


def peak_of_graph(graph: fx.Graph, sizes: Sizes, scratch: Scratch) -> int:
    """Run its ops in order. Walking back meets the last use of a value first."""
    alive: dict[fx.Node, int] = {}
    peak = 0
    for node in reversed(graph.nodes):
        for arg in node.all_input_nodes:
            if (arg := base_of(arg)).op == "call_function":
                alive.setdefault(arg, sizes.nbytes(arg.meta.get("val")))
        if does_work(node):
            made = alive.setdefault(node, sizes.nbytes(node.meta.get("val")))
            extra = scratch_of(node, sizes, scratch, made).highest
            peak = max(peak, sum(alive.values()) + extra)
        alive.pop(node, None)
    return peak
