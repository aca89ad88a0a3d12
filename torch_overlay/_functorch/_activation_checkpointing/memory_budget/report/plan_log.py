"""Logs the plan for one graph: TORCH_LOGS=memory_plan."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING

import torch

from ...._aot_autograd.logging_utils import get_aot_graph_name
from ..graph.module_paths import ModulePaths
from ..graph.sizes import format_bytes


if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..partition.planner import Planner
    from ..partition.variants import GraphVariant
    from ..plan.model import GraphModel
    from ..plan.plan import Plan


# Under the "aot" logger, whose handlers TORCH_LOGS sets up.
log = torch._logging.getArtifactLogger("torch._functorch._aot_autograd", "memory_plan")

# With two such lists, the report fits on a screen.
_MODULES_SHOWN = 8


def is_logged() -> bool:
    return bool(torch._logging._internal.log_state.is_artifact_enabled("memory_plan"))


def log_plan(planner: Planner, plan: Plan, caveat: str) -> None:
    variant = planner.variants.get(plan.chunking)
    model, paths = variant.model, ModulePaths(variant.joint.graph)
    sim = model.simulation
    saved = sim.run(variant.buffers(plan)).candidate.saved
    rerun = [b for i in model.rerun(saved) for b in sim.ops[i].writes]
    lines = [
        f"Memory plan for {graph_name()}",
        f"  saved for backward: {format_bytes(sum(sim.sizes[b] for b in saved))}",
        f"  predicted peak:     {format_bytes(planner.check(plan).peak)}",
        *([f"  {caveat}"] if caveat else []),
        f"  FLOPs recomputed:   {model.flops_share(saved):.1%} of the forward pass",
        *_chunked_regions(variant, paths),
        *_by_module("saved", model, paths, saved),
        *_by_module("recomputed", model, paths, rerun),
    ]
    log.info("%s", "\n".join(lines))


def graph_name() -> str:
    name = get_aot_graph_name().rstrip("_")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        name += f"_rank_{torch.distributed.get_rank()}"
    return name


def _chunked_regions(variant: GraphVariant, paths: ModulePaths) -> list[str]:
    if variant.chunked is None:
        return []
    loops, model = variant.chunked.loops, variant.model
    regions = {loop.region: loop.node for loop in loops}
    kinds = Counter(
        f"{_without_layer(paths.of(node))}: {model.sizes.evaluate(region.count)} rows, "
        f"{node.args[3]} at a time"
        for region, node in regions.items()
    )
    lines = [
        f"  split by rows:      {kind}" + f" ({count} times)" * (count > 1)
        for kind, count in kinds.items()
    ]
    if gradients := variant.chunked.optional_gradients:
        outputs = [model.symbolic.outputs[k] for k in gradients.optional]
        size = sum(model.simulation.sizes[b] for b in outputs if b is not None)
        lines.append(f"  returning only the loss would save {format_bytes(size)}")
    return lines


def _without_layer(path: str) -> str:
    return re.sub(r"(^|\.)\d+\b", r"\1*", path, count=1)


def _by_module(
    title: str, model: GraphModel, paths: ModulePaths, buffers: Iterable[int]
) -> list[str]:
    """Modules that differ only in a layer's number are one group."""
    groups: dict[str, list[int]] = {}
    for b in sorted(buffers):
        path = _without_layer(paths.of(model.buffer_nodes[b]))
        groups.setdefault(path, []).append(b)
    sizes = model.simulation.sizes
    totals = Counter({path: sum(sizes[b] for b in bs) for path, bs in groups.items()})
    lines = [f"  largest {title} tensors, by module:{'' if totals else ' none'}"]
    for path, size in totals.most_common(_MODULES_SHOWN):
        node = model.buffer_nodes[max(groups[path], key=sizes.__getitem__)]
        shape = list(getattr(node.meta.get("val"), "shape", ()))
        lines.append(
            f"  {format_bytes(size):>12}  {path}: {len(groups[path])}, "
            f"the largest {node.name} {shape}"
        )
    return lines
