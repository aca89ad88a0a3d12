"""Plans a graph with no backward pass. Nothing is saved, so it can only be chunked."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..plan.plan import Plan
from .planner import Planner


if TYPE_CHECKING:
    from ..plan.plan import Chunking
    from ..plan.table import ChunkSize


class InferencePlanner(Planner):
    """Each variant of the graph has one plan, for each size of chunk."""

    def _search(self, chunking: Chunking, sizes: list[ChunkSize]) -> int:
        variant, nothing = self.variants.get(chunking), frozenset[int]()
        plan = Plan(frozenset(), (), variant.fingerprint)
        self.table.add(plan, variant.model.symbolic, nothing, sizes)
        return variant.model.simulation.run(nothing).candidate.peak
