"""Inductor as a backend of the planner."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from torch.utils import _pytree as pytree

from ... import mark
from ...joint_graph import viewed_node, with_views
from ..eager import Check, Eager, Kernels
from .fusion import find_inlining, is_generated
from .passes import Passes
from .schedule import Code, Schedule


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ...joint_graph import JointGraph
    from ...sizes import Formula
    from ..eager import Split


class Inductor(Eager):
    # A plan that misses by a hair costs a second check, and 2% costs little time.
    first_aim = 0.98

    def kernels(self, joint: JointGraph) -> Kernels:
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
        return Kernels(generated, fused)

    def check(self, split: Split, is_binding: bool, enough: float = math.inf) -> Check:
        forward, backward = split()
        passes = Passes(
            forward,
            backward,
            self.num_fwd_outputs,
            self.sizes,
            self.scratch,
            self.caller,
        )
        schedule = Schedule(is_binding, self.sizes)
        passes.generate_forward(schedule)
        # The backward pass takes twice as long to generate.
        if enough < math.inf:
            check = passes.replay()
            if max(map(self.sizes.value, check.moments)) > enough:
                return check
        passes.generate_backward(schedule, self.may_donate)
        return passes.replay()

    def peak_of(self, module: fx.GraphModule) -> int:
        outputs = len(pytree.tree_leaves(module.graph.output_node().args))
        passes = Passes(module, module, outputs, self.sizes, self.scratch)
        passes.generate_forward(Schedule(False, self.sizes))
        return max(map(self.sizes.value, passes.replay().moments))

    def follow_plan(
        self,
        graph: fx.Graph,
        check: Check | None,
        is_binding: bool,
        key: object,
        verify: Callable[[list[Formula]], None],
    ) -> None:
        passes = None if check is None else check.evidence

        def on_code(is_backward: bool, code: Code) -> None:
            if isinstance(passes, Passes) and passes.replace(is_backward, code):
                verify(passes.replay().moments)

        mark.write(graph, mark.SCHEDULE, Schedule(is_binding, self.sizes, key, on_code))
