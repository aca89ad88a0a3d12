"""What a plan is, and what one call of a graph takes under it."""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING, TypeAlias


if TYPE_CHECKING:
    from ..graph.sizes import Formula, Sizes


# For each region that runs in chunks: its first matmul's name, and a chunk's rows.
Chunking: TypeAlias = tuple[tuple[str, int], ...]


class Plan(NamedTuple):
    """All that has to be known to compile a graph in one particular way."""

    # The names of the nodes whose results are saved. All others are recomputed.
    saved: frozenset[str]
    chunking: Chunking = ()
    # Identifies the graph, after chunking, that the names refer to.
    fingerprint: str = ""
    # Whether the backend must keep to it. If not, it compiles as with no peak budget.
    is_binding: bool = True


class PlanCost(NamedTuple):
    """What one call of a graph takes under a plan, at particular sizes."""

    # The peak of each pass. Both include what is saved.
    forward: int
    backward: int
    saved_bytes: int
    # What recomputing and chunking add to the call.
    seconds: float

    @property
    def peak(self) -> int:
        return max(self.forward, self.backward)

    def higher_by(self, forward: int, backward: int) -> PlanCost:
        return PlanCost(self.forward + forward, self.backward + backward, *self[2:])

    def peak_of(self, calls: float) -> float:
        """Return the peak of so many calls that run one after another, as layers do."""
        return self.peak + (calls - 1) * self.saved_bytes


class CheckResult(NamedTuple):
    """The memory that a plan's code really takes, as formulas in the graph's sizes."""

    # For each pass, the bytes in use at every op that can be its peak.
    forward: list[Formula]
    backward: list[Formula]
    saved_bytes: Formula

    def cost(self, sizes: Sizes, seconds: float = 0) -> PlanCost:
        forward, backward = (
            max(map(sizes.value, formulas), default=0) for formulas in self[:2]
        )
        return PlanCost(forward, backward, sizes.value(self.saved_bytes), seconds)
