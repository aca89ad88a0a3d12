"""Words the warnings: what may not hold, why, and what to do about it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..graph.module_paths import ModulePaths
from ..graph.shapes import ASSUMED_SIZE
from ..graph.sizes import format_bytes
from ..plan.request import Fastest
from .plan_log import graph_name


if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..graph.shapes import Shapes
    from ..partition.planner import Planner
    from ..plan.model import GraphModel
    from ..plan.plan import CheckResult, Plan
    from ..plan.request import PlanRecord, PlanRequest
    from ..plan.simulation import Buffers


# As many as can be read in a warning.
_TENSORS_SHOWN = 4
# Parts of the peak under this share are not worth acting on.
_WORTH_ADVICE = 0.2


def why_an_estimate(planner: Planner) -> str:
    """Say why the peak is only an estimate, if it is."""
    workspace = planner.backend.workspace
    if failure := planner.check_failure:
        why = f"it could not be checked against the backend's code ({failure})"
    elif not workspace.may_measure:
        why = "the tensors are fake, so no kernel was measured"
    elif workspace.unmeasured:
        why = f"these could not be measured: {', '.join(workspace.unmeasured)}"
    else:
        return ""
    return f"The peak is an estimate, because {why}."


def caveats(
    request: PlanRequest,
    planner: Planner,
    plan: Plan,
    shapes: Shapes,
    later_passes: list[str],
) -> Iterator[tuple[str, str]]:
    """Yield the cause and the text of each warning that holds at any sizes."""
    graph, setting = graph_name(), request.setting
    may_exceed = f"{setting} may be exceeded by {graph}"
    if isinstance(request.goal, Fastest) and plan.is_binding:
        if planner.estimate(plan).saved_bytes > planner.saved_limit:
            yield (
                "saves more",
                (
                    f"No plan for {graph} meets both {setting} and a memory budget of "
                    f"{planner.options.memory_budget}. Keeping to the peak, and "
                    f"saving more."
                ),
            )
    if planner.check_failure:
        yield (
            "estimate",
            f"{may_exceed}. {why_an_estimate(planner)} Leave some room to spare.",
        )
    if shapes.unbounded:
        paths = ModulePaths(planner.variants.original.joint.graph)
        origins = dict.fromkeys(
            f"{n.target} in {paths.of(n)}" for n in shapes.unbounded
        )
        yield (
            "unbounded",
            (
                f"{may_exceed}: a size from {' and '.join(origins)} depends on data "
                f"and has no known bound, so it was taken to be {ASSUMED_SIZE}. "
                f"Give it one with torch._check(size <= most)."
            ),
        )
    for name in later_passes:
        yield (
            name,
            (
                f"{may_exceed}: {name} changes the graph after it is planned. "
                f"Turn that off, or leave room for the copies that it makes."
            ),
        )


def nothing_fits(setting: str, limit: int, planner: Planner, plan: Plan) -> str:
    peak, variant = planner.check(plan).peak, planner.variants.get(plan.chunking)
    sentences = [
        f"{setting} allows {format_bytes(limit)}, but no plan for {graph_name()} fits.",
        f"Using the lowest peak found, {format_bytes(peak)} ({peak} bytes).",
        why_an_estimate(planner),
        *_describe_peak(variant.model, variant.buffers(plan), peak),
    ]
    return " ".join(filter(None, sentences))


def not_planned(setting: str, graph: str, why: str) -> str:
    return f"{setting} may be exceeded: {graph} could not be planned ({why})."


def code_differs(request: PlanRequest, record: PlanRecord, before: CheckResult) -> str:
    """Return a warning if the real code is over a limit that the checked code met."""
    old, new = (c.cost(record.sizes).peak for c in (before, record.check or before))
    if not old <= record.limit < new:
        return ""
    return (
        f"{request.setting} allows {format_bytes(record.limit)}, but the code compiled "
        f"for {record.graph} needs {format_bytes(new)}: it is not the code that was "
        f"checked, as happens with autotuning or retain_graph=True. Lower the "
        f"budget by the difference."
    )


def traced_backward(setting: str) -> str:
    return (
        f"{setting} may be exceeded: this graph has its backward pass traced into it, "
        f"which no plan covers. Call backward() outside the compiled function."
    )


def _describe_peak(model: GraphModel, saved: Buffers, peak: int) -> Iterator[str]:
    sim, paths = model.simulation, ModulePaths(model.joint.graph)
    place = sim.locate_peak(saved)
    if place is None:
        return
    node = model.op_nodes[place.op]
    side = "backward" if place.in_backward else "forward"
    yield f"It falls in the {side} pass, at {node.target} in {paths.of(node)}."

    def describe(b: int) -> str:
        source = model.buffer_nodes[b]
        shape = [*map(model.sizes.value, getattr(source.meta.get("val"), "shape", ()))]
        origin = (
            "as an output's gradient" if b in sim.incoming else f"in {paths.of(source)}"
        )
        return f"{format_bytes(sim.sizes[b])} {shape} {origin}"

    alive = place.alive | (sim.outputs if place.in_backward else frozenset())
    if largest := sorted(alive, key=lambda b: (-sim.sizes[b], b))[:_TENSORS_SHOWN]:
        yield f"The largest tensors alive there: {', '.join(map(describe, largest))}."
    gradients, outputs = (
        sum(sim.sizes[b] for b in alive & part) for part in (sim.gradients, sim.outputs)
    )
    advice = []
    if gradients > _WORTH_ADVICE * peak:
        advice.append(
            f"freeze or shard parameters ({format_bytes(gradients)} is gradients)"
        )
    if outputs > _WORTH_ADVICE * peak:
        advice.append(f"return less ({format_bytes(outputs)} is outputs)")
    advice += ["use a smaller batch", "compute the largest tensors in chunks"]
    yield f"To lower it, {', or '.join(advice)}."
