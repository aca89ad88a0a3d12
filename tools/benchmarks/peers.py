"""Compares the budget with checkpoints and Liger, on scripts with no torch.compile.

The budget is run twice, on a card of the size that Liger reserves with and without
checkpoints. Exits with 1 if it does not fit there, or does more matmul work.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys

import null_gpu

from .cuda_models import Job
from .cuda_training import launch, Outcome, where


WORKLOADS = {
    "qwen": Job("qwen0.5b", 1000, layers=8, compile="none"),
    "llama1b-lora": Job("llama1b", 1000, lora=True, compile="none"),
}
PEERS = {
    "Eager": (False, False),
    "Checkpoints": (True, False),
    "Liger": (False, True),
    "Liger and checkpoints": (True, True),
}


def row(name: str, run: Outcome) -> str:
    if run.error:
        return f"| {name} | Out of memory | | |"
    work = f"{run.matmul_flops:.3e}" if null_gpu.is_active() else f"{run.seconds:.3f} s"
    return f"| {name} | {run.last_peak / 1e9:.2f} | {run.reserved / 1e9:.2f} | {work} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    names, has_missed = parser.parse_args().runs, False
    print(f"On {where()}. Sizes are in GB.")
    work = "Matmul FLOPs" if null_gpu.is_active() else "Step time"
    for name in names:
        print(f"\n| {name} | Allocated | Reserved | {work} |\n|---|---|---|---|")
        for peer, (checkpoints, liger) in PEERS.items():
            job = dataclasses.replace(
                WORKLOADS[name], checkpoints=checkpoints, liger=liger
            )
            theirs = launch(job, has_budget=False)
            print(row(peer, theirs), flush=True)
            if liger and not theirs.error:
                size = round(theirs.reserved / 1e9, 2)
                ours = launch(dataclasses.replace(WORKLOADS[name], limit=size), True)
                print(row(f"A budget of {size} GB", ours), flush=True)
                has_missed |= bool(ours.error or ours.warnings)
                has_missed |= ours.matmul_flops > theirs.matmul_flops
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
