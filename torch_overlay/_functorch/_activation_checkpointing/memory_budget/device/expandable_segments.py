"""Turns on the CUDA allocator's expandable segments for as long as a budget is set."""

from __future__ import annotations

import platform
import sys
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .peaks import has_statistics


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
        # Under WSL the first page can be mapped, and later ones fail.
        is_wsl = "microsoft" in platform.release().lower()
        if "expandable_segments" in text or torch.version.hip or is_wsl:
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


def has_native_allocator(device: torch.device) -> bool:
    """Whether CUDA's default allocator is the one in use."""
    is_cached = device.type == "cuda" and has_statistics(device)
    return is_cached and torch.cuda.get_allocator_backend() == "native"


def _native_settings(device: torch.device) -> dict[str, Any] | None:
    if not has_native_allocator(device):
        return None
    settings: dict[str, Any] = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings


def _configure(settings: str) -> None:
    name = "_accelerator_setAllocatorSettings"
    getattr(torch._C, name, torch.cuda.memory._set_allocator_settings)(settings)
