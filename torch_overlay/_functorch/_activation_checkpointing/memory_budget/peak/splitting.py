"""Splits a joint graph at some saved values on trial, as the partitioner later will."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.types import py_sym_types

from ..rules.random_ops import keep_random_draws, RandomOps


if TYPE_CHECKING:
    from torch import fx

    from ..options import Partitioner
    from ..rules.recompute import RecomputeRules


class Splitter:
    def __init__(
        self,
        rules: RecomputeRules,
        num_fwd_outputs: int,
        memory_budget: float,
        partitioner: Partitioner,
    ) -> None:
        self.rules, self._num_fwd_outputs = rules, num_fwd_outputs
        self._memory_budget, self._partitioner = memory_budget, partitioner

    def split(
        self, saved: list[fx.Node], is_binding: bool
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        """Return both passes. The joint graph is left as it is."""
        rules = self.rules
        before = set(rules.graph.nodes)
        may_be_wrapped = {
            node: (node.target, node.args, node.kwargs, dict(node.meta))
            for node in rules.joint.analysis(RandomOps).replayable
        }
        try:
            if not is_binding:
                return self._split(rules.obey(saved, self._memory_budget))
            return self._split(rules.copy_changing(saved))
        finally:
            for node, was in may_be_wrapped.items():
                node.target, node.args, node.kwargs, node.meta = was
            for node in reversed(list(rules.graph.nodes)):
                if node not in before:
                    # Only the copy of an input is still in use.
                    if node.users:
                        node.replace_all_uses_with(node.all_input_nodes[0])
                    rules.graph.erase_node(node)

    def _split(self, saved: list[fx.Node]) -> tuple[fx.GraphModule, fx.GraphModule]:
        tools, joint = self._partitioner, self.rules.joint
        module: Any = joint.graph.owning_module
        symbols = [n for n in saved if isinstance(n.meta.get("val"), py_sym_types)]
        tensors = [n for n in saved if isinstance(n.meta.get("val"), torch.Tensor)]
        keep_random_draws(joint, tensors, symbols)
        forward, backward = tools.extract(
            module,
            tensors,
            saved_sym_nodes=symbols,
            num_fwd_outputs=self._num_fwd_outputs,
            static_lifetime_input_nodes=joint.node_info.static_lifetime_input_nodes,
        )
        if tools.has_replays(module):
            forward, backward = tools.add_replays(
                module, forward, backward, len(symbols)
            )
        return tools.raise_getitems(forward), tools.raise_getitems(
            tools.reorder(backward)
        )
