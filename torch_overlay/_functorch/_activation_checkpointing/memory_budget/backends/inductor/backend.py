"""Inductor as a backend of the planner."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any, TYPE_CHECKING

from torch._inductor import config

from ...graph import node_meta
from ...graph.joint import outputs_of, viewed_node, with_views
from ...graph.op_call import OpCall
from ..eager import EagerBackend, Fusion
from .constraints import Constraints, WrapperCode
from .fusion import find_inlining, is_generated
from .passes import GeneratedPasses


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ...graph.joint import JointGraph
    from ...plan.plan import CheckResult, Plan
    from ..eager import Partition


@dataclasses.dataclass
class InductorBackend(EagerBackend):
    """Checks a plan by running Inductor's own code on fake tensors."""

    error = 0.02

    def __post_init__(self) -> None:
        self._passes: dict[Plan, GeneratedPasses] = {}

    def fusion(self, joint: JointGraph) -> Fusion:
        nodes, is_forward = list(joint.graph.nodes), joint.node_info.is_required_fw
        forward = find_inlining(filter(is_forward, nodes), self.sizes)
        backward = find_inlining(itertools.filterfalse(is_forward, nodes), self.sizes)
        generated = frozenset(filter(is_generated, nodes))
        # What a library call in either pass reads is stored.
        fused = frozenset(
            node
            for node in forward.inlined | backward.inlined
            if all(
                user in generated or viewed_node(user) is view
                for view in with_views([node])
                for user in view.users
            )
        )
        return Fusion(generated, fused)

    def check(
        self, plan: Plan, partition: Partition, enough: float = math.inf
    ) -> CheckResult:
        return self._passes_of(plan, partition).check(enough)

    def check_forward(self, module: fx.GraphModule, options: dict[str, Any]) -> int:
        count = len(outputs_of(module.graph))
        backend = dataclasses.replace(self, num_fwd_outputs=count)
        with config.patch(options):
            result = GeneratedPasses(module, None, backend, False).check()
        return result.cost(self.sizes).peak

    def constrain(
        self,
        graph: fx.Graph,
        plan: Plan,
        partition: Partition | None,
        on_check: Callable[[CheckResult], None],
    ) -> Callable[[], None] | None:
        passes = partition and self._passes_of(plan, partition)

        # A check may lower the bodies of loops, which cannot be done while Inductor is
        # at work on this graph.
        for node in graph.nodes if passes else ():
            if node.target in self.workspace.declared:
                call = OpCall.of_node(node, self.sizes)
                self.workspace.beyond_results(call, 0, is_check=True)

        def on_code(is_backward: bool, code: WrapperCode) -> None:
            # This comes before the record is stored in the compile cache.
            if passes and passes.replace(is_backward, code) and passes.is_complete:
                on_check(passes.check())

        def finish() -> None:
            # A pass was found in the cache, or is to be compiled on its first use.
            if passes and not passes.is_complete:
                on_check(passes.check())

        constraints = Constraints(plan.is_binding, self.sizes, on_code)
        node_meta.write(graph, node_meta.CONSTRAINTS, constraints)
        return finish

    def _passes_of(self, plan: Plan, partition: Partition) -> GeneratedPasses:
        if plan not in self._passes:
            self._passes[plan] = GeneratedPasses(*partition(), self, plan.is_binding)
        return self._passes[plan]
