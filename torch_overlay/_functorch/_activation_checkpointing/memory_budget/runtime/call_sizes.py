"""Notices, from a module's arguments, that a call is larger than any measured."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary


if TYPE_CHECKING:
    from torch import nn


class Weights:
    """Lists a module's parameters without walking its tree on every call."""

    def __init__(self) -> None:
        self._lists = WeakIdKeyDictionary()

    def of(self, module: nn.Module) -> list[torch.Tensor]:
        refs = self._lists.get(module)
        found = [x for ref in refs or () if (x := ref()) is not None]
        if refs is None or len(found) < len(refs):
            found = [*module.parameters()]
            self._lists[module] = [*map(TensorWeakRef, found)]
        return found

    def forget(self) -> None:
        self._lists.clear()


class CallSizes:
    """Remembers the largest arguments seen, for each kind of call.

    A kind is anything that tells apart calls whose memory may differ.
    """

    def __init__(self) -> None:
        # The highest figures of the measured steps, and of the present one.
        self._known: dict[object, int] = {}
        self._present: dict[object, int] = {}
        # Since the last backward pass.
        self._calls = Counter[object]()

    def growth(self, kind: object, tensors: list[torch.Tensor]) -> float:
        """Note a call, and return how many times the memory of a known one it may take.

        Memory may grow with the square of the longest axis, as attention's does.
        """
        sizes = Counter[object]()
        with torch._C.DisableTorchFunction():
            for x in tensors:
                longest = 1 if x.is_nested else max(x.shape, default=1)
                sizes[kind, x.dtype, x.dim(), "linear"] += x.numel()
                sizes[kind, x.dtype, x.dim(), "square"] += x.numel() * longest
        return max([self._ratio(*each) for each in sizes.items()], default=1)

    def repeats(self, kind: object) -> float:
        """Count a call, and return how many times the known number there now are."""
        self._calls[kind] += 1
        return max(self._ratio(kind, self._calls[kind]), 1)

    def forget(self) -> None:
        self._known = {}

    def end_batch(self) -> None:
        self._calls.clear()

    def end_step(self, is_measured: bool) -> None:
        for key, size in self._present.items() if is_measured else ():
            self._known[key] = max(size, self._known.get(key, 0))
        self._present = {}

    def _ratio(self, key: object, size: int) -> float:
        self._present[key] = max(size, self._present.get(key, 0))
        known = self._known.get(key)
        return math.inf if known is None else size / max(known, 1)
