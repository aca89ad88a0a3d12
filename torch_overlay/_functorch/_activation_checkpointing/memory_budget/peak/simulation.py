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
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    scratch: int = 0
    # What running it a second time costs.
    cost: float = 0
    # Cheap ops are rerun freely. The knapsack decides about the others.
    is_cheap: bool = True
    in_forward: bool = False
    # It depends on a gradient, or is one, so the backward pass always runs it.
    in_backward: bool = False
    # Its result may take the place of an operand of that size that it is last to read.
    overwrites: bool = False


class Plan(NamedTuple):
    peak: int
    # Bytes saved between the passes.
    held: int
    # Of all recomputed ops together.
    cost: float
    # Bytes that recomputed ops write: the tie-break between equal costs.
    rewritten: int
    saved: Buffers


class Trace(NamedTuple):
    plan: Plan
    # The ops of the backward pass, and the bytes in use while each runs.
    order: list[int]
    usage: list[int]
    forward_peak: int


class Summit(NamedTuple):
    in_backward: bool
    op: int
    alive: Buffers


class _Pass(NamedTuple):
    order: list[int]
    # Alive from the start, and at the end.
    given: Buffers
    kept: Buffers
    # In memory, even if they could be fused.
    stored: Buffers
    # Bytes outside these buffers.
    held: int


@dataclass
class Simulation:
    """Ops are in graph order. Inputs and views have no buffers."""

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
    # computed from. Each comes with those operands, and with what saving it costs.
    fused: dict[int, tuple[int, ...]] = field(default_factory=dict)
    store_costs: dict[int, float] = field(default_factory=dict)
    # Outputs that the caller lets go of before the backward pass, and those that it
    # accounts for between the passes, so that they do not count as held.
    released: Buffers = frozenset()
    kept_anyway: Buffers = frozenset()
    # Added to the forward pass, to say that it has less room than the backward.
    forward_extra: int = 0

    def run(self, saved: Buffers) -> Trace:
        order, saved = self._schedule(saved)
        ops, sizes = self.ops, self.sizes
        rerun = [ops[i] for i in order if ops[i].in_forward]
        cost = sum([op.cost for op in rerun])
        rewritten = sum([sizes[b] for op in rerun for b in op.writes])
        cost += sum(
            [self.store_costs[b] for b in sorted(saved & self.store_costs.keys())]
        )
        usage = self._walk(self._backward(order, saved))
        held = sum([sizes[b] for b in saved - self.kept_anyway])
        forward = max([held + self.forward_extra, *self._walk(self._forward(saved))])
        plan = Plan(max([forward, *usage]), held, cost, rewritten, saved)
        return Trace(plan, order, usage, forward - self.forward_extra)

    def _schedule(self, saved: Buffers) -> tuple[list[int], Buffers]:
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

    def usage(self, saved: Buffers) -> list[int]:
        """Return the bytes in use during each op of one pass and then the other."""
        order, saved = self._schedule(saved)
        return self._walk(self._forward(saved)) + self._walk(
            self._backward(order, saved)
        )

    def summit(self, saved: Buffers) -> Summit | None:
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
        return Summit(in_backward, whole.order[k], frozenset(alive))

    def _forward(self, saved: Buffers) -> _Pass:
        kept = self.outputs | saved
        order = self._forward_order(saved)
        return _Pass(order, frozenset(), kept, kept, self.forward_extra)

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
        """Go back from the end, so that a buffer is first met at its last use."""
        order, given, kept, stored, held = whole
        ops, sizes, incoming = self.ops, self.sizes, self.incoming
        fused = self.fused.copy()
        for b in stored:
            fused.pop(b, None)
        seen = set() if seen is None else seen
        seen.update(kept)
        live = held + sum([sizes[b] for b in kept])
        usage = []
        for i in reversed(order):
            reads, writes, extra, _, _, _, _, overwrites = ops[i]
            if writes and writes[0] in fused:
                usage.append(live)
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
                    if overwrites and sizes[b] == size and b not in incoming:
                        extra, overwrites = extra - size, False
            usage.append(live + extra)
        return usage[::-1]

    @functools.cached_property
    def _forward_ops(self) -> list[int]:
        return [i for i, op in enumerate(self.ops) if op.in_forward]

    @functools.cached_property
    def _spare_ops(self) -> list[int]:
        """Those that either pass may run, last first."""
        ops = reversed(list(enumerate(self.ops)))
        return [i for i, op in ops if not op.in_forward and not op.in_backward]
