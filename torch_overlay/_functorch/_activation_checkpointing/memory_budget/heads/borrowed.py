"""Keeps a weight as it was, for an output that may be computed from it later.

Most outputs are dropped before their weights change, so a weight is copied only when it
is about to: when a backward pass ends, an optimizer steps, or FSDP frees it. Any other
change shows in a checksum, since an edit through .data leaves no other trace.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Protocol, TYPE_CHECKING

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class BorrowedTensor:
    """A tensor of the script's, which the script may change."""

    def __init__(self, x: torch.Tensor) -> None:
        self.tensor, self.is_trained = x.detach(), x.requires_grad
        self.is_copy = False
        self._checksum = _checksum(self.tensor)

    @property
    def has_memory(self) -> bool:
        return self.tensor.untyped_storage().nbytes() > 0

    @property
    def has_changed(self) -> bool:
        if not self.has_memory:
            return True
        return bool((_checksum(self.tensor) != self._checksum).any())

    def copy(self) -> None:
        if self.has_memory:
            self.tensor, self.is_copy = self.tensor.clone(), True


def _checksum(x: torch.Tensor) -> torch.Tensor:
    """Add up the bits of each row. That makes no copy, and the host does not wait."""
    kind = _INTEGERS[x.element_size()]
    return x.view(kind).sum(-1, dtype=kind)


class Borrower(Protocol):
    """Whatever may yet need some borrowed tensors."""

    borrowed: list[BorrowedTensor]

    def protect(self, tensors: list[BorrowedTensor]) -> None:
        """Stop depending on these tensors' present memory."""


_borrowers: weakref.WeakKeyDictionary[Borrower, None] = weakref.WeakKeyDictionary()
_hooks: contextlib.ExitStack | None = None
_resize_observers: list[Callable[[Any], None]] = []


def watch(borrower: Borrower) -> None:
    """Tell borrower before its tensors change, for as long as it lives."""
    global _hooks
    _borrowers[borrower] = None
    if _hooks is None:
        _hooks = contextlib.ExitStack()
        _hooks.enter_context(register_optimizer_step_pre_hook(_protect_trained))
        # This is how FSDP frees a weight that it has gathered.
        _hooks.enter_context(observing_resizes(_before_resize))


@contextlib.contextmanager
def observing_resizes(observer: Callable[[Any], None]) -> Iterator[None]:
    """Show observer each storage that is about to be resized from Python."""
    # Python may have cleared the module's names by the time that this ends.
    observers = _resize_observers
    observers.append(observer)
    kind: Any = torch.UntypedStorage
    kind.resize_ = _resize
    try:
        yield
    finally:
        observers.remove(observer)
        if not observers:
            del kind.resize_


def after_backward() -> None:
    """Copy trained weights, which a script with no optimizer is about to update."""
    _protect_trained()


def stop_watching() -> None:
    global _hooks
    _protect_trained()
    if _hooks is not None:
        _hooks.close()
        _hooks = None


@torch._disable_dynamo
def _protect_trained(*_: object) -> None:
    _protect(lambda x: x.is_trained)


def _before_resize(storage: Any) -> None:
    _protect(lambda x: x.tensor.untyped_storage()._cdata == storage._cdata)


def _resize(storage: Any, size: int) -> Any:
    for observer in _resize_observers:
        observer(storage)
    return torch._C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]


def _protect(is_at_risk: Any) -> None:
    for borrower in [*_borrowers]:
        if found := [x for x in borrower.borrowed if not x.is_copy and is_at_risk(x)]:
            borrower.protect(found)
