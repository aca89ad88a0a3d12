"""Translates a joint graph into the ops and buffers of simulation.py."""

from __future__ import annotations

import dataclasses
import operator
from typing import TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet

from ..costs.op_costs import FUSED_SHARE, op_costs, OpCost
from ..device.base import KernelMemory
from ..graph.joint import (
    does_work,
    is_checkpointed,
    is_freed_early,
    JointGraph,
    outputs_of,
    OutputUse,
    results_of,
    subgraphs_of,
    tangents_of,
    viewed_node,
)
from ..graph.op_call import OpCall
from ..graph.sizes import tensors_in
from ..rules.random_ops import RandomOps
from ..rules.recompute import RecomputeRules
from .simulation import Buffers, Op, Simulation
from .symbolic import SymbolicSimulation


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from ..backends.eager import EagerBackend
    from ..costs.op_costs import Estimator
    from ..graph.sizes import Formula


def peak_of_forward(graph: fx.Graph, backend: EagerBackend) -> int:
    """Return the peak of a graph with no backward pass, results included."""
    count = len(outputs_of(graph))
    backend = dataclasses.replace(
        backend, num_fwd_outputs=count, output_use=OutputUse()
    )
    rules = RecomputeRules(JointGraph.forward_only(graph), False)
    simulation = GraphModel(rules, backend, None).simulation
    # A chunk has few tensors, and a kernel that also reduces overwrites none of them.
    simulation.ops = [op._replace(overwrites=False) for op in simulation.ops]
    return simulation.run(frozenset()).peaks[0]


class GraphModel:
    """The simulation of a joint graph, and the node behind each op and buffer."""

    def __init__(
        self, rules: RecomputeRules, backend: EagerBackend, estimator: Estimator | None
    ) -> None:
        self.joint, self.backend, self.sizes = rules.joint, backend, backend.sizes
        graph, node_info = rules.graph, rules.node_info
        num_fwd_outputs = backend.num_fwd_outputs
        self._random = self.joint.analysis(RandomOps)
        self._fusion = backend.fusion(self.joint)
        self.costs = op_costs(node_info.required_fw_nodes, self.sizes, estimator)
        least = _least_saved(rules, self._random)
        self.simulation = sim = Simulation(may_donate=backend.may_donate)
        self.symbolic = SymbolicSimulation(sim)
        # The node behind each op and each buffer, and the buffer behind each node.
        self.op_nodes: list[fx.Node] = []
        self.buffer_nodes: list[fx.Node] = []
        self._buffer: dict[fx.Node, int] = {}
        self._states: list[int] = []
        self._subgraph_peaks: dict[fx.Graph, int] = {}
        # An empty buffer that stands for "this view has been taken".
        self._view_taken: dict[fx.Node, int] = {}

        tangents = tangents_of(graph) if node_info.required_bw_nodes else []
        for node in tangents:
            if is_freed_early(node) and node.users:
                self._buffer[node] = self._new_buffer(node, self._bytes(node))
            else:
                self.symbolic.fixed_bytes += self._bytes(node)
        sim.incoming = self.buffers_of(tangents)
        sim.fixed_bytes = self.sizes.value(self.symbolic.fixed_bytes)
        first_users = OrderedSet(user for node in tangents for user in node.users)
        outputs = outputs_of(graph)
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
        sim.editable = self.buffers_of(rules.editable_outputs)
        sim.saveable = frozenset(
            b
            for b, node in enumerate(self.buffer_nodes)
            if self._buffer.get(node) == b
            and isinstance(node.meta.get("val"), torch.Tensor)
            and node not in self._backward_only
            and not is_checkpointed(node)
            and b not in sim.editable
        )
        self.symbolic.outputs = [*map(self._buffer.get, outputs[:num_fwd_outputs])]
        self.simulation = self.symbolic.at(self.sizes, backend.output_use)

    def buffers_of(self, nodes: Iterable[fx.Node]) -> Buffers:
        """Return the buffers that hold these results. A view holds its whole base."""
        return frozenset(self._buffer[node] for node in nodes if node in self._buffer)

    def names_of(self, saved: Buffers) -> frozenset[str]:
        """Return the names of the nodes to save. Generators' states have none yet."""
        tensors = saved.difference(self._states)
        return frozenset(self.buffer_nodes[b].name for b in tensors)

    def rerun(self, saved: Buffers) -> list[int]:
        """Return the forward ops that the backward pass runs again."""
        ops = self.simulation.ops
        return [i for i in self.simulation.run(saved).backward if ops[i].in_forward]

    def flops_share(self, saved: Buffers) -> float:
        """Return the share of the forward pass's FLOPs that is recomputed."""
        again = [self.costs.get(self.op_nodes[i]) for i in self.rerun(saved)]
        total = sum(cost.flops for cost in self.costs.values())
        return sum(cost.flops for cost in again if cost) / (total or 1)

    def _bytes(self, node: fx.Node) -> Formula:
        return self.sizes.bytes_formula(node.meta.get("val"))

    def _new_buffer(self, node: fx.Node, size: Formula) -> int:
        self.buffer_nodes.append(node)
        self.symbolic.sizes.append(size)
        self.simulation.sizes.append(self.sizes.value(size))
        return len(self.simulation.sizes) - 1

    def _made_in_forward(self, node: fx.Node, size: Formula) -> int:
        """Add a buffer that is not in the graph yet: a state or an input's copy."""
        buffer = self._new_buffer(node, size)
        self._emit(node, Op(reads=(), writes=(buffer,)))
        return buffer

    def _emit(self, node: fx.Node, op: Op) -> None:
        self.op_nodes.append(node)
        values = [n.meta.get("val") for n in (node, *node.all_input_nodes)]
        is_fixed = node.target in self.backend.workspace.declared
        formula = op.workspace if is_fixed else self.sizes.growing(op.workspace, values)
        self.symbolic.workspace.append(formula)
        self.simulation.ops.append(op)

    def _add(self, node: fx.Node, in_place: bool) -> None:
        """Add a node's op and buffers. in_place says that it comes after a gradient."""
        in_forward = self.joint.node_info.is_required_fw(node)
        in_backward = node in self._backward_only
        if isinstance(node.meta.get("val"), torch.SymInt) and not in_backward:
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
        # A replay also sets the generator's present state aside.
        writes, workspace = [], self._random.replayable.get(node, 0)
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
        if node not in self._fusion.generated:
            workspace += self._workspace(node, writes)
        cost = self.costs.get(node, OpCost(seconds=0, flops=0, is_cheap=True))
        reads = [*dict.fromkeys(reads)]
        if node in self._fusion.fused and len(writes) == 1:
            self.simulation.fused[writes[0]] = tuple(reads)
            self.simulation.store_seconds[writes[0]] = cost.seconds
            cost = cost._replace(seconds=cost.seconds * FUSED_SHARE)
        op = Op(
            tuple(reads),
            tuple(writes),
            workspace,
            cost.seconds,
            cost.is_cheap,
            in_forward,
            in_backward,
            overwrites=node in self._fusion.generated,
        )
        self._emit(node, op)

    def _workspace(self, node: fx.Node, writes: list[int]) -> int:
        """Return what node allocates beyond writes, unused results included."""
        sizes = self.simulation.sizes
        made = self.sizes.value(self._bytes(node)) if writes else 0
        memory = self._beyond_results(node, made)
        if writes:
            # A result may be a small view of a larger tensor.
            sizes[writes[0]] += memory.kept
            values = [n.meta.get("val") for n in node.all_input_nodes]
            self.symbolic.sizes[writes[0]] += self.sizes.growing(memory.kept, values)
        return max(made + memory.highest - sum(sizes[b] for b in writes), 0)

    def _beyond_results(self, node: fx.Node, made: int) -> KernelMemory:
        peaks = self._subgraph_peaks
        if subgraphs := [*subgraphs_of(node)]:
            for graph in subgraphs:
                peaks[graph] = peaks.get(graph) or peak_of_forward(graph, self.backend)
            return KernelMemory(max(*(peaks[g] - made for g in subgraphs), 0), 0)
        if not does_work(node) or not tensors_in(node.meta.get("val")):
            return KernelMemory(0, 0)
        call = OpCall.of_node(node, self.sizes)
        return self.backend.workspace.beyond_results(call, made)


def _least_saved(rules: RecomputeRules, random: RandomOps) -> OrderedSet[fx.Node]:
    """Return what the rules make every plan save."""
    forward = rules.node_info.required_fw_nodes
    symints = [n for n in forward if isinstance(n.meta.get("val"), torch.SymInt)]
    banned = [*random.unrepeatable, *filter(_is_sized_by_data, forward)]
    return OrderedSet(rules.mend(symints, banned))


def _is_sized_by_data(node: fx.Node) -> bool:
    """Whether running it again would define its unbacked sizes a second time."""
    is_scalar = isinstance(node.meta.get("val"), (torch.SymFloat, torch.SymBool))
    return bool(node.meta.get("unbacked_bindings")) and not is_scalar
