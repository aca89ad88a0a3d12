"""Holds the final saved set to activation_memory_budget.

The knapsack fits its items, but the min-cut that follows is tuned for speed and may
save more. The measure is the partitioner's own: bytes saved beyond the size of the
inputs, as a share of the same figure at budget 1.
"""

from __future__ import annotations

import logging
import warnings
from typing import TYPE_CHECKING

from ...solver.fast import solve_knapsack
from ...solver.limits import COMPILE_CAP
from ...solver.shares import bytes_allowed
from ..graph.joint import results_of
from ..rules.random_ops import RandomOps


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch import fx

    from ..rules.recompute import RecomputeRules


log = logging.getLogger(__name__)

_EXACT_SOLVER = "dp_knapsack_sliding_hirschberg"
# Each takes a min-cut. The last uses a capacity that is sure to fit.
_MAX_RETRIES = 8


class SavedBudget:
    """Measures a saved set against activation_memory_budget, and shrinks it to fit."""

    def __init__(
        self,
        rules: RecomputeRules,
        budget: float,
        solver: object,
        plan_at_budget_1: Callable[[], list[fx.Node]],
    ) -> None:
        self._rules, self._joint = rules, rules.joint
        self._random, self._size_of = (
            rules.joint.analysis(RandomOps),
            rules.joint.size_of,
        )
        self._budget, self._plan_at_budget_1 = float(budget), plan_at_budget_1
        self._is_exact = solver == _EXACT_SOLVER
        self._input_bytes = sum(map(self._size_of, rules.node_info.inputs))

    def hidden_bytes(self, saved: list[fx.Node]) -> int:
        """Return what the rules and the random ops will add to saved."""
        listed = sum(map(self._size_of, saved)) - self._input_bytes
        return max(0, self._bytes(self._complete(saved)) - listed)

    def fit(
        self,
        saved: list[fx.Node],
        items: Sequence[fx.Node] = (),
        runtimes: Sequence[float] = (),
    ) -> list[fx.Node]:
        """Return saved if it fits, and otherwise the best plan that does.

        Only the exact solver's plans are changed; the others' get a warning.
        """
        is_exact = self._is_exact
        plan = self._complete(saved)
        used = self._bytes(plan)
        if used > 0:
            total = (
                sum(map(self._size_of, self._plan_at_budget_1())) - self._input_bytes
            )
        if used <= 0 or total <= 0 or used <= bytes_allowed(self._budget, total):
            return plan if is_exact else saved

        allowed, least = bytes_allowed(self._budget, total), self._keeping([])
        least_bytes = self._bytes(least)
        if least_bytes > allowed:
            message = (
                f"activation_memory_budget={self._budget:g} allows {allowed} bytes, "
                f"but {least_bytes} bytes must be saved for the gradients to be "
                f"right. The lowest reachable budget is "
                f"{_round_up(least_bytes, total)}."
            )
        elif is_exact:
            return (
                self._shrink(items, runtimes, allowed, allowed - least_bytes) or least
            )
        else:
            message = (
                f"activation_memory_budget={self._budget:g} allows {allowed} bytes, "
                f"but this plan saves {used}. Set activation_memory_budget_solver to "
                f"{_EXACT_SOLVER!r} for a plan that fits."
            )
        if not is_exact:
            # Logged: a program that turns warnings into errors must keep working.
            log.warning(message)
            return saved
        warnings.warn(message, stacklevel=2)
        return least

    def _shrink(
        self,
        items: Sequence[fx.Node],
        runtimes: Sequence[float],
        allowed: int,
        safe_capacity: int,
    ) -> list[fx.Node] | None:
        """Keep the knapsack's items in the fewest bytes; drop some only if need be."""
        required = self._rules.banned.union(self._random.unrepeatable)
        runtimes = [0 if n in required else t for n, t in zip(items, runtimes)]
        sizes: list[float] = [self._size_of(node) for node in items]
        capacity = allowed
        for retry in range(_MAX_RETRIES + 1):
            if retry == _MAX_RETRIES:
                capacity = min(capacity, safe_capacity)
            _, kept, _ = solve_knapsack(sizes, runtimes, capacity, cap=COMPILE_CAP)
            plan = self._keeping([items[i] for i in kept])
            excess = self._bytes(plan) - allowed
            if excess <= 0:
                return plan
            capacity = max(0, int(sum(sizes[i] for i in kept)) - excess)
        return None

    def _keeping(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """Return the smallest plan that runs none of nodes again."""
        banned = nodes + self._random.unrepeatable
        return self._rules.mend([], banned, self._random.replayable)

    def _complete(self, saved: list[fx.Node]) -> list[fx.Node]:
        """Return what will in fact be saved if the partitioner goes on with saved."""
        if self._rules.is_broken_by(saved):
            saved = self._rules.mend(saved)
        draws = [r for node in self._random.unrepeatable for r in results_of(node)]
        return self._joint.backward(saved + draws).reads

    def _bytes(self, plan: list[fx.Node]) -> int:
        _, runs = self._joint.backward(plan)
        states = sum(self._random.replayable.get(node, 0) for node in runs)
        return sum(map(self._size_of, plan)) + states - self._input_bytes


def _round_up(part: int, total: int) -> str:
    """Format part / total so that the printed budget does admit part."""
    digits = 3 + len(str(total // part))
    return f"{-(-part * 10**digits // total) / 10**digits:g}"
