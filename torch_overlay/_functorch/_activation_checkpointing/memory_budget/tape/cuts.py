"""Cuts the record into stretches, where little data passes from one op to the next.

A cut costs the bytes that are alive across it, since the next stretch holds them as its
sources. Once a stretch has saved several times that, a cut is made on trial. It moves
to any later place that is narrower, and stays once as much again has been saved.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .schedule import SAVED_PER_CUT
from .stretch import Stretch


if TYPE_CHECKING:
    from collections.abc import Callable

    from .activations import Activation
    from .values import Value


# While nothing is saved no cut can come, so the list of live values is only kept short.
_MOST_UNCHECKED = 64


class Cutter:
    """Decides where each stretch ends, as its ops are recorded.

    close is given each stretch once its end is final. release is given each activation
    that the script lets go of before then.
    """

    def __init__(
        self, close: Callable[[Stretch], None], release: Callable[[Activation], None]
    ) -> None:
        self._close, self._release = close, release
        self.open = Stretch(0)
        # The stretch before the cut that is on trial, and that cut's width and cost.
        self.on_trial: Stretch | None = None
        self._width = self._cost = 0
        # What the open stretch has saved, or held for want of a way to make it again.
        self.saved_bytes = 0
        # The values of both stretches and of the one before that the script may still
        # use, with the positions at which they were made.
        self._live: list[tuple[Value, int]] = []

    def note(self, value: Value) -> None:
        self._live.append((value, self.open.end))

    def before_op(self) -> None:
        if self.on_trial is None and not self.saved_bytes:
            if len(self._live) > _MOST_UNCHECKED:
                self._measure()
            return
        width, cost = self._measure()
        if self.on_trial is not None:
            if width < self._width:
                self.on_trial.absorb(self.open)
                self._cut_on_trial(self.on_trial, width, cost)
                return
            if self.saved_bytes < SAVED_PER_CUT * self._cost:
                return
            closed, self.on_trial = self.on_trial, None
            self._live = [each for each in self._live if each[1] >= closed.start]
            self._close(closed)
            width, cost = self._measure()
        if self.saved_bytes >= SAVED_PER_CUT * cost:
            self._cut_on_trial(self.open, width, cost)

    def cut(self) -> None:
        """End the open stretch here, whatever is alive."""
        closing = [x for x in (self.on_trial, self.open) if x is not None]
        self.open, self.on_trial = Stretch(self.open.end), None
        self.saved_bytes, self._live = 0, []
        for stretch in closing:
            self._close(stretch)

    def _cut_on_trial(self, stretch: Stretch, width: int, cost: int) -> None:
        self.on_trial, self._width, self._cost = stretch, width, cost
        self.open, self.saved_bytes = Stretch(stretch.end), 0

    def _measure(self) -> tuple[int, int]:
        """Return the bytes that are alive, and how many of them a cut is taken to cost.

        Many tensors that stay alive, as in a cache, are not all read again.
        """
        live, width, largest = [], 0, 0
        for each in self._live:
            value = each[0]
            if value.is_current and (storage := value.storage()) is not None:
                activation = value.activation()
                if activation is None or activation.is_in_use(storage):
                    live.append(each)
                    width += value.size
                    largest = max(largest, value.size)
                else:
                    self._release(activation)
        self._live = live
        return width, min(width, 2 * largest)
