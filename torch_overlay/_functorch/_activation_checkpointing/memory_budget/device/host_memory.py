"""Finds how much of the host's memory this process may count on."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Iterator


# How torchrun, Open MPI, MPICH and SLURM give the number of ranks on a machine.
_RANK_COUNTS = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "SLURM_STEP_TASKS_PER_NODE",
)
# By the controllers that a line of /proc/self/cgroup names, in version 2 and in version
# 1: the files with the limit and the usage, and the prefix of the statistics.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_and_total(root: Path = Path("/")) -> tuple[int, int]:
    """Return this rank's share of each. root has the folders proc and sys."""
    free = total = physical_bytes()
    with contextlib.suppress(OSError, IndexError):
        text = (root / "proc/meminfo").read_text()
        free = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", text)[0])
    for limit, used in _cgroups(root):
        free, total = min(free, max(limit - used, 0)), min(total, limit)
    ranks = _local_ranks()
    return free // ranks, total // ranks


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage of the process's cgroup, and of those above it."""
    lines = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, kind, path in (line.split(":", 2) for line in lines):
        if kind not in _CGROUP_FILES:
            continue
        limit, usage, prefix = _CGROUP_FILES[kind]
        own = Path(path.lstrip("/"))
        for each in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / kind / each
            # A cgroup with no limit has no such file, or has "max" in it.
            with contextlib.suppress(OSError, ValueError):
                most, used = (int((folder / x).read_text()) for x in (limit, usage))
                text = (folder / "memory.stat").read_text()
                # The kernel gives up cached files before it ends a process.
                cached = re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)", text)
                yield most, used - sum(map(int, cached))


def _local_ranks() -> int:
    for name in _RANK_COUNTS:
        if count := re.match(r"[1-9]\d*", os.environ.get(name, "").strip()):
            return int(count[0])
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # They may have been spawned by the script. As a rule each has a card.
        size = torch.distributed.get_world_size()
        return min(size, torch.cuda.device_count() or size)
    return 1
