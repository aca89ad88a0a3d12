"""A backend that runs each op as it stands and in order, as aot_eager does."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TYPE_CHECKING

from ..costs.scratch import peak_of_graph


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ..costs.scratch import Scratch
    from ..joint_graph import Caller, JointGraph
    from ..sizes import Formula, Sizes

    # Returns the forward and the backward graph of a plan.
    Split = Callable[[], tuple[fx.GraphModule, fx.GraphModule]]


class Kernels(NamedTuple):
    """How a backend turns ops into kernels."""

    # Generated code, which takes no scratch memory and can work in place.
    generated: frozenset[fx.Node] = frozenset()
    # Computed inside the kernels that read them, unless they are saved.
    fused: frozenset[fx.Node] = frozenset()


class Check(NamedTuple):
    # The bytes in use at each moment that can be the peak.
    moments: list[Formula]
    # The backend's own record of what it checked.
    evidence: object
    # At the sizes planned for: the peak of each pass, and the bytes held between them.
    forward: int = 0
    backward: int = 0
    held: int = 0


@dataclass
class Eager:
    sizes: Sizes
    scratch: Scratch
    num_fwd_outputs: int
    # Whether the backward pass may overwrite what was saved.
    may_donate: bool
    caller: Caller | None = None
    # The share of the budget that the first plan to be checked should take.
    first_aim: ClassVar[float] = 1

    def kernels(self, joint: JointGraph) -> Kernels:
        return Kernels()

    def check(
        self, split: Split, is_binding: bool, enough: float = math.inf
    ) -> Check | None:
        """Return the memory that the backend's own code for both passes will use.

        None means that the simulation has the last word. Raises if it cannot tell.
        A plan that is not binding is compiled as it would be with no peak budget.
        The check may stop short once it has seen a peak above enough.
        """
        return None

    def peak_of(self, module: fx.GraphModule) -> int:
        """Return the most that a graph without a backward pass allocates."""
        return peak_of_graph(module.graph, self.sizes, self.scratch)

    def follow_plan(
        self,
        graph: fx.Graph,
        check: Check | None,
        is_binding: bool,
        key: object,
        verify: Callable[[list[Formula]], None],
    ) -> None:
        """Make the backend keep to the plan, and reuse code only for an equal key.

        If the code that it then makes is not the code that was checked, it gives
        verify that code's moments.
        """
