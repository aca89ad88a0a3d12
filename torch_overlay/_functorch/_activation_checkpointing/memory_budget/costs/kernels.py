"""Runs one kernel on made-up tensors, to see the memory or the time that it takes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TYPE_CHECKING, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..device import allocator
from ..device.peaks import has_statistics, PeakFollower
from ..strict import is_strict
from .safe_arguments import made_up_arguments, may_run


if TYPE_CHECKING:
    from collections.abc import Callable

    from .call import Call


log = logging.getLogger(__name__)
_T = TypeVar("_T")

# In milliseconds. Enough for a steady median, and seconds for a whole graph.
_WARM_UP, _TIMED = 2, 10


class Usage(NamedTuple):
    """The bytes that a kernel has allocated at its highest, and when it returns."""

    highest: int
    kept: int


def measure_usage(call: Call) -> Usage | None:
    """Return None if the kernel cannot, or should not, be run."""
    if call.device.type == "cpu":
        # The profiler is per thread, so this leaves the user's own undisturbed.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_try, call, _cpu_usage).result()
    return _try(call, functools.partial(_accelerator_usage, call.device))


def measure_milliseconds(call: Call) -> float | None:
    from torch._inductor.runtime.benchmarking import benchmarker

    on_cpu = call.device.type == "cpu"
    timer = benchmarker.benchmark_cpu if on_cpu else benchmarker.benchmark_gpu
    return _try(call, lambda run: float(timer(run, warmup=_WARM_UP, rep=_TIMED)))


def _try(call: Call, observe: Callable[[Callable[[], Any]], _T]) -> _T | None:
    if not may_run(call) or not _fits(call):
        return None
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_disable_current_modes())
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch._C._DisableAutocast())
            if call.device.type != "cpu":
                stack.enter_context(torch.accelerator.device_index(call.device.index))
            # A custom op may draw random numbers without saying so.
            if torch.Tag.nondeterministic_seeded in call.op.tags or not call.is_builtin:
                stack.enter_context(_fork_rng(call.device))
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


def _fits(call: Call) -> bool:
    """Allow as much again as the operands and results, for the scratch memory."""
    size = 2 * sum(x.nbytes for x in call.inputs + call.results)
    if call.device.type == "cpu":
        return size < _host_bytes()
    return has_statistics(call.device) and size < allocator.available(call.device, size)


@functools.cache
def _host_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return math.inf


def _fork_rng(device: torch.device) -> contextlib.AbstractContextManager[None]:
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device.index], device_type=device.type)


def start_cpu_profiler() -> None:
    """The legacy one, which is for this thread alone and prints nothing."""
    profiler = torch._C._profiler
    settings = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU,
        False,  # report_input_shapes
        True,  # profile_memory
        False,  # with_stack
        False,  # with_flops
        False,  # with_modules
        profiler._ExperimentalConfig(),
    )
    torch.autograd._enable_profiler_legacy(settings)


def _cpu_usage(run: Callable[[], Any]) -> Usage:
    start_cpu_profiler()
    try:
        result = run()
        # The allocator remembers a block until a profiler sees it freed.
        with torch.autograd.profiler.record_function("returned"):
            del result
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = itertools.takewhile(
        lambda event: event.name() != "returned", itertools.chain(*threads)
    )
    levels = [0, *itertools.accumulate(event.cpu_memory_usage() for event in events)]
    return Usage(max(levels), levels[-1])


def _accelerator_usage(device: torch.device, run: Callable[[], Any]) -> Usage:
    # The first call also tries out algorithms and sets up handles.
    run()
    follower = PeakFollower(device)
    before, _ = follower.take()
    result = run()
    after, peak = follower.take()
    del result
    return Usage(peak.allocated - before.allocated, after.allocated - before.allocated)
