"""Decides which of a script's matmuls are a head's, and may return lazy logits."""

from __future__ import annotations

import functools
import threading
from typing import Any, TYPE_CHECKING

from .... import config
from ..context import saved_tensors_hooks
from ..rows import modes
from ..tape import stacks


if TYPE_CHECKING:
    from ..blocks.discovery import Roles
    from ..runtime.eager_planner import EagerPlanner


class _Thread(threading.local):
    is_in_head = False
    # What sees the script's own ops, from the end of a call to its backward pass.
    mode: modes.HeadMode | None = None


class Heads:
    """A head is a module that roles names, or a matmul by an embedding's table."""

    def __init__(self, roles: Roles) -> None:
        self._roles, self._thread = roles, _Thread()

    def logits(self, eager: EagerPlanner, op: Any, args: Any, kwargs: Any) -> Any:
        """Return a matmul's lazy result, or None if it is to run as it is."""
        is_tied = getattr(args[-1], "shape", None) in self._roles.tables
        if (
            (self._thread.is_in_head or is_tied)
            and config.activation_memory_lazy_outputs
            and config.activation_peak_memory_split_rows
            and (saved_tensors_hooks() is None or eager.tape.has_hooks_on_top)
        ):
            return modes.lazy_logits(eager.chunk_bytes, op, args, kwargs)
        return None

    def run(
        self, eager: EagerPlanner, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a head's module. If the tape is recording, that asks for the logits."""
        mode, before = self._mode_for(eager), self._thread.is_in_head
        self._thread.is_in_head = True
        try:
            if eager.tape.is_recording:
                return forward(*args, **kwargs)
            return mode.run(forward, *args, **kwargs)
        finally:
            self._thread.is_in_head = before

    def watch_the_script(self, eager: EagerPlanner) -> None:
        """A model with a table and no head may get its logits after it returns."""
        if self._roles.tables and not self._roles.heads and eager.plan.chunks_heads:
            self.stop_watching()
            self._thread.mode = self._mode_for(eager)
            stacks.add_mode(self._thread.mode)

    def stop_watching(self) -> None:
        if self._thread.mode is not None:
            stacks.remove_mode(self._thread.mode)
            self._thread.mode = None

    def _mode_for(self, eager: EagerPlanner) -> modes.HeadMode:
        return modes.HeadMode(functools.partial(self.logits, eager))
