"""Translates a joint graph into the ops and buffers of simulation.py."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch.types import py_sym_types
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet

from ..costs.flops import flops
from ..costs.scratch_formulas import scratch_bytes
from ..joint_graph import is_checkpointed, results_of, tangents_of, viewed_node
from ..rules.random_ops import RandomOps
from .simulation import Buffers, Op, Plan, Simulation


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch import fx

    from ..backends.eager import Eager
    from ..rules.recompute import RecomputeRules


class GraphModel:
    def __init__(
        self,
        rules: RecomputeRules,
        num_fwd_outputs: int,
        backend: Eager,
        cost_of: Callable[[fx.Node], float],
    ) -> None:
        self.joint, self.backend, self._cost_of = rules.joint, backend, cost_of
        graph, node_info = rules.graph, rules.node_info
        self._random = self.joint.analysis(RandomOps)
        least = _least_saved(rules, self._random)
        self.simulation = sim = Simulation()
        # The node behind each op and each buffer, and the buffer behind each node.
        self.op_nodes: list[fx.Node] = []
        self.buffer_nodes: list[fx.Node] = []
        self._buffer: dict[fx.Node, int] = {}
        self._flops: dict[fx.Node, int] = {}
        self._states: list[int] = []
        self.symints: list[fx.Node] = []
        # An empty buffer that stands for "this view has been taken".
        self._view_taken: dict[fx.Node, int] = {}
        # The buffers that a sum stands for until it is in fact computed.
        self._terms: dict[fx.Node, list[int]] = {}

        tangents = tangents_of(graph)
        sim.fixed_bytes = sum(map(self._bytes, tangents))
        first_users = OrderedSet(user for node in tangents for user in node.users)
        outputs = pytree.tree_leaves(graph.output_node().args)
        gradients = OrderedSet(outputs[num_fwd_outputs:])
        self._backward_only = OrderedSet(tangents)
        start = None
        for node in graph.nodes:
            if start is None and node in first_users:
                start = len(sim.ops)
            if (node_info.is_required_bw(node) and node not in gradients) or any(
                arg in self._backward_only for arg in node.all_input_nodes
            ):
                self._backward_only.add(node)
            if node.op == "call_function":
                self._add(node, in_place=start is not None)
            elif node in rules.changing and node in least:
                self._buffer[node] = self._made_in_forward(node, self._bytes(node))
        sim.backward_start = start or 0
        sim.outputs = self.buffers_of(outputs[:num_fwd_outputs])
        sim.gradients = self.buffers_of(gradients)
        sim.required = self.buffers_of(least).union(self._states)
        sim.saveable = frozenset(
            b
            for b, node in enumerate(self.buffer_nodes)
            if self._buffer.get(node) == b
            and isinstance(node.meta.get("val"), torch.Tensor)
            and node not in self._backward_only
            and not is_checkpointed(node)
        )

    def buffers_of(self, nodes: Iterable[fx.Node]) -> Buffers:
        """A view holds its whole base, so it stands for the base."""
        return frozenset(self._buffer[node] for node in nodes if node in self._buffer)

    def plan_of(self, saved: Iterable[fx.Node]) -> Plan:
        return self.simulation.run(self.buffers_of(saved)).plan

    def saved_values(self, plan: Plan) -> list[fx.Node]:
        tensors = [self.buffer_nodes[b] for b in plan.saved.difference(self._states)]
        inputs = self.joint.node_info.inputs
        return self.joint.backward([*inputs, *self.symints, *tensors]).reads

    def flops_share(self, plan: Plan) -> float:
        """Return the share of the forward pass's FLOPs that plan recomputes."""
        order = self.simulation.run(plan.saved).order
        again = sum(
            self._flops.get(self.op_nodes[i], 0)
            for i in order
            if self.simulation.ops[i].in_forward
        )
        return again / (sum(self._flops.values()) or 1)

    def _bytes(self, node: fx.Node) -> int:
        return (
            0
            if isinstance(node.meta.get("val"), py_sym_types)
            else self.joint.size_of(node)
        )

    def _new_buffer(self, node: fx.Node, size: int) -> int:
        self.buffer_nodes.append(node)
        self.simulation.sizes.append(size)
        return len(self.simulation.sizes) - 1

    def _made_in_forward(self, node: fx.Node, size: int) -> int:
        """Add a buffer that is not in the graph yet: a state or an input's copy."""
        buffer = self._new_buffer(node, size)
        self._emit(node, Op(reads=(), writes=(buffer,)))
        return buffer

    def _emit(self, node: fx.Node, op: Op) -> None:
        self.op_nodes.append(node)
        self.simulation.ops.append(op)

    def _add(self, node: fx.Node, in_place: bool) -> None:
        in_forward = self.joint.node_info.is_required_fw(node)
        in_backward = node in self._backward_only
        if isinstance(node.meta.get("val"), torch.SymInt) and not in_backward:
            self.symints.append(node)
            return
        args = node.all_input_nodes
        reads = [m[a] for m in (self._buffer, self._view_taken) for a in args if a in m]
        if (base := viewed_node(node)) is not None:
            if base in self._buffer:
                self._buffer[node] = self._buffer[base]
                # Taking a view in the backward pass is what sets off a recomputation.
                if in_place and not in_forward and not in_backward:
                    taken = self._view_taken[node] = self._new_buffer(node, 0)
                    self._emit(node, Op(tuple(reads), writes=(taken,)))
            return
        if node.target is operator.getitem:
            return
        reads += [b for arg in args for b in self._terms.get(arg, ())]
        if in_backward and self.backend.defers(node, len(reads)):
            self._terms[node] = reads
            return

        # A replay also sets the generator's present state aside.
        writes, scratch = [], self._random.replayable.get(node, 0)
        if node in self._random.replayable:
            state = self._made_in_forward(node, self._random.replayable[node])
            self._states.append(state)
            reads.append(state)
        if not (
            isinstance(node.target, torch._ops.OpOverload)
            and node.target._schema.is_mutable
        ):
            for result in results_of(node):
                self._buffer[result] = self._new_buffer(result, self._bytes(result))
                writes.append(self._buffer[result])
            unused = self._bytes(node) - sum(self.simulation.sizes[b] for b in writes)
            scratch += max(unused, 0) + scratch_bytes(node)
        if in_forward:
            self._flops[node] = flops(node)
        op = Op(
            tuple(dict.fromkeys(reads)),
            tuple(writes),
            scratch,
            cost=self._cost_of(node) if in_forward else 0,
            is_cheap=not self._flops.get(node),
            in_forward=in_forward,
            in_backward=in_backward,
        )
        self._emit(node, op)


def _least_saved(rules: RecomputeRules, random: RandomOps) -> OrderedSet[fx.Node]:
    """Return what the rules make every plan save."""
    forward = rules.node_info.required_fw_nodes
    symints = [n for n in forward if isinstance(n.meta.get("val"), torch.SymInt)]
    banned = [*random.unrepeatable, *filter(_is_sized_by_data, forward)]
    return OrderedSet(rules.mend(symints, banned))


def _is_sized_by_data(node: fx.Node) -> bool:
    """Running it again would define its unbacked sizes a second time."""
    is_scalar = isinstance(node.meta.get("val"), (torch.SymFloat, torch.SymBool))
    return bool(node.meta.get("unbacked_bindings")) and not is_scalar
