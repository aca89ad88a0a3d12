"""Keeps the highest figures of a run, and words the warnings about them."""

from __future__ import annotations

import logging
import math
import warnings
from typing import Any, TYPE_CHECKING

from ..graph.sizes import format_bytes


if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..device.base import Device, Reading
    from .limit import Limit
    from .placement import Placement
    from .report import MemoryReport


log = logging.getLogger(__name__)

# Below this share of the limit, a part of the memory is not worth acting on.
WORTH_ADVICE = 0.05
# The time of the matmuls leaves out replays and all other kernels, which add this much.
_SLOW_LINK = 1.5


class Monitor:
    """Keeps the highest figures of a run. Each cause gets one warning."""

    def __init__(self, limit: Limit | None, device: Device) -> None:
        self._limit, self._device = limit, device
        # The highest step, in bytes allocated and in bytes reserved.
        self.measured = self.reserved = 0
        # The same for the steps that show what the script needs: those that ran only
        # base plans, and skipped no batch.
        self.needed_allocated = self.needed = 0
        self.warned: set[str] = set()
        # The line that has had a lazy output computed in this step, and its bytes.
        self.read: tuple[str, int] | None = None

    def record(self, peak: Reading, shows_need: bool) -> None:
        self.measured = max(self.measured, peak.high)
        self.reserved = max(self.reserved, peak.reserved)
        if shows_need:
            self.needed_allocated = max(self.needed_allocated, peak.high)
            self.needed = max(self.needed, peak.reserved)

    @property
    def needs_more(self) -> bool:
        return self._limit is not None and self.needed > self._limit.hard

    def say_plans_were_too_high(self, limit: Limit, peak: Reading) -> None:
        # On a card of that size, the allocator would have given its cache back.
        is_cache = self._device.can_release_cache() and peak.high <= limit.allocated
        message = (
            f"is {format_bytes(limit.reserved)}, but a step took "
            f"{format_bytes(peak.reserved)}{' with its cache' * is_cache}, which is "
            f"more than was predicted. {self._about_read()}Lower plans are being made."
        )
        if is_cache or peak.reserved <= limit.hard:
            log.warning("%s %s", limit.setting, message)
        else:
            self.warn("over", message)

    def say_the_cache_is_emptied(self, limit: Limit, peak: Reading) -> None:
        log.warning(
            "%s is %s, but a step took %s with its cache. From now on the cache is "
            "emptied after each step.",
            limit.setting,
            format_bytes(limit.reserved),
            format_bytes(peak.reserved),
        )

    def say_more_is_offloaded(self, limit: Limit, peak: Reading) -> None:
        """Warn, and forget that step, which no longer shows what the script needs."""
        self.warn(
            "offloading",
            f"is {format_bytes(limit.reserved)}, but a step took "
            f"{format_bytes(peak.reserved)} under the lowest plans. "
            f"{self._about_read()}More will be moved to the host.",
        )
        self.needed = self.needed_allocated = 0

    def judge_inference(self, peak: Reading) -> None:
        """Warn if a call between batches passed the budget. No plan could help it."""
        self.record(peak, shows_need=False)
        if self._limit is not None and peak.high > self._limit.hard:
            self.warn(
                "inference",
                f"was exceeded by a forward pass that took {format_bytes(peak.high)}. "
                f"It has no backward pass, so it saves nothing that could be "
                f"recomputed. Use a smaller batch for it.",
            )

    def judge_pace(self, placement: Placement | None, is_steady: bool) -> None:
        """Say once if a step's weights take longer to fetch than its matmuls to run."""
        if placement is None or self._limit is None:
            return
        streamer = placement.streamer
        size, seconds = streamer.fetcher.fetched_bytes, streamer.seconds
        streamer.fetcher.fetched_bytes, streamer.seconds = 0, 0
        if not (is_steady and seconds and streamer.is_counting):
            return
        streamer.is_counting = False
        if (ratio := size / self._device.host_bytes_per_second / seconds) > _SLOW_LINK:
            log.warning(
                "%s has %s of weights on the host, and each step fetches %s. The link "
                "sets the pace. A batch %d times as large would hide that.",
                self._limit.setting,
                format_bytes(placement.weight_bytes),
                format_bytes(size),
                math.ceil(ratio),
            )

    def say_a_batch_was_skipped(self, peak: Reading) -> None:
        self.warn(
            "skipped",
            f"was exceeded by a step that took {format_bytes(peak.reserved)}. It began "
            f"a batch while the activations of another, which got no backward pass, "
            f"were still held. Delete the loss and outputs of a batch that you skip.",
        )

    def say_it_cannot_be_met(self, report: MemoryReport, lowest: int) -> None:
        parts = report.parts()
        parts.append(("reserved but free", self.needed - self.needed_allocated))
        sizes = "; ".join(f"{name}: {format_bytes(n)}" for name, n in parts if n)
        advice = self._limit and advice_on_fixed_memory(report, self._limit)
        self.warn(
            "cannot",
            f"cannot be met on {self._device.where}. The lowest that would do is "
            f"{format_bytes(lowest)} ({lowest} bytes). Its parts are {sizes}. "
            f"{self._about_read()}{about_the_host(report.left_alone)}"
            f"{advice or 'Use a smaller batch, or train fewer parameters.'}",
        )

    def _about_read(self) -> str:
        if self.read is None:
            return ""
        line, size = self.read
        return (
            f"{line} reads an output of {format_bytes(size)}, which would otherwise "
            f"take no memory. "
        )

    def say_it_may_be_exceeded(self, why: str) -> None:
        self.warn("failed", f"may be exceeded: {why}. The lowest plans are kept.")

    def warn(self, cause: str, message: str) -> None:
        if self._limit is not None and cause not in self.warned:
            self.warned.add(cause)
            warnings.warn(f"{self._limit.setting} {message}", stacklevel=2)


def about_the_host(left_alone: Iterable[str]) -> str:
    """Return the sentences on what could not be offloaded, if anything."""
    found = [f"{name[0].upper()}{name[1:]}. " for name in left_alone if "stays" in name]
    return "".join(found)


def advice_on_fixed_memory(sizes: Any, limit: Limit) -> str:
    """Return the advice if no batch could fit. sizes is a report or a snapshot."""
    fixed = sizes.parameters + sizes.gradients + sizes.optimizer_state
    if fixed <= (1 - WORTH_ADVICE) * limit.reserved:
        return ""
    return (
        f"The parameters, their gradients and the optimizer's state take "
        f"{format_bytes(fixed)} whatever the batch. Train fewer parameters, as with "
        f"LoRA, shard them with FSDP, or use a narrower dtype."
    )
