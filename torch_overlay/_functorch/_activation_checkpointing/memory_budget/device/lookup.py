"""Finds the Device for a torch.device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from .accelerator import Accelerator, Cuda
from .cpu import Cpu


if TYPE_CHECKING:
    from collections.abc import Iterable

    from .base import Device


@functools.cache
def device_for(where: torch.device) -> Device:
    kinds: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}
    return kinds.get(where.type, Accelerator)(where)


def device_of(tensors: Iterable[torch.Tensor]) -> Device:
    """Return the first accelerator that one of the tensors is on, or else the CPU."""
    found = (x.device for x in tensors if x.device.type not in ("cpu", "meta"))
    return device_for(next(found, torch.device("cpu")))


def likely_device() -> Device:
    """Guess the training device, before any graph has shown which it is."""
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        if getattr(torch.get_device_module(accelerator), "is_initialized", bool)():
            index = torch.accelerator.current_device_index()
            if (device := device_for(torch.device(accelerator.type, index))).in_use():
                return device
    return device_for(torch.device("cpu"))
