"""Trains TRL's recipes with LoRA, with their defaults and then on smaller cards.

Each run has eight steps and two evaluations. Exits with 1 if a budget is not met, or
takes over 1.05 times the matmul FLOPs of the defaults.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys

from .cuda_models import Job
from .cuda_training import launch, where


_ROOMY, _MODULE = 1000, "benchmarks.trl_training"
RECIPES = {
    "sft": Job("llama8b", 8, steps=8, trainer="sft"),
    "qlora": Job("llama8b", 6, steps=8, trainer="sft", is_quantized=True),
    "dpo": Job("llama1b", 4, 8, 1024, steps=8, trainer="dpo"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RECIPES, default=list(RECIPES))
    names, has_missed = parser.parse_args().runs, False
    # The budget turns this on, so the defaults have it too.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    print(f"On {where()}. Sizes are in GB.\n")
    print("| Recipe | Budget | Reserved | Pinned | Matmul FLOPs | CPU seconds |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in names:
        job = RECIPES[name]
        theirs = launch(dataclasses.replace(job, limit=_ROOMY), False, module=_MODULE)
        runs = {"None": theirs}
        for size in (job.limit, round(2 * theirs.reserved / 1e9)):
            budgeted = dataclasses.replace(job, limit=size)
            runs[f"{size:g}"] = launch(budgeted, True, module=_MODULE)
        for budget, run in runs.items():
            cells = [f"{size / 1e9:.2f}" for size in (run.reserved, run.pinned_bytes)]
            cells += f"{run.matmul_flops:.3e}", f"{run.cpu_seconds:.0f}"
            if run.error or run.warnings:
                cells, has_missed = ["Does not fit", "", "", ""], True
            has_missed |= run.matmul_flops > 1.05 * theirs.matmul_flops
            print(f"| {' | '.join([name, budget, *cells])} |", flush=True)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
