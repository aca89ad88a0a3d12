"""Shows a model that is larger than the card fail to load, and then train on it.

Exits with 1 if either does not happen.
"""

from __future__ import annotations

import argparse
import sys

import null_gpu
from benchmarks.cuda_models import Job
from benchmarks.cuda_training import launch, Outcome, where


JOB = Job("llama8b", 6, batch=1, length=8192, lora=True, compile="none", steps=5)


def describe(run: Outcome) -> str:
    if run.error:
        return f"It dies: {run.error.strip()}"
    text = f"It trains {len(run.losses)} steps, reserving {run.reserved / 1e9:.2f} GB."
    if not null_gpu.is_active():
        text += f"\nLosses: {' '.join(f'{loss:.4f}' for loss in run.losses)}"
    return "\n".join([text, *run.warnings])


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"This runs on {where()}.\n")
    print(
        f"1. Llama 8B with LoRA, whose random weights take 16 GB, on {JOB.length} "
        f"tokens, with the card cut to {JOB.limit} GB.",
        flush=True,
    )
    stock = launch(JOB, has_budget=False)
    print(describe(stock))
    print(f"\n2. The same script, with TORCH_MEMORY_BUDGET={JOB.limit}GB.", flush=True)
    run = launch(JOB, has_budget=True)
    print(
        describe(run), "\nprint(torch.compiler.memory_report())", run.report, sep="\n"
    )
    return not stock.error or bool(run.error or run.warnings)


if __name__ == "__main__":
    sys.exit(main())
