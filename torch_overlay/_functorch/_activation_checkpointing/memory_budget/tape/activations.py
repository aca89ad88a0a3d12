"""Holds what autograd saves, and lets it go when nothing else could see that."""

from __future__ import annotations

import weakref
from typing import Any, TYPE_CHECKING

import torch

from ..storages import holders_of, is_marked, layout_of, lazy_clone, view_of


if TYPE_CHECKING:
    from ..offload.saved_tensors import OffloadedStorage
    from ..storages import Layout
    from .values import Value


_IN_PLACE_OR_VIEW = torch._C.DispatchKey.ADInplaceOrView


class Activation:
    """Every saved view of one value. It lives until the last of their nodes has run."""

    __slots__ = (
        *("value", "stretch", "first_use", "last_use", "tensors", "offloaded"),
        *("_versions", "_layouts", "_originals", "__weakref__"),
    )

    def __init__(self, value: Value, stretch: Any, position: int) -> None:
        self.value, self.stretch = value, stretch
        self.first_use = self.last_use = position
        # Empty while it is dropped or on the host.
        self.tensors: list[torch.Tensor] = []
        self.offloaded: OffloadedStorage | None = None
        self._versions: list[int] = []
        self._layouts: list[Layout] = []
        # The places of the tensors that are the script's own objects.
        self._originals: list[int] = []
        value.activation = weakref.ref(self)

    def add(self, x: torch.Tensor) -> int:
        """Hold one more view, and return its place."""
        place = len(self.tensors)
        if may_be_output(x):
            x = x.detach()
        else:
            self._originals.append(place)
        self.tensors.append(x)
        self._versions.append(x._version)
        return place

    def follow(self, value: Value) -> None:
        """Refer to the value that a write has left in its storage."""
        self.value.activation, value.activation = value.activation, weakref.ref(self)
        self.value = value

    def get(self, place: int) -> torch.Tensor:
        if self.offloaded is not None:
            self.restore(self.offloaded.on_device())
        return checked(self.tensors[place], self._versions[place])

    @property
    def is_dropped(self) -> bool:
        return not self.tensors and self.offloaded is None

    @property
    def is_intact(self) -> bool:
        """Whether it is in memory, with the contents that its op gave it."""
        if not (self.tensors and self.value.is_current):
            return False
        x = self.tensors[0]
        return x.untyped_storage() is self.value.storage() and is_marked(x)

    def is_in_use(self, storage: torch.UntypedStorage) -> bool:
        """Whether the script can still reach it."""
        tensors = self.tensors
        if holders_of(storage) > len(tensors):
            return True
        self._originals = [k for k in self._originals if not _detach_last(tensors, k)]
        return bool(self._originals) or holders_of(storage) > len(tensors)

    def is_sole_holder(self) -> bool:
        """Whether the script can no longer reach it, and has not edited it."""
        storage = self.value.storage()
        if storage is None or not self.tensors or self.is_in_use(storage):
            return False
        return all(
            x._version == version and x.untyped_storage() is storage
            for x, version in zip(self.tensors, self._versions)
        )

    def drop(self) -> None:
        self._layouts = [*map(layout_of, self.tensors)]
        self.tensors = []

    def restore(self, storage: torch.UntypedStorage) -> None:
        self.tensors = [view_of(storage, layout) for layout in self._layouts]
        self._versions = [x._version for x in self.tensors]
        self.offloaded = None
        if self.value.is_current and self.value.is_watched:
            self.value.move_to(storage)
            lazy_clone(self.tensors[0])


def _detach_last(tensors: list[torch.Tensor], place: int) -> bool:
    """Detach a tensor if this list is the last to refer to it, and say if it was."""
    x = tensors[place]
    copies = [k for k, other in enumerate(tensors) if other is x]
    original = weakref.ref(x)
    # Inside a dispatch mode, a detached tensor would not share the version counter.
    views = torch._C._SetExcludeDispatchKeyGuard(_IN_PLACE_OR_VIEW, False)
    with torch._C._DisableTorchDispatch(), views:
        for k in copies:
            tensors[k] = x.detach()
    del x
    if (alive := original()) is not None:
        alive._fix_weakref()  # type: ignore[attr-defined]
        for k in copies:
            tensors[k] = alive
    return alive is None


def checked(x: torch.Tensor, version: int) -> torch.Tensor:
    """Return x, or raise if it was edited. Autograd skips this check under hooks."""
    if x._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by "
            f"an inplace operation: [{x.type()} {list(x.shape)}] is at version "
            f"{x._version}; expected version {version} instead."
        )
    return x


def may_be_output(x: torch.Tensor) -> bool:
    """Whether x may be a result of the node that is saving it.

    To hold such a tensor itself would be a cycle that is never collected. Autograd
    holds any other itself, so that its backward pass sees an assignment to .data.
    """
    if (node := x.grad_fn) is None:
        return False
    return (
        x._is_view()
        or isinstance(node, torch.autograd.function.BackwardCFunction)
        or node._sequence_nr() >= torch._C._autograd._get_sequence_nr() - 1
    )
