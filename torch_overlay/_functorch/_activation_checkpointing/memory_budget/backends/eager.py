"""A backend that runs each op as it stands and in order, as aot_eager does."""

from __future__ import annotations

from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from torch import fx

    from ..peak.simulation import Plan, Simulation


class Eager:
    def defers(self, node: fx.Node, reads: int) -> bool:
        """Whether a backward op runs only as part of the op that reads it."""
        return False

    def with_headroom(
        self, plans: list[Plan], simulation: Simulation, default: Plan
    ) -> list[Plan]:
        return plans

    def follow_plan(self, joint_graph: fx.Graph) -> None:
        """Make the backend keep to the order of ops that the plan assumes."""
