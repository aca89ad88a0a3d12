"""Trains real architectures with TORCH_MEMORY_BUDGET equal to the size of the card.

Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys

from .cuda_models import Job
from .cuda_training import launch, Outcome, where


_BF16 = "bfloat16"
JOBS = {
    "llama8b": Job("llama8b", 22, 1, 8192, lora=True, compile="none"),
    "llama8b-long": Job("llama8b", 24, 1, 18432, lora=True, compile="none"),
    "llama8b-offload": Job("llama8b", 24, 1, 85000, lora=True, compile="none"),
    "llama8b-longest": Job(
        "llama8b", 24, 1, 200000, lora=True, compile="none", auto_compile=True
    ),
    "llama1b-offload": Job("llama1b", 7, 2, compile="none"),
    "llama1b-fsdp": Job("llama1b", 9, 2, compile="blocks", wrap="fsdp"),
    "qwen": Job("qwen0.5b", 5.2, layers=8),
    "vit": Job("vit", 4, 128, autocast=_BF16, compile="blocks"),
    "vit-accumulate": Job(
        "vit", 4.5, 128, autocast=_BF16, compile="blocks", accumulate=2
    ),
    "bert-float16": Job("bert", 5, 32, 512, layers=6, autocast="float16"),
    "moe": Job("moe", 3.5, layers=4),
    "flex": Job("flex", 4, 8, layers=4, autocast=_BF16),
    "gpt-varying": Job("gpt", 4, 8, layers=4, autocast=_BF16, varies=True, steps=10),
    "gpt-ddp": Job("gpt", 4, 8, layers=4, autocast=_BF16, wrap="ddp", steps=7),
}


def misses(job: Job, run: Outcome) -> list[str]:
    if run.error:
        return [f"ran out of memory: {run.error}"]
    checks = {
        f"warned: {run.warnings}": run.warnings,
        "mispredicted": abs(run.predicted_peak / run.last_peak - 1) > 0.02,
        "left memory unused": run.recompute_share
        and run.last_peak < 0.88e9 * job.limit,
    }
    return [name for name, failed in checks.items() if failed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument(
        "--sanitize", action="store_true", help="stop at a race between streams"
    )
    args, has_missed = parser.parse_args(), False
    print(f"On {where()}. Sizes are in GB.\n")
    print("| Run | Card | Reserved | Allocated | Predicted | Missed |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in args.runs:
        job = dataclasses.replace(JOBS[name], sanitize=args.sanitize)
        run = launch(job, has_budget=True)
        missed = misses(job, run)
        sizes = (run.reserved, run.last_peak, run.predicted_peak)
        cells = name, f"{job.limit:g}", *(f"{size / 1e9:.2f}" for size in sizes)
        print(f"| {' | '.join(cells)} | {', '.join(missed)} |", flush=True)
        has_missed |= bool(missed)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
