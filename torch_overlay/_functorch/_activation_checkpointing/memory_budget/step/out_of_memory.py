"""Adds a note to an out-of-memory error: where the memory is, and what to change."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, TYPE_CHECKING

import torch

from ..device.peaks import in_use
from ..sizes import format_bytes
from ..strict import is_strict
from .census import take_census
from .limit import Limit


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .budget import StepBudget
    from .census import Census
    from .governor import Governor


log = logging.getLogger(__name__)

# Below this share of the limit, a part of the memory is not worth acting on.
_WORTH_ADVICE = 0.05
# After running out of memory, the next plans take this share of the limit less.
_RETREAT = 0.03


@contextlib.contextmanager
def noting(explain: Callable[[], str | None]) -> Iterator[None]:
    """Have every torch.OutOfMemoryError carry what explain returns when it is made.

    The error may come from any op, eager ones too, and scripts catch it. Its
    constructor is the one place that they all pass.
    """
    kind: Any = torch.OutOfMemoryError

    def construct(error: Any, *args: object) -> None:
        RuntimeError.__init__(error, *args)
        try:
            note = explain()
        except Exception:
            # The error itself must get through.
            if is_strict():
                raise
            log.debug("Could not explain running out of memory", exc_info=True)
            return
        if note and hasattr(error, "add_note"):
            error.add_note(note)
        elif note:
            # Python 3.10 has no notes.
            error.args = (f"{error}\n{note}",)

    kind.__init__ = construct
    try:
        yield
    finally:
        del kind.__init__


def respond(budget: StepBudget, device: torch.device, governor: Governor | None) -> str:
    """Take back any faster plans, and return the note."""
    limit = (governor and governor.limit) or Limit(budget, device, 0)
    (allocated, reserved), (census, _) = in_use(device), take_census(device)
    parts = {
        "parameters": census.parameters,
        "gradients": census.live_gradients,
        "optimizer state": census.optimizer_state,
    }
    if governor is not None:
        for graph in governor.graphs.values():
            parts[f"saved by {graph.name}"] = governor.watch.saved_bytes(graph)
    parts["other tensors"] = max(allocated - sum(parts.values()), 0)
    parts["reserved but free"] = free = reserved - allocated
    sizes = "; ".join(f"{name}: {format_bytes(n)}" for name, n in parts.items() if n)
    note = (
        f"{limit.setting} allows {format_bytes(limit.reserved)} on {device}, and "
        f"{format_bytes(reserved)} was in use ({sizes or 'nothing'}). "
        f"{_advice(limit, census, governor)}"
    )
    if governor is not None:
        if not limit.has_expandable_segments and free > _WORTH_ADVICE * limit.reserved:
            note += " With expandable_segments:True, less would be reserved but free."
        if governor.has_faster_plans:
            governor.retreat(int(_RETREAT * limit.reserved))
    return note


def _advice(limit: Limit, census: Census, governor: Governor | None) -> str:
    fixed = census.parameters + census.gradients + census.optimizer_state
    if fixed > (1 - _WORTH_ADVICE) * limit.reserved:
        return (
            f"The parameters, their gradients and the optimizer's state take "
            f"{format_bytes(fixed)} whatever the batch. Train fewer parameters, as "
            f"with LoRA, shard them with FSDP, or use a narrower dtype."
        )
    if governor is None or not governor.graphs:
        return (
            "Nothing had been compiled for training yet, and only compiled code can be "
            "made smaller. Wrap the model, or its blocks, in torch.compile. If the "
            "model was still being loaded, load it sharded or in a narrower dtype."
        )
    if governor.has_faster_plans:
        return (
            "The graphs had been given faster plans, for steps that took less than "
            "this one. They now go back to their lowest plans, so the step can be "
            "tried again. To leave room from the start, lower the budget."
        )
    return (
        "The graphs had their lowest plans. If the error is in eager code, such as a "
        "head and its loss, compile that too. Otherwise use a smaller batch, and "
        "accumulate gradients."
    )
