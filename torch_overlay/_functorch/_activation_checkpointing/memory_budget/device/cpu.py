"""The CPU. Its allocator keeps no statistics, but reports to a profiler."""

from __future__ import annotations

import itertools
import os
import re
import threading
import weakref
from typing import Any, TYPE_CHECKING

import torch

from . import workspace_formulas
from .base import AllocationEvent, Device, KernelMemory, Meter, Reading
from .host_memory import free_and_total, physical_bytes


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from ..graph.op_call import OpCall


# The rest of the free memory is left for fragmentation and for all that is no tensor.
_USABLE_SHARE = 0.88
# Capacity is rounded down to this part of the host, so that each run plans alike.
_CAPACITY_STEPS = 64


class Cpu(Device):
    """The speeds are those of one core."""

    bytes_per_second = 7e9
    launch_seconds = 0
    is_accelerator = False

    def flops_per_second(self, dtype: torch.dtype) -> float:
        return 7e10

    def capacity(self, in_use: int) -> tuple[int, int]:
        free, total = free_and_total()
        usable = int(_USABLE_SHARE * min(free + in_use, total))
        return usable - usable % (total // _CAPACITY_STEPS) or usable, total

    def new_meter(self) -> Meter:
        return CpuMeter()

    def may_measure(self, size: int, room: float) -> bool:
        has_sysconf = hasattr(os, "sysconf")
        return size <= room and (not has_sysconf or 2 * size < physical_bytes())

    def measure_memory(self, run: Callable[[], Any]) -> KernelMemory:
        """No profiler may be running on the calling thread."""
        _start_profiler()
        try:
            result = run()
            # The allocator remembers a block until a profiler sees it freed.
            with torch.autograd.profiler.record_function("returned"):
                del result
        finally:
            events = _stop_profiler()
        during = itertools.takewhile(lambda event: event.name() != "returned", events)
        levels = [0, *itertools.accumulate(e.cpu_memory_usage() for e in during)]
        return KernelMemory(max(levels), levels[-1])

    def measure_seconds(self, run: Callable[[], Any]) -> float:
        from torch._inductor.runtime.benchmarking import benchmarker

        return float(benchmarker.benchmark_cpu(run, warmup=2, rep=10)) / 1000

    def estimate_workspace(self, call: OpCall) -> int:
        return workspace_formulas.on_cpu(call)


class CpuMeter(Meter):
    """Reads the allocator's events from a profiler.

    A profiler sees only its own thread, and only blocks made under one. So the meter
    starts from the storages that are alive, and has each of them announce its end.
    """

    _MARK, _FREED = "memory_budget::mark", "memory_budget::freed "

    def __init__(self) -> None:
        # Only its own thread can stop a profiler, so others may still have one of ours.
        self._profiling = threading.local()
        self._marking: int | None = None
        self._level = self._high = 0
        self._finalizers: list[weakref.finalize[..., torch.UntypedStorage]] = []

    @property
    def is_running(self) -> bool:  # type: ignore[override]
        return self._marking == threading.get_ident()

    def start(self, total: int, storages: Iterable[torch.UntypedStorage]) -> None:
        self.stop()
        # A thread can have only one profiler, and the user's comes first.
        if torch.autograd._profiler_enabled():
            return
        self._level = self._high = total
        for storage in storages:
            name = f"{self._FREED}{storage.nbytes()}"
            self._finalizers.append(weakref.finalize(storage, self._note, name))
            self._finalizers[-1].atexit = False
        self._marking = threading.get_ident()
        self._listen()

    def stop(self) -> None:
        self._marking = None
        self._events()
        while self._finalizers:
            self._finalizers.pop().detach()

    yield_to_profiler = stop

    def mark(self) -> None:
        self._note(self._MARK)

    def read(self) -> list[Reading]:
        if not self.is_running:
            return []
        readings, announced = [], 0
        for event in self._events():
            name, change = event.name(), event.cpu_memory_usage()
            if name == self._MARK:
                readings.append(Reading(self._level, self._high, self._high))
                self._high = self._level
            elif name.startswith(self._FREED):
                announced = int(name.removeprefix(self._FREED))
                self._level -= announced
            elif change:
                # The allocator may know that block too, from an earlier profile.
                self._level += 0 if change == -announced else change
                self._high, announced = max(self._high, self._level), 0
        self._listen()
        return readings

    def start_trace(self) -> None:
        self.stop()
        if not torch.autograd._profiler_enabled():
            _start_profiler(with_stack=True)
            self._profiling.is_on = True

    def read_trace(self) -> list[AllocationEvent]:
        trace, frames = [], list[str]()
        for event in self._events():
            if change := event.cpu_memory_usage():
                found = (re.match(r"(.*)\((\d+)\): ", frame) for frame in frames)
                stack = [(m[1], int(m[2])) for m in found if m and change > 0]
                trace.append(AllocationEvent(change, stack))
            elif event.kind() == "push":
                frames = event.stack()
        return trace

    def _listen(self) -> None:
        _start_profiler()
        self._profiling.is_on = True
        # Ops are of no interest, and a compile runs a great many.
        torch.autograd._enable_record_function(False)

    def _events(self) -> list[Any]:
        """Stop the calling thread's profiler, if it is ours, and return its events."""
        if not vars(self._profiling).pop("is_on", False):
            return []
        torch.autograd._enable_record_function(True)
        return _stop_profiler()

    def _note(self, name: str) -> None:
        if self.is_running:
            torch.autograd._enable_record_function(True)
            with torch._C._profiler._RecordFunctionFast(name):
                pass
            torch.autograd._enable_record_function(False)


def _start_profiler(with_stack: bool = False) -> None:
    """Start the legacy profiler, which is for this thread alone and prints nothing."""
    profiler = torch._C._profiler
    settings = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU,
        False,  # report_input_shapes
        True,  # profile_memory
        with_stack,
        False,  # with_flops
        False,  # with_modules
        profiler._ExperimentalConfig(),
    )
    torch.autograd._enable_profiler_legacy(settings)


def _stop_profiler() -> list[Any]:
    events: Any = itertools.chain(*torch.autograd._disable_profiler_legacy())
    return sorted(events, key=lambda event: event.start_us())
