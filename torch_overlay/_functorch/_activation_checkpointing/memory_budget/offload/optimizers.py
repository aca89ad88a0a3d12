"""Lets an element-wise optimizer step on a few parameters at a time, on the device.

On the host's memory each of its passes would cross the link. This way every tensor
crosses it once in each direction.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch
from torch import optim

from ..graph.sizes import tensors_in
from ..storages import is_dense, unobserved


if TYPE_CHECKING:
    from collections.abc import Iterator


# Each updates a parameter from its own gradient and state alone.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop, optim.ASGD),
)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def state_of(optimizer: Any, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return tensors_in([optimizer.state.get(x, {}) for x in parameters])


def may_step_in_parts(optimizer: Any) -> bool:
    return type(optimizer) in _ELEMENTWISE and all(
        map(is_dense, parameters_of(optimizer))
    )


def parts_of(parameters: list[torch.Tensor], size: int) -> list[list[torch.Tensor]]:
    """Group parameters into parts of at most size bytes, the largest first."""
    parts: list[list[torch.Tensor]] = []
    total = 0
    for x in sorted(parameters, key=lambda x: -x.nbytes):
        total += x.nbytes
        if not parts or total > size:
            parts.append([])
            total = x.nbytes
        parts[-1].append(x)
    return parts


@contextlib.contextmanager
def only(optimizer: Any, part: list[torch.Tensor]) -> Iterator[None]:
    """Hide all other parameters from the optimizer."""
    wanted, before = {*map(id, part)}, [g["params"] for g in optimizer.param_groups]
    try:
        for group in optimizer.param_groups:
            group["params"] = [x for x in group["params"] if id(x) in wanted]
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, before):
            group["params"] = parameters


@contextlib.contextmanager
def on_device(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Give tensors that are on the host a copy for their data, and then copy it back.

    Those that share a storage stay as they are, since each copy would miss the updates
    of the others. So do those for which the device has no room.
    """
    lent = []
    with unobserved(), contextlib.suppress(torch.OutOfMemoryError):
        sharers = Counter(x.untyped_storage()._cdata for x in tensors)
        for x in [x for x in tensors if sharers[x.untyped_storage()._cdata] == 1]:
            home, x.data = x.data, x.data.clone()
            lent.append((x, home))
    try:
        yield
    finally:
        with unobserved():
            for x, home in lent:
                x.data = home.copy_(x.data)
