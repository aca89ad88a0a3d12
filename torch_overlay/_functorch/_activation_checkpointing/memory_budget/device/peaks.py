"""Lets several readers share the peak statistics of an accelerator's allocator.

The allocator keeps one peak, so seeing the peak of an interval takes a reset. Before
any reset, ours or the user's, the peak so far is handed to everyone else who follows
it. torch.cuda, torch.xpu and torch.accelerator call the two functions for the user, who
therefore reads the same figures as if we had never reset anything.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any, NamedTuple

import torch


# The allocator's nested dictionary. Each statistic has a "current" and a "peak".
Stats = dict[str, Any]


class Bytes(NamedTuple):
    """What tensors hold, and what the allocator has taken from the device for them."""

    allocated: int = 0
    reserved: int = 0


# The backward pass has a thread for each device.
_lock = threading.RLock()
# By device index: the statistics as they would stand without our resets.
_users: dict[int, Stats] = {}
_followers: weakref.WeakSet[PeakFollower] = weakref.WeakSet()


def with_users_peaks(index: int, stats: Stats) -> Stats:
    """Put back into stats the peaks that our resets have removed."""
    if index in _users:
        _raise_peaks(stats, _users[index])
    return stats


def before_users_reset(index: int) -> None:
    with _lock:
        _users.pop(index, None)
        if _followers:
            _tell_followers(index, torch._C._accelerator_getDeviceStats(index))


def has_statistics(device: torch.device) -> bool:
    """Whether its allocator keeps any. The CPU's and pluggable ones do not."""
    if device.type not in ("cuda", "xpu"):
        return False
    try:
        return bool(torch.accelerator.memory_stats(device))
    except RuntimeError:
        return False


def in_use(device: torch.device) -> Bytes:
    return _bytes(torch._C._accelerator_getDeviceStats(device.index), "current")


class PeakFollower:
    """Follows the peak of a device that has statistics, from one take to the next."""

    def __init__(self, device: torch.device) -> None:
        self.index, self.peak = device.index, Bytes()
        with _lock:
            _followers.add(self)
        self.take()

    def take(self) -> tuple[Bytes, Bytes]:
        """Return what is in use now, and the most since the last call."""
        with _lock:
            stats = torch._C._accelerator_getDeviceStats(self.index)
            _tell_followers(self.index, stats)
            _users[self.index] = with_users_peaks(self.index, stats)
            torch._C._accelerator_resetPeakStats(self.index)
            now = _bytes(stats, "current")
            peak, self.peak = self.peak, now
        return now, peak


def _tell_followers(index: int, stats: Stats) -> None:
    peak = _bytes(stats, "peak")
    for follower in _followers:
        if follower.index == index:
            follower.peak = Bytes(*map(max, follower.peak, peak))


def _bytes(stats: Stats, which: str) -> Bytes:
    return Bytes(*(stats[f"{name}_bytes"]["all"][which] for name in Bytes._fields))


def _raise_peaks(stats: Stats, earlier: Stats) -> None:
    for key, value in earlier.items():
        if key == "peak":
            stats[key] = max(stats[key], value)
        elif isinstance(value, dict) and key in stats:
            _raise_peaks(stats[key], value)
