"""Remembers the compiles of each frame that a budget had a hand in."""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

from torch._guards import CompileContext


if TYPE_CHECKING:
    from torch._guards import CompileId


class Compile(NamedTuple):
    # It is good only for some sizes, and has another plan than the default.
    is_limited: bool
    is_binding: bool
    # The causes that the user has been warned of.
    told: set[str]


# By frame, then by the number of the frame's compile.
_compiles: dict[int | None, dict[int, Compile]] = {}


def record(compile: Compile) -> None:
    if (now := CompileContext.current_compile_id()) is not None:
        _compiles[now.frame_id] = _before(now) | {now.frame_compile_id or 0: compile}


def earlier() -> list[Compile]:
    """Return those of the frame that is being compiled."""
    now = CompileContext.current_compile_id()
    return [] if now is None else [*_before(now).values()]


def spare(compile_id: CompileId, limit: int) -> int:
    """Return how many compiles the budget may have caused, for Dynamo to overlook.

    Code that recompiles for ever is still stopped, at twice the limit or so.
    """
    limited = sum(compile.is_limited for compile in _before(compile_id).values())
    return min(limited, limit + 2)


def _before(now: CompileId) -> dict[int, Compile]:
    """Later ones are from before a reset of Dynamo, which numbers frames anew."""
    compiles = _compiles.get(now.frame_id, {})
    return {k: v for k, v in compiles.items() if k < (now.frame_compile_id or 0)}
