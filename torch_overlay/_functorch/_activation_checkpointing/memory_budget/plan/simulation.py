"""Predicts the peak memory of both passes from the liveness of their buffers.

The backward pass runs its own ops in graph order and recomputes each buffer that was
not saved just before its first use, as reordering_to_mimic_autograd_engine arranges.
A buffer is freed after its last use. Everything here is plain integers; model.py
derives them from a joint graph.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


Buffers: TypeAlias = frozenset[int]


class Op(NamedTuple):
    """One kernel, with the buffers that it reads and writes."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    workspace: int = 0
    # The time that running it again takes.
    seconds: float = 0
    # Cheap ops are rerun freely. The knapsack decides about the others.
    is_cheap: bool = True
    in_forward: bool = False
    # It depends on a gradient, or is one, so the backward pass always runs it.
    in_backward: bool = False
    # Its result may take the place of an operand of that size that it is last to read.
    overwrites: bool = False


class Candidate(NamedTuple):
    """A set of buffers to save, with the memory and the time that follow from it."""

    peak: int
    saved_bytes: int
    # Of all recomputed ops together.
    seconds: float
    # Bytes that recomputed ops write: the tie-break between equal times.
    rewritten: int
    saved: Buffers


class SimulationResult(NamedTuple):
    """A candidate, and how memory goes up and down under it."""

    candidate: Candidate
    # For each pass: its ops in the order that they run, and the bytes in use at each.
    forward: dict[int, int]
    backward: dict[int, int]
    peaks: tuple[int, int]


class PeakLocation(NamedTuple):
    """The op at which a candidate has its peak, and the buffers alive there."""

    in_backward: bool
    op: int
    alive: Buffers


class _Pass(NamedTuple):
    """The forward or the backward pass, ready for its liveness to be worked out."""

    order: list[int]
    # Alive from the start, and at the end.
    given: Buffers
    kept: Buffers
    # In memory, even if they could be fused.
    stored: Buffers
    # Bytes outside these buffers.
    other_bytes: int


@dataclass
class Simulation:
    """A joint graph as numbered ops and buffers. Inputs and views have no buffers."""

    ops: list[Op] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    # The first op that stays in its place in the backward pass.
    backward_start: int = 0
    outputs: Buffers = frozenset()
    gradients: Buffers = frozenset()
    saveable: Buffers = frozenset()
    # Saved in every plan, because a rule forbids recomputing them.
    required: Buffers = frozenset()
    # Outputs that no plan saves, because the script may edit them.
    editable: Buffers = frozenset()
    # Gradients flow in as buffers with no writer, or as bytes that are held throughout.
    incoming: Buffers = frozenset()
    fixed_bytes: int = 0
    # Buffers that exist only if saved. Otherwise their readers read what they are
    # computed from. Each comes with those operands, and with the time to store it.
    fused: dict[int, tuple[int, ...]] = field(default_factory=dict)
    store_seconds: dict[int, float] = field(default_factory=dict)
    # Outputs that the caller lets go of before the backward pass, and those that it
    # accounts for between the passes, so that they do not count as saved.
    released: Buffers = frozenset()
    kept_anyway: Buffers = frozenset()
    # Whether the backward pass may overwrite what was saved for it.
    may_donate: bool = True

    def run(self, saved: Buffers) -> SimulationResult:
        order, saved = self._schedule(saved)
        ops, sizes = self.ops, self.sizes
        rerun = [ops[i] for i in order if ops[i].in_forward]
        seconds = sum([op.seconds for op in rerun])
        seconds += sum([self.store_seconds.get(b, 0) for b in saved])
        rewritten = sum([sizes[b] for op in rerun for b in op.writes])
        saved_bytes = sum([sizes[b] for b in saved - self.kept_anyway])
        forward, backward = (
            dict(zip(each.order, self._walk(each)))
            for each in (self._forward(saved), self._backward(order, saved))
        )
        peaks = max([saved_bytes, *forward.values()]), max(backward.values(), default=0)
        candidate = Candidate(max(peaks), saved_bytes, seconds, rewritten, saved)
        return SimulationResult(candidate, forward, backward, peaks)

    def _schedule(self, saved: Buffers) -> tuple[list[int], Buffers]:
        """Return the backward pass's ops in order, and the buffers that it reads."""
        saved = (saved - self.editable) | self.required
        never, start = len(self.ops), self.backward_start
        first_use = [never] * len(self.sizes)
        for b in self.gradients:
            first_use[b] = never - 1
        when = {}
        i = never
        for reads, writes, _, _, _, _, in_backward, _ in reversed(self.ops):
            i -= 1
            time = i if in_backward else never
            if not in_backward:
                for b in writes:
                    if first_use[b] < time and b not in saved:
                        time = first_use[b]
                if time == never:
                    continue
                if i >= start:
                    time = i
            when[i] = time * never + i
            for b in reads:
                if time < first_use[b]:
                    first_use[b] = time
        used = frozenset([b for b in saved if first_use[b] < never])
        return sorted(when, key=when.__getitem__), used

    def locate_peak(self, saved: Buffers) -> PeakLocation | None:
        """Return where the peak falls, unless there are no ops."""
        order, saved = self._schedule(saved)
        passes = self._forward(saved), self._backward(order, saved)
        heights = [
            (height, in_backward, k)
            for in_backward in (False, True)
            for k, height in enumerate(self._walk(passes[in_backward]))
        ]
        if not heights:
            return None
        _, in_backward, k = max(heights)
        whole = passes[in_backward]
        alive: set[int] = set()
        self._walk(whole._replace(order=whole.order[k:]), alive)
        later = {b for i in whole.order[k + 1 :] for b in self.ops[i].writes}
        alive -= later - whole.given
        alive -= self.fused.keys() - whole.stored
        return PeakLocation(in_backward, whole.order[k], frozenset(alive))

    def _forward(self, saved: Buffers) -> _Pass:
        kept = self.outputs | saved
        order = self._forward_order(saved)
        return _Pass(order, frozenset(), kept, kept, 0)

    def _forward_order(self, saved: Buffers) -> list[int]:
        """The forward pass also runs what only a saved buffer needs."""
        needed, order = set(saved), list(self._forward_ops)
        for i in self._spare_ops:
            if not needed.isdisjoint(self.ops[i].writes):
                needed.update(self.ops[i].reads)
                order.append(i)
        return sorted(order)

    def _backward(self, order: list[int], saved: Buffers) -> _Pass:
        # The caller holds the forward outputs throughout. One that was not saved is
        # another tensor than its recomputed twin.
        outputs = self.outputs - self.released
        held = sum([self.sizes[b] for b in outputs - saved]) + self.fixed_bytes
        kept = self.gradients | (outputs & saved)
        return _Pass(order, saved, kept, kept | saved, held)

    def _walk(self, whole: _Pass, seen: set[int] | None = None) -> list[int]:
        """Return the bytes in use at each op. This is where liveness is computed.

        It goes back from the end, so that a buffer is first met at its last use.
        """
        order, given, kept, stored, live = whole
        ops, sizes = self.ops, self.sizes
        read_only = self.incoming if self.may_donate else self.incoming | given
        fused = self.fused.copy()
        for b in stored:
            fused.pop(b, None)
        seen = set() if seen is None else seen
        seen.update(kept)
        live += sum([sizes[b] for b in kept])
        live_bytes = []
        for i in reversed(order):
            reads, writes, extra, _, _, _, _, overwrites = ops[i]
            if writes and writes[0] in fused:
                live_bytes.append(live)
                continue
            size = 0
            for b in writes:
                size = sizes[b]
                extra += size
                if b in seen and b not in given:
                    live -= size
            pending = [*reads]
            for b in pending:
                if b not in seen:
                    seen.add(b)
                    if b in fused:
                        pending += fused[b]
                        continue
                    live += sizes[b]
                    if overwrites and sizes[b] == size and b not in read_only:
                        extra, overwrites = extra - size, False
            live_bytes.append(live + extra)
        return live_bytes[::-1]

    @functools.cached_property
    def _forward_ops(self) -> list[int]:
        return [i for i, op in enumerate(self.ops) if op.in_forward]

    @functools.cached_property
    def _spare_ops(self) -> list[int]:
        """Those that either pass may run, last first."""
        ops = reversed(list(enumerate(self.ops)))
        return [i for i, op in ops if not op.in_forward and not op.in_backward]
