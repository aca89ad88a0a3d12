"""What torch.compiler.memory_report returns. All sizes are in bytes."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import torch

from ..graph.sizes import format_bytes


if TYPE_CHECKING:
    from ..device.base import AllocationEvent
    from .allocation import Allocation
    from .controller import BudgetController


# A line of eager code is named if it holds this share of the peak.
_WORTH_NAMING = 0.02
# Allocations under these are made by a compiled graph, or are gradients.
_NOT_EAGER = ("runtime_wrappers.py", os.path.join("autograd", "graph.py"))


@dataclasses.dataclass(frozen=True)
class GraphReport:
    """One compiled graph's line in the report."""

    name: str
    # In one optimizer step.
    calls: int
    # What its calls hold at the step's peak.
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport:
    """A run's peak memory. What parts returns adds up to the predicted peak."""

    device: str
    budget: int | None
    measured_peak: int | None
    parameters: int
    # All of them. Not all need exist at the peak.
    gradients: int
    optimizer_state: int
    # Whether the plans will stay as they are.
    is_final: bool
    predicted_peak: int | None = None
    graphs: tuple[GraphReport, ...] = ()
    rest: int | None = None
    # The share of the compiled graphs' time that goes to recomputing: an estimate.
    recompute_share: float = 0
    # The budget, or what the process can get of the device if that is less.
    limit: int | None = None
    # On an accelerator this is what the limit bounds. The other peaks are allocated.
    reserved_peak: int | None = None
    # What the budget has added to the allocator's settings.
    allocator_settings: str = ""
    # Those that a graph is making just then are part of that graph.
    gradients_at_peak: int | None = None
    # The lines of eager code that allocated the largest parts of rest.
    eager: tuple[tuple[str, int], ...] = ()
    # The blocks that could not be compiled, and the script's checkpoints that stay.
    left_alone: tuple[str, ...] = ()
    # What a step moves to the host, and the memory that is pinned there for it.
    host_bytes: int = 0
    pinned_bytes: int = 0
    # The time that a step is expected to wait for those copies.
    host_wait_seconds: float = 0

    def __repr__(self) -> str:
        rows = [
            ("budget", self.budget),
            *[("this process can get", self.limit)] * (self.limit != self.budget),
            *[("reserved peak", self.reserved_peak)] * bool(self.reserved_peak),
            ("measured peak", self.measured_peak),
            ("predicted peak", self.predicted_peak),
            *((f"  {name}", size) for name, size in self.parts()),
        ]
        width = max(len(name) for name, _ in rows)
        lines = [
            f"Tensor memory on {self.device}",
            *(
                f"  {n:{width}} {'-' if s is None else format_bytes(s):>11}"
                for n, s in rows
            ),
            f"  About {self.recompute_share:.0%} of the compiled time is recomputing.",
        ]
        if self.host_bytes:
            lines.append(
                f"  A step moves {format_bytes(self.host_bytes)} to the host, where "
                f"{format_bytes(self.pinned_bytes)} is pinned, and waits about "
                f"{self.host_wait_seconds:.2f} s for it."
            )
        lines += [f"  Left as it is: {name}." for name in self.left_alone]
        if self.allocator_settings:
            lines.append(f"  The budget gave the allocator {self.allocator_settings}.")
        if not self.is_final:
            lines.append("  Steps are being measured from now on: ask again in a few.")
        return "\n".join(lines)

    def parts(self) -> list[tuple[str, int | None]]:
        gradients = "gradients", self.gradients
        if (
            self.gradients_at_peak is not None
            and self.gradients_at_peak != self.gradients
        ):
            name = f"gradients so far, of {format_bytes(self.gradients)}"
            gradients = name, self.gradients_at_peak
        return [
            ("parameters", self.parameters),
            gradients,
            ("optimizer state", self.optimizer_state),
            *(
                (f"{g.name}, {g.calls} call{'s' * (g.calls != 1)}", g.bytes)
                for g in self.graphs
            ),
            *((f"eager code at {line}", size) for line, size in self.eager),
            ("the rest", self.rest and self.rest - sum(size for _, size in self.eager)),
        ]


def build_report(
    controller: BudgetController, prediction: Allocation, eager: list[tuple[str, int]]
) -> MemoryReport:
    snapshot, timeline = controller.recorder.snapshot, controller.timeline
    device, limit, monitor = controller.device, controller.limit, controller.monitor
    report = MemoryReport(
        str(device.where),
        limit.asked if limit else None,
        monitor.measured or None,
        snapshot.parameters,
        snapshot.gradients,
        snapshot.optimizer_state,
        is_final=not controller.is_measuring,
        limit=limit.reserved if limit else None,
        reserved_peak=(device.is_accelerator and monitor.reserved) or None,
        allocator_settings=device.allocator_settings(),
        left_alone=controller.left_alone(),
    )
    if (offloader := controller.offloader) is not None:
        report = dataclasses.replace(
            report,
            left_alone=(*report.left_alone, *offloader.left_alone),
            host_bytes=offloader.moved,
            pinned_bytes=offloader.host.size,
            host_wait_seconds=offloader.waited_for / device.host_bytes_per_second,
        )
    if not timeline.idle:
        return report
    peak = max(prediction.peak, timeline.idle)
    left = max(peak - snapshot.parameters - snapshot.optimizer_state, 0)

    def take(size: int) -> int:
        """Some parts are estimates, so each gets no more than the others leave."""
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
