"""Decides what a tape holds. All of it is a pure function of sizes and estimated times.

A position counts the ops that have been recorded since a batch began. It does not
depend on the plan, and hardly on the batch's size, so one step's measurements hold for
the next.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from typing import NamedTuple, TYPE_CHECKING

from ...solver.fast import solve_knapsack


if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence


# The knapsack is solved for so many items on each side of the one at which a greedy
# choice would stop, with sizes rounded to this part of their total.
_CORE, _RESOLUTION = 6, 256
# A stretch, or a part of one, saves at least this many times what its cut costs.
SAVED_PER_CUT = 4
# Smaller parts would save little memory, and each takes a replay of its own.
_MOST_PARTS = 8
# From one step to the next, a position may shift by one in so many.
_DRIFT = 50


class Item(NamedTuple):
    """The saved results of one op. To keep size bytes saves so many seconds."""

    seconds: float
    size: int

    @property
    def density(self) -> float:
        return self.seconds / self.size


def choose_drops(items: Sequence[Item], excess: float) -> list[int]:
    """Return the places of the items to drop, to free excess bytes in the least time.

    items are in order of density. Far from the greedy choice's last item the best
    choice agrees with it, so only those near it go to the solver.
    """
    totals = [*itertools.accumulate(x.size for x in items)]
    if not items or excess >= totals[-1]:
        return [*range(len(items))]
    last = bisect.bisect_left(totals, excess)
    first = max(last - _CORE, 0)
    core = tuple(items[first : last + 1 + _CORE])
    keep = totals[first + len(core) - 1] - excess
    unit = -(-sum(x.size for x in core) // _RESOLUTION)
    dropped = _solve(core, unit, int(keep // unit))
    return [*range(first), *(first + k for k in dropped)]


@functools.lru_cache(maxsize=1024)
def _solve(core: tuple[Item, ...], unit: int, capacity: int) -> list[int]:
    sizes = [-(-x.size // unit) for x in core]
    _, _, dropped = solve_knapsack(sizes, [x.seconds for x in core], capacity, scale=1)
    return sorted(dropped)


class Extent(NamedTuple):
    """The bytes of one stretch, for deciding whether to join it to the one before."""

    held: int
    # Once it has been replayed whole, and the most if it is replayed part by part.
    full: int
    least: float
    # The values that pass between its parts.
    joined: int
    # What the rest of the step leaves of the budget while it is differentiated.
    spare: float
    # The sources that the stretch before it makes, or None if the two must stay apart.
    boundary: Item | None

    def least_with(self, later: Extent) -> float:
        return max(self.least, self.held + self.joined + later.least)


def choose_joins(
    stretches: Sequence[Extent], excess: float, forward_excess: float
) -> list[int]:
    """Return the places of the stretches to join to the ones before them.

    A join frees the sources between two stretches. That is nearly free if there is room
    to replay both at once, and otherwise the earlier one is replayed twice. Either way
    the sources come back for the replay, so that must fit, or else be no further from
    fitting than another replay already is, or than the forward pass is.
    """
    before = [0, *itertools.accumulate(x.held for x in stretches)]
    overs = [held + x.least - x.spare for held, x in zip(before, stretches)]
    allowed, candidates = max([0, forward_excess, *overs]), []
    for k, (first, second) in enumerate(itertools.pairwise(stretches), 1):
        room = second.spare - before[k - 1]
        if second.boundary is not None and first.least_with(second) - room <= allowed:
            # It may fit whole, or a part at a time, or not at all.
            cost = (first.full + second.full > room) + (first.least_with(second) > room)
            density, size = second.boundary.density, second.boundary.size
            candidates.append((cost, density, k, size))
    candidates.sort()
    chosen: set[int] = set()
    for cost, _, k, size in candidates:
        if excess > 0 and cost == candidates[0][0] and not {k - 1, k + 1} & chosen:
            chosen.add(k)
            excess -= size
    return sorted(chosen)


def choose_joints(widths: Sequence[int], saved: Sequence[int]) -> list[int]:
    """Return the places at which a stretch may be divided, to replay a part at a time.

    For each place, widths has the bytes that cross it and saved those saved before it.
    """
    joints, least = [0, len(saved) - 1], saved[-1] // _MOST_PARTS
    for k in sorted(range(1, len(saved) - 1), key=widths.__getitem__):
        if 2 * SAVED_PER_CUT * widths[k] > saved[-1]:
            break
        after = bisect.bisect(joints, k)
        size = min(saved[k] - saved[joints[after - 1]], saved[joints[after]] - saved[k])
        if size > max(least, SAVED_PER_CUT * widths[k]):
            joints.insert(after, k)
    return joints[1:-1]


class Part(NamedTuple):
    """The bytes of one part of a stretch."""

    dropped: int
    # The values that it is the first to read of those from earlier parts.
    sources: int
    # What all of the joined stretch may add to memory while it is differentiated.
    room: float


def choose_first_part(parts: Sequence[Part]) -> int:
    """Return the earliest part that there is room to restore along with the last.

    Of the parts before that, only the sources are restored.
    """
    first = len(parts) - 1
    sources = sum(x.sources for x in parts[:first])
    slack = parts[first].room - sources - parts[first].dropped
    while first:
        earlier = parts[first - 1]
        slack = min(slack, earlier.room - sources) + earlier.sources - earlier.dropped
        if slack < 0:
            break
        first, sources = first - 1, sources - earlier.sources
    return first


class Sample(NamedTuple):
    """What a tape held as an interval of a step began."""

    # Of the first op whose activations the interval makes or uses.
    position: int
    # The bytes held for other ops, and what those would be with nothing dropped.
    held: int
    full: int
    # In the backward pass: the bytes of the interval's own activations.
    own: int | None = None


# Between one batch and the next.
NOTHING_HELD = Sample(-1, 0, 0)


class Allowance:
    """The bytes that a tape may hold at each position, for a step to stay in limit."""

    def __init__(self, limit: float, peaks: Iterable[tuple[Sample, int]]) -> None:
        """Work it out from each interval of a measured step, and its peak.

        With no intervals, a tape holds as little as it can.
        """
        rooms: dict[int, float] = {}
        passing: dict[int, float] = {}
        spares: dict[int, float] = {}
        for (position, held, _, own), peak in peaks:
            room = limit - (peak - held)
            if own is not None:
                rooms[position] = min(room, rooms.get(position, math.inf))
                spares[position] = min(room + own, spares.get(position, math.inf))
            elif position >= 0:
                passing[position] = min(room, passing.get(position, math.inf))
        self._rooms, self._spares = _ByPosition(rooms), _ByPosition(spares)
        self._passing = _ByPosition(passing)

    def room_at(self, position: int) -> float:
        """Return what may be held for the ops before position, at its backward pass."""
        return self._rooms.at(position, math.inf)

    def passing_at(self, position: int, otherwise: float) -> float:
        """Return what may be held while the forward pass is at position."""
        return self._passing.at(position, otherwise)

    def spare_at(self, position: int, otherwise: float) -> float:
        """Return what may be held while the op at position is differentiated."""
        return self._spares.at(position, otherwise)


class _ByPosition:
    """Maps a position to a size. Each size holds until the next position.

    A branch that depends on data shifts all later positions, so the least of the sizes
    around a position is taken for it.
    """

    def __init__(self, sizes: dict[int, float]) -> None:
        self._positions = sorted(sizes)
        found, reach = [sizes[k] for k in self._positions], 1 + len(sizes) // _DRIFT
        self._sizes = [
            min(found[max(k - reach, 0) : k + reach + 1]) for k in range(len(found))
        ]

    def at(self, position: int, otherwise: float) -> float:
        place = bisect.bisect_right(self._positions, position) - 1
        return self._sizes[max(place, 0)] if self._sizes else otherwise


LOWEST = Allowance(0, ())
