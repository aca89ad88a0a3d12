"""Shows a training script run out of memory, and then fit with one variable set.

Exits with 1 if the budget is exceeded or a loss is wrong.
"""

from __future__ import annotations

import argparse
import sys

import tensor_bytes
import torch
from benchmarks.launch import launch, Outcome
from benchmarks.runs import misses
from benchmarks.scripts import Job


# A transformer in a plain loop, with no torch.compile: see benchmarks/scripts.py.
SCRIPT = "no-compile"
SHARE = 0.6


def describe(run: Outcome) -> str:
    if run.error:
        return f"It dies: {run.error.strip().splitlines()[-1]}"
    losses = " ".join(f"{loss:.4f}" for loss in run.losses)
    return f"Losses: {losses}\nPeak: {run.peak / 1e6:.1f} MB"


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    job = Job(device=accelerator.type if accelerator else "cpu")
    if accelerator:
        # Large enough for the allocator's blocks and the libraries not to matter.
        job.width, job.layers, job.batch = 256, 12, 256
    can_limit = job.device == "cuda" or (
        not accelerator and tensor_bytes.is_available()
    )

    print(
        f"1. A training script on {job.device}, with all the memory that it wants.",
        flush=True,
    )
    free = launch(SCRIPT, job)
    print(describe(free))
    if free.error:
        return 1
    budget = int(SHARE * free.peak) // 10**6 * 10**6

    print(f"\n2. The same under a hard limit of {budget // 10**6} MB.", flush=True)
    has_died = True
    if can_limit:
        limited = launch(SCRIPT, job, limit=budget)
        has_died = "memory" in limited.error
        print(describe(limited))
    else:
        print("No limit can be set here, so the peak is only measured.")

    print(
        f"\n3. The same again, with TORCH_MEMORY_BUDGET={budget // 10**6}MB.",
        flush=True,
    )
    run = launch(SCRIPT, job, budget, limit=budget)
    print(
        describe(run), "\nprint(torch.compiler.memory_report())", run.report, sep="\n"
    )
    problems = misses(run, free, budget, job, SCRIPT) + ["the limit did nothing"] * (
        not has_died
    )
    if problems:
        print("Failed:", ", ".join(problems), file=sys.stderr)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
