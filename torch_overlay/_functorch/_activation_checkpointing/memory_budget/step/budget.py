"""Reads the budget for a whole step, and turns it into bytes of a device."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path
from typing import NamedTuple, TYPE_CHECKING

from ..device import allocator
from ..options import read_size, shown


if TYPE_CHECKING:
    import torch


# No model trains in less, so a smaller number has surely lost its unit.
_LEAST_BARE_NUMBER = 1 << 20
# On the CPU, "auto" leaves the rest for fragmentation and for all that is no tensor.
_AUTO_SHARE = 0.88
# It is rounded down to such a part of the device, so that each run plans alike.
_AUTO_STEPS = 64


class StepBudget(NamedTuple):
    # For messages.
    text: str
    # With neither, it is what the device has free.
    size: int | None = None
    share: float | None = None

    @property
    def is_auto(self) -> bool:
        return self.size is None and self.share is None

    def in_bytes(self, device: torch.device, in_use: int) -> int:
        if self.size is not None:
            return self.size
        if device.type != "cpu":
            most, total = allocator.capacity(device)
            return most if self.share is None else int(self.share * total)
        available, total = _host_capacity(in_use)
        if self.share is not None:
            return int(self.share * total)
        step = total // _AUTO_STEPS
        return int(_AUTO_SHARE * available) // step * step or int(
            _AUTO_SHARE * available
        )


def parse_step_budget(setting: object, name: str) -> StepBudget | None:
    word = setting.strip().lower() if isinstance(setting, str) else None
    if setting is None or word in ("", "none"):
        return None
    text = f"The memory budget ({shown(setting)})"
    if word == "auto":
        return StepBudget(text)
    if percent := re.fullmatch(r"(\d+\.?\d*)\s*%", word or "", re.ASCII):
        if 0 < float(percent[1]) <= 100:
            return StepBudget(text, share=float(percent[1]) / 100)
    amount, has_unit = read_size(setting)
    if math.isnan(amount) or amount < (1 if has_unit else _LEAST_BARE_NUMBER):
        raise ValueError(
            f"{name} is {shown(setting)}, but must be a size ('24GiB', '24 GB', "
            f"'512mib'), a number of bytes from 2**20 up (24e9), a share of the device "
            f"('90%'), 'auto' or None."
        )
    return StepBudget(text, size=int(amount))


def _host_capacity(in_use: int) -> tuple[int, int]:
    """Return what this process could have, with what it has, and the host's size."""
    page = os.sysconf("SC_PAGE_SIZE")
    free = total = os.sysconf("SC_PHYS_PAGES") * page
    with contextlib.suppress(OSError, IndexError):
        text = Path("/proc/meminfo").read_text()
        free = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", text)[0])
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    # The ranks on one machine share its memory.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(free // ranks + in_use, total // ranks), total // ranks
