"""A compiled graph under a budget for the step: its plans, and its calls.

Each plan is an entry in Dynamo's cache, guarded by `wanted() == its allowance`. So a
change of mind is a recompile, and going back to an earlier plan is free.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TYPE_CHECKING

import torch

from ..joint_graph import Caller
from ..options import MANY_CALLS
from ..peak.menu import Offer
from ..promise import SHAPES_REMEMBERED
from ..sizes import Sizes


if TYPE_CHECKING:
    from ..options import Allowance
    from ..peak.menu import Menu


# The values of a graph's sizes that vary, in the order of its symbols.
Values = tuple[int, ...]


class Grant(NamedTuple):
    """A better plan than the first. With no allowance, it is that of no budget."""

    allowance: Allowance | None
    # It is for the calls that find so many others of this graph alive.
    depths: range


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Graph:
    """start is None if the budget does not plan this graph."""

    def __init__(
        self, key: object, name: str, start: Allowance | None, has_convolutions: bool
    ) -> None:
        self.key, self._has_convolutions = key, has_convolutions
        self._tuned: set[Values] = set()
        self.name, self.start, self.latest = name, start, start
        # That of the first plan lists the others.
        self.menus: dict[Allowance | None, Menu] = {}
        self.menu: Menu | None = None
        self.symbols: list[Any] = []
        self.values: Values = ()
        self._first_values: Values = ()
        self.grant: Grant | None = None
        self.is_suspended = False
        # The calls that await their backward pass, and the most that have been seen.
        self.depth = self.deepest = 0
        # Bulks: the largest that has been watched, and that the grant is good for.
        self.largest = self.reach = 0.0
        # Learnt from the first call that is watched.
        self.caller: Caller | None = None
        # A checkpoint around it runs it again, and must find the same plan.
        self.is_under_hooks = False
        self.bulk = functools.lru_cache(SHAPES_REMEMBERED)(self._bulk)
        self.held_alone = functools.lru_cache(SHAPES_REMEMBERED)(self._held_alone)
        self.offer = functools.lru_cache(SHAPES_REMEMBERED)(self._offer)

    def add_plan(self, allowance: Allowance | None, promise: Any) -> None:
        if promise is not None and promise.menu is not None:
            self.menus[allowance] = promise.menu
            self.offer.cache_clear()
            if self.menu is None:
                self.menu, self.symbols = promise.menu, list(promise.planned)
                self._first_values = tuple(promise.planned.values())
                self.menus[None] = promise.menu._replace(chosen=promise.menu.default)

    def wanted(self, *values: int) -> Allowance | None:
        """Return the allowance of the plan that the coming call should have."""
        self.values = values
        if (
            self.menu is None
            or is_in_backward()
            or (self.is_under_hooks and self.depth)
        ):
            return self.latest
        if self.grant and not self.is_suspended and self.depth in self.grant.depths:
            if self.bulk(values) <= self.reach:
                return self.grant.allowance
        if self.start and self.depth >= 2 * self.start.calls + 1:
            self.start = self.start._replace(calls=max(self.start.calls, MANY_CALLS))
        if self.start and self.start.peak and values:
            # Rows were split no more than a smaller batch needed.
            if (
                self._height(self._first_values)
                <= self.start.peak
                < self._height(values)
            ):
                self.start = self.start._replace(peak=0)
        return self.start

    def _height(self, values: Values) -> int:
        """Return the peak of all the calls that are expected, under the first plan."""
        offer, calls = (
            self.offer(self.start, values),
            self.start.calls if self.start else 1,
        )
        return max(offer.forward, offer.backward) + (calls - 1) * offer.held

    def is_new_ground(self) -> bool:
        """Whether the coming call is deeper or larger than any that is planned for."""
        is_larger = self.bulk(self.values) > max(self.largest, self.reach)
        return is_larger or self.depth >= self.deepest

    def starts_cudnn_trials(self) -> bool:
        """Call once for each call. cuDNN tries its algorithms on each new shape."""
        if not self._has_convolutions or not torch.backends.cudnn.benchmark:
            return False
        is_new = self.values not in self._tuned
        self._tuned.add(self.values)
        return is_new

    def sizes(self, values: Values) -> Sizes:
        return Sizes(dict(zip(self.symbols, values)))

    def _bulk(self, values: Values) -> int:
        """The bytes of all of a call's tensors that vary: how much a batch weighs."""
        if self.menu is None or not values:
            return 0
        formulas, sizes = self.menu.default.scalable.sizes, self.sizes(values)
        return sum(sizes.value(f) for f in formulas if not isinstance(f, int))

    def _offer(self, allowance: Allowance | None, values: Values) -> Offer:
        if allowance not in self.menus:
            return Offer(0, 0, 0, 0)
        sheet = self.menus[allowance].chosen
        return sheet.offers(self.sizes(values), self.caller or Caller())[0]

    def _held_alone(self, allowance: Allowance | None, values: Values) -> int:
        """Return the bytes held, bar outputs, which the next layer may hold as well."""
        if allowance not in self.menus:
            return 0
        return self.menus[allowance].chosen.offers(self.sizes(values), Caller())[0].held

    def kept_outputs(self, values: Values) -> int:
        """Return the bytes of the outputs that are there as its backward begins."""
        if self.menu is None:
            return 0
        scalable, sizes = self.menu.default.scalable, self.sizes(values)
        kept = scalable.at(sizes, self.caller or Caller()).kept_anyway
        return sizes.value(scalable.bytes_of(kept))


@dataclass(eq=False)
class Call:
    graph: Graph
    allowance: Allowance | None
    depth: int
    values: Values
    # Weak references to the outputs' memory, while the step is watched.
    outputs: list[Any] = field(default_factory=list)
    # The bytes of the gradients that flowed in.
    incoming: int = 0


def install_guard(graph: Graph, allowance: Allowance | None, shape_env: Any) -> None:
    from torch._dynamo.source import GlobalStateSource

    def name_of(symbol: Any) -> str:
        name = next(
            s for s in shape_env.var_to_sources[symbol] if not s.is_ephemeral()
        ).name
        return name if isinstance(name, str) else name()

    code = f"___wanted({', '.join(map(name_of, graph.symbols))}) == ___allowance"

    def memory_budget(builder: Any, guard: Any) -> None:
        from torch._dynamo.guards import _get_closure_vars

        names = {
            **_get_closure_vars(),
            "___wanted": graph.wanted,
            "___allowance": allowance,
        }
        reason = "the memory budget has another plan for this call"
        builder.add_python_lambda_leaf_guard_to_root([code], [reason], names)

    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    guards.add(GlobalStateSource().make_guard(memory_budget))
