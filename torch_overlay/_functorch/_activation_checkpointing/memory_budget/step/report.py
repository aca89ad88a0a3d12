"""What torch.compiler.memory_report returns. All sizes are in bytes."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ..sizes import format_bytes
from .sharing import predict


if TYPE_CHECKING:
    from .census import Census
    from .timeline import Timeline


# A backward pass takes about twice as long as the forward.
_FORWARDS_IN_A_STEP = 3


@dataclasses.dataclass(frozen=True)
class GraphReport:
    name: str
    # In one optimizer step.
    calls: int
    # What its calls hold at the step's peak.
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport:
    """The parts are those of the predicted peak, bar gradients, which are all of them.

    At the peak, those that a graph has just made are part of that graph.
    """

    device: str
    budget: int | None
    measured_peak: int | None
    parameters: int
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

    def __repr__(self) -> str:
        rows = [
            ("budget", self.budget),
            *[("this process can get", self.limit)] * (self.limit != self.budget),
            *[("reserved peak", self.reserved_peak)] * bool(self.reserved_peak),
            ("predicted peak", self.predicted_peak),
            ("measured peak", self.measured_peak),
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
        if self.allocator_settings:
            lines.append(f"  The budget gave the allocator {self.allocator_settings}.")
        if not self.is_final:
            lines.append("  Steps are being measured from now on: ask again in a few.")
        return "\n".join(lines)

    def parts(self) -> list[tuple[str, int | None]]:
        return [
            ("parameters", self.parameters),
            ("gradients", self.gradients),
            ("optimizer state", self.optimizer_state),
            *(
                (f"{g.name}, {g.calls} call{'s' * (g.calls != 1)}", g.bytes)
                for g in self.graphs
            ),
            ("the rest", self.rest),
        ]


def with_timeline(
    report: MemoryReport, timeline: Timeline, census: Census
) -> MemoryReport:
    if not timeline.idle:
        return report
    allocation = predict(timeline, census)
    peak, is_idle = max(allocation.peak, timeline.idle), timeline.idle > allocation.peak
    summit = -1 if is_idle else allocation.usage.index(peak)
    graphs, lost, total = [], 0.0, 0.0
    for graph, by_depth in timeline.calls.items():
        calls = sum(by_depth.values())
        alive = () if is_idle else allocation.moments[summit].alive
        size = timeline.left[graph] * sum(slot[0] is graph for slot in alive)
        if graph.menu:
            size += allocation.shares[graph].get(summit, 0)
            least = calls * graph.offer(None, timeline.values[graph]).cost
            lost += max(allocation.cost(graph) - least, 0)
            total += calls * graph.menu.work * _FORWARDS_IN_A_STEP
        graphs.append(GraphReport(graph.name, calls, size))
    rest = (
        peak - census.parameters - census.optimizer_state - sum(g.bytes for g in graphs)
    )
    rest -= census.gradients * (is_idle or timeline.accumulates)
    return dataclasses.replace(
        report,
        predicted_peak=peak,
        graphs=tuple(graphs),
        rest=max(rest, 0),
        recompute_share=lost / (lost + total or 1),
    )
