"""Keeps the closed stretches of a tape within their allowance."""

from __future__ import annotations

import bisect
import itertools
import math
import sys
import weakref
from collections import Counter
from typing import NamedTuple, TYPE_CHECKING

from .schedule import (
    choose_drops,
    choose_first_part,
    choose_joins,
    Extent,
    Item,
    LOWEST,
    Part,
)
from .values import UNRECORDED


if TYPE_CHECKING:
    from ..device.base import Device
    from .activations import Activation
    from .stretch import Stretch


# Far more than any device has, so that before a step is measured no replay fits.
_UNKNOWN = 2**60
# Stretches are not joined for a value that passes over more boundaries than this.
_MOST_JOINED = 8


class _Candidate(NamedTuple):
    density: float
    position: int
    order: int
    item: Item
    activations: list[weakref.ref[Activation]]


class Holdings:
    """Decides which activations the closed stretches keep, and drops the others.

    It holds only weak references, so a graph that the script lets go of is freed at
    once.
    """

    def __init__(self, device: Device) -> None:
        self._device, self.allowance = device, LOWEST
        # The position at which the present batch began.
        self.origin = 0
        self._stretches: list[weakref.ref[Stretch]] = []
        # The activations that the script can still reach, and those that it cannot.
        self._in_use: list[weakref.ref[Activation]] = []
        self._candidates: list[_Candidate] = []
        self._order = itertools.count()
        # What the stretches that are still open may yet hold beyond what the script
        # does, and what they hold of that kind.
        self._slack, self._is_recording = 0.0, False
        self._waiting: list[weakref.ref[Activation]] = []
        # If what is held can go to the host, a replay must fit once it has. This is the
        # room for one until a step has been measured.
        self.largest_join: float | None = None
        self.may_join = True
        # Before this position, to drop all that could be dropped was not enough.
        self._exhausted_at = 0
        # Of the whole run.
        self.dropped_bytes = 0

    @property
    def stretches(self) -> list[Stretch]:
        found = [ref() for ref in self._stretches]
        return [x for x in found if x is not None and x.activation_refs]

    @property
    def held_bytes(self) -> int:
        return sum([x.held_bytes for x in self.stretches])

    def begin_batch(self, position: int) -> None:
        self.origin, stretches = position, self.stretches
        self._stretches = [*map(weakref.ref, stretches)]
        self._candidates = [x for x in self._candidates if _alive(x.activations)]
        for stretch in stretches:
            stretch.count()

    def add(self, stretch: Stretch) -> None:
        if stretch.activation_refs:
            stretch.release_costly_sources()
            stretch.estimate(self._device)
            stretch.divide()
            stretch.count()
            self._stretches.append(weakref.ref(stretch))
            self._in_use += stretch.activation_refs

    def stretch_of(self, position: int) -> Stretch | None:
        for ref in reversed(self._stretches):
            if (x := ref()) is not None and x.activation_refs and x.start <= position:
                return x if position < x.end else None
        return None

    def adopt(self, activation: Activation) -> None:
        """Take on a result of a closed stretch, which a later op has saved."""
        self._in_use.append(weakref.ref(activation))
        activation.stretch.count()

    def fit(self, position: int, spared: Stretch | None, is_recording: bool) -> float:
        """Make room for the forward pass at position, and return the bytes still over.

        spared is about to be differentiated, so to drop any of it would gain nothing.
        """
        room = self.allowance.passing_at(position - self.origin, -math.inf)
        waiting = [x for x in _alive(self._waiting) if x.stretch.end > position]
        self._waiting = [*map(weakref.ref, waiting)]
        size = sum([x.value.size for x in waiting])
        self._is_recording = is_recording
        if is_recording:
            # The next stretch will be about as large as the last. With room for it, the
            # solver can choose among its activations too.
            coming = max([size, *(x.full_bytes for x in self.stretches[-1:])])
            if (excess := self.held_bytes + coming - room) > 0:
                self._find_candidates(spared)
                self._drop(excess, position)
        excess = self._fit(position, room - size, spared, is_forward=True)
        if is_recording and self.allowance is not LOWEST:
            # To hold what the backward pass has no room for would only fragment memory.
            self._find_candidates(spared)
            later = self.allowance.room_at(position - self.origin)
            later += sum(self._passing_bytes(spared).values())
            excess = max(excess, self._fit(position, later, spared, is_forward=False))
        self._slack = room - size - self.held_bytes
        return excess

    def fit_for_backward(self, spared: Stretch | None) -> float:
        """Make room for every part of the backward pass, and return what is still over.

        Each part runs on top of all that is held for the ops before it.
        """
        self._is_recording = False
        if self.allowance is LOWEST:
            return math.inf
        held, most = 0.0, -math.inf
        for stretch in self.stretches[:-1]:
            end, held = stretch.end, held + stretch.held_bytes
            room = self.allowance.room_at(end - self.origin)
            if held > room:
                held = room + self._fit(end, room, spared, is_forward=False)
            most = max(most, held - room)
        return most

    def _fit(
        self, end: int, room: float, spared: Stretch | None, is_forward: bool
    ) -> float:
        """Hold no more than room for the ops before end."""
        if self._exhausted_at > self.origin:
            self._find_candidates(spared)
        while True:
            stretches = [x for x in self.stretches if x.start < end or is_forward]
            if (excess := sum([x.held_bytes for x in stretches]) - room) <= 0:
                return excess
            self._find_candidates(spared)
            if not self._drop(excess, end):
                self._exhausted_at = max(self._exhausted_at, end)
                if not (
                    self.may_join and self._join(stretches, excess, spared, is_forward)
                ):
                    return excess

    def release(self, x: Activation) -> None:
        """Drop an open stretch's activation, unless there is room to choose later."""
        size = x.value.size
        if x.value in x.stretch.seconds:
            return
        if size > self._slack and size >= x.stretch.doubtful_bytes and may_drop(x):
            x.drop()
            self.dropped_bytes += size
        else:
            self._slack -= size
            self._waiting.append(weakref.ref(x))

    def drop_waiting(self) -> None:
        """Drop what the open stretches hold for the solver to choose from."""
        for x in filter(may_drop, _alive(self._waiting)):
            x.drop()
            self.dropped_bytes += x.value.size
        self._waiting = []

    def drop_closed(self) -> bool:
        """Drop all that the closed stretches can, and return whether there was any."""
        before = self.dropped_bytes
        self._find_candidates(None)
        self._drop(math.inf, sys.maxsize)
        return self.dropped_bytes > before

    def first_part(self, stretch: Stretch, last: int) -> int:
        """Return the earliest part to replay, when the backward pass comes to last."""
        if not last:
            return 0
        dropped, sources = Counter[int](), Counter[int]()
        for x in stretch.dropped_in(0, last):
            dropped[min(stretch.part_at(x.last_use), last)] += x.value.size
        for value, read in stretch.joined.items():
            sources[stretch.part_at(read + 1)] += value.size
        stretch.count()
        held = sum([x.held_bytes for x in self.stretches if x.start <= stretch.start])
        held -= sum([value.size for value in stretch.remade])
        ends = [end - 1 - self.origin for end in [*stretch.joints, stretch.end]]
        rooms = [self.allowance.spare_at(end, 0) - held for end in ends[: last + 1]]
        return choose_first_part(
            [Part(dropped[k], sources[k], room) for k, room in enumerate(rooms)]
        )

    def _find_candidates(self, spared: Stretch | None) -> None:
        in_use, by_op = [], dict[int, list["Activation"]]()
        for ref in self._in_use:
            if (x := ref()) is None or x.is_dropped or x.value not in x.stretch.seconds:
                continue
            if x.stretch is spared or not may_drop(x):
                in_use += [ref] * x.value.is_current
            elif x.value.position < self._exhausted_at:
                self._drop_one(x)
            else:
                by_op.setdefault(x.value.position, []).append(x)
        self._in_use = in_use
        # An op that runs again makes all of its results, so they go together.
        for position, group in by_op.items():
            seconds = group[0].stretch.seconds[group[0].value]
            if size := sum([x.value.size for x in group]):
                item, refs = Item(seconds, size), [*map(weakref.ref, group)]
                new = _Candidate(item.density, position, next(self._order), item, refs)
                bisect.insort(self._candidates, new)

    def _drop(self, excess: float, end: int) -> bool:
        early = [k for k, x in enumerate(self._candidates) if x.position < end]
        places = choose_drops([self._candidates[k].item for k in early], excess)
        for place in reversed(places):
            for x in _alive(self._candidates.pop(early[place]).activations):
                if may_drop(x):
                    self._drop_one(x)
        return bool(places)

    def _drop_one(self, x: Activation) -> None:
        x.drop()
        x.stretch.held_bytes -= x.value.size
        self.dropped_bytes += x.value.size

    def _passing_bytes(self, spared: Stretch | None) -> Counter[int]:
        """Return the bytes that only the script still needs, by their stretch's id."""
        found = Counter[int]()
        for x in _alive(self._in_use):
            is_read_later = x.value.snapshot() or x.last_use > x.stretch.end
            if x.tensors and x.stretch is not spared and not is_read_later:
                found[id(x.stretch)] += x.value.size
        return found

    def _join(
        self,
        stretches: list[Stretch],
        excess: float,
        spared: Stretch | None,
        is_forward: bool,
    ) -> bool:
        extents, gradients = [], 0
        in_use = self._passing_bytes(spared) if self._is_recording else Counter()
        for x, boundary in zip(stretches, _boundaries(stretches)):
            gradients += x.gradient_bytes
            spare = self.allowance.spare_at(
                x.end - 1 - self.origin, gradients - _UNKNOWN
            )
            boundary = None if x is spared else boundary
            held, least = x.held_bytes - in_use[id(x)], x.least_bytes
            joined = sum([value.size for value in x.joined])
            extents.append(Extent(held, x.full_bytes, least, joined, spare, boundary))
        over = self.held_bytes + _UNKNOWN if excess == math.inf else excess
        if self.largest_join is not None:
            for k, (first, second) in enumerate(itertools.pairwise(extents), 1):
                most = self.largest_join if self.allowance is LOWEST else second.spare
                if first.least_with(second) > most:
                    extents[k] = second._replace(boundary=None)
        places = choose_joins(extents, excess, over * is_forward)
        for place in places:
            size = extents[place - 1].least_with(extents[place])
            stretches[place - 1].join(stretches[place], size)
            stretches[place - 1].count()
        return bool(places)


def may_drop(x: Activation) -> bool:
    """Whether a replay would give the same bytes, and to drop them would free them."""
    value, stretch = x.value, x.stretch
    return (
        value.position != UNRECORDED
        and value.snapshot() is None
        and value.mark() is None
        and x.last_use <= stretch.end
        and value.position >= stretch.start
        and bool(stretch.ops)
        and x.is_intact
        and x.is_sole_holder()
    )


def _boundaries(stretches: list[Stretch]) -> list[Item | None]:
    """Return what it gains and costs to join each stretch to the one before it.

    A value that passes over several boundaries is freed once all of them are gone, so
    each has a share of it.
    """
    starts = [x.start for x in stretches]
    sizes, seconds = [0] * len(starts), [0.0] * len(starts)
    for last, reader in enumerate(stretches):
        for value in reader.handed_on:
            first = bisect.bisect_right(starts, value.position) - 1
            snapshot = value.snapshot()
            if not snapshot or snapshot.last_read >= reader.end:
                continue
            if first >= 0 and 0 < last - first <= _MOST_JOINED:
                for k in range(first + 1, last + 1):
                    sizes[k] += value.size // (last - first)
                    seconds[k] += stretches[first].seconds.get(value, 0) / (
                        last - first
                    )
    return [
        Item(seconds[k], sizes[k])
        if sizes[k] and _may_join(stretches[k - 1], x)
        else None
        for k, x in enumerate(stretches)
    ]


def _may_join(earlier: Stretch, later: Stretch) -> bool:
    is_next = earlier.end == later.start and not later.starts_a_unit
    return is_next and bool(earlier.ops and later.ops)


def _alive(refs: list[weakref.ref[Activation]]) -> list[Activation]:
    return [x for ref in refs if (x := ref()) is not None]
