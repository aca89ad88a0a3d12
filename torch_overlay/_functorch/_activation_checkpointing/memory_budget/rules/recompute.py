"""What the backward pass may not redo, whatever the memory budget.

It may not run an op that is marked MUST_SAVE, has side effects or picks indices, nor
read an input or an output that may have changed since the forward pass. A plan that
breaks a rule is mended with the fewest extra bytes, found by a minimum cut.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

import torch
from torch import fx
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.joint import is_checkpointed, viewed_node, with_views, wrapped_nodes
from .editable import EditableTensors
from .known_ops import is_collective, UNDECLARED_MUTATIONS
from .overwritten_inputs import overwritten_inputs, writes_to


if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from ..graph.joint import JointGraph


aten = torch.ops.aten

_CHOICES = (
    *(aten.topk, aten.sort, aten.argsort, aten.kthvalue, aten.median, aten.mode),
    *(aten.argmax, aten.argmin, aten.max, aten.min),
)
# Finite, so that a cut exists even where a checkpoint region leaves no other way.
_LAST_RESORT = 1 << 80


class RecomputeRules:
    """Finds what one graph's backward pass may not redo, and mends plans that do."""

    def __init__(self, joint: JointGraph, may_rerun_collectives: bool) -> None:
        self.joint, self.graph, self.node_info = joint, joint.graph, joint.node_info
        self._may_rerun_collectives = may_rerun_collectives
        self.overwritten = overwritten_inputs(joint)

    @functools.cached_property
    def banned(self) -> OrderedSet[fx.Node]:
        return OrderedSet(
            node
            for node in self.node_info.required_fw_nodes
            if _may_not_rerun(node, self._may_rerun_collectives)
        )

    @functools.cached_property
    def changing(self) -> OrderedSet[fx.Node]:
        """The inputs that the backward pass may read only through a copy."""
        return self.overwritten | self.joint.analysis(EditableTensors).inputs(
            self.graph
        )

    @functools.cached_property
    def editable_outputs(self) -> OrderedSet[fx.Node]:
        """The results that the backward pass may compute again, but not read."""
        return self.joint.analysis(EditableTensors).outputs(self.graph)

    @functools.cached_property
    def _stale(self) -> OrderedSet[fx.Node]:
        return with_views(self.changing | self.editable_outputs)

    def obey(self, saved: list[fx.Node], memory_budget: float) -> list[fx.Node]:
        """Return saved itself if it breaks no rule. May add copies to the graph."""
        if not self.is_broken_by(saved, is_default=memory_budget == 1):
            return saved
        return self.copy_changing(self.mend(saved))

    def mend(
        self,
        saved: Iterable[fx.Node],
        also_banned: Iterable[fx.Node] = (),
        rerun_bytes: Mapping[fx.Node, int] | None = None,
    ) -> list[fx.Node]:
        """Return what to save so that no banned node runs again.

        Inputs and the values in saved cost nothing. A changing input in the
        result stands for a copy of it. rerun_bytes is what running a node again
        costs in memory.
        """
        banned = self.banned | OrderedSet(also_banned)
        tensors = [node for node in saved if not _is_tuple(node)]
        free = OrderedSet([*self.node_info.inputs, *tensors]) - self._stale
        _, runs = self.joint.backward(free)
        cut = self._cheapest_cut(runs, banned, rerun_bytes or {})
        kept = [*free, *cut, *self.changing]
        return self.joint.backward(kept).reads

    def is_broken_by(self, saved: list[fx.Node], is_default: bool = False) -> bool:
        """Whether saved breaks a rule. The default plan can break only one of them."""
        if is_default and not self.overwritten:
            return False
        reads, runs = self.joint.backward(saved)
        if is_default:
            return not with_views(self.overwritten).isdisjoint(reads)
        return (
            any(map(_is_tuple, saved))
            or not self.banned.isdisjoint(runs)
            or not self._stale.isdisjoint(reads)
        )

    def copy_changing(self, saved: list[fx.Node]) -> list[fx.Node]:
        """Make the backward pass read a copy of each changing input in saved."""
        runs = OrderedSet(self.joint.backward(saved).runs)
        copies = []
        for node in filter(self.changing.__contains__, saved):
            readers = [u for u in node.users if u in runs and not writes_to(u, node)]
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
        for node in [*self.changing, *runs]:
            # A forward op's result can be saved even if only the backward reads it.
            is_forward = (
                self.node_info.is_required_fw(node) or node.target is operator.getitem
            )
            is_source = node in banned or node in self.changing
            args = [
                index[arg]
                for arg in node.all_input_nodes
                if arg in index and not is_source and not writes_to(node, arg)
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
        if node in self.editable_outputs:
            return _LAST_RESORT << 10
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
        _has_side_effects(n, may_rerun_collectives) or _is_choice(n)
        for n in (node, *wrapped_nodes(node))
    )


def _has_side_effects(node: fx.Node, may_rerun_collectives: bool) -> bool:
    if node.target is torch.ops.higher_order.with_effects:
        return True
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    if is_collective(node.target):
        return not may_rerun_collectives
    return node.target._schema.is_mutable or node.target in UNDECLARED_MUTATIONS


def _is_choice(node: fx.Node) -> bool:
    """Whether it picks indices by floats, which a fused kernel may round otherwise."""
    if getattr(node.target, "overloadpacket", None) not in _CHOICES:
        return False
    given, made = node.all_input_nodes[0].meta["val"], node.meta["val"]
    indices = made[-1] if isinstance(made, (tuple, list)) else made
    return bool(given.is_floating_point() and indices.dtype is torch.int64)


def _is_tuple(node: fx.Node) -> bool:
    """Whether its value is a tuple, of which autograd can save only the parts."""
    return isinstance(node.meta.get("val"), (tuple, list))
