"""Runs a training script in its own process, under a hard limit, and watches it."""

from __future__ import annotations

import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import tensor_bytes
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .library_scripts import LIBRARY_SCRIPTS
from .scripts import Job, SCRIPTS


@dataclasses.dataclass
class Outcome:
    """Of the fullest rank, bar the losses. Peaks are by optimizer step."""

    peaks: list[int] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    # The graphs that had been compiled by then.
    compiles: list[int] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    cache_misses: int = 0
    report: str = ""
    recompute_share: float = 0
    # What the script died of, if it did.
    error: str = ""

    @property
    def peak(self) -> int:
        return max(self.peaks)


def launch(
    script: str,
    job: Job,
    budget: int | None = None,
    limit: int | None = None,
    cache: str | None = None,
) -> Outcome:
    """The budget is passed only in its variable. limit is enforced where it can be."""
    variables = {k: v for k, v in os.environ.items() if k != "TORCH_MEMORY_BUDGET"}
    variables |= {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    if job.device == "cpu" and tensor_bytes.is_available():
        variables |= tensor_bytes.preloading()
    if budget is not None:
        variables["TORCH_MEMORY_BUDGET"] = f"{budget}B"
        variables["TORCH_MEMORY_AUTO_COMPILE_BACKEND"] = job.backend
    if cache is not None:
        variables["TORCHINDUCTOR_CACHE_DIR"] = cache
    command = [sys.executable]
    if script.endswith(("ddp", "fsdp2")):
        variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command += ["-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with tempfile.TemporaryDirectory() as folder:
        order = json.dumps([script, dataclasses.asdict(job), limit, folder])
        done = subprocess.run(
            [*command, "-m", __spec__.name, order],
            env=variables,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=3600,
        )
        ranks = [
            Outcome(**json.loads(f.read_text()))
            for f in sorted(Path(folder).glob("*.json"))
        ]
    if done.returncode:
        return Outcome(error=done.stderr[-4000:])
    warned = [message for rank in ranks for message in rank.warnings]
    highest = max(ranks, key=lambda rank: rank.peak)
    return dataclasses.replace(highest, losses=ranks[0].losses, warnings=warned)


def _take_peak(device: str) -> int:
    if device == "cpu":
        if tensor_bytes.is_loaded():
            return tensor_bytes.take_peak()
        return torch.compiler.memory_report().measured_peak or 0
    peak = torch.accelerator.max_memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    return peak


def main() -> None:
    from torch._dynamo.utils import counters

    script, fields, limit, folder = json.loads(sys.argv[1])
    job, outcome = Job(**fields), Outcome()
    if limit and tensor_bytes.is_loaded():
        tensor_bytes.cap(limit)
    elif limit and job.device == "cuda":
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0))
    clock = time.perf_counter()

    def after_step(*args: Any) -> None:
        nonlocal clock
        outcome.peaks.append(_take_peak(job.device))
        outcome.compiles.append(counters["aot_autograd"]["ok"])
        outcome.seconds.append(-clock + (clock := time.perf_counter()))

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome.losses = (SCRIPTS | LIBRARY_SCRIPTS)[script](job)
    outcome.warnings = [str(w.message) for w in caught if "budget" in str(w.message)]
    outcome.cache_misses = sum(
        counters["aot_autograd"][f"autograd_cache_{k}"] for k in ("miss", "bypass")
    )
    if "TORCH_MEMORY_BUDGET" in os.environ:
        report = torch.compiler.memory_report()
        outcome.report, outcome.recompute_share = str(report), report.recompute_share
    file = Path(folder, f"{os.environ.get('RANK', 0)}.json")
    file.write_text(json.dumps(dataclasses.asdict(outcome)))


if __name__ == "__main__":
    main()
