"""Finds the modules that the function of a script's checkpoint is going to call."""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any, NamedTuple, TYPE_CHECKING

from torch import nn

from .discovery import CONTAINERS


if TYPE_CHECKING:
    from collections.abc import Callable


_CALLS = ("__call__", "_wrapped_call_impl", "_call_impl")


class Checkpointed(NamedTuple):
    """What can be seen of a checkpoint's function without running it."""

    modules: list[nn.Module]
    # Whether it is a method of its one module, which runs without that module's hooks.
    is_method: bool
    # The same for all checkpoints that come from one place in the script.
    key: object
    name: str


def inspect(function: Any, is_block: Callable[[nn.Module], bool]) -> Checkpointed:
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        function, bound = function.func, [*function.args, *bound]
    if isinstance(function, types.MethodType):
        function, bound = function.__func__, [function.__self__, *bound]
    if isinstance(function, nn.Module):
        modules = _opened([function], is_block)
        return Checkpointed(modules, False, type(function), type(function).__name__)
    name = getattr(function, "__qualname__", type(function).__name__)
    key = getattr(function, "__code__", type(function))
    if bound and isinstance(bound[0], nn.Module):
        is_call = name.rpartition(".")[2] in _CALLS
        kind = type(bound[0])
        name = kind.__name__ if is_call else name
        return Checkpointed(bound[:1], not is_call, (key, kind), name)
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            bound.append(cell.cell_contents)
    bound += getattr(function, "__defaults__", None) or ()
    return Checkpointed(_opened(bound, is_block), False, key, name)


def _opened(
    values: list[Any], is_block: Callable[[nn.Module], bool]
) -> list[nn.Module]:
    """Return the modules among values, looking into lists and containers."""
    found = []
    for x in values:
        if type(x) in CONTAINERS and not is_block(x):
            found += _opened([*x.children()], is_block)
        elif isinstance(x, nn.Module):
            found.append(x)
        elif isinstance(x, (list, tuple)):
            found += _opened([y for y in x if isinstance(y, nn.Module)], is_block)
    return found
