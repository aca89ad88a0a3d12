"""Turns the measured steps of uncompiled code into a plan, by a pure function."""

from __future__ import annotations

import math
from typing import NamedTuple, TYPE_CHECKING

from ..tape.schedule import Allowance, LOWEST


if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..tape.schedule import Sample


# An eager loss holds so many float32 tensors of the logits' size at once.
_COPIES_OF_LOGITS = 3


class EagerPlan(NamedTuple):
    """How uncompiled code is run."""

    # What the tape may hold. None if there is room to run without it.
    allowance: Allowance | None = LOWEST
    # Whether wide logits are kept out of memory.
    chunks_heads: bool = True
    # Whether it takes more memory than the lowest plan does.
    is_faster: bool = False
    # How far a batch may grow under it.
    reach: float = 1


class Logits(NamedTuple):
    """The heads' results that one batch has kept out of memory."""

    elements: int = 0
    size: int = 0


class EagerProfile:
    """The highest figures of the steps that ran under the lowest plan throughout."""

    def __init__(self) -> None:
        self._peaks: dict[tuple[int, bool], tuple[Sample, int]] = {}
        # The highest of the intervals in which the tape had saved any memory, had it
        # dropped nothing, and the most that it had saved.
        self.eager_peak = self.saved_bytes = 0
        # The same, had the logits been in memory too.
        self._plain_peak = 0
        # As measured.
        self.lowest_peak = 0

    def add_step(self, peaks: Sequence[tuple[Sample, int]], logits: Logits) -> None:
        for k, (sample, peak) in enumerate(peaks):
            key, other = (sample.position, sample.own is None), peak - sample.held
            if key not in self._peaks or other > _other_bytes(*self._peaks[key]):
                self._peaks[key] = sample, peak
            full, loss = max(sample.full, sample.held), 0
            if sample.own is None:
                # What is dropped in the forward pass shows when its stretch closes.
                full = max(full, *(x.full for x, _ in peaks[k : k + 2]))
                loss = 4 * _COPIES_OF_LOGITS * logits.elements
            if full > sample.held:
                self.eager_peak = max(self.eager_peak, other + full)
                self.saved_bytes = max(self.saved_bytes, full - sample.held)
            if logits.elements:
                plain = other + full + logits.size + loss
                self._plain_peak = max(self._plain_peak, plain)
            self.lowest_peak = max(self.lowest_peak, peak)

    def add_fixed(self, size: int) -> None:
        """Allow for size more bytes in memory throughout every step."""
        self._peaks = {k: (x, peak + size) for k, (x, peak) in self._peaks.items()}
        self.eager_peak += size * bool(self.eager_peak)
        self._plain_peak += size * bool(self._plain_peak)
        self.lowest_peak += size

    def plan(self, limit: int, fixed: int) -> EagerPlan:
        """Return the plan for limit, of which fixed does not grow with the batch."""
        if self.eager_peak > limit:
            allowance = Allowance(limit, self._peaks.values())
            return EagerPlan(allowance, is_faster=self.lowest_peak < limit)
        chunks_heads = self._plain_peak > limit
        peak = max(self.eager_peak, self.lowest_peak)
        peak = peak if chunks_heads else max(peak, self._plain_peak)
        reach = (limit - fixed) / (peak - fixed) if peak > fixed else math.inf
        is_faster = self.saved_bytes > 0 or (self._plain_peak > 0 and not chunks_heads)
        return EagerPlan(None, chunks_heads, is_faster, max(reach, 1))


def _other_bytes(sample: Sample, peak: int) -> int:
    return peak - sample.held
