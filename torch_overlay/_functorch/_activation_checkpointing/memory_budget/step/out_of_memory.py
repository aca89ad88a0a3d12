"""Adds a note to an out-of-memory error: where the memory is, and what to change."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, TYPE_CHECKING

import torch

from ..sizes import format_bytes


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..device.peaks import Bytes
    from .census import Census
    from .limit import Limit


# Below this share of the limit, a part of the memory is not worth acting on.
_WORTH_ADVICE = 0.05


class Situation(NamedTuple):
    """How things stood when an allocation failed."""

    limit: Limit
    device: torch.device
    in_use: Bytes
    census: Census
    # By the name of each compiled graph: what its calls have saved for backward.
    saved: dict[str, int]
    has_faster_plans: bool


@contextlib.contextmanager
def noting(explain: Callable[[], str | None]) -> Iterator[None]:
    """Have every torch.OutOfMemoryError carry what explain returns when it is made.

    The error may come from any op, eager ones too, and scripts catch it. Its
    constructor is the one place that they all pass.
    """
    kind: Any = torch.OutOfMemoryError

    def construct(error: Any, *args: object) -> None:
        RuntimeError.__init__(error, *args)
        if note := explain():
            if hasattr(error, "add_note"):
                error.add_note(note)
            else:
                # Python 3.10 has no notes.
                error.args = (f"{error}\n{note}",)

    kind.__init__ = construct
    try:
        yield
    finally:
        del kind.__init__


def describe(now: Situation) -> str:
    census, (allocated, reserved) = now.census, now.in_use
    parts = {
        "parameters": census.parameters,
        "gradients": census.live_gradients,
        "optimizer state": census.optimizer_state,
        **{f"saved by {name}": size for name, size in now.saved.items()},
    }
    parts["other tensors"] = max(allocated - sum(parts.values()), 0)
    parts["reserved but free"] = reserved - allocated
    sizes = "; ".join(f"{name}: {format_bytes(n)}" for name, n in parts.items() if n)
    return (
        f"{now.limit.setting} allows {format_bytes(now.limit.reserved)} on "
        f"{now.device}, and {format_bytes(reserved)} was in use "
        f"({sizes or 'nothing'}). {' '.join(_advice(now))}"
    )


def _advice(now: Situation) -> Iterator[str]:
    census, (allocated, reserved) = now.census, now.in_use
    fixed = census.parameters + census.gradients + census.optimizer_state
    if fixed > (1 - _WORTH_ADVICE) * now.limit.reserved:
        yield (
            f"The parameters, their gradients and the optimizer's state take "
            f"{format_bytes(fixed)} whatever the batch. Train fewer parameters, as "
            f"with LoRA, shard them with FSDP, or use a narrower dtype."
        )
    elif not now.saved:
        yield (
            "Nothing had been compiled for training yet, and only compiled code can be "
            "made smaller. Wrap the model, or its blocks, in torch.compile. If the "
            "model was still being loaded, load it sharded or in a narrower dtype."
        )
    elif now.has_faster_plans:
        yield (
            "The graphs had been given faster plans, for steps that took less than "
            "this one. They now go back to their lowest plans, so the step can be "
            "tried again. To leave room from the start, lower the budget."
        )
    else:
        yield (
            "The graphs had their lowest plans. If the error is in eager code, such "
            "as a head and its loss, compile that too. Otherwise use a smaller batch, "
            "and accumulate gradients."
        )
    if now.saved and not now.limit.has_expandable_segments:
        if reserved - allocated > _WORTH_ADVICE * now.limit.reserved:
            yield "With expandable_segments:True, less would be reserved but free."
