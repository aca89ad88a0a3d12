"""Builds candidates: cut the forward pass into segments, then fill spare memory.

Saving only expensive results leaves cheap chains, such as a residual stream, uncut,
and the first backward op then replays the whole network at once. Cuts bound how
much is replayed at a time. The knapsack decides what else to keep.
"""

from __future__ import annotations

import itertools
import logging
from typing import NamedTuple, TYPE_CHECKING

from ...solver.fast import solve_knapsack
from ...solver.limits import WorkCap


if TYPE_CHECKING:
    from collections.abc import Container, Iterator

    from .simulation import Buffers, Simulation, SimulationResult


# Near its best length a segmentation's peak is flat, so lengths this far apart lose
# about 1%, and some 25 of them span a thousandfold range.
_SEGMENT_SHRINK = 1.3
# The best count is about the square root of the depth, so far below this.
_MAX_SEGMENTS = 1024
# Choosing cuts takes time in the square of this. Each segment is within an eighth
# of its limit.
_CUTS_TRIED_PER_SEGMENT = 8
# Enough to get from a matmul past its bias, activation, dropout and casts.
_MAX_SLIDE = 6
# Each repair mends the worst excess. What is left only makes a worse candidate.
_MAX_REPAIRS = 4
# About 10 ms. This is one of hundreds of candidates, so a near miss is no news.
_KNAPSACK_CAP = WorkCap(1 << 23, logging.DEBUG)


class _Item(NamedTuple):
    """A knapsack item: the buffers that spare one expensive op a second run."""

    # Saving buffers takes room until this position of the backward pass.
    position: int
    buffers: Buffers
    size: int
    seconds: float


class CandidateGenerator:
    """Builds sets of buffers to save. The search decides which of them to simulate."""

    def __init__(self, sim: Simulation) -> None:
        self._sim = sim
        self._order = list(sim.run(frozenset()).backward)
        self._writer = {b: op for op in sim.ops for b in op.writes}
        self.readers: list[list[int]] = [[] for _ in sim.sizes]
        for i in self._order:
            for b in sim.ops[i].reads:
                self.readers[b].append(i)
        # For each expensive op, the sets of buffers that spare it a second run.
        self._covers = {
            i: [*self._covers_of(i)] for i in self._order if not sim.ops[i].is_cheap
        }

    def _size(self, buffers: Buffers) -> int:
        return sum([self._sim.sizes[b] for b in buffers])

    def _covers_of(self, i: int) -> Iterator[Buffers]:
        """Yield op i's results, then those of each cheap op that alone reads them."""
        ops, readers = self._sim.ops, self.readers
        cover = frozenset(b for b in ops[i].writes if readers[b])
        for _ in range(_MAX_SLIDE):
            if cover <= self._sim.saveable:
                yield cover
            links = [
                b
                for b in sorted(cover)
                if len(readers[b]) == 1
                and ops[readers[b][0]].in_forward
                and ops[readers[b][0]].is_cheap
            ]
            if not links:
                return
            following = ops[readers[links[0]][0]].writes
            cover = cover - {links[0]} | {b for b in following if readers[b]}

    def segmentations(self) -> Iterator[Buffers]:
        """Yield the cheapest cuts for ever shorter segments."""
        sim = self._sim
        # After each forward op: the bytes so far that gradient ops read, and the
        # buffers that later forward ops still need, with their prices.
        points: list[tuple[int, int, dict[int, float]]] = []
        crossing: dict[int, float] = {}
        last_use: dict[int, int] = {}
        weight = 0
        for i in sorted(i for i in self._order if sim.ops[i].in_forward):
            for b in sim.ops[i].writes:
                uses = [r for r in self.readers[b] if sim.ops[r].in_forward]
                if len(uses) < len(self.readers[b]):
                    weight += sim.sizes[b]
                if uses and b in sim.saveable:
                    last_use[b] = max(uses)
                    crossing[b] = sim.sizes[b]
            crossing = {b: price for b, price in crossing.items() if last_use[b] > i}
            points.append((i, weight, crossing.copy()))
        limit = float(weight)
        smallest = max((b[1] - a[1] for a, b in itertools.pairwise(points)), default=0)
        while limit > max(smallest / 2, weight / _MAX_SEGMENTS, 1):
            limit /= _SEGMENT_SHRINK
            yield self._cheapest_cuts(points, limit)

    def _cheapest_cuts(
        self, points: list[tuple[int, int, dict[int, float]]], limit: float
    ) -> Buffers:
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
        saved: set[int] = set()
        k = len(best) - 1
        while k > 0:
            saved.update(best[k][2])
            k = best[k][3]
        return frozenset(saved)

    def items(self, result: SimulationResult) -> list[_Item]:
        """Return the ops that could be spared, in the order that they are rerun."""
        items = []
        for position, i in enumerate(result.backward):
            if covers := self._covers.get(i):
                missing = [cover - result.candidate.saved for cover in reversed(covers)]
                buffers = min(missing, key=self._size)
                seconds = self._sim.ops[i].seconds
                items.append(_Item(position, buffers, self._size(buffers), seconds))
        return items

    def fill(self, result: SimulationResult, items: list[_Item], level: int) -> Buffers:
        """Add to a plan what saves the most time with memory staying under level."""
        highest = [0, *itertools.accumulate(result.backward.values(), max)]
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
        return result.candidate.saved.union(*(item.buffers for item in chosen))

    def pack(self, items: list[_Item], capacity: int) -> Buffers:
        """Choose by total size alone, as activation_memory_budget does."""
        return frozenset().union(*(item.buffers for item in _pack(items, capacity)))

    def neighbors(self, result: SimulationResult) -> Iterator[Buffers]:
        """Yield small changes to a plan, the most promising first."""
        sim, saved = self._sim, result.candidate.saved
        if not result.backward:
            return
        order = list(result.backward)
        top = list(result.backward.values()).index(result.peaks[1])
        read_by_then = {b for i in order[: top + 1] for b in sim.ops[i].reads}
        read_later = {b for i in order[top:] for b in sim.ops[i].reads}
        idle = sorted(saved - read_by_then - sim.required, key=lambda b: -sim.sizes[b])
        cheap = [b for b in idle if self._is_cheap(b, saved)]
        if cheap:
            kept = set(saved)
            for b in cheap:
                if self._is_cheap(b, kept):
                    kept.remove(b)
            yield frozenset(kept)
        yield from (saved - {b} for b in cheap)
        replayed = [
            b
            for i in order[: top + 1]
            for b in sim.ops[i].writes
            if b in read_later and b in sim.saveable and b not in saved
        ]
        yield from (saved | {b} for b in sorted(replayed, key=lambda b: -sim.sizes[b]))
        yield from (saved - {b} for b in idle)
        items = self.items(result)
        yield from (saved | item.buffers for item in items)
        for item in sorted(items, key=lambda item: -item.seconds / max(item.size, 1)):
            yield from (
                saved - {b} | item.buffers
                for b in idle
                if sim.sizes[b] >= item.size / 2
            )

    def _is_cheap(self, buffer: int, saved: Container[int]) -> bool:
        """Whether it follows from the rest of saved without an expensive op."""
        stack, seen = [buffer], {buffer}
        while stack:
            op = self._writer[stack.pop()]
            if not op.is_cheap:
                return False
            missing = [b for b in op.reads if b not in saved and b not in seen]
            seen.update(missing)
            stack += missing
        return True


def _pack(items: list[_Item], capacity: int) -> list[_Item]:
    sizes, costs = [item.size for item in items], [item.seconds for item in items]
    _, chosen, _ = solve_knapsack(sizes, costs, capacity, cap=_KNAPSACK_CAP)
    return [items[k] for k in chosen]
