"""Decides which of a script's own checkpoints may be skipped.

A checkpoint runs its function twice, and a script may depend on that: its batch norms
then take two updates a step. So one is skipped only once both of its runs have been
seen to compute the same, and to change nothing outside them.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

from ..tape.witness import Witness


if TYPE_CHECKING:
    from collections.abc import Callable


class ScriptCheckpoints:
    """Remembers which checkpoints are redundant, by their place and their modules."""

    def __init__(self) -> None:
        # Whether every second run that has been seen was without effect.
        self._is_redundant: dict[object, bool] = {}
        # The most bytes that one of those runs has saved.
        self._largest = 0
        # None until it is decided. It is never skipping again once it has stopped.
        self._is_skipping: bool | None = None

    @property
    def is_skipping(self) -> bool:
        return bool(self._is_skipping)

    def may_skip(self, key: object) -> bool:
        return bool(self._is_skipping and self._is_redundant.get(key))

    def watched(self, key: object, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to checkpoint in function's place, while a step is observed."""
        if self._is_skipping is False or self._is_redundant.get(key) is False:
            return function
        return Witness(function, functools.partial(self._note, key))

    def start_skipping(self, room: int) -> bool:
        """Start if room would hold the largest checkpoint, and say whether it has."""
        if self._is_skipping is None and any(self._is_redundant.values()):
            if room >= self._largest:
                self._is_skipping = True
                return True
        return False

    def stop_skipping(self) -> bool:
        was_skipping = bool(self._is_skipping)
        if was_skipping:
            self._is_skipping = False
        return was_skipping

    def _note(self, key: object, is_redundant: bool, saved_bytes: int) -> None:
        self._is_redundant[key] = is_redundant and self._is_redundant.get(key, True)
        if is_redundant:
            self._largest = max(self._largest, saved_bytes)
