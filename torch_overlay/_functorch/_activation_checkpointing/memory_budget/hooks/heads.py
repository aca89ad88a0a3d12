"""Decides which of a script's matmuls and convolutions may return lazy results."""

from __future__ import annotations

import functools
import threading
from typing import Any, TYPE_CHECKING

import torch

from .... import config
from ..blocks.discovery import WIDEST_MLP
from ..context import saved_tensors_hooks
from ..graph.sizes import tensors_in
from ..rows import modes
from ..rows.samples import SampleMode
from ..storages import is_dense
from ..tape import stacks
from ..tape.values import is_weight


if TYPE_CHECKING:
    from ..blocks.discovery import Roles
    from ..runtime.eager_planner import EagerPlanner


_MOST_REMEMBERED = 4096


class _Thread(threading.local):
    is_in_head = False
    # What sees the script's own ops, from a call to its backward pass.
    mode: modes.HeadMode | None = None


class Heads:
    """Finds matmuls that make logits: a head's, a tied embedding's, or contrastive."""

    def __init__(self, roles: Roles) -> None:
        self._roles, self._thread = roles, _Thread()
        # Whether a matmul that is no head's module has had a lazy result.
        self._has_unnamed = False
        # The shapes of the arguments of frozen calls that had no need of chunks.
        self._small: set[object] = set()

    def logits(self, eager: EagerPlanner, op: Any, args: Any, kwargs: Any) -> Any:
        """Return a matmul's lazy result, or None if it is to run as it is."""
        is_tied = getattr(args[-1], "shape", None) in self._roles.tables
        has_scores = not eager.has_graph_calls and _makes_scores(op, args, self._roles)
        if (
            (self._thread.is_in_head or is_tied or has_scores)
            and _may_chunk()
            and (saved_tensors_hooks() is None or eager.tape.has_hooks_on_top)
        ):
            result = modes.lazy_logits(eager.chunk_bytes, op, args, kwargs)
            self._has_unnamed |= result is not None and not self._thread.is_in_head
            return result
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

    def run_frozen(self, eager: EagerPlanner, key: object, call: Any) -> Any:
        """Run a call of convolutions that has no backward pass. key gives its sizes."""
        if key in self._small or not _may_chunk():
            return call()
        mode = SampleMode(eager.sample_bytes)
        stacks.add_mode(mode)
        try:
            result = call()
        finally:
            stacks.remove_mode(mode)
        if not mode.has_chunked and len(self._small) < _MOST_REMEMBERED:
            self._small.add(key)
        return result

    def watch_the_call(self, eager: EagerPlanner) -> None:
        """Watch for a head in a call that has room to run without the tape."""
        if (
            self._has_unnamed
            and eager.plan.chunks_heads
            and not eager.tape.is_recording
        ):
            self._watch(eager)

    def watch_the_script(self, eager: EagerPlanner, result: object) -> None:
        """Watch for a head after the call, where the script may compute the logits."""
        if not eager.plan.chunks_heads:
            return
        with torch._C.DisableTorchFunction():
            found = [x for x in tensors_in(result) if _are_embeddings(x)]
        has_scores = any(eager.is_large(4 * len(x) ** 2) for x in found)
        if has_scores or (self._roles.tables and not self._roles.heads):
            self._watch(eager)

    def stop_watching(self) -> None:
        if self._thread.mode is not None:
            stacks.remove_mode(self._thread.mode)
            self._thread.mode = None

    def _watch(self, eager: EagerPlanner) -> None:
        self.stop_watching()
        self._thread.mode = self._mode_for(eager)
        stacks.add_mode(self._thread.mode)

    def _mode_for(self, eager: EagerPlanner) -> modes.HeadMode:
        return modes.HeadMode(functools.partial(self.logits, eager))


def _makes_scores(op: Any, args: Any, roles: Roles) -> bool:
    """Whether it compares every one of many embeddings with every one of some more."""
    return (
        op is torch.ops.aten.mm.default
        and _are_embeddings(args[0])
        and args[1].dim() == 2
        and args[1].shape[1] > WIDEST_MLP * len(args[1])
        and not any(is_weight(x) or x.shape in roles.shapes for x in args)
    )


def _are_embeddings(x: torch.Tensor) -> bool:
    return is_dense(x) and x.dim() == 2 and len(x) > WIDEST_MLP * x.shape[1]


def _may_chunk() -> bool:
    is_lazy = config.activation_memory_lazy_outputs
    return bool(is_lazy and config.activation_peak_memory_split_rows)
