"""Translates a joint graph into the ops and buffers of peak_simulation.py."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch.types import py_sym_types
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet

from .op_costs import flops, scratch_bytes
from .peak_simulation import Op, Plan, Step
from .random_ops import RandomOps
from .saved_set import (
    is_checkpointed,
    is_for_inductor,
    results_of,
    tangents_of,
    trace_backward,
    viewed_node,
)


if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable

    from torch import fx

    from ..partitioners import NodeInfo


# Inductor's realize_acc_reads_threshold.
_MAX_FUSED_READS = 8


class StepGraph:
    def __init__(
        self,
        graph: fx.Graph,
        node_info: NodeInfo,
        num_fwd_outputs: int,
        size_of: Callable[[fx.Node], int],
        runtime_of: Callable[[fx.Node], float] = flops,
        copied_inputs: Container[fx.Node] = (),
    ) -> None:
        self.graph, self.node_info, self._size_of = graph, node_info, size_of
        self._random = RandomOps(graph, node_info, size_of)
        self.step = step = Step()
        # The node behind each op and each buffer, and the buffer behind each node.
        self.op_nodes: list[fx.Node] = []
        self.buffer_nodes: list[fx.Node] = []
        self._buffer: dict[fx.Node, int] = {}
        self._states: list[int] = []
        self.symints: list[fx.Node] = []
        # An empty buffer that stands for "this view has been taken".
        self._view_taken: dict[fx.Node, int] = {}
        # The buffers that a sum stands for until it is in fact computed.
        self._terms: dict[fx.Node, list[int]] = {}

        tangents = tangents_of(graph)
        step.fixed_bytes = sum(map(self._bytes, tangents))
        first_users = OrderedSet(user for node in tangents for user in node.users)
        outputs = pytree.tree_leaves(graph.output_node().args)
        gradients = OrderedSet(outputs[num_fwd_outputs:])
        self._backward_only = OrderedSet(tangents)
        start = None
        for node in graph.nodes:
            if start is None and node in first_users:
                start = len(step.ops)
            if (node_info.is_required_bw(node) and node not in gradients) or any(
                arg in self._backward_only for arg in node.all_input_nodes
            ):
                self._backward_only.add(node)
            if node.op == "call_function":
                self._add(node, runtime_of, in_place=start is not None)
            elif node in copied_inputs:
                self._buffer[node] = self._made_in_forward(node, self._bytes(node))
        step.backward_start = start or 0
        step.outputs = self._buffers(outputs[:num_fwd_outputs])
        step.gradients = self._buffers(gradients)
        step.required = frozenset(self._states)
        step.saveable = frozenset(
            b
            for b, node in enumerate(self.buffer_nodes)
            if self._buffer.get(node) == b
            and isinstance(node.meta.get("val"), torch.Tensor)
            and node not in self._backward_only
            and not is_checkpointed(node)
        )

    def plan_of(self, saved: Iterable[fx.Node]) -> Plan:
        """A saved view holds its whole base, so it is taken to save the base."""
        return self._buffers(saved)

    def saved_values(self, plan: Plan) -> list[fx.Node]:
        tensors = [self.buffer_nodes[b] for b in plan.difference(self._states)]
        saved = [*self.node_info.inputs, *self.symints, *tensors]
        return trace_backward(self.graph, self.node_info, saved).reads

    def _buffers(self, nodes: Iterable[fx.Node]) -> Plan:
        return frozenset(self._buffer[node] for node in nodes if node in self._buffer)

    def _bytes(self, node: fx.Node) -> int:
        return (
            0 if isinstance(node.meta.get("val"), py_sym_types) else self._size_of(node)
        )

    def _new_buffer(self, node: fx.Node, size: int) -> int:
        self.buffer_nodes.append(node)
        self.step.sizes.append(size)
        return len(self.step.sizes) - 1

    def _made_in_forward(self, node: fx.Node, size: int) -> int:
        """Add a buffer that is not in the graph yet: a state or an input's copy."""
        buffer = self._new_buffer(node, size)
        self._emit(node, Op((), (buffer,), 0, 0, False, False))
        return buffer

    def _emit(self, node: fx.Node, op: Op) -> None:
        self.op_nodes.append(node)
        self.step.ops.append(op)

    def _add(
        self, node: fx.Node, runtime_of: Callable[[fx.Node], float], in_place: bool
    ) -> None:
        in_forward = self.node_info.is_required_fw(node)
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
                    self._emit(node, Op(tuple(reads), (taken,), 0, 0, False, False))
            return
        if node.target is operator.getitem:
            return
        reads += [b for arg in args for b in self._terms.get(arg, ())]
        if (
            in_backward
            and len(reads) < _MAX_FUSED_READS
            and _is_fused_partial_sum(node)
        ):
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
            unused = self._bytes(node) - sum(self.step.sizes[b] for b in writes)
            scratch += max(unused, 0) + scratch_bytes(node)
        runtime = runtime_of(node) if in_forward else 0
        op = Op(
            tuple(dict.fromkeys(reads)),
            tuple(writes),
            scratch,
            runtime,
            in_forward,
            in_backward,
        )
        self._emit(node, op)


def _is_fused_partial_sum(node: fx.Node) -> bool:
    """Inductor adds up a shared tensor's gradients at once, holding every term."""
    add = torch.ops.aten.add.Tensor
    return is_for_inductor() and [n.target for n in (node, *node.users)] == [add, add]
