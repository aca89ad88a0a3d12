"""What the planner and the runtime may ask of a device."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, ClassVar, NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    import torch

    from ..graph.op_call import OpCall


# Times are multiples of this many seconds, so that sums are exact and ties stay ties.
_TICK = 2.0**-40


def whole_ticks(seconds: float) -> float:
    return round(seconds / _TICK) * _TICK


class KernelMemory(NamedTuple):
    """The bytes that a kernel has allocated at its highest, and when it returns."""

    highest: int
    kept: int


class Reading(NamedTuple):
    """The bytes allocated now, and the most allocated and reserved in an interval."""

    level: int = 0
    high: int = 0
    reserved: int = 0


class AllocationEvent(NamedTuple):
    """An allocation, or with a negative size a free."""

    size: int
    # The files and lines of the Python stack, innermost first.
    stack: list[tuple[str, int]]


class Meter:
    """Follows the bytes in use on a device, from one mark to the next.

    No meter changes the statistics that the user reads. This base class measures
    nothing, and serves allocators that keep no statistics.
    """

    # Whether marks are being recorded for the calling thread.
    is_running = False

    def start(self, total: int, storages: Iterable[torch.UntypedStorage]) -> None:
        """Start to record. The storages are those alive now, and total their bytes."""

    def stop(self) -> None:
        """Stop recording, and drop any trace."""

    def yield_to_profiler(self) -> None:
        """Stop, if recording would keep the user's profiler from starting."""

    def mark(self) -> None:
        """End one interval and begin the next."""

    def read(self) -> list[Reading]:
        """Return a reading for each mark since the last call."""
        return []

    def glance(self) -> Reading:
        """Return a reading since the last mark or glance, if the device keeps one."""
        return Reading()

    def start_trace(self) -> None:
        """Start to record every allocation with its stack, which is slow."""

    def read_trace(self) -> list[AllocationEvent]:
        """End the trace and return it. It is empty if it was interrupted."""
        return []


class Device(abc.ABC):
    """One device, as seen by a memory budget. Use device_for to get it."""

    # Nominal speeds. Plans depend only on their ratios, which vary less than they do.
    bytes_per_second: float
    launch_seconds: ClassVar[float]
    # Whether its allocator reserves more than tensors hold, and kernels are tuned on
    # it, so that a step which compiles takes more memory than the others.
    is_accelerator: ClassVar[bool]
    # The speed of copies to and from the host. 0 if the two share their memory.
    host_bytes_per_second: float = 0

    def __init__(self, where: torch.device) -> None:
        self.where = where

    def seconds(self, moved: int, flops: int = 0, dtype: Any = None) -> float:
        """Return the time to move so many bytes, and to multiply matrices of dtype."""
        seconds = moved / self.bytes_per_second
        if flops:
            seconds += flops / self.flops_per_second(dtype)
        return whole_ticks(seconds)

    @abc.abstractmethod
    def flops_per_second(self, dtype: torch.dtype) -> float: ...

    @abc.abstractmethod
    def capacity(self, in_use: int) -> tuple[int, int]:
        """Return the most that this process should take, and the size of the device."""

    @abc.abstractmethod
    def new_meter(self) -> Meter: ...

    @abc.abstractmethod
    def may_measure(self, size: int, room: float) -> bool:
        """Whether a kernel whose operands and results take size bytes may run now."""

    @abc.abstractmethod
    def measure_memory(self, run: Callable[[], Any]) -> KernelMemory: ...

    @abc.abstractmethod
    def measure_seconds(self, run: Callable[[], Any]) -> float: ...

    @abc.abstractmethod
    def estimate_workspace(self, call: OpCall) -> int:
        """Estimate from shapes alone how far a kernel's memory exceeds its results."""

    def has_mixed_precision_matmul(self, dtype: torch.dtype) -> bool:
        """Whether addmm can add a product of such factors into a float32 total."""
        return False

    def has_exact_estimate(self, call: OpCall) -> bool:
        return False

    def in_use(self) -> Reading | None:
        """Return what is allocated and reserved now, if the allocator counts that."""
        return None

    def release_cache(self) -> None:  # noqa: B027
        """Have the allocator give back its free blocks, if it keeps any."""

    def limited_to(self, size: int) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the allocator is set up for a budget of size."""
        return contextlib.nullcontext()

    def allocator_settings(self) -> str:
        """Return what limited_to has added to the allocator's settings."""
        return ""

    def has_private_pools(self) -> bool:
        """Whether CUDA graphs keep a pool, whose free blocks serve nothing else."""
        return False

    def can_release_cache(self) -> bool:
        """Whether the allocator would give back every free page before it failed."""
        return False

    def fragmentation(self) -> float:
        """Return the share of a step's temporary memory that a new plan may waste."""
        return 0
