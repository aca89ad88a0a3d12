"""Logs the plan for one graph: TORCH_LOGS=memory_plan."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING

import torch

from ...._aot_autograd.logging_utils import get_aot_graph_name


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from ..peak.model import GraphModel
    from ..peak.simulation import Plan


# Under the "aot" logger, whose handlers TORCH_LOGS sets up.
log = torch._logging.getArtifactLogger("torch._functorch._aot_autograd", "memory_plan")

# With two such lists, the report fits on a screen.
_MODULES_SHOWN = 8


def is_logged() -> bool:
    return bool(torch._logging._internal.log_state.is_artifact_enabled("memory_plan"))


def log_plan(model: GraphModel, plan: Plan) -> None:
    if not is_logged():
        return
    ops, order = model.simulation.ops, model.simulation.run(plan.saved).order
    rerun = [b for i in order if ops[i].in_forward for b in ops[i].writes]
    lines = [
        f"Memory plan for {graph_name()}",
        f"  saved for backward: {format_bytes(plan.held)}",
        f"  predicted peak:     {format_bytes(plan.peak)}",
        f"  FLOPs recomputed:   {model.flops_share(plan):.1%} of the forward pass",
        *_by_module("saved", model, plan.saved),
        *_by_module("recomputed", model, rerun),
    ]
    log.info("%s", "\n".join(lines))


def format_bytes(size: int) -> str:
    """Round up, so that a printed peak can be given back as a budget."""
    for name, unit in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= unit:
            return f"{-(-100 * size // unit) / 100:.2f} {name}"
    return f"{size} B"


def graph_name() -> str:
    name = get_aot_graph_name().rstrip("_")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        name += f"_rank_{torch.distributed.get_rank()}"
    return name


def _by_module(title: str, model: GraphModel, buffers: Iterable[int]) -> list[str]:
    """Modules that differ only in a layer's number are one group."""
    groups: dict[str, list[int]] = {}
    for b in sorted(buffers):
        groups.setdefault(_module_path(model.buffer_nodes[b]), []).append(b)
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


def _module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return "(no module)"
    path = next(reversed(stack.values()))[0]
    path = re.sub(r"\._modules\['(.*?)'\]", r".\1", path)
    path = re.sub(r"^[LG]\['(.*?)'\]", r"\1", path)
    return re.sub(r"(?<=[.\[])\d+\b", "*", path, count=1)
