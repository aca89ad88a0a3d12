"""What Inductor is asked to keep to, so that it follows a plan. Its hooks call this.

Left alone, it moves work and holds buffers wherever that saves a little time, and
each such move can undo a plan: see the methods of Schedule.
"""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from typing import Any, NamedTuple, TYPE_CHECKING
from weakref import WeakKeyDictionary

import sympy

from torch._inductor import ir

from ...sizes import traced_values
from ...strict import is_strict
from .fusion import find_inlining, is_library_call


if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from torch import fx
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import BaseSchedulerNode

    from ...sizes import Sizes


log = logging.getLogger(__name__)

# In scheduler nodes: enough for a normalization and the pointwise ops around it.
_WIDEST_GAP = 8


class Code(NamedTuple):
    """The Python code that allocates a pass's buffers and calls its kernels."""

    text: str
    constants: dict[str, torch.Tensor]
    # At the sizes that the graph was traced with.
    output_strides: list[tuple[int, ...] | None]

    @classmethod
    def of(cls, lowering: GraphLowering, code: Any) -> Code:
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
    """A rule that does not fit this Inductor is dropped, in the check and after it."""

    @functools.wraps(rule)
    def hook(schedule: Schedule, *args: Any) -> bool:
        try:
            return schedule.is_binding and rule(schedule, *args)
        except Exception:
            if is_strict():
                raise
            log.debug("Could not apply %s", rule.__name__, exc_info=True)
            return False

    return hook


@dataclass
class Schedule:
    # If not, the graph is compiled just as it would be with no budget.
    is_binding: bool
    sizes: Sizes
    # Whatever else must match for compiled code to be reused.
    key: object = None
    # Told whether a pass is the backward one, and the code generated for it.
    on_code: Callable[[bool, Code], None] | None = None

    def __post_init__(self) -> None:
        self._stored: WeakKeyDictionary[fx.Graph, set[str]] = WeakKeyDictionary()
        self._calls: WeakKeyDictionary[Any, dict[int, str]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickle is part of the compile cache's key."""
        return Schedule, (self.is_binding, self.sizes, self.key)

    @_if_binding
    def forbids_fusion(self, a: BaseSchedulerNode, b: BaseSchedulerNode) -> bool:
        """A fused kernel runs where its first part did, and its operands before it.

        That ties one layer's recomputation to another's, or one chunk's to the next.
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
        """Merging a matmul into a later sum holds its operands until then.

        With tied weights, that is the logits' gradient through the whole pass.
        """
        node, add = min(nodes), max(nodes)
        while (node := node.next) is not add:
            if is_library_call(node):
                return True
        return False

    @_if_binding
    def stores(self, node: fx.Node) -> bool:
        """Inlining a result can hold more memory than storing it: see fusion.py."""
        if node.graph not in self._stored:
            # Set first, so that a failure is not repeated for every node.
            names = self._stored[node.graph] = set()
            stored = find_inlining(node.graph.nodes, self.sizes).better_stored
            names.update(n.name for n in stored)
        return node.name in self._stored[node.graph]

    @_if_binding
    def saves_as_it_is(self, node: fx.Node) -> bool:
        """A saved input is otherwise a channels-last copy, for each weight of a CNN."""
        return node.op == "placeholder"

    @_if_binding
    def frees_at_once(self) -> bool:
        """A buffer kept for reuse is alive while other kernels take their scratch."""
        return True

    def generated(self, lowering: GraphLowering, code: Any) -> None:
        try:
            if self.on_code is not None:
                self.on_code(lowering.is_backward, Code.of(lowering, code))
        except Warning:
            raise
        except Exception:
            if is_strict():
                raise
            log.debug("Could not follow the generated code", exc_info=True)
