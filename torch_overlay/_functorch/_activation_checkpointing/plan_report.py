"""Shows the plan for each graph, and its trade-off of peak against recomputation."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import config
from .._aot_autograd.logging_utils import get_aot_graph_name
from .peak_budget import format_bytes
from .peak_graph import StepGraph
from .peak_search import frontier
from .tradeoff_plot import tradeoff_svg


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from .peak_planner import PeakPlanner


# Under the "aot" logger, whose handlers TORCH_LOGS sets up.
log = torch._logging.getArtifactLogger("torch._functorch._aot_autograd", "memory_plan")

_MODULES_SHOWN = 8
_TRADEOFFS_SHOWN = 12


def is_report_wanted() -> bool:
    return bool(config.activation_peak_memory_tradeoff_dir) or _is_logged()


def _is_logged() -> bool:
    return bool(torch._logging._internal.log_state.is_artifact_enabled("memory_plan"))


def log_plan(planner: PeakPlanner, saved: list[fx.Node]) -> None:
    if not _is_logged():
        return
    model = StepGraph(
        planner.graph,
        planner.node_info,
        planner.num_fwd_outputs,
        planner.partitioner.size_of,
    )
    step = model.step
    outcome, order, _ = step.simulate(model.plan_of(saved))
    rerun = [b for i in order if step.ops[i].in_forward for b in step.ops[i].writes]
    total = sum(op.runtime for op in step.ops)
    saved_bytes = sum(step.sizes[b] for b in outcome.plan)
    share = outcome.runtime / (total or 1)
    lines = [
        f"Memory plan for {_graph_name()}",
        f"  saved for backward: {format_bytes(saved_bytes)}",
        f"  predicted peak:     {format_bytes(planner.with_headroom(outcome).peak)}",
        f"  FLOPs recomputed:   {share:.1%} of the forward pass",
        *_by_module("saved", model, outcome.plan),
        *_by_module("recomputed", model, rerun),
    ]
    log.info("%s", "\n".join(lines))


def write_tradeoff(planner: PeakPlanner) -> None:
    if not config.activation_peak_memory_tradeoff_dir:
        return
    step = planner.model.step
    total = sum(op.runtime for op in step.ops) or 1
    points = [
        (o.peak, sum(step.sizes[b] for b in o.plan), o.runtime / total)
        for o in frontier(planner.candidates)
    ]
    folder, name = Path(config.activation_peak_memory_tradeoff_dir), _graph_name()
    rows = [f"{peak},{saved},{share:.6f}\n" for peak, saved, share in points]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.csv").write_text(
        "".join(["peak_bytes,saved_bytes,recomputed_share\n", *rows])
    )
    curve = [(peak, share) for peak, _, share in points]
    (folder / f"{name}.svg").write_text(tradeoff_svg(name, curve))

    stride = -(-len(points) // _TRADEOFFS_SHOWN)
    table = [
        f"{format_bytes(peak):>14}{format_bytes(saved):>14}{share:>12.1%}"
        for peak, saved, share in [*points[:-1:stride], points[-1]]
    ]
    head = f"{'peak':>14}{'saved':>14}{'recomputed':>12}"
    log.info(
        "Trade-off, in full in %s.csv\n%s", folder / name, "\n".join([head, *table])
    )


def _graph_name() -> str:
    name = get_aot_graph_name().rstrip("_")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        name += f"_rank_{torch.distributed.get_rank()}"
    return name


def _by_module(title: str, model: StepGraph, buffers: Iterable[int]) -> list[str]:
    """Modules that differ only in a layer's number are one group."""
    groups: dict[str, list[int]] = {}
    for b in sorted(buffers):
        groups.setdefault(_module_path(model.buffer_nodes[b]), []).append(b)
    sizes = model.step.sizes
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
