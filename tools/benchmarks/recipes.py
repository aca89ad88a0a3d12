"""Trains the libraries' recipes with their defaults, and then on smaller cards.

Exits with 1 if a budget is not met, or if one of TRL's first three takes over 1.05
times the matmul FLOPs of its defaults.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import sys

from .cuda_models import Job
from .cuda_training import launch, Outcome, where


_ROOMY = 1000
# A recipe with no card of its own gets this share of what its defaults reserve.
_SHARE = 0.6
# No plan meets it, so a model that is cut small runs under the lowest.
_TINY = 0.002
RECIPES = {
    "sft": Job("llama8b", 8, steps=8, trainer="sft"),
    "qlora": Job("llama8b", 6, steps=8, trainer="sft", is_quantized=True),
    "dpo": Job("llama1b", 4, 8, 1024, steps=8, trainer="dpo"),
    "grpo": Job("qwen0.5b", 0, 8, 256, steps=4, trainer="grpo"),
    "vlm": Job("llava", 0, 8, 1024, trainer="sft"),
    "moe": Job("qwen30b", 0, trainer="sft"),
    "hybrid": Job("qwen9b", 0, 4, 1024, trainer="sft"),
    "flux": Job("flux", 0, 1, 1024),
    "wan": Job("wan", 0, 1, 49),
    "whisper": Job("whisper", 0, 16, 128),
    "fsdp2": Job("llama1b", 0, wrap="fsdp"),
}


def _run(job: Job, limit: float, budget: float = 0) -> Outcome:
    module = f"benchmarks.{'trl' if job.trainer else 'recipe'}_training"
    job = dataclasses.replace(job, limit=limit, budget=budget)
    return launch(job, budget > 0, module=module)


def compare_memory(name: str, job: Job) -> bool:
    theirs = _run(job, _ROOMY)
    runs, taken, is_met = {"None": theirs}, theirs.reserved / 1e9, True
    sizes = [job.limit or round(_SHARE * taken, 2)]
    sizes += [round(taken, 2), round(2 * taken)] if job.limit else []
    for size in sizes:
        runs[f"{size:g}"] = _run(job, size, size)
    for budget, run in runs.items():
        found = run.reserved, run.measured_peak, run.predicted_peak, run.pinned_bytes
        cells = [*(f"{size / 1e9:.2f}" for size in found), f"{run.matmul_flops:.3e}"]
        cells.append(f"{run.start_seconds:.0f} s, {run.cpu_seconds:.0f} s")
        if run.error or run.warnings:
            print(run.error, *run.warnings, file=sys.stderr)
            cells, is_met = ["Does not fit", *[""] * 5], False
        is_met &= not job.limit or run.matmul_flops <= 1.05 * theirs.matmul_flops
        print(f"| {' | '.join([name, budget, *cells])} |", flush=True)
    return is_met


def compare_losses(name: str, job: Job) -> bool:
    length = {"wan": 5, "flux": 32, "grpo": 4}.get(name, 16)
    # GRPO draws eight samples for each prompt.
    batch = job.batch if name == "grpo" else min(job.batch, 2)
    job = dataclasses.replace(job, is_small=True, batch=batch, length=length, steps=4)
    theirs, ours = (_run(job, _ROOMY, budget).losses for budget in (0, _TINY))
    pairs = [*zip(theirs, ours, strict=True)]
    worst = max(abs(a - b) for a, b in pairs)
    print(f"| {name} | {theirs[-1]:.4f} | {worst:.1e} |", flush=True)
    return all(math.isclose(a, b, rel_tol=4e-3, abs_tol=1e-6) for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument(
        "--values", action="store_true", help="cut each small, and compare its losses"
    )
    args = parser.parse_args()
    # The budget turns this on, so the defaults have it too.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if args.values:
        print("| Recipe | Last loss | Largest difference |\n|---|---|---|", flush=True)
    else:
        print(f"On {where()}. Sizes are in GB.\n")
        print(
            "| Recipe | Budget | Reserved | Allocated | Predicted | Pinned "
            "| Matmul FLOPs | CPU time for 4 steps, and for all |"
        )
        print("|---" * 8 + "|", flush=True)
    compare = compare_losses if args.values else compare_memory
    results = [compare(name, RECIPES[name]) for name in args.runs]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
