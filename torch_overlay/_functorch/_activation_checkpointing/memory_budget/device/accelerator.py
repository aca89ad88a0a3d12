"""Accelerators, whose caching allocators keep statistics.

A card runs out of what is reserved. That exceeds what tensors hold by the free blocks
that are too small, or in the wrong place, for the next request.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any, TYPE_CHECKING

import torch

from . import peaks, workspace_formulas
from .base import AllocationEvent, Device, KernelMemory, Meter, Reading
from .card_rates import rates_of
from .expandable_segments import ExpandableSegments, has_native_allocator


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from ..graph.op_call import OpCall


# Kernels' code and libraries' handles are loaded outside the allocator, on first use.
_SHARE_FOR_LIBRARIES = 0.02
# Free memory differs a little from run to run. Only so many of its leading bits are
# kept, so that each run makes the same plans and finds them in the cache.
_BITS_KEPT = 7
# Several times the allocations and frees of one step of a large model.
_TRACE_ENTRIES = 500_000


class Accelerator(Device):
    """Any device but the CPU. Speeds that it does not give are about an A100's."""

    bytes_per_second = 1.5e12
    launch_seconds = 1e-5
    is_accelerator = True

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._limit = sys.maxsize
        self._segments: ExpandableSegments | None = None

    def flops_per_second(self, dtype: torch.dtype) -> float:
        return 1.5e14 if dtype.itemsize < 4 else 4e13

    def capacity(self, in_use: int = 0) -> tuple[int, int]:
        module = torch.get_device_module(self.where)
        if not hasattr(module, "mem_get_info"):
            return (module.recommended_max_memory(),) * 2
        free, total = module.mem_get_info(self.where)
        now = self.in_use()
        most = int((free + (now.reserved if now else 0)) * (1 - _SHARE_FOR_LIBRARIES))
        noise = max(most.bit_length() - _BITS_KEPT, 0)
        most = most >> noise << noise
        if now and hasattr(module, "get_per_process_memory_fraction"):
            share = module.get_per_process_memory_fraction(self.where)
            most = min(most, int(share * total))
        return most, total

    def available(self, wanted: float) -> int:
        """Return how much more may be reserved, emptying the cache if wanted must."""
        most = min(self.capacity()[0], self._limit)
        if most - peaks.in_use(self.where).reserved < wanted:
            self.release_cache()
        return most - peaks.in_use(self.where).reserved

    def in_use(self) -> Reading | None:
        if not peaks.has_statistics(self.where):
            return None
        allocated, reserved = peaks.in_use(self.where)
        return Reading(allocated, allocated, reserved)

    def new_meter(self) -> Meter:
        # With caching turned off, the statistics stay at zero.
        now = self.in_use()
        return AcceleratorMeter(self) if now and now.level else Meter()

    def may_measure(self, size: int, room: float) -> bool:
        # Running out is an error here, so as much again is left for the workspace.
        size *= 2
        return size <= room and bool(self.in_use()) and size < self.available(size)

    def measure_memory(self, run: Callable[[], Any]) -> KernelMemory:
        # The first call also tries out algorithms and sets up handles.
        run()
        follower = peaks.PeakFollower(self.where)
        before = follower.take()[0].allocated
        result = run()
        after, peak = follower.take()
        del result
        return KernelMemory(peak.allocated - before, after.allocated - before)

    def measure_seconds(self, run: Callable[[], Any]) -> float:
        from torch._inductor.runtime.benchmarking import benchmarker

        return float(benchmarker.benchmark_gpu(run, warmup=2, rep=10)) / 1000

    def estimate_workspace(self, call: OpCall) -> int:
        return workspace_formulas.on_accelerator(call)

    def release_cache(self) -> None:
        if peaks.has_statistics(self.where):
            with torch.accelerator.device_index(self.where.index):
                torch.get_device_module(self.where).empty_cache()

    def limited_to(self, size: int) -> contextlib.ExitStack:
        # A generator would restore the settings as Python shuts down, and fail.
        self._limit, self._segments = size, ExpandableSegments(self.where)
        undo = contextlib.ExitStack()
        undo.callback(vars(self).update, _limit=sys.maxsize, _segments=None)
        undo.callback(self._segments.restore)
        return undo

    def allocator_settings(self) -> str:
        is_ours = self._segments is not None and self._segments.is_our_doing
        return "expandable_segments:True" * is_ours

    def can_release_cache(self) -> bool:
        is_on = self._segments is not None and self._segments.is_on
        return is_on and not self.has_private_pools()

    def fragmentation(self) -> float:
        return 0.04 if self.can_release_cache() else 0.15

    def timer_bytes(self) -> int:
        """Return the size of the buffer with which Inductor's timer clears L2."""
        return 256 * 10**6


class Cuda(Accelerator):
    """An NVIDIA or AMD card."""

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        # A graph for a card can be traced on a machine that has none.
        self._rates = None
        if torch.cuda.is_available():
            self._rates = rates_of(torch.cuda.get_device_properties(where))
            self.bytes_per_second = self._rates.memory
            self.host_bytes_per_second = self._rates.link

    def flops_per_second(self, dtype: torch.dtype) -> float:
        if self._rates is None:
            return super().flops_per_second(dtype)
        if dtype.itemsize < 4:
            is_bfloat16 = dtype is torch.bfloat16
            return self._rates.bfloat16 if is_bfloat16 else self._rates.float16
        precision = torch.backends.cuda.matmul.fp32_precision
        is_tf32 = dtype is torch.float32 and precision == "tf32"
        return self._rates.tf32 if is_tf32 else self._rates.float32

    def has_mixed_precision_matmul(self, dtype: torch.dtype) -> bool:
        if "dtype_out" not in torch.ops.aten.addmm.overloads() or torch.version.hip:
            return False
        if dtype is torch.float16:
            return not torch.backends.cuda.matmul.allow_fp16_accumulation
        return self._rates is None or self._rates.bfloat16 == self._rates.float16

    def has_exact_estimate(self, call: OpCall) -> bool:
        # cuBLAS has one workspace for all calls.
        return call.packet in workspace_formulas.MATMULS

    def release_cache(self) -> None:
        if not torch.cuda.is_current_stream_capturing():
            super().release_cache()

    def has_private_pools(self) -> bool:
        return has_native_allocator(self.where) and any(
            segment["device"] == self.where.index and any(segment["segment_pool_id"])
            for segment in torch.cuda.memory_snapshot()
        )

    def timer_bytes(self) -> int:
        from torch._inductor import config

        if config.use_experimental_benchmarker:
            return int(torch.cuda.get_device_properties(self.where).L2_cache_size)
        return super().timer_bytes()


class AcceleratorMeter(Meter):
    """Reads the allocator's own counters."""

    def __init__(self, device: Accelerator) -> None:
        self._device, self._follower = device, peaks.PeakFollower(device.where)
        self._readings: list[Reading] = []
        self._is_tracing = False

    def start(self, total: int, storages: Iterable[torch.UntypedStorage]) -> None:
        self.stop()
        self._device.release_cache()
        self._follower.take()
        self.is_running, self._readings = True, []

    def stop(self) -> None:
        if self._is_tracing:
            torch.cuda.memory._record_memory_history(None)
        self.is_running = self._is_tracing = False

    def mark(self) -> None:
        self._readings.append(self.glance())

    def read(self) -> list[Reading]:
        readings, self._readings = self._readings, []
        return readings

    def glance(self) -> Reading:
        now, peak = self._follower.take()
        return Reading(now.allocated, *peak)

    def start_trace(self) -> None:
        is_native = has_native_allocator(self._device.where)
        if is_native and not torch._C._cuda_isHistoryEnabled():
            torch.cuda.memory._record_memory_history(
                context="alloc", stacks="python", max_entries=_TRACE_ENTRIES
            )
            self._is_tracing = True

    def read_trace(self) -> list[AllocationEvent]:
        if not self._is_tracing:
            return []
        trace = torch.cuda.memory._snapshot()["device_traces"][self._device.where.index]
        self.stop()
        signs = {"alloc": 1, "free_requested": -1}
        return [
            AllocationEvent(
                signs[event["action"]] * event["size"],
                [
                    (frame["filename"], frame["line"])
                    for frame in event.get("frames", ())
                ],
            )
            for event in trace
            if event["action"] in signs
        ]
