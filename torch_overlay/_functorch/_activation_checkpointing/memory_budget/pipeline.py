"""The stages of planning one graph, in order. No other file of ours reads config.

The partitioner calls plan_memory once it has chosen what activation_memory_budget
alone would save, and then splits the graph at the values that come back.
"""

from __future__ import annotations

import contextlib
import logging
import warnings
from typing import Any, TYPE_CHECKING

from ... import config
from .backends.eager import Eager
from .backends.inductor import Inductor
from .options import Options, parse_peak_budget, Partitioner
from .peak.planner import Planner
from .report import messages, table, text


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import fx

    from .rules.recompute import RecomputeRules


log = logging.getLogger(__name__)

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

    with _may_fail(_failure_to_plan(options)):
        return _plan(rules, num_fwd_outputs, stock, options, Partitioner(*tools))
    return stock


def _plan(
    rules: RecomputeRules,
    num_fwd_outputs: int,
    stock: list[fx.Node],
    options: Options,
    partitioner: Partitioner,
) -> list[fx.Node]:
    # 2. Model the graph as its backend will run it.
    backend = _BACKENDS[rules.joint.backend]()
    planner = Planner(rules, num_fwd_outputs, stock, backend, options, partitioner)

    # 3. Let the budget choose from the frontier.
    plan = planner.stock
    if options.peak_budget is not None:
        limits = planner.limits(options.peak_budget)
        choice = planner.choose(limits)
        plan = choice.plan
        for message in messages.about(choice, limits, options):
            warnings.warn(message, stacklevel=2)

    # 4. Report.
    if folder := config.activation_peak_memory_tradeoff_dir:
        with _may_fail(
            f"Nothing was written to activation_peak_memory_tradeoff_dir={folder!r}"
        ):
            table.write_tradeoff(planner.model, planner.frontier, folder)
    with _may_fail("The memory_plan log has no report on this graph"):
        text.log_plan(planner.model, plan)

    # 5. Carry the plan out. Nothing before this changes the graph.
    if options.peak_budget is None or planner.keeps_default(limits):
        return stock
    backend.follow_plan(rules.graph)
    if plan == planner.stock and not rules.is_broken_by(stock):
        return stock
    return rules.copy_changing(planner.model.saved_values(plan))


def _failure_to_plan(options: Options) -> str:
    if options.peak_budget is None:
        return "There is no report on the memory plan of this graph"
    return (
        f"{options.peak_budget.text} may be exceeded: this graph could not be planned"
    )


@contextlib.contextmanager
def _may_fail(consequence: str) -> Iterator[None]:
    """A failure to plan or to report must not cost the user a right result."""
    try:
        yield
    except Warning:
        raise
    except Exception as error:
        log.debug("%s", consequence, exc_info=True)
        warnings.warn(f"{consequence} ({type(error).__name__}: {error}).", stacklevel=3)


def _read_options(memory_budget: float) -> Options:
    setting = config.activation_peak_memory_budget
    return Options(
        peak_budget=None if setting is None else parse_peak_budget(setting),
        memory_budget=memory_budget,
        uses_estimator=config.activation_memory_budget_runtime_estimator != "flops",
        ban_reductions=config.ban_recompute_reductions,
    )
