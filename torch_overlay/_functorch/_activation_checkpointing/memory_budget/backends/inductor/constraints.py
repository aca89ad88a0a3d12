"""What Inductor is asked to keep to, so that it follows a plan. Its hooks call this.

Left alone, it moves work and holds buffers wherever that saves a little time, and
each such move can undo a plan: see the methods of Constraints.
"""

from __future__ import annotations

import functools
import logging
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TYPE_CHECKING
from weakref import WeakKeyDictionary

import sympy

from torch._inductor import ir

from ...graph.sizes import traced_values
from ...strict import is_strict
from .fusion import find_inlining, is_library_call


if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from torch import fx
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import BaseSchedulerNode

    from ...graph.sizes import Sizes


log = logging.getLogger(__name__)

# In scheduler nodes: enough for a normalization and the pointwise ops around it.
_WIDEST_GAP = 8


class WrapperCode(NamedTuple):
    """The Python code that allocates a pass's buffers and calls its kernels."""

    text: str
    constants: dict[str, torch.Tensor]
    # At the sizes that the graph was traced with.
    output_strides: list[tuple[int, ...] | None]

    @classmethod
    def of(cls, lowering: GraphLowering, code: Any) -> WrapperCode:
        traced = traced_values(lowering.sizevars.shape_env)

        def strides(out: Any) -> tuple[int, ...] | None:
            if not isinstance(out, ir.IRNode) or not out.has_tensor_output():
                return None
            values = [sympy.sympify(s).xreplace(traced) for s in out.get_stride()]
            return tuple(map(int, values)) if all(s.is_number for s in values) else None

        text = getattr(code, "value", "")
        return cls(
            text, dict(lowering.constants), [*map(strides, lowering.graph_outputs)]
        )


def _if_binding(rule: Callable[..., bool]) -> Callable[..., bool]:
    """Apply rule only to a binding plan. If it fails on this release, it says no."""

    @functools.wraps(rule)
    def hook(constraints: Constraints, *args: Any) -> bool:
        try:
            return constraints.is_binding and rule(constraints, *args)
        except Exception:
            if is_strict():
                raise
            log.debug("Could not apply %s", rule.__name__, exc_info=True)
            return False

    return hook


@dataclass
class Constraints:
    """Each method answers one of Inductor's hooks, mostly by ruling out a move."""

    # If not, the graph is compiled just as it would be with no budget.
    is_binding: bool
    sizes: Sizes
    # Told whether a pass is the backward one, and the code generated for it.
    on_code: Callable[[bool, WrapperCode], None] | None = None

    def __post_init__(self) -> None:
        self._stored: WeakKeyDictionary[fx.Graph, set[str]] = WeakKeyDictionary()
        self._calls: WeakKeyDictionary[Any, dict[int, str]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the callback, since the pickle is part of the cache's key."""
        return Constraints, (self.is_binding, self.sizes)

    @_if_binding
    def forbids_fusion(self, a: BaseSchedulerNode, b: BaseSchedulerNode) -> bool:
        """Whether two kernels are too far apart to be fused.

        A fused kernel runs where its first part did, and its operands before it. That
        ties one layer's recomputation to another's, or one chunk's to the next.
        Near kernels may still fuse, unless that pulls a library call forward.
        """
        first, second = sorted((a, b), key=lambda node: node.min_order)
        if second.min_order - first.max_order > _WIDEST_GAP:
            return True
        scheduler = first.scheduler
        if scheduler not in self._calls:
            self._calls[scheduler] = {
                n.min_order: n.get_name() for n in scheduler.nodes if n.is_extern()
            }
        calls = self._calls[scheduler]
        between = range(first.min_order, second.max_order)
        return any(calls.get(order) in second.ancestors for order in between)

    @_if_binding
    def forbids_addmm(self, nodes: list[fx.Node]) -> bool:
        """Whether a matmul is too far from a sum to be merged into it.

        Its operands would be held until the sum. With tied weights, that is the
        logits' gradient through the whole backward pass.
        """
        node, add = min(nodes), max(nodes)
        while (node := node.next) is not add:
            if is_library_call(node):
                return True
        return False

    @_if_binding
    def stores(self, node: fx.Node) -> bool:
        """Whether a result must be stored, since inlining it would hold more memory."""
        if node.graph not in self._stored:
            # Set first, so that a failure is not repeated for every node.
            names = self._stored[node.graph] = set()
            stored = find_inlining(node.graph.nodes, self.sizes).better_stored
            names.update(n.name for n in stored)
        return node.name in self._stored[node.graph]

    @_if_binding
    def saves_as_it_is(self, node: fx.Node) -> bool:
        """Whether a saved value keeps its layout, or else a CNN copies its weights."""
        return node.op == "placeholder"

    @_if_binding
    def frees_at_once(self) -> bool:
        """Whether a dead buffer is freed, and not kept for reuse by a later kernel."""
        return True

    def triton_name(self, name: str) -> str:
        """Leave out a kernel's number, which is part of Triton's cache key.

        The plans of one graph have many kernels in common, at different places.
        """
        return re.sub(r"_\d+$", "", name)

    def generated(self, lowering: GraphLowering, code: Any) -> None:
        try:
            if self.on_code is not None:
                self.on_code(lowering.is_backward, WrapperCode.of(lowering, code))
        except Warning:
            raise
        except Exception:
            if is_strict():
                raise
            log.debug("Could not follow the generated code", exc_info=True)
