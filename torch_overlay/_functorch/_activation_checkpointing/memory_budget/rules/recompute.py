"""What the backward pass may not redo, whatever the memory budget.

It may not run an op that is marked MUST_SAVE or has side effects, nor read an input
that the forward pass has overwritten. A plan that breaks a rule is mended with the
fewest extra bytes, found by a minimum cut.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch import fx
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ...._aot_autograd.descriptors import InputMutationAOTOutput
from ..joint_graph import is_checkpointed, viewed_node, wrapped_nodes


if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from ..joint_graph import JointGraph


aten = torch.ops.aten

# Finite, so that a cut exists even where a checkpoint region leaves no other way.
_LAST_RESORT = 1 << 80


class RecomputeRules:
    def __init__(self, joint: JointGraph, may_rerun_collectives: bool) -> None:
        self.joint, self.graph, self.node_info = joint, joint.graph, joint.node_info
        self.banned = OrderedSet(
            node
            for node in self.node_info.required_fw_nodes
            if _may_not_rerun(node, may_rerun_collectives)
        )
        self.overwritten = _overwritten_inputs(joint)
        self._stale = OrderedSet(self.overwritten)
        for node in self.graph.nodes:
            if viewed_node(node) in self._stale:
                self._stale.add(node)

    def obey(self, saved: list[fx.Node], memory_budget: float) -> list[fx.Node]:
        """Return saved itself if it breaks no rule. May add copies to the graph."""
        if memory_budget == 1 or not self.is_broken_by(saved):
            return saved
        return self.copy_overwritten(self.mend(saved))

    def mend(
        self,
        saved: Iterable[fx.Node],
        also_banned: Iterable[fx.Node] = (),
        rerun_bytes: Mapping[fx.Node, int] | None = None,
    ) -> list[fx.Node]:
        """Return what to save so that no banned node runs again.

        Inputs and the values in saved cost nothing. An overwritten input in the
        result stands for a copy of it. rerun_bytes is what running a node again
        costs in memory.
        """
        banned = self.banned | OrderedSet(also_banned)
        free = OrderedSet([*self.node_info.inputs, *saved]) - self._stale
        _, runs = self.joint.backward(free)
        cut = self._cheapest_cut(runs, banned, rerun_bytes or {})
        kept = [*free, *cut, *self.overwritten]
        return self.joint.backward(kept).reads

    def is_broken_by(self, saved: list[fx.Node]) -> bool:
        reads, runs = self.joint.backward(saved)
        return any(n in self.banned for n in runs) or any(
            n in self._stale for n in reads
        )

    def copy_overwritten(self, saved: list[fx.Node]) -> list[fx.Node]:
        """Make the backward pass read a copy of each overwritten input in saved."""
        runs = OrderedSet(self.joint.backward(saved).runs)
        copies = []
        for node in filter(self.overwritten.__contains__, saved):
            readers = [u for u in node.users if u in runs and not _writes_to(u, node)]
            if not readers:
                continue
            last_input = self.graph.find_nodes(op="placeholder")[-1]
            with self.graph.inserting_after(last_input):
                copy = self.graph.call_function(aten.clone.default, (node,))
            copy.meta["val"] = node.meta["val"].detach().clone()
            # Every node needs this for solve_min_cut.
            copy.dist_from_bw = node.dist_from_bw  # type: ignore[attr-defined]
            for reader in readers:
                reader.replace_input_with(node, copy)
            copies.append(copy)
        return self.joint.backward(saved + copies).reads

    def _cheapest_cut(
        self,
        runs: list[fx.Node],
        banned: OrderedSet[fx.Node],
        rerun_bytes: Mapping[fx.Node, int],
    ) -> list[fx.Node]:
        """Of the cheapest cuts, return the one that leaves the least to run again."""
        import networkx as nx

        # Node i is the edge 2i -> 2i + 1. An edge without a capacity cannot be cut.
        network = nx.DiGraph()
        source, sink = -1, -2
        network.add_nodes_from([source, sink])
        index: dict[fx.Node, int] = {}
        for node in [*self.overwritten, *runs]:
            # A forward op's result can be saved even if only the backward reads it.
            is_forward = (
                self.node_info.is_required_fw(node) or node.target is operator.getitem
            )
            is_source = node in banned or node in self.overwritten
            args = [
                index[arg]
                for arg in node.all_input_nodes
                if arg in index and not is_source and not _writes_to(node, arg)
            ]
            if not is_forward:
                network.add_edges_from((2 * arg + 1, sink) for arg in args)
            elif args or is_source or node in rerun_bytes:
                i = index[node] = len(index)
                network.add_edges_from((2 * arg + 1, 2 * i) for arg in args)
                network.add_edge(2 * i, 2 * i + 1, capacity=self._cost_to_save(node))
                if is_source:
                    network.add_edge(source, 2 * i)
                elif node in rerun_bytes:
                    network.add_edge(source, 2 * i, capacity=rerun_bytes[node])
                if self.node_info.is_required_bw(node):
                    network.add_edge(2 * i + 1, sink)
        if not network.in_degree(sink):
            return []
        _, (forward, _) = nx.minimum_cut(network, source, sink)
        return [
            n for n, i in index.items() if 2 * i in forward and 2 * i + 1 not in forward
        ]

    def _cost_to_save(self, node: fx.Node) -> int:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            return 1
        # A view would keep all of its base alive.
        if not isinstance(value, torch.Tensor) or viewed_node(node) is not None:
            return _LAST_RESORT << 20
        return _LAST_RESORT if is_checkpointed(node) else self.joint.size_of(node)


def _may_not_rerun(node: fx.Node, may_rerun_collectives: bool) -> bool:
    if node.op != "call_function" or is_checkpointed(node):
        return False
    if node.target is operator.getitem or viewed_node(node) is not None:
        return False
    if not isinstance(node.meta.get("val"), (torch.Tensor, tuple, list, dict)):
        return False
    parts = [user for user in node.users if user.target is operator.getitem]
    return any(
        n.meta.get("recompute") == CheckpointPolicy.MUST_SAVE for n in (node, *parts)
    ) or any(
        _has_side_effects(n, may_rerun_collectives)
        for n in (node, *wrapped_nodes(node))
    )


def _has_side_effects(node: fx.Node, may_rerun_collectives: bool) -> bool:
    if node.target is torch.ops.higher_order.with_effects:
        return True
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    if node.target.namespace == "_c10d_functional":
        return not may_rerun_collectives
    return node.target._schema.is_mutable


def _writes_to(node: fx.Node, target: fx.Node) -> bool:
    return node.target is aten.copy_.default and node.args[0] is target


def _overwritten_inputs(joint: JointGraph) -> OrderedSet[fx.Node]:
    """An input is overwritten by a copy_ in the graph, or by AOTAutograd after it."""
    node_info = joint.node_info
    outputs = joint.graph.output_node().meta.get("desc", ())
    after = [d.mutated_input for d in outputs if isinstance(d, InputMutationAOTOutput)]
    return OrderedSet(
        node
        for node in node_info.inputs
        if node.meta.get("desc") in after
        or any(
            _writes_to(u, node) and not node_info.is_required_bw(u) for u in node.users
        )
    )
