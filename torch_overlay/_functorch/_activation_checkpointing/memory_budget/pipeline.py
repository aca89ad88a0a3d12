"""The stages of planning one graph, in order. No other file of ours reads config.

The partitioner calls plan_memory once it has chosen what activation_memory_budget
alone would save, and then splits the graph at the values that come back. If rows are
split, its module has another graph by then.
"""

from __future__ import annotations

import contextlib
import logging
import math
import warnings
from typing import Any, TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import is_fake

from ... import config
from . import mark
from .backends.eager import Eager
from .commitment import commit
from .costs import prices
from .costs.scratch import Scratch
from .joint_graph import fill_in_values
from .options import Options, parse_peak_budget, Partitioner, PeakBudget
from .peak.model import GraphModel
from .peak.planner import Planner
from .peak.splitting import Splitter
from .promise import Promise
from .report import messages, table, text
from .rules.collective_order import fix_collectives_in_place
from .rules.editable import Editable
from .rules.known_ops import is_collective
from .rules.recompute import RecomputeRules
from .shapes.bounds import find_shapes
from .split import batching  # noqa: F401
from .split.family import Family, Member
from .strict import is_strict


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx

    from .joint_graph import JointGraph
    from .peak.simulation import Buffers


log = logging.getLogger(__name__)


def plan_memory(
    rules: RecomputeRules,
    num_fwd_outputs: int,
    stock: list[fx.Node],
    memory_budget: float,
    tools: tuple[Any, ...],
) -> list[fx.Node]:
    # 1. Read the settings.
    if not has_peak_budget() and not is_report_wanted():
        return stock
    options, partitioner = _read_options(memory_budget), Partitioner(*tools)
    if _is_subgraph(rules.graph):
        return stock

    # 2. Give every plan the same collectives, since each rank plans alone.
    joint, budget = rules.joint, options.peak_budget
    if budget is not None and fix_collectives_in_place(joint):
        joint.forget()
        rules = joint.analysis(RecomputeRules, False)
        stock = partitioner.choose(joint.graph, joint.node_info, memory_budget)
    if memory_budget == 1:
        joint.default_plan = stock

    if budget is None:
        may_fail = _may_fail("There is no report on this graph")
    else:
        # Until there is a plan, the promise is only to say so, on a cache hit too.
        excuse = Promise(budget.text, text.graph_name())
        mark.write(joint.graph, mark.PROMISE, excuse)
        failure = f"{budget.text} may be exceeded: {excuse.graph} could not be planned"
        may_fail = _may_fail(failure, excuse.add_remark)
    with may_fail:
        # 3. Model the graph as its backend will run it, at the sizes to plan for.
        fill_in_values(joint.graph)
        allowance = options.allowance
        shapes = find_shapes(joint.graph, dict(allowance.sizes if allowance else ()))
        caller = allowance and allowance.caller
        room = allowance.room if allowance and caller else math.inf
        scratch = Scratch(not _has_fake_inputs(), room)
        backend = _backend(joint.backend)(
            shapes.sizes, scratch, num_fwd_outputs, options.may_donate, caller
        )
        family = _family(rules, backend, stock, options, partitioner)

        # 4. Let the budget choose from the frontier, and the backend check its choice.
        chosen = None if budget is None else commit(family, budget, shapes, options)

        # 5. Report.
        if folder := config.activation_peak_memory_tradeoff_dir:
            setting = f"activation_peak_memory_tradeoff_dir={folder!r}"
            with _may_fail(f"Nothing was written to {setting}"):
                table.write_tradeoff(family, folder)
        if text.is_logged():
            with _may_fail("The memory_plan log has no report on this graph"):
                member = chosen.member if chosen else Member(family.whole)
                verdict = chosen.verdict if chosen else family.whole.stock
                text.log_plan(member, verdict, messages.caveat(member.planner))
        if chosen is None:
            return stock

        # 6. Carry the plan out: tell the user, the backend and the compiled function.
        verdict, promise = chosen.verdict, chosen.promise
        chosen.announce()
        saved, planner = stock, chosen.member.planner
        if verdict.is_binding:
            saved = planner.splitter.rules.copy_changing(
                planner.saved_values(verdict.plan)
            )
        graph = planner.model.joint.graph
        key = promise.limit if promise.is_limited else None
        backend.follow_plan(
            graph, verdict.check, verdict.is_binding, key, chosen.verify
        )
        mark.write(graph, mark.PROMISE, promise)
        if planner.is_rewritten:
            joint.take_over(planner.model.joint)
        return saved
    return stock


def has_peak_budget() -> bool:
    settings = config.activation_peak_memory_budget, config._memory_allowance
    return settings != (None, None)


def is_report_wanted() -> bool:
    return bool(config.activation_peak_memory_tradeoff_dir) or text.is_logged()


def warn_of_traced_backward(module: fx.GraphModule) -> None:
    """Such a graph, as Dynamo captured it, never gets to the partitioner."""
    names = {
        getattr(n.target, "__name__", n.target)
        for n in module.graph.nodes
        if n.op.startswith("call")
    }
    if names & {"grad", "backward", "_autograd_grad"}:
        budget = _read_options(1).peak_budget
        warnings.warn(
            messages.traced_backward(budget.text if budget else ""), stacklevel=2
        )


def _read_options(memory_budget: float) -> Options:
    from torch._inductor import config as inductor_config

    setting = config.activation_peak_memory_budget
    budget = None if setting is None else parse_peak_budget(setting)
    allowance: Any = config._memory_allowance
    if allowance and budget is None:
        budget = PeakBudget(allowance.peak, False, allowance.setting)
    offload, quantize = (
        "enable_activation_offloading",
        "activation_quantization_aten_pass",
    )
    is_on = {
        offload: getattr(config, offload, False),
        quantize: quantize in inductor_config.post_grad_fusion_options,
    }
    return Options(
        peak_budget=budget,
        memory_budget=memory_budget,
        estimator=config.activation_memory_budget_runtime_estimator,
        ban_reductions=config.ban_recompute_reductions,
        may_donate=config.donated_buffer,
        later_passes=tuple(name for name in is_on if is_on[name]),
        may_split=config.activation_peak_memory_split_rows,
        allowance=allowance,
    )


def _family(
    rules: RecomputeRules,
    backend: Eager,
    stock: list[fx.Node],
    options: Options,
    partitioner: Partitioner,
) -> Family:
    estimator = _estimator(options, partitioner)

    def planner_of(rules: RecomputeRules, stock: list[fx.Node], *more: Any) -> Planner:
        model = GraphModel(rules, backend, estimator)
        outputs, share = backend.num_fwd_outputs, options.memory_budget
        splitter = Splitter(rules, outputs, share, partitioner)
        return Planner(model, splitter, stock, options, partitioner, *more)

    def rewritten(joint: JointGraph, known: list[Buffers]) -> Planner:
        joint.inherit(Editable, rules.joint)
        stock = partitioner.choose(joint.graph, joint.node_info, options.memory_budget)
        return planner_of(joint.analysis(RecomputeRules, False), stock, True, known)

    # Ranks that split differently would not issue the same collectives.
    has_collectives = any(is_collective(node.target) for node in rules.graph.nodes)
    may_split = options.may_split and not has_collectives
    return Family(planner_of(rules, stock), rewritten, may_split)


def _is_subgraph(graph: fx.Graph) -> bool:
    """The body of a higher-order op is counted in the plan of the graph that calls it.

    AOTAutograd describes the inputs of that graph only.
    """
    is_described = any("desc" in n.meta for n in graph.find_nodes(op="placeholder"))
    return not is_described and torch._guards.TracingContext.try_get() is not None


def _has_fake_inputs() -> bool:
    """Whether the user's own tensors are fake, so that the model may not fit at all."""
    context = torch._guards.TracingContext.try_get()
    inputs = () if context is None else context.tensor_to_context.keys()
    return any(map(is_fake, inputs))


def _backend(name: str) -> type[Eager]:
    if name == "inductor":
        # Importing its lowerings takes a second, which other backends should not pay.
        from .backends.inductor.backend import Inductor

        return Inductor
    return Eager


def _estimator(options: Options, partitioner: Partitioner) -> prices.Estimator | None:
    if options.estimator == "flops":
        return None
    if options.estimator == "profile":
        return prices.profiler()
    return prices.for_expensive_ops(partitioner.estimate_runtime)


@contextlib.contextmanager
def _may_fail(
    consequence: str, say: Callable[[str], None] = warnings.warn
) -> Iterator[None]:
    """A failure to plan or to report must not cost the user a right result."""
    try:
        yield
    except Warning:
        raise
    except Exception as error:
        if is_strict():
            raise
        log.debug("%s", consequence, exc_info=True)
        say(f"{consequence} ({type(error).__name__}: {error}).")
