"""A failure of planning costs time or memory, but never a right result.

So it can go unnoticed in a test. TORCH_MEMORY_BUDGET_STRICT=1 makes it an error.
"""

from __future__ import annotations

import contextlib
import logging
from typing import TYPE_CHECKING

from .switches import read_switch


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


log = logging.getLogger(__name__)


def is_strict() -> bool:
    return read_switch("TORCH_MEMORY_BUDGET_STRICT", False)


@contextlib.contextmanager
def may_fail(handle: Callable[[str], object] | None = None) -> Iterator[None]:
    """Swallow an exception, and give handle its description.

    A warning that the user has turned into an error still gets through.
    """
    try:
        yield
    except Warning:
        raise
    except Exception as error:
        if is_strict():
            raise
        log.debug("The memory budget goes on after a failure", exc_info=True)
        if handle is not None:
            handle(f"{type(error).__name__}: {error}".splitlines()[0])
