"""Puts a mode and saved-tensor hooks under the script's own, and takes them away."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ..context import saved_tensors_hooks


_native: Any = torch._C
# The modes that stay below our others.
_lowest: weakref.WeakSet[Any] = weakref.WeakSet()


def add_mode(mode: Any, is_lowest: bool = False) -> None:
    """Put mode under the script's own, so that those see what they would without it."""
    modes = _pop_modes()
    place = sum([each in _lowest for each in modes[:1]])
    if is_lowest:
        _lowest.add(mode)
    modes.insert(place * (not is_lowest), mode)
    for each in modes:
        _native._push_on_torch_dispatch_stack(each)


def push_modes_again() -> None:
    """Pop and push every mode, since only a first push turns on dispatch to them."""
    for each in _pop_modes():
        _native._push_on_torch_dispatch_stack(each)


def has_mode(mode: Any) -> bool:
    places = range(_native._len_torch_dispatch_stack())
    return any(_native._get_dispatch_stack_at(k) is mode for k in places)


def remove_mode(mode: Any) -> None:
    for each in _pop_modes():
        if each is not mode:
            _native._push_on_torch_dispatch_stack(each)


def add_hooks(hooks: tuple[Any, Any]) -> None:
    others = _pop_hooks()
    for each in [hooks, *others]:
        _native._autograd._push_saved_tensors_default_hooks(*each)


def remove_hooks(hooks: tuple[Any, Any]) -> None:
    for each in _pop_hooks():
        if each[0] is not hooks[0]:
            _native._autograd._push_saved_tensors_default_hooks(*each)


def _pop_modes() -> list[Any]:
    """Pop every mode, and return them from the bottom to the top."""
    count = _native._len_torch_dispatch_stack()
    return [_native._pop_torch_dispatch_stack(None) for _ in range(count)][::-1]


def _pop_hooks() -> list[Any]:
    found = []
    while (hooks := saved_tensors_hooks()) is not None:
        found.append(hooks)
        _native._autograd._pop_saved_tensors_default_hooks()
    return found[::-1]
