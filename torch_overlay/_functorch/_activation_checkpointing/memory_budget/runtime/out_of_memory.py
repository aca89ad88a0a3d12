"""Adds a note to an out-of-memory error: where the memory is, and what to change."""

from __future__ import annotations

import contextlib
import re
from typing import Any, TYPE_CHECKING

import torch

from ..context import is_in_backward
from ..graph.sizes import format_bytes
from ..settings import read_size
from ..strict import may_fail
from .limit import Limit
from .monitor import about_the_host, advice_on_fixed_memory, WORTH_ADVICE
from .snapshot import take_snapshot


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..device.base import Device
    from ..settings import Budget
    from .controller import BudgetController


# After running out of memory, the next plans take this share of the limit less.
_RETREAT = 0.03
_ASKED = re.compile(r"Tried to allocate ([\d.]+ \w+)")


@contextlib.contextmanager
def noting(explain: Callable[[int], str | None]) -> Iterator[None]:
    """Have every torch.OutOfMemoryError carry what explain returns when it is made.

    explain is given the bytes that were asked for, or 0 if the error does not say.

    The error may come from any op, eager ones too, and scripts catch it. Its
    constructor is the one place that they all pass.
    """
    kind: Any = torch.OutOfMemoryError

    def construct(error: Any, *args: object) -> None:
        RuntimeError.__init__(error, *args)
        note = None
        with may_fail():
            asked = _ASKED.search(str(error))
            note = explain(int(read_size(asked[1])[0]) if asked else 0)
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


def respond(
    budget: Budget,
    device: Device,
    controller: BudgetController | None,
    obstacle: str,
    asked: int,
) -> str:
    """Take back any faster plans, and return the note. obstacle is a placement's."""
    run = controller.run if controller else None
    limit = (run and run.limit) or Limit(budget, device, 0)
    allocated, _, reserved = device.in_use() or (0, 0, 0)
    snapshot, _, _ = take_snapshot(device.where)
    parts = {
        "parameters": snapshot.parameters,
        "gradients": snapshot.live_gradients,
        "optimizer state": snapshot.optimizer_state,
    }
    for call in run.tracker.alive if run else ():
        name = f"saved by {call.graph.name}"
        cost = call.compiled.simulated(call.values, call.graph.use)
        parts[name] = parts.get(name, 0) + cost.saved_bytes
    if controller is not None:
        parts["saved by uncompiled code"] = controller.eager.tape.holdings.held_bytes
    # Some of what graphs have saved may be on the host.
    left = allocated
    for name, size in parts.items():
        parts[name] = min(size, left)
        left -= parts[name]
    parts["other tensors"] = left
    parts["reserved but free"] = free = reserved - allocated
    sizes = "; ".join(f"{name}: {format_bytes(n)}" for name, n in parts.items() if n)
    advice = advice_on_fixed_memory(snapshot, limit)
    note = (
        f"{limit.setting} allows {format_bytes(limit.reserved)} on {device.where}, and "
        f"{format_bytes(reserved)} was in use ({sizes or 'nothing'}). "
        f"{advice or _advice(controller, allocated + asked if asked else 0)}"
    )
    note = f"{note} {about_the_host([obstacle])}".rstrip()
    if controller is not None:
        if free > WORTH_ADVICE * limit.reserved and not device.can_release_cache():
            if not device.has_private_pools():
                note += (
                    " With expandable_segments:True, less would be reserved but free."
                )
        controller.after_out_of_memory(int(_RETREAT * limit.reserved))
    return note


def _advice(controller: BudgetController | None, needed: int) -> str:
    """Say what to change. needed is the bytes in use plus those asked for."""
    least = f"This op needs {format_bytes(needed)} in all. " * (needed > 0)
    if controller is None or not (controller.is_in_batch or is_in_backward()):
        return (
            f"No activations were being kept for a backward pass. {least}If the model "
            "was still being loaded, load it sharded or in a narrower dtype. Otherwise "
            "use a smaller batch."
        )
    if controller.has_faster_plans:
        return (
            "The run had been given faster plans, for steps that took less than this "
            "one. It now goes back to its lowest plans, so the step can be tried "
            "again. To leave room from the start, lower the budget."
        )
    return (
        f"The run had its lowest plans. {least}Use a smaller batch, and accumulate "
        "gradients. On a larger card, this budget gives a warning in place of the "
        "error, with a budget that holds the whole step."
    )
