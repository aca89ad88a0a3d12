"""Predicts a training step's peak memory from the liveness of its buffers.

A plan is the set of buffers saved for the backward pass. That pass runs its own ops
in graph order and recomputes each missing buffer just before its first use, as
reordering_to_mimic_autograd_engine arranges. A buffer is freed after its last use.
Everything here is plain integers; peak_graph.py derives them from a joint graph.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


Plan: TypeAlias = frozenset[int]


class Op(NamedTuple):
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    scratch: int
    # What running it a second time costs. 0 if the forward pass does not run it.
    runtime: float
    in_forward: bool
    # It depends on a gradient, or is one, so the backward pass always runs it.
    in_backward: bool


class Outcome(NamedTuple):
    peak: int
    runtime: float
    # Bytes that recomputed ops write: the tie-break where FLOPs see no difference.
    rewritten: int
    # The saved buffers that the backward pass does read.
    plan: Plan


class Trace(NamedTuple):
    outcome: Outcome
    # The ops of the backward pass, and the bytes in use while each runs.
    order: list[int]
    usage: list[int]


@dataclass
class Step:
    """Ops are in graph order. Inputs and views have no buffers."""

    ops: list[Op] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    # The first op that stays in its place in the backward pass.
    backward_start: int = 0
    outputs: Plan = frozenset()
    gradients: Plan = frozenset()
    saveable: Plan = frozenset()
    # Saved in every plan, because a rule forbids recomputing them.
    required: Plan = frozenset()
    # The gradients that flow in.
    fixed_bytes: int = 0

    def simulate(self, plan: Plan) -> Trace:
        order, plan = self._schedule(plan | self.required)
        ops, sizes = self.ops, self.sizes
        rerun = [ops[i] for i in order if ops[i].in_forward]
        runtime = sum([op.runtime for op in rerun])
        rewritten = sum([sizes[b] for op in rerun for b in op.writes])
        usage = self._backward_usage(order, plan)
        peak = max([self._forward_peak(plan), *usage])
        return Trace(Outcome(peak, runtime, rewritten, plan), order, usage)

    def _schedule(self, plan: Plan) -> tuple[list[int], Plan]:
        never, start = len(self.ops), self.backward_start
        first_use = [never] * len(self.sizes)
        for b in self.gradients:
            first_use[b] = never - 1
        when = {}
        i = never
        for reads, writes, _, _, _, in_backward in reversed(self.ops):
            i -= 1
            time = i if in_backward else never
            if not in_backward:
                for b in writes:
                    if first_use[b] < time and b not in plan:
                        time = first_use[b]
                if time == never:
                    continue
                if i >= start:
                    time = i
            when[i] = time * never + i
            for b in reads:
                if time < first_use[b]:
                    first_use[b] = time
        used = frozenset([b for b in plan if first_use[b] < never])
        return sorted(when, key=when.__getitem__), used

    def _backward_usage(self, order: list[int], plan: Plan) -> list[int]:
        """Walk back from the end, so that a buffer is first met at its last use."""
        ops, sizes = self.ops, self.sizes
        # The caller holds the forward outputs throughout.
        seen = set(self.outputs & plan)
        live = self.fixed_bytes + sum([sizes[b] for b in self.outputs])
        live += sum([sizes[b] for b in self.gradients - seen])
        seen |= self.gradients
        usage = []
        for i in reversed(order):
            reads, writes, scratch, _, _, _ = ops[i]
            for b in writes:
                scratch += sizes[b]
                if b in seen and b not in plan:
                    live -= sizes[b]
            for b in reads:
                if b not in seen:
                    seen.add(b)
                    live += sizes[b]
            usage.append(live + scratch)
        return usage[::-1]

    def _forward_peak(self, plan: Plan) -> int:
        sizes = self.sizes
        seen = set(self.outputs | plan)
        peak = live = sum([sizes[b] for b in seen])
        for reads, writes, scratch, _, in_forward, _ in reversed(self.ops):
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
