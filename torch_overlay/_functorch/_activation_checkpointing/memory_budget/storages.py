"""Looks at a tensor as a storage and a layout."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Iterator

    # The dtype, shape, strides and storage offset of a tensor.
    Layout = tuple[torch.dtype, torch.Size, tuple[int, ...], int]


_native: Any = torch._C
# A lazy clone marks a storage as copy-on-write, until something asks to write it.
is_marked, lazy_clone = _native._is_cow_tensor, torch._lazy_clone

_UNUSUAL_KEYS = 0
for _name in (
    *("Python", "Conjugate", "Negative", "ZeroTensor", "Functionalize", "Quantized"),
    *("Sparse", "SparseCsr", "MkldnnCPU", "NestedTensor", "FuncTorchBatched"),
    *("FuncTorchGradWrapper", "Batched"),
):
    _key = _native._parse_dispatch_key(_name)
    _UNUSUAL_KEYS |= _native.DispatchKeySet(_key).raw_repr()


class StorageRef(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a storage, which returns None once the memory is freed."""

    __slots__ = ("key",)
    key: int

    # Before 2.10, a storage's Python object can outlive the memory, and one that comes
    # from a weak reference does not keep the memory alive until it is told to.
    if torch.__version__ < "2.10":

        def __call__(self) -> Any:
            storage = super().__call__()
            if storage is None or holders_of(storage) < 0:
                return None
            storage._fix_weakref()
            return storage


def is_dense(x: torch.Tensor) -> bool:
    """Whether its storage and its layout say all that there is to say of it."""
    keys = torch._C._dispatch_keys(x).raw_repr()
    return (keys & _UNUSUAL_KEYS) == 0


def layout_of(x: torch.Tensor) -> Layout:
    return x.dtype, x.shape, x.stride(), x.storage_offset()  # type: ignore[return-value]


def view_of(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    dtype, shape, strides, offset = layout
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, offset, shape, strides)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def holders_of(storage: torch.UntypedStorage) -> int:
    """Return how many tensors are views of it."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def try_lazy_clone(x: torch.Tensor, storage: Any) -> torch.Tensor | None:
    # NumPy's views write through a pointer that they already have.
    if not storage.resizable() or (x.is_cpu and storage.is_shared()):
        return None
    try:
        return lazy_clone(x)
    except RuntimeError:
        # Its memory is from an allocator that does not allow it, such as pinned memory.
        return None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own ops from every mode and subclass."""
    with _native._DisableTorchDispatch(), _native.DisableTorchFunction():
        yield
