"""The stages of planning one graph, in order.

The partitioner calls plan_memory once it has chosen what activation_memory_budget
alone would save, and then partitions the graph at the values that come back.
"""

from __future__ import annotations

import warnings
from typing import Any, TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import is_fake

from .... import config, partitioners
from ..backends.eager import EagerBackend
from ..chunking import batching  # noqa: F401
from ..costs import op_costs
from ..costs.workspace import WorkspaceEstimator
from ..graph import node_meta
from ..graph.joint import fill_in_values, JointGraph, outputs_of
from ..graph.shapes import find_shapes
from ..partition.inference import InferencePlanner
from ..partition.planner import Planner, PlannerOptions
from ..plan.request import (
    active_compilation,
    Compilation,
    Fastest,
    Given,
    Lowest,
    PlanRecord,
    PlanRequest,
)
from ..report import messages, plan_log, tradeoff
from ..rules.collective_order import fix_collectives_in_place
from ..rules.recompute import RecomputeRules
from ..settings import parse_peak_budget
from ..strict import may_fail


if TYPE_CHECKING:
    from torch import fx

    from ..graph.sizes import Sizes
    from ..plan.plan import CheckResult, Plan


def plan_memory(
    rules: RecomputeRules,
    num_fwd_outputs: int,
    stock: list[fx.Node],
    memory_budget: float,
) -> tuple[RecomputeRules, list[fx.Node]]:
    """Return the graph to partition, which may be a chunked copy, and what to save."""
    # 1. Find out what is asked for.
    compilation = active_compilation.get() or Compilation()
    request = compilation.request or peak_budget_request()
    if not (request or is_report_wanted()) or _is_subgraph(rules.graph):
        return rules, stock

    # 2. Give every plan the same collectives, since each rank plans alone.
    if request and fix_collectives_in_place(rules.joint):
        graph, info = rules.graph, rules.node_info
        rules = RecomputeRules(JointGraph(graph, info, rules.joint.measure), False)
        stock = partitioners.choose_saved_values_set(graph, info, memory_budget)
    if memory_budget == 1:
        rules.joint.default_plan = stock

    record = PlanRecord(plan_log.graph_name())

    def warn(cause: str, message: str) -> None:
        record.warnings[cause] = message
        compilation.warn(cause, message)

    def on_failure(why: str) -> None:
        if request is None:
            warnings.warn(f"There is no report on this graph ({why}).", stacklevel=2)
        else:
            node_meta.write(rules.graph, node_meta.RECORD, record)
            record.plan = None
            warn("failed", messages.not_planned(request.setting, record.graph, why))

    with may_fail(on_failure):
        # 3. Model the graph as its backend will run it, at the sizes to plan for.
        fill_in_values(rules.graph)
        shapes = find_shapes(rules.graph, dict(request.sizes if request else ()))
        backend = _backend(rules.joint.backend, shapes.sizes, num_fwd_outputs, request)
        planner = Planner(rules, backend, stock, _options(memory_budget, request))
        if request is None:
            _report(planner, planner.stock)
            return rules, stock

        # 4. Choose a plan, and say what may not hold.
        planner, plan = _choose(planner, request, record, warn)
        _report(planner, plan)
        later_passes = _later_passes()
        for pair in messages.caveats(request, planner, plan, shapes, later_passes):
            warn(*pair)

        # 5. Tell the backend, the runtime and the partitioner.
        def on_check(check: CheckResult) -> None:
            before, record.check = record.check, check
            if before and (message := messages.code_differs(request, record, before)):
                warn("differs", message)

        variant, is_given = (
            planner.variants.get(plan.chunking),
            isinstance(request.goal, Given),
        )
        graph, partition = variant.joint.graph, None
        if (record.check or is_given) and not planner.check_failure:
            partition = planner.partition(plan)
        finish = planner.backend.constrain(graph, plan, partition, on_check)
        if is_given and finish:
            compilation.finish_check = finish
        elif is_given:
            record.check = planner.simulated(plan)
        record.plan, record.sizes = plan, shapes.sizes
        saved = planner.saved_values(plan) if plan.is_binding else stock
        node_meta.write(graph, node_meta.RECORD, record)
        if variant.chunked:
            record.optional_gradients = variant.chunked.optional_gradients
            module: Any = rules.graph.owning_module
            module.graph = graph
        return variant.rules, saved
    return rules, stock


def plan_inference(module: fx.GraphModule) -> PlanRecord | None:
    """Chunk a graph that has no backward pass, if a run's budget needs that."""
    compilation = active_compilation.get()
    request = compilation.request if compilation else None
    if not (compilation and request and isinstance(request.goal, Lowest)):
        return None
    record, goal = PlanRecord(plan_log.graph_name()), request.goal._replace(calls=1)
    request = request._replace(goal=goal)

    def on_failure(why: str) -> None:
        record.warnings["failed"] = messages.not_planned(
            request.setting, record.graph, why
        )

    with may_fail(on_failure):
        name = module.meta["backend"] = getattr(
            compilation.backend, "compiler_name", ""
        )
        fill_in_values(module.graph)
        sizes = find_shapes(module.graph, dict(request.sizes)).sizes
        rules = RecomputeRules(JointGraph.forward_only(module.graph), False)
        count = len(outputs_of(module.graph))
        backend = _backend(name, sizes, count, request)
        planner: Planner = InferencePlanner(rules, backend, [], _options(1, request))
        planner, plan = _choose(planner, request, record, None)
        record.plan, record.sizes = plan, sizes
        if plan.chunking:
            module.graph = planner.variants.get(plan.chunking).joint.graph
    return record


def _choose(
    planner: Planner, request: PlanRequest, record: PlanRecord, warn: Any
) -> tuple[Planner, Plan]:
    """Return the plan that meets the request, and fill in record."""
    goal = request.goal
    if isinstance(goal, Given):
        if not goal.plan.is_binding:
            return planner, planner.stock
        if planner.has_plan(goal.plan):
            return planner, goal.plan
        # A pass before the partitioner, such as the padding of matmuls, chose anew.
        goal = Fastest(goal.peak, goal.saved_bytes)
    if isinstance(goal, Lowest):
        if small := planner.if_stock_is_small(goal):
            record.table = small.table
            return small, small.stock
        plan = planner.first_plan(goal)
        record.is_lowest = planner.estimate(plan).peak_of(goal.calls) > goal.peak
        record.table = planner.table
        return planner, plan
    peak = goal.peak
    if goal.is_share and peak:
        peak = int(peak * planner.check(planner.default).peak)
    found = planner.fastest_within(peak, goal.saved_bytes)
    plan = found or planner.lowest(enough=peak)
    cost = planner.check(plan)
    record.table, record.check = planner.table, planner.checks[plan]
    record.limit, record.is_lowest = int(peak), found is None
    # A plan for other sizes than the call's is judged when the call is made.
    if cost.peak > peak and not request.sizes and goal is request.goal:
        warn(
            "overrun", messages.nothing_fits(request.setting, int(peak), planner, plan)
        )
    return planner, plan


def peak_budget_request() -> PlanRequest | None:
    """Return the request that activation_peak_memory_budget stands for, if any."""
    if (setting := config.activation_peak_memory_budget) is None:
        return None
    text, size, share = parse_peak_budget(setting)
    goal = Fastest(size or 0) if share is None else Fastest(share, is_share=True)
    return PlanRequest(goal, text)


def has_peak_budget() -> bool:
    compilation = active_compilation.get()
    return bool((compilation and compilation.request) or peak_budget_request())


def is_report_wanted() -> bool:
    return bool(config.activation_peak_memory_tradeoff_dir) or plan_log.is_logged()


def _report(planner: Planner, plan: Plan) -> None:
    def warning(consequence: str) -> Any:
        return lambda why: warnings.warn(f"{consequence} ({why}).", stacklevel=2)

    if folder := config.activation_peak_memory_tradeoff_dir:
        setting = f"activation_peak_memory_tradeoff_dir={folder!r}"
        with may_fail(warning(f"Nothing was written to {setting}")):
            tradeoff.write_tradeoff(planner, folder)
    if plan_log.is_logged():
        with may_fail(warning("The memory_plan log has no report on this graph")):
            plan_log.log_plan(planner, plan, messages.why_an_estimate(planner))


def _options(memory_budget: float, request: PlanRequest | None) -> PlannerOptions:
    name, estimator = config.activation_memory_budget_runtime_estimator, None
    if name == "profile":
        estimator = op_costs.profiler()
    elif name != "flops":
        estimator = op_costs.for_expensive_ops(partitioners.estimate_runtime)
    return PlannerOptions(
        memory_budget,
        estimator,
        config.activation_peak_memory_split_rows,
        config.ban_recompute_reductions,
        matches_stock_budgets=request is None or request.room == float("inf"),
    )


def _backend(
    name: str, sizes: Sizes, num_fwd_outputs: int, request: PlanRequest | None
) -> EagerBackend:
    kind = EagerBackend
    if name == "inductor":
        # Importing its lowerings takes a second, which other backends should not pay.
        from ..backends.inductor.backend import InductorBackend as kind
    request = request or PlanRequest(Fastest(0), "")
    workspace = WorkspaceEstimator(not _has_fake_inputs(), request.room)
    may_donate = config.donated_buffer and not request.retains_graph
    return kind(sizes, workspace, num_fwd_outputs, may_donate, request.output_use)


def _later_passes() -> list[str]:
    """Return the settings that are on, of those that rewrite a graph after planning."""
    from torch._inductor.config import post_grad_fusion_options

    offload, quantize = (
        "enable_activation_offloading",
        "activation_quantization_aten_pass",
    )
    is_on = getattr(config, offload, False), quantize in post_grad_fusion_options
    return [name for name, on in zip((offload, quantize), is_on) if on]


def _is_subgraph(graph: fx.Graph) -> bool:
    """Whether it is the body of a higher-order op, and so part of its caller's plan."""
    # AOTAutograd describes the inputs of the outermost graph only.
    is_described = any("desc" in n.meta for n in graph.find_nodes(op="placeholder"))
    return not is_described and torch._guards.TracingContext.try_get() is not None


def _has_fake_inputs() -> bool:
    """Whether the user's own tensors are fake, so that the model may not fit at all."""
    context = torch._guards.TracingContext.try_get()
    inputs = () if context is None else context.tensor_to_context.keys()
    return any(map(is_fake, inputs))
