"""Follow the bytes that tensors hold on a device, from one mark to the next.

No meter changes the peak statistics that the user reads, or keeps the user's profiler
from starting.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from typing import Any, NamedTuple, TYPE_CHECKING

import torch

from ..costs.kernels import start_cpu_profiler
from ..device import allocator
from ..device.peaks import has_statistics, in_use, PeakFollower


if TYPE_CHECKING:
    from .census import Storages


class Reading(NamedTuple):
    """The bytes allocated now, and the most allocated and reserved since the last."""

    level: int = 0
    high: int = 0
    reserved: int = 0


class Meter:
    """This one measures nothing. It is for an allocator that keeps no statistics."""

    is_blocked, is_running = True, False

    def start(self, total: int, storages: Storages) -> None:
        """total and storages are from a census."""

    def stop(self) -> None:
        pass

    def release_cache(self) -> None:
        """Have the allocator give back its free blocks, if it keeps any."""

    def level(self, total: int) -> int:
        """Return the bytes in use. A census's total lacks what libraries hold."""
        return total

    def mark(self) -> None:
        pass

    def read(self) -> list[Reading]:
        """Return a reading for each mark since the last call."""
        return []

    def glance(self) -> Reading:
        """Return what has been seen since the last mark or glance, if that is cheap."""
        return Reading()


class AcceleratorMeter(Meter):
    """The allocator counts for us."""

    is_blocked = False

    def __init__(self, device: torch.device) -> None:
        self._device, self._follower = device, PeakFollower(device)
        self.is_running = False
        self._readings: list[Reading] = []

    def start(self, total: int, storages: Storages) -> None:
        self.release_cache()
        self._follower.take()
        self.is_running, self._readings = True, []

    def release_cache(self) -> None:
        allocator.release_cache(self._device)

    def stop(self) -> None:
        self.is_running = False

    def level(self, total: int) -> int:
        return in_use(self._device).allocated

    def mark(self) -> None:
        self._readings.append(self.glance())

    def read(self) -> list[Reading]:
        readings, self._readings = self._readings, []
        return readings

    def glance(self) -> Reading:
        now, peak = self._follower.take()
        return Reading(now.allocated, *peak)


class CpuMeter(Meter):
    """The CPU's allocator tells only a profiler, and only of blocks made under one.

    So this starts from a census, and has the older blocks announce their own end.
    """

    _MARK, _FREED = "memory_budget::mark", "memory_budget::freed "

    def __init__(self, device: torch.device) -> None:
        self._thread: int | None = None
        self._level = self._high = 0
        self._finalizers: list[weakref.finalize[..., torch.UntypedStorage]] = []

    @property
    def is_running(self) -> bool:  # type: ignore[override]
        return self._thread is not None

    @property
    def is_blocked(self) -> bool:  # type: ignore[override]
        """A thread can have only one profiler, and the user's comes first."""
        if self.is_running:
            return self._thread != threading.get_ident()
        return torch.autograd._profiler_enabled()

    def start(self, total: int, storages: Storages) -> None:
        self.stop()
        if self.is_blocked:
            return
        self._level = self._high = total
        for storage in storages.values():
            name = f"{self._FREED}{storage.nbytes()}"
            self._finalizers.append(weakref.finalize(storage, self._note, name))
            self._finalizers[-1].atexit = False
        self._thread = threading.get_ident()
        self._listen()

    def stop(self) -> None:
        if self._thread == threading.get_ident():
            self._events()
            self._thread = None
            while self._finalizers:
                self._finalizers.pop().detach()

    def mark(self) -> None:
        self._note(self._MARK)

    def read(self) -> list[Reading]:
        if self._thread != threading.get_ident():
            return []
        readings, announced = [], 0
        for name, change in self._events():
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

    def _listen(self) -> None:
        start_cpu_profiler()
        # Ops are of no interest, and a compile runs a great many.
        torch.autograd._enable_record_function(False)

    def _events(self) -> list[tuple[str, int]]:
        torch.autograd._enable_record_function(True)
        events: Any = itertools.chain(*torch.autograd._disable_profiler_legacy())
        in_order = sorted(events, key=lambda event: event.start_us())
        return [(event.name(), event.cpu_memory_usage()) for event in in_order]

    def _note(self, name: str) -> None:
        if self._thread == threading.get_ident():
            torch.autograd._enable_record_function(True)
            with torch._C._profiler._RecordFunctionFast(name):
                pass
            torch.autograd._enable_record_function(False)


def meter_for(device: torch.device) -> Meter:
    if device.type == "cpu":
        return CpuMeter(device)
    # With caching turned off, the statistics stay at zero.
    is_counted = has_statistics(device) and in_use(device).allocated > 0
    return AcceleratorMeter(device) if is_counted else Meter()
