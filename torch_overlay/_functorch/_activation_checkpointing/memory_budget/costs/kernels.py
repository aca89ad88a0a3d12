"""Runs one kernel on made-up tensors, to see the memory or the time that it takes."""

from __future__ import annotations

import contextlib
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TYPE_CHECKING, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..device.lookup import device_for
from ..strict import is_strict
from .safe_arguments import made_up_arguments, may_run


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..device.base import Device, KernelMemory
    from ..graph.op_call import OpCall


log = logging.getLogger(__name__)
_T = TypeVar("_T")


def measure_memory(call: OpCall, room: float) -> KernelMemory | None:
    """Return None if the kernel cannot be run, or would take more than room."""
    device = device_for(call.device)
    if device.is_accelerator:
        return _try(call, room, device.measure_memory)
    # A profiler is per thread, so this leaves the user's own undisturbed. A new thread
    # takes on the number of threads, which oneDNN's workspace goes by, once it asks.
    with ThreadPoolExecutor(1, initializer=torch.get_num_threads) as thread:
        return thread.submit(_try, call, room, device.measure_memory).result()


def measure_seconds(call: OpCall) -> float | None:
    return _try(call, math.inf, device_for(call.device).measure_seconds)


def fork_rng(device: Device) -> contextlib.AbstractContextManager[None]:
    """Return a context that restores the generators of the CPU and of device."""
    if not device.is_accelerator:
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([device.where.index], device_type=device.where.type)


def _try(
    call: OpCall, room: float, observe: Callable[[Callable[[], Any]], _T]
) -> _T | None:
    device = device_for(call.device)
    size = sum(x.nbytes for x in call.inputs + call.results)
    if not may_run(call) or not device.may_measure(size, room):
        return None
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_disable_current_modes())
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch._C._DisableAutocast())
            if device.is_accelerator:
                stack.enter_context(torch.accelerator.device_index(call.device.index))
            # A custom op may draw random numbers without saying so.
            if torch.Tag.nondeterministic_seeded in call.op.tags or not call.is_builtin:
                stack.enter_context(fork_rng(device))
            args, kwargs = made_up_arguments(call)
            return observe(lambda: call.op(*args, **kwargs))
    except Exception as error:
        # A kernel may well refuse made-up values, or find no room.
        if is_strict() and not isinstance(
            error, (RuntimeError, ValueError, IndexError, MemoryError)
        ):
            raise
        log.debug("Could not run %s", call, exc_info=True)
        return None
