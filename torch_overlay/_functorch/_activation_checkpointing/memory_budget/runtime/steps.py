"""Decides where one training step ends and the next begins."""

from __future__ import annotations

import weakref
from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from .tracker import GraphCall


# So many batches count as a step if no optimizer will end one, and if none has yet.
_BATCHES_WITH_NO_OPTIMIZER, _MOST_BATCHES = 2, 64


class StepCounter:
    """Counts steps, and keeps the batches and the calls of the present one.

    A batch begins with a unit that finds no other alive.
    """

    def __init__(self) -> None:
        self.count = self.batches = 0
        self.calls: list[GraphCall] = []
        # An optimizer that steps for each parameter, in a hook, does not end a step.
        self.optimizes_in_backward = False
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._had_skipped = False
        # Whether uncompiled code has had more than its lowest plan, the most that the
        # tape has held, what it has moved to the host, and the most that it has saved
        # by replaying a stretch a part at a time.
        self.has_kept_more = False
        self.taped_bytes = self.offloaded_bytes = self.divided_bytes = 0
        # Whether weights have gone to the host since the step began to be measured.
        self.has_moved_weights = False

    def ends_before_a_batch(self, has_optimizer: bool) -> bool:
        will_step = has_optimizer and not self.optimizes_in_backward
        most = _MOST_BATCHES if will_step else _BATCHES_WITH_NO_OPTIMIZER
        return not self.optimizers and self.batches >= most

    def ends_with(self, optimizer: Any) -> bool:
        """Note that an optimizer has stepped. Its second time ends a step."""
        ends = not self.optimizers or optimizer in self._stepped
        if ends:
            self._stepped.clear()
        self.optimizers.add(optimizer)
        self._stepped.add(optimizer)
        return ends

    def begin_next(self) -> None:
        self._had_skipped = self.has_skipped
        self.batches, self.calls = 0, []
        self.has_kept_more = self.has_moved_weights = False
        self.taped_bytes = self.offloaded_bytes = self.divided_bytes = 0

    @property
    def ran_faster_plans(self) -> bool:
        return self.has_kept_more or any(
            call.compiled not in call.graph.base_plans and call.graph.is_shared
            for call in self.calls
        )

    @property
    def has_skipped(self) -> bool:
        """Whether a batch ran on top of one that never got a backward pass."""
        return any(
            later.graph is call.graph
            and later.depth > call.depth
            and later.has_backward
            for call in self.calls
            if not call.has_backward
            for later in self.calls
        )

    @property
    def shows_need(self) -> bool:
        """Whether this step's peak is what the script needs under the base plans."""
        # A script that leaves out a backward pass in every step is not skipping.
        is_skip = self.has_skipped and not self._had_skipped
        return not self.ran_faster_plans and not is_skip
