"""A backend that runs each op as it stands and in order, as aot_eager does."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TYPE_CHECKING

from ..graph.joint import OutputUse


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ..costs.workspace import WorkspaceEstimator
    from ..graph.joint import JointGraph
    from ..graph.sizes import Sizes
    from ..plan.plan import CheckResult, Plan

    # Returns the forward and the backward graph of a plan.
    Partition = Callable[[], tuple[fx.GraphModule, fx.GraphModule | None]]


class Fusion(NamedTuple):
    """How a backend turns ops into kernels."""

    # Generated code, which takes no workspace and can work in place.
    generated: frozenset[fx.Node] = frozenset()
    # Computed inside the kernels that read them, unless they are saved.
    fused: frozenset[fx.Node] = frozenset()


@dataclass
class EagerBackend:
    """The compiler of one graph. For this one the simulation is exact.

    So its methods return None, where other backends give a figure from their own code.
    """

    sizes: Sizes
    workspace: WorkspaceEstimator
    num_fwd_outputs: int
    # Whether the backward pass may overwrite what was saved.
    may_donate: bool
    output_use: OutputUse = OutputUse()
    # The share by which its code is likely to exceed the simulation.
    error: ClassVar[float] = 0

    def fusion(self, joint: JointGraph) -> Fusion:
        return Fusion()

    def check(
        self, plan: Plan, partition: Partition, enough: float = math.inf
    ) -> CheckResult | None:
        """Return the memory of both passes. It may stop at a peak above enough."""
        return None

    def check_forward(
        self, module: fx.GraphModule, options: dict[str, Any]
    ) -> int | None:
        """Return the peak of a graph with no backward pass, under these options."""
        return None

    def constrain(
        self,
        graph: fx.Graph,
        plan: Plan,
        partition: Partition | None,
        on_check: Callable[[CheckResult], None],
    ) -> Callable[[], None] | None:
        """Make the real compile of graph keep to plan.

        If partition is given, on_check gets the memory of the real code, unless check
        has seen the same code already. The function that is returned completes that,
        and is to be called when the compile has ended.
        """
        return None
