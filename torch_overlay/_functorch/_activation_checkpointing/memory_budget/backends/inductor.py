"""Keeps Inductor close to the order of ops that a peak memory plan assumes.

Inductor fuses kernels that share a tensor, however far apart they are. In a backward
graph that ties one layer's recomputation to another's, so that many layers' results
are alive at once.
"""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

import torch
from torch._inductor.virtualized import V

from .. import mark
from .eager import Eager


if TYPE_CHECKING:
    from torch import fx
    from torch._inductor.scheduler import BaseSchedulerNode

    from ..peak.simulation import Plan, Simulation


# In scheduler nodes: enough for a normalization and the pointwise ops around it.
_WIDEST_GAP = 8
# Inductor's realize_acc_reads_threshold.
_MAX_FUSED_READS = 8
# A fused kernel may hold two operands and a result more than the ops in it would.
_SPARE_BUFFERS = 3


class Inductor(Eager):
    def defers(self, node: fx.Node, reads: int) -> bool:
        """It adds up a shared tensor's gradients at once, holding every term."""
        add = torch.ops.aten.add.Tensor
        targets = [n.target for n in (node, *node.users)]
        return reads < _MAX_FUSED_READS and targets == [add, add]

    def with_headroom(
        self, plans: list[Plan], simulation: Simulation, default: Plan
    ) -> list[Plan]:
        """Allow for fused kernels, less so towards the plan at budget 1."""
        ops, sizes = simulation.ops, simulation.sizes
        large = sorted(sizes[b] for op in ops if not op.is_cheap for b in op.writes)
        # Not the largest, which in a language model is the logits and occurs once.
        most = _SPARE_BUFFERS * min(large[-2:] or [max(sizes, default=0)])
        return [
            p._replace(peak=p.peak + min(most, max(default.peak - p.peak, 0) // 2))
            for p in plans
        ]

    def follow_plan(self, joint_graph: fx.Graph) -> None:
        mark.write(joint_graph, Schedule(_WIDEST_GAP))


class Schedule(NamedTuple):
    """What Inductor's scheduler must keep to."""

    widest_gap: int

    def forbids_fusion(self, a: BaseSchedulerNode, b: BaseSchedulerNode) -> bool:
        gap = max(a.min_order - b.max_order, b.min_order - a.max_order)
        return gap > self.widest_gap and V.graph.is_backward
