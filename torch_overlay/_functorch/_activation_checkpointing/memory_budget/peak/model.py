"""Translates a joint graph into the ops and buffers of simulation.py."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet

from ..costs.prices import FUSED_COST, Price, price_ops
from ..costs.scratch import scratch_of
from ..joint_graph import (
    is_checkpointed,
    is_freed_early,
    results_of,
    tangents_of,
    viewed_node,
)
from ..rules.random_ops import RandomOps
from .scalable import Scalable
from .simulation import Buffers, Op, Plan, Simulation


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from ..backends.eager import Eager
    from ..costs.prices import Estimator
    from ..rules.recompute import RecomputeRules
    from ..sizes import Formula, Sizes


class GraphModel:
    def __init__(
        self, rules: RecomputeRules, backend: Eager, estimator: Estimator | None
    ) -> None:
        self.joint, self.backend, self.sizes = rules.joint, backend, backend.sizes
        graph, node_info = rules.graph, rules.node_info
        num_fwd_outputs = backend.num_fwd_outputs
        self._random = self.joint.analysis(RandomOps)
        self._kernels = backend.kernels(self.joint)
        self.prices = price_ops(node_info.required_fw_nodes, self.sizes, estimator)
        least = _least_saved(rules, self._random)
        self.simulation = sim = Simulation()
        self.scalable = Scalable(sim)
        # The node behind each op and each buffer, and the buffer behind each node.
        self.op_nodes: list[fx.Node] = []
        self.buffer_nodes: list[fx.Node] = []
        self._buffer: dict[fx.Node, int] = {}
        self._states: list[int] = []
        self._plans: dict[Buffers, Plan] = {}
        self.symints: list[fx.Node] = []
        # An empty buffer that stands for "this view has been taken".
        self._view_taken: dict[fx.Node, int] = {}

        tangents = tangents_of(graph)
        for node in tangents:
            if is_freed_early(node) and node.users:
                self._buffer[node] = self._new_buffer(node, self._bytes(node))
            else:
                self.scalable.fixed_bytes += self._bytes(node)
        sim.incoming = self.buffers_of(tangents)
        sim.fixed_bytes = self.sizes.value(self.scalable.fixed_bytes)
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
        self.scalable.outputs = [*map(self._buffer.get, outputs[:num_fwd_outputs])]
        self.simulation = self.scalable.at(self.sizes, backend.caller)

    def buffers_of(self, nodes: Iterable[fx.Node]) -> Buffers:
        """A view holds its whole base, so it stands for the base."""
        return frozenset(self._buffer[node] for node in nodes if node in self._buffer)

    def plan_of(self, saved: Iterable[fx.Node]) -> Plan:
        buffers = self.buffers_of(saved)
        if buffers not in self._plans:
            self._plans[buffers] = self.simulation.run(buffers).plan
        return self._plans[buffers]

    def saved_values(self, plan: Plan) -> list[fx.Node]:
        tensors = [self.buffer_nodes[b] for b in plan.saved.difference(self._states)]
        inputs = self.joint.node_info.inputs
        return self.joint.backward([*inputs, *self.symints, *tensors]).reads

    def resized(self, sizes: Sizes) -> Simulation:
        """The same ops and buffers, at other sizes."""
        return self.scalable.at(sizes)

    def moments(self, plan: Plan) -> list[Formula]:
        return self.scalable.moments(plan.saved) if self.sizes.values else [plan.peak]

    def rerun(self, plan: Plan) -> list[int]:
        """Return the forward ops that plan runs again."""
        ops = self.simulation.ops
        return [i for i in self.simulation.run(plan.saved).order if ops[i].in_forward]

    def flops_share(self, plan: Plan) -> float:
        """Return the share of the forward pass's FLOPs that plan recomputes."""
        again = [self.prices.get(self.op_nodes[i]) for i in self.rerun(plan)]
        total = sum(price.flops for price in self.prices.values())
        return sum(price.flops for price in again if price) / (total or 1)

    def _bytes(self, node: fx.Node) -> Formula:
        return self.sizes.bytes_formula(node.meta.get("val"))

    def _new_buffer(self, node: fx.Node, size: Formula) -> int:
        self.buffer_nodes.append(node)
        self.scalable.sizes.append(size)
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
        is_fixed = self.backend.scratch.is_declared(node.target)
        formula = op.scratch if is_fixed else self.sizes.growing(op.scratch, values)
        self.scalable.scratch.append(formula)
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
        if node not in self._kernels.generated:
            scratch += self._scratch(node, writes)
        price = self.prices.get(node, Price(cost=0, flops=0, is_cheap=True))
        reads = [*dict.fromkeys(reads)]
        if node in self._kernels.fused and len(writes) == 1:
            self.simulation.fused[writes[0]] = tuple(reads)
            self.simulation.store_costs[writes[0]] = price.cost
            price = price._replace(cost=price.cost * FUSED_COST)
        op = Op(
            tuple(reads),
            tuple(writes),
            scratch,
            price.cost,
            price.is_cheap,
            in_forward,
            in_backward,
            overwrites=node in self._kernels.generated,
        )
        self._emit(node, op)

    def _scratch(self, node: fx.Node, writes: list[int]) -> int:
        """Results that nothing reads count as scratch."""
        sizes = self.simulation.sizes
        made = self.sizes.value(self._bytes(node)) if writes else 0
        usage = scratch_of(node, self.sizes, self.backend.scratch, made)
        if writes:
            # A result may be a small view of a larger tensor.
            sizes[writes[0]] += usage.kept
            values = [n.meta.get("val") for n in node.all_input_nodes]
            self.scalable.sizes[writes[0]] += self.sizes.growing(usage.kept, values)
        return max(made + usage.highest - sum(sizes[b] for b in writes), 0)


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
