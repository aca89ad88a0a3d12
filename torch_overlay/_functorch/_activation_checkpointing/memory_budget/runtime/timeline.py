"""Turns what was measured in some steps into figures that hold under any plan.

For each phase of a step, that is the memory measured less what the plans then in use
account for: parameters, optimizer state, and whatever eager code holds.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, TYPE_CHECKING

from ..graph.joint import OutputUse
from ..tape.schedule import NOTHING_HELD, Sample
from .allocation import Phase


if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..device.base import Reading
    from .graph import CompiledGraph, CompiledPlan, Values
    from .snapshot import MemorySnapshot
    from .tracker import GraphCall


class Ran(enum.Enum):
    """What was running during an interval."""

    EAGER = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    COMPILER = enum.auto()


class Interval(NamedTuple):
    """The time from one of the meter's marks to the next."""

    ran: Ran
    # The calls whose saved tensors were held meanwhile, and the one that ran.
    alive: tuple[GraphCall, ...]
    call: GraphCall | None
    # The bytes of the parameters' gradients at its end.
    gradients: int
    # What the tape held as it began.
    held: Sample = NOTHING_HELD


class _OtherBytes(NamedTuple):
    """What a phase takes that no plan accounts for."""

    # Beyond the optimizers' state.
    size: int
    # Beyond the level at which its batch began, if that must be allowed to vary.
    rise: int = 0
    # The part of size that is gradients.
    gradients: int = 0


@dataclass
class GraphHistory:
    """What has been measured of one graph's calls."""

    # By depth, its calls in the last step that had any, and the most that were alive.
    calls: Counter[int] = field(default_factory=Counter)
    deepest: int = 0
    # The sizes of its largest call, their varying bytes, and the most of those that
    # the present plans have room for.
    values: Values = ()
    largest: float = 0
    reach: float = 0
    # What a call leaves allocated beyond what its plan saves.
    outputs: int = 0
    # What a plan was seen to take: by plan, sizes, and whether in the backward pass.
    taken: dict[tuple[CompiledPlan, Values, bool], int] = field(default_factory=dict)


class Timeline:
    """The highest figures of all typical steps so far."""

    def __init__(self) -> None:
        self._phases: dict[Phase, _OtherBytes] = {}
        self.graphs: dict[CompiledGraph, GraphHistory] = defaultdict(GraphHistory)
        # The graphs that the last step called.
        self.latest: set[CompiledGraph] = set()
        # The highest level at which a batch began, or could next, without the
        # optimizers' state.
        self._floor = 0
        self._accumulates = False
        # The most in use while no call was alive, and the gradients among that.
        self.idle = self.idle_gradients = 0

    def covers(self, graph: CompiledGraph) -> bool:
        """Whether the coming call is neither deeper nor larger than is planned for."""
        if (
            history := self.graphs.get(graph)
        ) is None or graph.depth >= history.deepest:
            return False
        return graph.varying_bytes(graph.values) <= max(history.largest, history.reach)

    def add_step(
        self,
        intervals: list[Interval],
        readings: Iterable[Reading],
        snapshot: MemorySnapshot,
        has_trials: bool = False,
    ) -> None:
        """Learn from a measured step, and from the snapshot taken at its end.

        If kernels were timed in it, it shows nothing of what compiled code takes.
        """
        state = snapshot.optimizer_state
        calls: dict[CompiledGraph, Counter[int]] = defaultdict(Counter)
        start = floor = 0
        is_new_batch = True
        for (ran, alive, call, gradients, _), reading in zip(intervals, readings):
            # An output that is saved may be saved by the next call too.
            saved = sum(
                c.compiled.simulated(c.values, OutputUse()).saved_bytes for c in alive
            )
            if has_trials and (ran is not Ran.EAGER or not alive):
                reading = reading._replace(high=reading.level)
            other, level, start = reading.high - saved, start, reading.level
            if call is not None and ran is Ran.FORWARD:
                if is_new_batch:
                    floor, is_new_batch = level - saved, False
                    self._floor = max(self._floor, floor - state)
                    fixed = snapshot.parameters + snapshot.gradients
                    self._accumulates |= floor - state >= fixed
                calls[call.graph][call.depth] += 1
                self._note_call(call, reading.level - level)
            if call is not None and call.compiled.table is not None:
                entry = level - (_counted_by_plan(call) if ran is Ran.BACKWARD else 0)
                other, taken = entry - saved, self.graphs[call.graph].taken
                key = call.compiled, call.values, ran is Ran.BACKWARD
                if not has_trials:
                    taken[key] = max(taken.get(key, 0), reading.high - entry)
            if ran is Ran.EAGER and not alive:
                if reading.high > self.idle:
                    self.idle, self.idle_gradients = reading.high, gradients
            elif ran is not Ran.COMPILER:
                slots = tuple((c.graph, c.depth) for c in alive)
                running = (call.graph, call.depth) if call else None
                phase = Phase(slots, running, ran is Ran.BACKWARD)
                rise = 0 if is_new_batch else other - floor
                new = _OtherBytes(other - state, rise, gradients)
                old = self._phases.get(phase, new)
                self._phases[phase] = max(new, old)._replace(rise=max(rise, old.rise))
            is_new_batch |= ran is Ran.BACKWARD
        self._floor = max(self._floor, start - state - snapshot.live_gradients)
        for graph, by_depth in calls.items():
            self.graphs[graph].calls = by_depth
        self.latest = set(calls) or self.latest

    def other_bytes(self, snapshot: MemorySnapshot) -> dict[Phase, int]:
        """Return what each phase takes that no plan accounts for.

        Where sizes vary, the largest batch may come when the most is already held:
        accumulated gradients or, in the forward pass, the last batch's outputs.
        """
        varies = any(history.values for history in self.graphs.values())
        result = {}
        for phase, (size, rise, _) in self._phases.items():
            lift = max(self._floor + rise - size, 0) if varies and rise else 0
            if phase.is_backward:
                lift = min(lift, snapshot.gradients * self._accumulates)
            result[phase] = snapshot.optimizer_state + size + lift
        return result

    def gradients_in(self, phase: Phase) -> int:
        return self._phases[phase].gradients

    def _note_call(self, call: GraphCall, left: int) -> None:
        graph, history = call.graph, self.graphs[call.graph]
        history.deepest = max(history.deepest, call.depth + 1)
        if (size := graph.varying_bytes(call.values)) >= history.largest:
            history.largest, history.values = size, call.values
            saved = call.compiled.simulated(call.values, graph.use).saved_bytes
            history.outputs = left - saved


def _counted_by_plan(call: GraphCall) -> int:
    """Return what a call's plan counts of all that is there as its backward begins."""
    compiled, use, table = call.compiled, call.graph.use, call.graph.table
    incoming = 0 if table and table.has_optional_gradients else call.incoming
    saved = compiled.simulated(call.values, use).saved_bytes
    return saved + compiled.kept_outputs(call.values, use) + incoming
