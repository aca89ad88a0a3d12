"""What torch.compiler.memory_report returns. All sizes are in bytes."""

from __future__ import annotations

import dataclasses

from ..graph.sizes import format_bytes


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
    # The activations of uncompiled code that a step drops, and computes again.
    dropped_bytes: int = 0
    # The time of that, also as a share of the forward pass's: estimates.
    replay_seconds: float = 0
    replay_share: float = 0
    # The part of it that 1 GB more would save. While anything is on the host, more
    # memory brings that back first, and this is 0.
    seconds_per_gigabyte: float = 0
    # The weights that live on the host. They are not among the parameters above.
    host_weights: int = 0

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
        ]
        if self.graphs:
            share = f"{self.recompute_share:.0%}"
            lines.append(f"  About {share} of the compiled time is recomputing.")
        if self.dropped_bytes:
            size = format_bytes(self.dropped_bytes)
            lines.append(
                f"  Uncompiled code recomputes {size} of activations a step, in about "
                f"{self.replay_seconds:.2g} s, or {self.replay_share:.0%} of the "
                f"forward pass."
            )
            if self.seconds_per_gigabyte:
                seconds = self.seconds_per_gigabyte
                lines.append(f"  1 GB more would save about {seconds:.2g} s of that.")
        if self.host_weights:
            size = format_bytes(self.host_weights)
            lines.append(f"  Another {size} of parameters live on the host.")
        if self.host_bytes or self.host_weights:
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
