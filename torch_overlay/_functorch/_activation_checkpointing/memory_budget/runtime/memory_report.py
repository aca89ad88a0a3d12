"""Works out the parts of a run's peak memory, for its report."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import torch

from .report import GraphReport, MemoryReport


if TYPE_CHECKING:
    from ..device.base import AllocationEvent
    from ..tape.replay_costs import ReplayCosts
    from .allocation import Allocation
    from .state import RunState


# A line of eager code is named if it holds this share of the peak.
_WORTH_NAMING = 0.02
# Allocations under these are made by a compiled graph, or are gradients.
_NOT_EAGER = ("runtime_wrappers.py", os.path.join("autograd", "graph.py"))


def build_report(
    run: RunState,
    prediction: Allocation,
    eager: list[tuple[str, int]],
    left_alone: tuple[str, ...],
    dropped_bytes: int,
    costs: ReplayCosts,
) -> MemoryReport:
    snapshot, timeline = run.recorder.snapshot, run.timeline
    device, limit, monitor = run.device, run.limit, run.monitor
    gigabyte = 1e9 * (1 - limit.fragmentation) if limit and not run.uses_the_host else 0
    report = MemoryReport(
        str(device.where),
        limit.asked if limit else None,
        monitor.measured or None,
        snapshot.parameters,
        snapshot.gradients,
        snapshot.optimizer_state,
        is_final=not run.is_measuring,
        limit=limit.reserved if limit else None,
        reserved_peak=(device.is_accelerator and monitor.reserved) or None,
        allocator_settings=device.allocator_settings(),
        left_alone=left_alone,
        dropped_bytes=dropped_bytes,
        replay_seconds=costs.seconds,
        replay_share=costs.seconds / (costs.forward_seconds or 1),
        seconds_per_gigabyte=costs.saved_by(gigabyte),
    )
    if (offloader := run.offloader) is not None:
        obstacles = filter(None, [offloader.placement.obstacle])
        report = dataclasses.replace(
            report,
            left_alone=(*report.left_alone, *obstacles),
            host_weights=offloader.placement.weight_bytes,
            host_bytes=offloader.moved,
            pinned_bytes=offloader.host.size,
            host_wait_seconds=offloader.waited_for / device.host_bytes_per_second,
        )
    if not timeline.idle:
        return report
    peak = max(prediction.peak, timeline.idle)
    left = max(peak - snapshot.parameters - snapshot.optimizer_state, 0)

    def take(size: int) -> int:
        """Return size, or what other parts have left of the peak if that is less."""
        nonlocal left
        size = min(max(size, 0), left)
        left -= size
        return size

    top = prediction.usage.index(peak) if peak in prediction.usage else None
    phase = None if top is None else prediction.phases[top]
    gradients = take(timeline.gradients_in(phase) if phase else timeline.idle_gradients)
    graphs, lost, total = [], 0.0, 0.0
    for graph, history in timeline.graphs.items():
        calls = sum(history.calls.values())
        size = history.outputs * sum(
            g is graph for g, _ in (phase.alive if phase else ())
        )
        if graph.table and graph in prediction.demands:
            size += prediction.shares[graph].get(-1 if top is None else top, 0)
            stock = graph.table.cost(graph.table.stock, graph.sizes(history.values))
            assignment = prediction.assignments[graph]
            lost += max(
                prediction.seconds(graph, assignment) - calls * stock.seconds, 0
            )
            total += calls * graph.table.call_seconds
        if size or graph in timeline.latest:
            graphs.append(GraphReport(graph.name, calls, take(size)))
    rest = left
    named = [(line, take(size)) for line, size in eager]
    return dataclasses.replace(
        report,
        predicted_peak=peak,
        graphs=tuple(graphs),
        rest=rest,
        recompute_share=lost / (lost + total or 1),
        gradients_at_peak=gradients,
        eager=tuple(pair for pair in named if pair[1] >= _WORTH_NAMING * peak),
    )


def largest_eager_allocations(trace: list[AllocationEvent]) -> list[tuple[str, int]]:
    """Return the bytes that each line of eager code holds at the peak of a trace.

    A free is matched to the latest allocation of its size, since on the CPU it comes
    with no address.
    """
    levels = list(itertools.accumulate(event.size for event in trace))
    alive: dict[int, list[AllocationEvent]] = defaultdict(list)
    for event in trace[: levels.index(max(levels)) + 1]:
        if event.size > 0:
            alive[event.size].append(event)
        else:
            del alive[-event.size][-1:]
    ours, lines = os.path.dirname(torch.__file__) + os.sep, Counter[str]()
    for size, stack in itertools.chain(*alive.values()):
        if not any(file.endswith(_NOT_EAGER) for file, _ in stack):
            for file, line in [f for f in stack if not f[0].startswith(ours)][:1]:
                lines[f"{os.path.basename(file)}:{line}"] += size
    return lines.most_common()
