"""Turns what a meter read during some steps into moments that hold under any plan.

A moment's base is what was measured, less what the plans then in use account for.
"""

from __future__ import annotations

import enum
from collections import Counter
from typing import NamedTuple, TYPE_CHECKING

from .allocation import Moment


if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..options import Allowance
    from .census import Census
    from .graphs import Call, Graph, Values
    from .meters import Reading


class Ran(enum.Enum):
    """What has been running since the event before."""

    EAGER = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    COMPILER = enum.auto()


class Event(NamedTuple):
    ran: Ran
    # The calls whose saved tensors were held meanwhile, and the one that ran.
    alive: tuple[Call, ...]
    call: Call | None = None


class _Base(NamedTuple):
    # Beyond the optimizers' state.
    size: int
    # Beyond the level at which its batch began, if that must be allowed to vary.
    rise: int = 0


class Timeline:
    def __init__(self) -> None:
        self._bases: dict[Moment, _Base] = {}
        # The highest level at which a batch began, or could next, without that state.
        self._floor = 0
        self.accumulates = False
        # The most that was seen in use, and the same while no call was alive.
        self.peak = self.idle = 0
        # By graph: its largest call, its calls in a step by depth, and what one leaves
        # behind beyond what its plan holds.
        self.values: dict[Graph, Values] = {}
        self.calls: dict[Graph, Counter[int]] = {}
        self.left: dict[Graph, int] = {}
        # What a plan itself was seen to take in each pass, at those values.
        self.taken: dict[tuple[Graph, Allowance | None, Values, bool], int] = {}

    def add_step(
        self,
        events: list[Event],
        readings: Iterable[Reading],
        census: Census,
        has_trials: bool = False,
    ) -> None:
        """census is from the end of the step.

        If kernels were timed in it, it shows nothing of what compiled code takes.
        """
        state, calls = census.optimizer_state, dict["Graph", Counter[int]]()
        start = floor = 0
        backwards = 1
        for (ran, alive, call), reading in zip(events, readings):
            others = sum(c.graph.held_alone(c.allowance, c.values) for c in alive)
            if has_trials and (ran is not Ran.EAGER or not alive):
                reading = reading._replace(high=reading.level)
            self.peak = max(self.peak, reading.high)
            base, level, start = reading.high - others, start, reading.level
            if call is not None and ran is Ran.FORWARD:
                if backwards:
                    floor, backwards = level - others, 0
                    self._floor = max(self._floor, floor - state)
                    self.accumulates |= (
                        floor - state >= census.parameters + census.gradients
                    )
                calls.setdefault(call.graph, Counter())[call.depth] += 1
                self._note_call(call, reading.level - level)
            if call is not None and call.allowance in call.graph.menus:
                entry = level - (self._own(call) if ran is Ran.BACKWARD else 0)
                base = entry - others
                key = call.graph, call.allowance, call.values, ran is Ran.BACKWARD
                if not has_trials:
                    self.taken[key] = max(self.taken.get(key, 0), reading.high - entry)
            if ran is Ran.EAGER and not alive:
                self.idle = max(self.idle, reading.high)
            elif ran is not Ran.COMPILER:
                slots = tuple((c.graph, c.depth) for c in alive)
                running = (call.graph, call.depth) if call else None
                moment = Moment(slots, running, ran is Ran.BACKWARD)
                new = _Base(base - state, 0 if backwards else base - floor)
                self._bases[moment] = _Base(
                    *map(max, new, self._bases.get(moment, new))
                )
            backwards += ran is Ran.BACKWARD
        self._floor = max(self._floor, start - state - census.live_gradients)
        self.calls |= calls

    def moments(self, census: Census) -> dict[Moment, int]:
        """Return each with its base.

        Where sizes vary, the largest batch may come when the most is already held:
        accumulated gradients or, in the forward pass, the last batch's outputs.
        """
        varies = any(self.values.values())
        bases = {}
        for moment, (size, rise) in self._bases.items():
            lift = max(self._floor + rise - size, 0) if varies and rise else 0
            if moment.is_backward:
                lift = min(lift, census.gradients * self.accumulates)
            bases[moment] = census.optimizer_state + size + lift
        return bases

    def _note_call(self, call: Call, left: int) -> None:
        graph = call.graph
        graph.deepest = max(graph.deepest, call.depth + 1)
        if graph.bulk(call.values) >= graph.largest:
            graph.largest = graph.bulk(call.values)
            self.values[graph] = call.values
            self.left[graph] = left - graph.offer(call.allowance, call.values).held

    def _own(self, call: Call) -> int:
        """Return what its plan counts of all that is there as its backward begins."""
        graph = call.graph
        incoming = 0 if graph.menu and graph.menu.spares_gradients else call.incoming
        held = graph.offer(call.allowance, call.values).held
        return held + graph.kept_outputs(call.values) + incoming
