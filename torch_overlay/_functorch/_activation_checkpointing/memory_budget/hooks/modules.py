"""What a module's call and a checkpoint ask, while a run has a budget."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, TYPE_CHECKING

from torch.nn.modules import module as modules

from .... import config


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import nn

    from ..blocks.compiler import AutoCompiler


_compiler: AutoCompiler | None = None


@contextlib.contextmanager
def compiled_by(compiler: AutoCompiler) -> Iterator[None]:
    """Have compiler decide on every call of a module, and on every checkpoint."""
    checkpoint: Any = importlib.import_module("torch.utils.checkpoint")

    def wrap_forward(module: nn.Module, forward: Any) -> Any:
        return compiler.wrap_forward(module, forward) if _is_on() else forward

    def replace(function: Any, args: Any, is_reentrant: Any, context_fn: Any) -> Any:
        if not _is_on():
            return None
        has_policy = context_fn is not checkpoint.noop_context_fn
        return compiler.in_place_of_checkpoint(
            function, args, is_reentrant is not False, has_policy
        )

    global _compiler
    _compiler, modules._wrap_forward, checkpoint._replace = (
        compiler,
        wrap_forward,
        replace,
    )
    try:
        yield
    finally:
        _compiler = modules._wrap_forward = checkpoint._replace = None


def inlines_checkpoint(context_fn: object) -> bool:
    """Whether Dynamo should trace a checkpoint as a plain call, for a plan to cover."""
    from torch.utils.checkpoint import noop_context_fn

    if _compiler is None or not _is_on() or context_fn not in (None, noop_context_fn):
        return False
    _compiler.inlined += 1
    return True


def _is_on() -> bool:
    """Graphs under activation_peak_memory_budget are tuned by hand."""
    is_by_hand = config.activation_peak_memory_budget is not None
    return config.activation_memory_auto_compile and not is_by_hand
