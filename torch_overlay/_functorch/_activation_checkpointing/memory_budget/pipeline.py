"""The stages of planning one graph, in order. No other file of ours reads config.

The partitioner calls plan_memory once it has chosen what activation_memory_budget
alone would save, and then splits the graph at the values that come back.
"""

from __future__ import annotations

import warnings
from typing import Any, TYPE_CHECKING

from ... import config
from .backends.eager import Eager
from .backends.inductor import Inductor
from .options import Options, parse_peak_budget, Partitioner
from .peak.planner import Planner
from .report import messages, table, text


if TYPE_CHECKING:
    from torch import fx

    from .rules.recompute import RecomputeRules


_BACKENDS = {"eager": Eager, "inductor": Inductor}


def is_report_wanted() -> bool:
    return bool(config.activation_peak_memory_tradeoff_dir) or text.is_logged()


def plan_memory(
    rules: RecomputeRules,
    num_fwd_outputs: int,
    stock: list[fx.Node],
    memory_budget: float,
    tools: tuple[Any, ...],
) -> list[fx.Node]:
    # 1. Read the settings.
    options = _read_options(memory_budget)
    if options.peak_budget is None and not is_report_wanted():
        return stock

    # 2. Model the graph as its backend will run it.
    backend = _BACKENDS[rules.joint.backend]()
    partitioner = Partitioner(*tools)
    planner = Planner(rules, num_fwd_outputs, stock, backend, options, partitioner)

    # 3. Let the budget choose from the frontier.
    plan, saved = planner.stock, stock
    if options.peak_budget is not None:
        limits = planner.limits(options.peak_budget)
        choice = planner.choose(limits)
        plan = choice.plan
        for message in messages.about(choice, limits, options):
            warnings.warn(message, stacklevel=2)

    # 4. Report.
    if folder := config.activation_peak_memory_tradeoff_dir:
        table.write_tradeoff(planner.model, planner.frontier, folder)
    text.log_plan(planner.model, plan)

    # 5. Carry the plan out. Nothing before this changes the graph.
    if options.peak_budget is not None:
        if not planner.keeps_default(limits):
            backend.follow_plan(rules.graph)
        if plan != planner.stock or rules.is_broken_by(stock):
            saved = rules.copy_overwritten(planner.model.saved_values(plan))
    return saved


def _read_options(memory_budget: float) -> Options:
    setting = config.activation_peak_memory_budget
    return Options(
        peak_budget=None if setting is None else parse_peak_budget(setting),
        memory_budget=memory_budget,
        uses_estimator=config.activation_memory_budget_runtime_estimator != "flops",
        ban_reductions=config.ban_recompute_reductions,
    )
