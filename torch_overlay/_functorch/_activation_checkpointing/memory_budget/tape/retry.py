"""Runs a call again after it has run out of memory and room has been made."""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING, TypeVar

import torch


if TYPE_CHECKING:
    from collections.abc import Callable


T = TypeVar("T")
# There are only a few kinds of memory to free. A call that fails more often than this
# is itself allocating what was freed for it, so it would never succeed.
_MOST_TRIES = 16


def retrying(
    call: Callable[[], T],
    make_room: Callable[[], bool],
    draw: tuple[torch.Generator, torch.Tensor] | None = None,
) -> T:
    """Return call(), and try again after each failure for which room can be made.

    make_room says whether it freed any memory. draw has a generator, and the state that
    call starts from. call must write nothing that outlives it.
    """
    for _ in range(_MOST_TRIES - 1):
        try:
            return call()
        except torch.OutOfMemoryError as error:
            # Its frames hold what the call had made so far.
            traceback.clear_frames(error.__traceback__)
            if not make_room():
                raise
        if draw is not None:
            draw[0].set_state(draw[1])
    return call()
