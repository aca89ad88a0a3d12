"""Finds the tensors on a device, among Python's objects, and says what they are for."""

from __future__ import annotations

import contextlib
import gc
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..graph.sizes import tensors_in
from ..heads.lazy_tensor import LazyTensor
from ..offload.mapped import home_of


if TYPE_CHECKING:
    from collections.abc import Iterable

# By the address of the storage itself, which views share.
Storages = dict[int, torch.UntypedStorage]


class MemorySnapshot(NamedTuple):
    """The bytes on a device at one time, and what they are for."""

    total: int = 0
    parameters: int = 0
    # What there will be, once every parameter that is trained has its gradient.
    gradients: int = 0
    # Those that exist now.
    live_gradients: int = 0
    optimizer_state: int = 0
    # The parameters that require a gradient, even if no optimizer has them.
    trainable: int = 0
    # The parameters' size if none were sharded.
    model: int = 0
    has_optimizer: bool = False


def take_snapshot(
    device: torch.device,
) -> tuple[MemorySnapshot, list[torch.UntypedStorage], list[torch.optim.Optimizer]]:
    """Walk Python's objects. Also return the storages and the optimizers found."""
    kinds = (
        torch.Tensor,
        torch.optim.Optimizer,
        torch.nn.parallel.DistributedDataParallel,
    )
    # isinstance would wake lazy modules and proxies, by asking for their class.
    objects = gc.get_objects()
    ids = {id(kind): kind for kind in map(type, objects)}
    wanted = {key for key, kind in ids.items() if issubclass(kind, kinds)}
    found = [x for x in objects if id(type(x)) in wanted]
    del objects
    tensors, optimizers, wrappers = (
        [x for x in found if issubclass(type(x), kind)] for kind in kinds
    )
    with torch._C.DisableTorchFunction():
        parameters = [
            x
            for x in tensors
            if isinstance(x, torch.nn.Parameter) and storages_of([x], device)
        ]
        gradients = [x.grad for x in parameters if x.is_leaf and x.grad is not None]
        storages = storages_of([*tensors, *gradients], device)
        # DDP's buckets have no Python object, unless the gradients are views of them.
        buckets = sum(
            _size([x for x in ddp.parameters() if _has_bucket(ddp, x)], device)
            for ddp in wrappers
            if hasattr(ddp, "reducer")
        )
        trainable = _size([x for x in parameters if x.requires_grad], device)
        snapshot = MemorySnapshot(
            total=sum(s.nbytes() for s in storages.values()) + buckets,
            parameters=_size(parameters, device),
            gradients=trainable,
            live_gradients=_size(gradients, device),
            trainable=trainable,
            model=sum(x.numel() * x.element_size() for x in parameters),
        )
    return updated(snapshot, optimizers, device), [*storages.values()], optimizers


def updated(
    snapshot: MemorySnapshot, optimizers: list[Any], device: torch.device
) -> MemorySnapshot:
    """Bring up to date what the optimizers can tell, which takes no walk.

    A model that none of them trains, such as a reference model, gets no gradients.
    """
    if not (trained := trained_by(optimizers, device)):
        return snapshot._replace(has_optimizer=bool(optimizers))
    with torch._C.DisableTorchFunction():
        state = tensors_in([[*getattr(o, "state", {}).values()] for o in optimizers])
        return snapshot._replace(
            gradients=sum(size for _, size in trained),
            live_gradients=sum(size for x, size in trained if x.grad is not None),
            optimizer_state=_size(state, device),
            has_optimizer=True,
        )


def trained_by(
    optimizers: list[Any], device: torch.device
) -> list[tuple[torch.Tensor, int]]:
    """Return each parameter that they train, with the bytes of its gradient here."""
    with torch._C.DisableTorchFunction():
        # Several parameters may be views of one storage.
        return [
            (x, min(_size([x], device), x.numel() * x.element_size()))
            for x in parameters_in(optimizers).values()
            if x.requires_grad and x.is_leaf
        ]


def parameters_in(optimizers: list[Any]) -> dict[int, torch.Tensor]:
    """Return each by its id."""
    groups = [group for o in optimizers for group in getattr(o, "param_groups", ())]
    return {id(x): x for group in groups for x in group["params"]}


def _size(tensors: Iterable[torch.Tensor], device: torch.device) -> int:
    return sum(storage.nbytes() for storage in storages_of(tensors, device).values())


def storages_of(tensors: Iterable[torch.Tensor], device: torch.device) -> Storages:
    found, pending = {}, list(tensors)
    for x in pending:
        # Fake, lazy and functional tensors have none, or refuse in various ways.
        with contextlib.suppress(RuntimeError, ValueError, AttributeError):
            if isinstance(x, LazyTensor):
                # Its values, if it has any, are another tensor's.
                continue
            if is_traceable_wrapper_subclass(x):
                pending += tensors_in(
                    [getattr(x, n) for n in x.__tensor_flatten__()[0]]
                )
            elif x.layout == torch.sparse_coo:
                pending += [x._indices(), x._values()]
            elif _is_real(x):
                storage = x.untyped_storage()
                if storage.device == device and home_of(storage) is None:
                    found[storage._cdata] = storage
    return found


def _is_real(x: Any) -> bool:
    return not x._python_dispatch and not torch._is_functional_tensor(x)


def _has_bucket(ddp: Any, parameter: torch.Tensor) -> bool:
    is_view = parameter.grad is not None and ddp.gradient_as_bucket_view
    return parameter.requires_grad and not is_view
