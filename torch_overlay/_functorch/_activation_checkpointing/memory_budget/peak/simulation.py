"""Predicts the peak memory of both passes from the liveness of their buffers.

The backward pass runs its own ops in graph order and recomputes each buffer that was
not saved just before its first use, as reordering_to_mimic_autograd_engine arranges.
A buffer is freed after its last use. Everything here is plain integers; model.py
derives them from a joint graph.
"""

from __future__ import annotations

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
    # The gradients that flow in.
    fixed_bytes: int = 0

    def run(self, saved: Buffers) -> Trace:
        order, saved = self._schedule(saved | self.required)
        ops, sizes = self.ops, self.sizes
        rerun = [ops[i] for i in order if ops[i].in_forward]
        cost = sum([op.cost for op in rerun])
        rewritten = sum([sizes[b] for op in rerun for b in op.writes])
        usage = self._backward_usage(order, saved)
        peak = max([self._forward_peak(saved), *usage])
        held = sum([sizes[b] for b in saved])
        return Trace(Plan(peak, held, cost, rewritten, saved), order, usage)

    def _schedule(self, saved: Buffers) -> tuple[list[int], Buffers]:
        never, start = len(self.ops), self.backward_start
        first_use = [never] * len(self.sizes)
        for b in self.gradients:
            first_use[b] = never - 1
        when = {}
        i = never
        for reads, writes, _, _, _, _, in_backward in reversed(self.ops):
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

    def _backward_usage(self, order: list[int], saved: Buffers) -> list[int]:
        """Walk back from the end, so that a buffer is first met at its last use."""
        ops, sizes = self.ops, self.sizes
        # The caller holds the forward outputs throughout.
        seen = set(self.outputs & saved)
        live = self.fixed_bytes + sum([sizes[b] for b in self.outputs])
        live += sum([sizes[b] for b in self.gradients - seen])
        seen |= self.gradients
        usage = []
        for i in reversed(order):
            reads, writes, scratch, _, _, _, _ = ops[i]
            for b in writes:
                scratch += sizes[b]
                if b in seen and b not in saved:
                    live -= sizes[b]
            for b in reads:
                if b not in seen:
                    seen.add(b)
                    live += sizes[b]
            usage.append(live + scratch)
        return usage[::-1]

    def _forward_peak(self, saved: Buffers) -> int:
        sizes = self.sizes
        seen = set(self.outputs | saved)
        peak = live = sum([sizes[b] for b in seen])
        for reads, writes, scratch, _, _, in_forward, _ in reversed(self.ops):
            if not in_forward and seen.isdisjoint(writes):
                continue
            for b in writes:
                scratch += sizes[b]
                if b in seen:
                    live -= sizes[b]
            for b in reads:
                if b not in seen:
                    seen.add(b)
                    live += sizes[b]
            if live + scratch > peak:
                peak = live + scratch
        return peak
