"""Chooses the plan with the least recomputation whose predicted peak memory fits."""

from __future__ import annotations

import functools
import warnings
from typing import NamedTuple, TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes

from .. import config
from .knapsack import dp_knapsack
from .op_costs import flops
from .peak_budget import format_bytes, parse_peak_budget
from .peak_graph import StepGraph
from .peak_schedule import mark_backward
from .peak_search import search
from .random_ops import RandomOps
from .recompute_rules import RecomputeRules
from .saved_set import is_for_inductor, lenient


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx

    from ..partitioners import MinCutOptions, NodeInfo
    from .peak_simulation import Outcome


# Each stock plan takes a min-cut, so a large graph gets only the first few.
_STOCK_BUDGETS = (0.15, 0.3, 0.5, 0.1, 0.2, 0.4, 0.05, 0.7)
_STOCK_NODE_VISITS = 10_000
_INDUCTOR_SPARE_BUFFERS = 3


class Partitioner(NamedTuple):
    """What the planner borrows from partitioners.py."""

    size_of: Callable[[fx.Node], int]
    estimate_runtime: Callable[[fx.Node], float]
    choose: Callable[..., list[fx.Node]]
    min_cut: Callable[..., tuple[list[fx.Node], OrderedSet[fx.Node]]]
    min_cut_options: type[MinCutOptions]


class PeakPlanner:
    """saved is what memory_budget alone would save. All work is done on demand."""

    def __init__(
        self,
        graph: fx.Graph,
        node_info: NodeInfo,
        num_fwd_outputs: int,
        saved: list[fx.Node],
        memory_budget: float,
        partitioner: Partitioner,
    ) -> None:
        self.graph, self.node_info = graph, node_info
        self.num_fwd_outputs = num_fwd_outputs
        self.partitioner = partitioner._replace(size_of=lenient(partitioner.size_of))
        self._saved, self._memory_budget = saved, memory_budget

    @functools.cached_property
    def _rules(self) -> RecomputeRules:
        return RecomputeRules(self.graph, self.node_info, self.partitioner.size_of)

    @functools.cached_property
    def model(self) -> StepGraph:
        graph, info, size_of = self.graph, self.node_info, self.partitioner.size_of
        forward = info.required_fw_nodes
        symints = [n for n in forward if isinstance(n.meta.get("val"), torch.SymInt)]
        banned = RandomOps(graph, info, size_of).unrepeatable
        least = self._rules.mend(
            symints, [*banned, *filter(_is_sized_by_data, forward)]
        )
        copied = self._rules.overwritten.intersection(least)
        model = StepGraph(
            graph, info, self.num_fwd_outputs, size_of, self._runtime, copied
        )
        model.step.required |= model.plan_of(least)
        return model

    @functools.cached_property
    def _at_budget_1(self) -> list[fx.Node]:
        if self._memory_budget == 1:
            return self._saved
        return self.partitioner.choose(self.graph, self.node_info, 1)

    @functools.cached_property
    def _budget_range(self) -> int:
        """The bytes that an activation_memory_budget of 1 stands for."""
        size_of = self.partitioner.size_of
        inputs = sum(map(size_of, self.node_info.inputs))
        return sum(map(size_of, self._at_budget_1)) - inputs

    @functools.cached_property
    def candidates(self) -> list[Outcome]:
        seeds = [self._saved, self._at_budget_1, *self._stock_plans()]
        found = search(self.model.step, [self.model.plan_of(saved) for saved in seeds])
        return [*map(self.with_headroom, found)]

    @functools.cached_property
    def _peak_at_budget_1(self) -> int:
        plan = self.model.plan_of(self._at_budget_1)
        return self.model.step.simulate(plan).outcome.peak

    @functools.cached_property
    def _headroom(self) -> int:
        if not is_for_inductor():
            return 0
        step = self.model.step
        sizes = sorted(
            step.sizes[b] for op in step.ops if op.runtime for b in op.writes
        )
        # Not the largest, which in a language model is the logits and occurs once.
        return _INDUCTOR_SPARE_BUFFERS * min(sizes[-2:] or [max(step.sizes, default=0)])

    def with_headroom(self, outcome: Outcome) -> Outcome:
        """Allow for Inductor, whose fused kernels hold several results at a time.

        Its schedule is made after ours. The allowance fades out towards the plan at
        budget 1, which recomputes too little to need one.
        """
        if not self._headroom:
            return outcome
        saving = max(self._peak_at_budget_1 - outcome.peak, 0)
        return outcome._replace(peak=outcome.peak + min(self._headroom, saving // 2))

    def choose(self) -> list[fx.Node]:
        budget = parse_peak_budget(config.activation_peak_memory_budget)
        limit = budget.in_bytes(self._peak_at_budget_1)
        current = self._predict(self._saved)
        if self._memory_budget == 1 and current.peak <= limit:
            best = current
        else:
            best = self._best_within(limit, current)
            mark_backward(self.graph)
        if best == current and not self._rules.is_broken_by(self._saved):
            return self._saved
        return self._rules.copy_overwritten(self.model.saved_values(best.plan))

    def _best_within(self, limit: int, current: Outcome) -> Outcome:
        fitting = [outcome for outcome in self.candidates if outcome.peak <= limit]
        setting = (
            f"activation_peak_memory_budget={config.activation_peak_memory_budget!r}"
        )
        if not fitting:
            lowest = min(self.candidates, key=lambda outcome: outcome[:3])
            warnings.warn(
                f"{setting} allows {format_bytes(limit)}, but no plan for this graph "
                f"fits. Using the lowest peak found, {format_bytes(lowest.peak)} "
                f"({lowest.peak} bytes).",
                stacklevel=2,
            )
            return lowest
        if self._memory_budget < 1:
            sizes, total = self.model.step.sizes, self._budget_range
            both = [
                outcome
                for outcome in fitting
                if outcome == current
                or total <= 0
                or sum(sizes[b] for b in outcome.plan) <= self._memory_budget * total
            ]
            if not both:
                warnings.warn(
                    f"No plan for this graph meets both {setting} and a memory budget "
                    f"of {self._memory_budget}. Keeping to the peak, and saving more.",
                    stacklevel=2,
                )
            fitting = both or fitting
        return min(
            fitting, key=lambda o: (o.runtime, o != current, o.rewritten, o.peak)
        )

    def _predict(self, saved: list[fx.Node]) -> Outcome:
        trace = self.model.step.simulate(self.model.plan_of(saved))
        return self.with_headroom(trace.outcome)

    def _runtime(self, node: fx.Node) -> float:
        """Ops without FLOPs count as free, and are told apart by what they write."""
        count = flops(node)
        if count and config.activation_memory_budget_runtime_estimator != "flops":
            return self.partitioner.estimate_runtime(node)
        return count

    def _stock_plans(self) -> Iterator[list[fx.Node]]:
        """Yield plans of activation_memory_budget, sharing the cuts between them."""
        tools, graph, info = self.partitioner, self.graph, self.node_info
        options = tools.min_cut_options(
            ban_if_used_far_apart=False,
            ban_if_long_fusible_chains=False,
            ban_if_materialized_backward=False,
            ban_if_not_in_allowlist=False,
            ban_if_reduction=config.ban_recompute_reductions,
        )
        saved, banned = tools.min_cut(graph, info, options)
        yield saved
        if self._budget_range <= 0:
            return
        ops = dict(zip(self.model.op_nodes, self.model.step.ops))
        items = [node for node in banned if node in ops and node.op == "call_function"]
        items.sort(key=tools.size_of, reverse=True)
        shares = [tools.size_of(node) / self._budget_range for node in items]
        runtimes = [ops[node].runtime or 1 for node in items]
        for budget in _STOCK_BUDGETS[: _STOCK_NODE_VISITS // len(graph.nodes)]:
            with _disable_current_modes():
                _, _, dropped = dp_knapsack(shares, runtimes, budget)
            if dropped:
                dont_ban = OrderedSet(items[i] for i in dropped)
                yield tools.min_cut(graph, info, options, dont_ban)[0]


def _is_sized_by_data(node: fx.Node) -> bool:
    """Running it again would define its unbacked sizes a second time."""
    is_scalar = isinstance(node.meta.get("val"), (torch.SymFloat, torch.SymBool))
    return bool(node.meta.get("unbacked_bindings")) and not is_scalar
