"""Measures the host's CPU time for a step of Llama 8B with LoRA, on 2,048 tokens.

On a card the host must keep ahead of the kernels. Exits with 1 if a budget takes over
1.5 times as long as checkpoints, or with room over 1.05 times as long as no budget.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys

from .cuda_models import Job
from .cuda_training import launch, where


_JOB = Job("llama8b", 1000, 1, 2048, lora=True, compile="none", steps=12)


def compare(name: str, job: Job, has_room: bool) -> bool:
    """Return whether the target is met."""
    theirs = launch(dataclasses.replace(job, checkpoints=not has_room), False)
    limit = 80 if has_room else theirs.reserved / 1e9
    ours = launch(dataclasses.replace(job, limit=limit), True)
    if error := theirs.error or ours.error:
        sys.exit(f"{name} ran out of memory: {error}")
    ratio = ours.host_seconds / theirs.host_seconds
    print(
        f"| {name} | {job.layers} | {theirs.host_seconds:.3f} s "
        f"| {ours.host_seconds:.3f} s | {ratio:.2f} |",
        flush=True,
    )
    return ratio <= (1.05 if has_room else 1.5)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"On {where()}.\n")
    print("| Beside | Layers | Their time | Our time | Ratio |\n|---|---|---|---|---|")
    runs = [("No budget", 32, True), *(("Checkpoints", n, False) for n in (8, 32, 80))]
    met = [
        compare(name, dataclasses.replace(_JOB, layers=layers), has_room)
        for name, layers, has_room in runs
    ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
