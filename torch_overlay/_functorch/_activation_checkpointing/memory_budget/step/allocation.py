"""Chooses a plan for each graph, so that every moment of a step is within a limit.

This is a multiple-choice knapsack with a constraint for each moment. It is solved
greedily, by the time that a plan saves for each byte that it holds. A graph keeps its
first plan for some calls and may get one other for the rest, so that equal blocks can
use up the budget between them with a single compile. A plan that holds more goes to the
last calls, whose backward passes come first. One that only peaks higher may go to the
first calls instead, whose backward passes come when the others have freed their memory.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Hashable
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from ..peak.menu import Offer


# A graph, and the number of its other calls that are alive when this one starts.
Slot = tuple[Hashable, int]
# The backend's check may find a pass this much higher than its simulation. A plan for
# the first calls gains nothing unless it passes, so it is given the room.
_SIMULATION_ERROR = 1.4


class Moment(NamedTuple):
    alive: tuple[Slot, ...]
    # None in eager code.
    running: Slot | None = None
    is_backward: bool = False


class Demand(NamedTuple):
    start: Offer
    others: list[Offer]
    # By depth, how often it is called in a step.
    calls: list[int]
    may_mix: bool = True


class Choice(NamedTuple):
    """Calls at these depths take offer, and the others the graph's first plan."""

    offer: Offer
    depths: range


class Room(NamedTuple):
    forward: int
    backward: int
    held: int


class Allocation:
    """bases are the bytes at each moment that no plan accounts for."""

    def __init__(
        self, bases: Mapping[Moment, int], demands: Mapping[Hashable, Demand]
    ) -> None:
        self.moments, self.usage = list(bases), list(bases.values())
        self._demands = demands
        # By graph and moment: the depths of its calls that are alive.
        self._alive: dict[Hashable, dict[int, list[int]]] = {g: {} for g in demands}
        for k, moment in enumerate(self.moments):
            for graph, depth in sorted(moment.alive, key=lambda slot: slot[1]):
                self._alive.get(graph, {}).setdefault(k, []).append(depth)
            if moment.running:
                self._alive.get(moment.running[0], {}).setdefault(k, [])
        self.choices: dict[Hashable, Choice] = {}
        self.shares: dict[Hashable, dict[int, int]] = {g: {} for g in demands}
        for graph, demand in demands.items():
            self.take(graph, Choice(demand.start, range(0)))

    @property
    def peak(self) -> int:
        return max(self.usage, default=0)

    def take(self, graph: Hashable, choice: Choice) -> None:
        share = self._share(graph, choice)
        for k, size in share.items():
            self.usage[k] += size - self.shares[graph].get(k, 0)
        self.choices[graph], self.shares[graph] = choice, share

    def cost(self, graph: Hashable, choice: Choice | None = None) -> float:
        (offer, depths), demand = choice or self.choices[graph], self._demands[graph]
        taking = sum(demand.calls[depths.start : depths.stop])
        return (sum(demand.calls) - taking) * demand.start.cost + taking * offer.cost

    def lower(self, limit: int) -> None:
        """Where the first plans are over limit, take any that lowers the peak."""
        for graph, demand in self._demands.items():
            for offer in demand.others if self.peak > limit else ():
                before, peak = self.choices[graph], self.peak
                self.take(graph, Choice(offer, range(len(demand.calls))))
                if self.peak >= peak:
                    self.take(graph, before)

    def fill(self, limit: int) -> None:
        bids = [
            (-_worth(offer, demand), k, graph, offer)
            for k, (graph, demand) in enumerate(self._demands.items())
            for offer in demand.others
        ]
        for _, _, graph, offer in sorted(bids, key=lambda bid: bid[:2]):
            for choice in self._widest(graph, offer, limit):
                if self.cost(graph, choice) < self.cost(graph):
                    self.take(graph, choice)

    def _widest(self, graph: Hashable, offer: Offer, limit: int) -> Iterator[Choice]:
        """Yield the most of the last calls that can take offer, and of the first."""
        demand = self._demands[graph]
        count = len(demand.calls)
        options = [[Choice(offer, range(k, count)) for k in range(count)]]
        if not demand.may_mix:
            del options[0][1:]
        elif offer.held <= demand.start.held:
            roomy = offer._replace(
                forward=int(_SIMULATION_ERROR * offer.forward),
                backward=int(_SIMULATION_ERROR * offer.backward),
            )
            options.append([Choice(roomy, range(k)) for k in range(count - 1, 0, -1)])
        for choices in options:
            k = bisect_left(choices, True, key=lambda c: self._fits(graph, c, limit))
            yield from choices[k : k + 1]

    def rooms(self, limit: int) -> dict[Hashable, Room]:
        """Return what each new plan may take: its offer, and a part of what is left.

        Passes run one at a time, so each may have all that the bytes held leave.
        """
        counts = {
            graph: {
                k: _count_within(alive, depths)
                for k, alive in self._alive[graph].items()
            }
            for graph, (_, depths) in self.choices.items()
            if depths
        }
        calls = [0] * len(self.usage)
        for k, count in (pair for each in counts.values() for pair in each.items()):
            calls[k] += count
        left, extra = [max(limit - usage, 0) for usage in self.usage], {}
        for graph, each in counts.items():
            parts = [left[k] // (2 * calls[k]) for k in each if each[k]]
            extra[graph] = min(parts, default=0)
        for graph, each in counts.items():
            for k, count in each.items():
                left[k] -= count * extra[graph]
        rooms = {}
        for graph in counts:
            (offer, depths), spare = self.choices[graph], [limit, limit]
            for k in counts[graph]:
                _, running, is_backward = self.moments[k]
                if running and running[0] is graph and running[1] in depths:
                    spare[is_backward] = min(spare[is_backward], left[k])
            rooms[graph] = Room(
                offer.forward + spare[0],
                offer.backward + spare[1],
                offer.held + extra[graph],
            )
        return rooms

    def _fits(self, graph: Hashable, choice: Choice, limit: int) -> bool:
        """A moment that is over already may stay so."""
        now = self.shares[graph]
        return all(
            size <= now[k] or self.usage[k] + size - now[k] <= limit
            for k, size in self._share(graph, choice).items()
        )

    def _share(self, graph: Hashable, choice: Choice) -> dict[int, int]:
        start, share = self._demands[graph].start, {}
        for k, depths in self._alive[graph].items():
            inner = _count_within(depths, choice.depths)
            share[k] = (len(depths) - inner) * start.held + inner * choice.offer.held
            _, running, is_backward = self.moments[k]
            if running and running[0] is graph:
                offer = choice.offer if running[1] in choice.depths else start
                share[k] += offer.backward if is_backward else offer.forward
        return share


def _count_within(alive: list[int], depths: range) -> int:
    return bisect_left(alive, depths.stop) - bisect_left(alive, depths.start)


def _worth(offer: Offer, demand: Demand) -> float:
    """Return the highest price of a byte at which offer beats all that hold less."""
    return min(
        (
            (other.cost - offer.cost) / (offer.held - other.held)
            for other in (demand.start, *demand.others)
            if other.held < offer.held
        ),
        default=math.inf,
    )
