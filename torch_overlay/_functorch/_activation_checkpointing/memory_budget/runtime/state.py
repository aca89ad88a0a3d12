"""What the parts of a run's budget have in common: its limit, its meter, its stage."""

from __future__ import annotations

import enum
from typing import Any, TYPE_CHECKING

from ..context import is_in_backward
from ..strict import may_fail
from .limit import Limit
from .monitor import Monitor
from .offloading import Offloader
from .recorder import StepRecorder
from .steps import StepCounter
from .timeline import Timeline


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..device.base import Device
    from ..settings import Budget
    from .placement import Placement
    from .tracker import CallTracker


class Stage(enum.Enum):
    """A run passes through these in order, and starts again when something is new."""

    # Every unit runs under its lowest plan, until a typical step has been measured.
    OBSERVE = enum.auto()
    # The units have been given the room that was left, and a step is measured again.
    VERIFY = enum.auto()
    # The plans stay as they are, and the meter is off.
    STEADY = enum.auto()


class RunState:
    """The state that the parts of a run's budget share.

    With no budget, limit is None. So are placement and offloader, also on a CPU.
    """

    def __init__(
        self,
        budget: Budget | None,
        device: Device,
        tracker: CallTracker,
        placement: Placement | None,
    ) -> None:
        self.device, self.tracker, self.stage = device, tracker, Stage.OBSERVE
        self.recorder, self.timeline = StepRecorder(device, tracker), Timeline()
        self.recorder.start()
        self.limit = budget and Limit(budget, device, self.recorder.snapshot.total)
        self.monitor, self.steps = Monitor(self.limit, device), StepCounter()
        self.offloader: Offloader | None = None
        self.placement = placement
        if placement is not None:
            placement.limit, placement.on_move = self._offload_above, self._on_move
            self.offloader = Offloader(placement, tracker)
            self.offloader.is_measuring = lambda: self.is_measuring
            self.offloader.eager_peak = self.recorder.eager_peak
        # Bytes that plans must leave unused, because earlier ones were too high.
        self.penalty = 0
        # Of the present step. On an accelerator, one that compiles or tunes is not
        # like the others.
        self.is_warming_up = True
        # As for a placement.
        self.on_move: Callable[[int], object] = int
        # Each of these takes back some faster plans, when planning has failed.
        self.fallbacks: list[Callable[[], None]] = []

    @property
    def is_measuring(self) -> bool:
        return self.stage is not Stage.STEADY

    @property
    def uses_the_host(self) -> bool:
        return self.placement is not None and self.placement.host.size > 0

    @property
    def unused(self) -> int:
        """What a new plan must leave free, for fragmentation and for past errors."""
        margin = self.limit.margin(self.recorder.snapshot) if self.limit else 0
        return margin + self.penalty

    def observe(self) -> None:
        """Go back to the lowest plans, and measure again."""
        was_measuring, self.stage = self.is_measuring, Stage.OBSERVE
        if not (was_measuring or is_in_backward()):
            self.recorder.start()

    def measure_again(self) -> None:
        if not self.is_measuring:
            self.observe()
            self.stage = Stage.VERIFY

    def move_weights_before_a_batch(self, move: Callable[[], object]) -> None:
        """Measure the step from here on, since this batch may be the largest."""
        move()
        if self.steps.has_moved_weights:
            self.steps.has_moved_weights = False
            self.recorder.start()

    def retreat(self, excess: int) -> None:
        """Go back to the lowest plans. The next ones take excess bytes less."""
        self.penalty += excess
        self.observe()

    def planning(self) -> Any:
        """Return a context whose failure costs speed, and never a result."""
        return may_fail(self._on_failure)

    def safely(self, action: Callable[..., object], *args: Any) -> None:
        with self.planning():
            action(*args)

    def _on_failure(self, why: str) -> None:
        for fallback in self.fallbacks:
            fallback()
        self.monitor.say_it_may_be_exceeded(
            f"a step could not be measured or planned ({why})"
        )

    def _on_move(self, returned: int) -> None:
        self.recorder.has_news = True
        self.steps.has_moved_weights |= not returned
        self.on_move(returned)
        self.observe()

    def _offload_above(self) -> int:
        limit = self.limit
        return limit.reserved - limit.margin(self.recorder.snapshot) if limit else 0
