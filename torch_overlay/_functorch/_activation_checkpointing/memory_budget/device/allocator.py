"""What an accelerator's caching allocator can get, and what it loses on the way.

A card runs out of what is reserved. That exceeds what tensors hold by the free blocks
that are too small, or in the wrong place, for the next request.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .peaks import has_statistics, in_use


# Kernels' code and libraries' handles are loaded outside the allocator, on first use.
_SHARE_FOR_LIBRARIES = 0.02
# Free memory differs a little from run to run. Only so many of its leading bits are
# kept, so that each run makes the same plans and finds them in the cache.
_BITS_KEPT = 7

# The most that may be reserved on each device that has a budget for the whole step.
limits: dict[torch.device, int] = {}


def capacity(device: torch.device) -> tuple[int, int]:
    """Return the most that this process can reserve, and the size of the device."""
    module = torch.get_device_module(device)
    if device.type == "mps":
        return (module.recommended_max_memory(),) * 2
    free, total = module.mem_get_info(device)
    has_stats = has_statistics(device)
    most = free + (in_use(device).reserved if has_stats else 0)
    most = int(most * (1 - _SHARE_FOR_LIBRARIES))
    noise = max(most.bit_length() - _BITS_KEPT, 0)
    most = most >> noise << noise
    if has_stats and hasattr(module, "get_per_process_memory_fraction"):
        most = min(most, int(module.get_per_process_memory_fraction(device) * total))
    return most, total


def available(device: torch.device, wanted: float) -> int:
    """Return how much more may be reserved. Empty the cache if wanted takes that."""
    most = min(capacity(device)[0], limits.get(device, sys.maxsize))
    if most - in_use(device).reserved < wanted:
        release_cache(device)
    return most - in_use(device).reserved


def release_cache(device: torch.device) -> None:
    """Give free blocks back, so that what is reserved next shows what is needed."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).empty_cache()


def has_private_pools(device: torch.device) -> bool:
    """CUDA graphs keep one, whose free blocks serve nothing else and stay reserved."""
    return _native_settings(device) is not None and any(
        segment["device"] == device.index and any(segment["segment_pool_id"])
        for segment in torch.cuda.memory_snapshot()
    )


class ExpandableSegments:
    """Turns them on, unless the user has decided the matter or the card lacks them.

    The allocator can then give back any free page, and so loses a few percent to
    fragmentation instead of a tenth. Tensors that exist already stay where they are.
    """

    def __init__(self, device: torch.device) -> None:
        # The user's settings, if we have added to them.
        self._original: str | None = None
        settings = _native_settings(device)
        # The other allocator, cudaMallocAsync, maps pages by itself.
        self.is_on = settings is None or settings["expandable_segments"]
        if settings is None or self.is_on or sys.platform != "linux":
            return
        text = settings["PYTORCH_CUDA_ALLOC_CONF"]
        if "expandable_segments" in text or torch.version.hip:
            return
        self._device, self._original, self.is_on = device, text, True
        _configure(self._with(True))
        try:
            # A new stream has no cached block, so this maps a page.
            with _disable_current_modes(), torch.cuda.stream(torch.cuda.Stream(device)):
                torch.empty(1, device=device)
        except RuntimeError:
            self.restore()

    @property
    def is_our_doing(self) -> bool:
        return self._original is not None

    def restore(self) -> None:
        if self._original is None:
            return
        settings = _native_settings(self._device)
        if settings and settings["PYTORCH_CUDA_ALLOC_CONF"] == self._with(True):
            _configure(self._with(False))
            _configure(self._original)
        self._original, self.is_on = None, False

    def _with(self, is_on: bool) -> str:
        """A setting that is left out would go back to its default."""
        parts = (self._original or "").strip(", "), f"expandable_segments:{is_on}"
        return ",".join(filter(None, parts))


def _native_settings(device: torch.device) -> dict[str, Any] | None:
    if device.type != "cuda" or not has_statistics(device):
        return None
    if torch.cuda.get_allocator_backend() != "native":
        return None
    settings: dict[str, Any] = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings


def _configure(settings: str) -> None:
    name = "_accelerator_setAllocatorSettings"
    getattr(torch._C, name, torch.cuda.memory._set_allocator_settings)(settings)
