"""Checkpoints a block that cannot be compiled, if running it twice changes nothing."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, TYPE_CHECKING

import torch
from torch.utils import _pytree as pytree


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import nn


_IMMUTABLE = (torch.Tensor, int, float, str, type(None), torch.dtype, torch.device)
# A block's buffers are copied for each call, so they must be small beside its input.
_BUFFERS_PER_INPUT = 0.25


def checkpointed(
    block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Callable[[], Any] | None:
    """Return a function that makes this call under a checkpoint, if that is safe.

    It is not if the block is handed an object that it may change, such as a cache.
    """
    from torch.utils.checkpoint import checkpoint

    leaves = pytree.tree_leaves((args, kwargs))
    size = sum(x.nbytes for x in leaves if isinstance(x, torch.Tensor))
    if not all(isinstance(x, _IMMUTABLE) for x in leaves):
        return None
    if sum(x.nbytes for x in block.buffers()) > _BUFFERS_PER_INPUT * size:
        return None
    contexts = contextlib.nullcontext(), _AsItWas(block)
    return functools.partial(
        checkpoint,
        functools.partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: contexts,
    )


class _AsItWas:
    """Lets a second run see the state that the first did, and leave no trace in it.

    That is the modules' attributes and buffers, and the generators that a checkpoint
    does not restore itself.
    """

    def __init__(self, block: nn.Module) -> None:
        self._then = [(m, dict(vars(m)), _cloned(m._buffers)) for m in block.modules()]
        self._draws = [(put, get()) for get, put in _generators()]

    def __enter__(self) -> None:
        self._undo = contextlib.ExitStack()
        for get, put in _generators():
            self._undo.callback(put, get())
        for put, state in self._draws:
            put(state)
        for module, attributes, buffers in self._then:
            self._undo.callback(_replace, vars(module), dict(vars(module)))
            _replace(vars(module), attributes | {"_buffers": _cloned(buffers)})

    def __exit__(self, *_: object) -> None:
        self._undo.close()


def _cloned(buffers: dict[str, Any]) -> dict[str, Any]:
    return {name: x if x is None else x.clone() for name, x in buffers.items()}


def _replace(old: dict[str, Any], new: dict[str, Any]) -> None:
    old.clear()
    old.update(new)


def _generators() -> Iterator[tuple[Any, Any]]:
    """Yield how to get and set the state of each that the script may be using."""
    if (python := sys.modules.get("random")) is not None:
        yield python.getstate, python.setstate
    if (numpy := sys.modules.get("numpy.random")) is not None:
        yield numpy.get_state, numpy.set_state
