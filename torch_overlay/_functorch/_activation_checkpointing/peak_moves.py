"""Ways to build a plan: cut the forward pass into segments, then fill spare memory.

Saving only expensive results leaves cheap chains, such as a residual stream, uncut,
and the first backward op then replays the whole network at once. Cuts bound how
much is replayed at a time. The knapsack decides what else to keep.
"""

from __future__ import annotations

import itertools
import logging
from typing import NamedTuple, TYPE_CHECKING

from .knapsack import dp_knapsack_sliding_hirschberg
from .knapsack_limits import bounded_work


if TYPE_CHECKING:
    from collections.abc import Container, Iterator

    from .peak_simulation import Plan, Step, Trace


_SEGMENT_SHRINK = 1.3
_CUTS_TRIED_PER_SEGMENT = 8
_MAX_SLIDE = 6
_MAX_REPAIRS = 4
_KNAPSACK_WORK = 1 << 23


class _Item(NamedTuple):
    # Saving buffers takes room until this position of the backward pass.
    position: int
    buffers: Plan
    size: int
    runtime: float


class Moves:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._order = step.simulate(frozenset()).order
        self._writer = {b: op for op in step.ops for b in op.writes}
        self.readers: list[list[int]] = [[] for _ in step.sizes]
        for i in self._order:
            for b in step.ops[i].reads:
                self.readers[b].append(i)
        # For each expensive op, the sets of buffers that spare it a second run.
        self._covers = {
            i: [*self._covers_of(i)] for i in self._order if step.ops[i].runtime > 0
        }

    def _size(self, buffers: Plan) -> int:
        return sum([self._step.sizes[b] for b in buffers])

    def _covers_of(self, i: int) -> Iterator[Plan]:
        """Its own results, then those of each cheap op that alone consumes them."""
        ops, readers = self._step.ops, self.readers
        cover = frozenset(b for b in ops[i].writes if readers[b])
        for _ in range(_MAX_SLIDE):
            if cover <= self._step.saveable:
                yield cover
            links = [
                b
                for b in sorted(cover)
                if len(readers[b]) == 1
                and ops[readers[b][0]].in_forward
                and not ops[readers[b][0]].runtime
            ]
            if not links:
                return
            following = ops[readers[links[0]][0]].writes
            cover = cover - {links[0]} | {b for b in following if readers[b]}

    def segmentations(self) -> Iterator[Plan]:
        """Yield the cheapest cuts for ever shorter segments."""
        step = self._step
        # After each forward op: the bytes so far that gradient ops read, and the
        # buffers that later forward ops still need, with their prices.
        points: list[tuple[int, int, dict[int, float]]] = []
        crossing: dict[int, float] = {}
        last_use: dict[int, int] = {}
        weight = 0
        for i in sorted(i for i in self._order if step.ops[i].in_forward):
            for b in step.ops[i].writes:
                uses = [r for r in self.readers[b] if step.ops[r].in_forward]
                if len(uses) < len(self.readers[b]):
                    weight += step.sizes[b]
                if uses and b in step.saveable:
                    last_use[b] = max(uses)
                    crossing[b] = step.sizes[b]
            crossing = {b: price for b, price in crossing.items() if last_use[b] > i}
            points.append((i, weight, crossing.copy()))
        limit = float(weight)
        smallest = max((b[1] - a[1] for a, b in itertools.pairwise(points)), default=0)
        while limit > max(smallest / 2, weight / 1024, 1):
            limit /= _SEGMENT_SHRINK
            yield self._cheapest_cuts(points, limit)

    def _cheapest_cuts(
        self, points: list[tuple[int, int, dict[int, float]]], limit: float
    ) -> Plan:
        width = limit / _CUTS_TRIED_PER_SEGMENT
        narrowest = [
            min(group, key=lambda point: (sum(point[2].values()), -point[0]))
            for _, group in itertools.groupby(points, lambda point: point[1] // width)
        ]
        # (price, weight so far, buffers that cross, index of the cut before)
        best: list[tuple[float, int, dict[int, float], int]] = [(0, 0, {}, -1)]
        for _, weight, crossing in [*narrowest, (0, points[-1][1], {})]:
            options: list[tuple[float, int]] = []
            for k in reversed(range(len(best))):
                price, start, earlier, _ = best[k]
                if options and weight - start > limit:
                    break
                price += sum([p for b, p in crossing.items() if b not in earlier])
                options.append((price, k))
            price, k = min(options)
            best.append((price, weight, crossing, k))
        plan: set[int] = set()
        k = len(best) - 1
        while k > 0:
            plan.update(best[k][2])
            k = best[k][3]
        return frozenset(plan)

    def items(self, trace: Trace) -> list[_Item]:
        """Soonest needed first: of equal items, those are held for the least time."""
        items = []
        for position, i in enumerate(trace.order):
            if covers := self._covers.get(i):
                missing = [cover - trace.outcome.plan for cover in reversed(covers)]
                buffers = min(missing, key=self._size)
                runtime = self._step.ops[i].runtime
                items.append(_Item(position, buffers, self._size(buffers), runtime))
        return items

    def fill(self, trace: Trace, items: list[_Item], level: int) -> Plan:
        """Add to a plan what saves the most runtime with usage staying under level."""
        highest = [0, *itertools.accumulate(trace.usage, max)]
        rooms = {
            item.position: max(level - highest[item.position], 0) for item in items
        }
        chosen = []
        for _ in range(_MAX_REPAIRS):
            if not items:
                break
            chosen = _pack(items, rooms[items[0].position])
            # Items that are needed late share the less room that there is by then.
            held, excess, start = 0, 0, 0
            for item in reversed(chosen):
                held += item.size
                if held - rooms[item.position] > excess:
                    excess, start = held - rooms[item.position], item.position
            if not excess:
                break
            late = [item for item in items if item.position >= start]
            items = items[: -len(late)] + _pack(late, rooms[start])
        return trace.outcome.plan.union(*(item.buffers for item in chosen))

    def pack(self, items: list[_Item], capacity: int) -> Plan:
        """Choose by total size alone, as activation_memory_budget does."""
        return frozenset().union(*(item.buffers for item in _pack(items, capacity)))

    def neighbors(self, trace: Trace) -> Iterator[Plan]:
        """Yield small changes to a plan, the most promising first."""
        step, plan = self._step, trace.outcome.plan
        top = trace.usage.index(max(trace.usage))
        read_by_then = {b for i in trace.order[: top + 1] for b in step.ops[i].reads}
        read_later = {b for i in trace.order[top:] for b in step.ops[i].reads}
        idle = sorted(plan - read_by_then - step.required, key=lambda b: -step.sizes[b])
        cheap = [b for b in idle if self._is_cheap(b, plan)]
        if cheap:
            kept = set(plan)
            for b in cheap:
                if self._is_cheap(b, kept):
                    kept.remove(b)
            yield frozenset(kept)
        yield from (plan - {b} for b in cheap)
        replayed = [
            b
            for i in trace.order[: top + 1]
            for b in step.ops[i].writes
            if b in read_later and b in step.saveable and b not in plan
        ]
        yield from (plan | {b} for b in sorted(replayed, key=lambda b: -step.sizes[b]))
        yield from (plan - {b} for b in idle)
        items = self.items(trace)
        yield from (plan | item.buffers for item in items)
        for item in sorted(items, key=lambda item: -item.runtime / max(item.size, 1)):
            yield from (
                plan - {b} | item.buffers
                for b in idle
                if step.sizes[b] >= item.size / 2
            )

    def _is_cheap(self, buffer: int, plan: Container[int]) -> bool:
        """Whether it follows from the rest of plan without an expensive op."""
        stack, seen = [buffer], {buffer}
        while stack:
            op = self._writer[stack.pop()]
            if op.runtime:
                return False
            missing = [b for b in op.reads if b not in plan and b not in seen]
            seen.update(missing)
            stack += missing
        return True


def _pack(items: list[_Item], capacity: int) -> list[_Item]:
    sizes: list[float] = [item.size for item in items]
    runtimes = [item.runtime for item in items]
    # One of many candidates, so a near-optimal one is no news.
    with bounded_work(_KNAPSACK_WORK, logging.DEBUG):
        _, chosen, _ = dp_knapsack_sliding_hirschberg(
            sizes, runtimes, capacity, scale=1
        )
    return [items[k] for k in chosen]
