"""Compares the budget with checkpoints and Liger, on scripts with no torch.compile.

The budget is run at the size that a peer reserves, on a card of that size, for each
peer that no other beats in both memory and work. Exits with 1 if it does not fit there.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import null_gpu

from .cuda_models import Job
from .cuda_training import largest, launch, Outcome, where
from .plots import plot_peers


_ROOMY, _BF16 = 1000, "bfloat16"
WORKLOADS = {
    "llama8b-lora": Job("llama8b", _ROOMY, 1, 8192, lora=True, compile="none"),
    "qwen0.5b": Job("qwen0.5b", _ROOMY, compile="none"),
    "vit": Job("vit", _ROOMY, 128, autocast=_BF16, compile="none"),
    "dit": Job("dit", _ROOMY, 16, autocast=_BF16, compile="none"),
}
# Liger has kernels only for these.
_LANGUAGE_MODELS = ("llama8b-lora", "qwen0.5b")
PEERS: dict[str, dict[str, Any]] = {
    "No budget": {},
    "Checkpoints": {"checkpoints": True},
    "Liger": {"liger": True},
    "Liger and checkpoints": {"liger": True, "checkpoints": True},
    "Liger, checkpoints, offloading and tiling": dict.fromkeys(
        ("liger", "checkpoints", "offload", "tiles"), True
    ),
}


def work_of(run: Outcome) -> float:
    return run.matmul_flops if null_gpu.is_active() else run.seconds


def has_fitted(run: Outcome) -> bool:
    return not (run.error or run.warnings)


def cold(job: Job, has_budget: bool) -> Outcome:
    with tempfile.TemporaryDirectory() as cache:
        return launch(job, has_budget, cache)


def show(name: str, run: Outcome) -> None:
    cells = ["Does not fit", "", "", ""]
    if has_fitted(run):
        sizes = (f"{size / 1e9:.2f}" for size in (run.last_peak, run.reserved))
        work = format(work_of(run), ".3e" if null_gpu.is_active() else ".3f")
        cells = [*sizes, work, f"{run.start_seconds:.0f}"]
    print(f"| {' | '.join([name, *cells])} |", flush=True)


def compare(name: str) -> tuple[dict[str, Outcome], list[Outcome]]:
    """Return the runs of the peers that fit the card, and those of the budget."""
    job, theirs, ours = WORKLOADS[name], dict[str, Outcome](), []
    for peer, changes in PEERS.items():
        if name in _LANGUAGE_MODELS or "liger" not in changes:
            show(peer, run := cold(dataclasses.replace(job, **changes), False))
            theirs |= {peer: run} if has_fitted(run) else {}
    least_work = math.inf
    for run in sorted(theirs.values(), key=lambda run: run.reserved):
        if work_of(run) < least_work:
            least_work, size = work_of(run), math.ceil(run.reserved / 1e7) / 100
            ours.append(cold(dataclasses.replace(job, limit=size), True))
            show(f"A budget of {size} GB", ours[-1])
    return theirs, ours


def show_longest(name: str, card: float) -> None:
    job = dataclasses.replace(WORKLOADS[name], limit=card, batch=1, steps=3)
    print(f"\n| {name} | Longest sequence in {card:g} GB |\n|---|---|")
    best = job.length
    for peer, changes in PEERS.items():
        run = launch(dataclasses.replace(job, finds_longest=True, **changes), False)
        print(f"| {peer} | {run.longest:,} |", flush=True)
        best = max(best, run.longest)

    def fits(length: int) -> bool:
        return has_fitted(launch(dataclasses.replace(job, length=length), True))

    print(f"| A budget of {card:g} GB | {largest(fits, best):,} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    add("--longest", nargs="*", choices=_LANGUAGE_MODELS, default=["llama8b-lora"])
    add("--card", type=float, default=24, help="in GB, for the longest sequence")
    add("--out", type=Path, default=Path("results"))
    args, panels, has_missed = parser.parse_args(), {}, False
    # The budget turns this on, so the peers have it too.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    work = "Matmul FLOPs" if null_gpu.is_active() else "Seconds a step"
    print(f"On {where()}. Sizes are in GB.")
    if null_gpu.is_active():
        print("It has no speed, so matmul FLOPs stand in for the time of a step.")
    for name in args.runs:
        print(f"\n| {name} | Allocated | Reserved | {work} | CPU seconds to start |")
        print("|---|---|---|---|---|", flush=True)
        theirs, ours = compare(name)
        has_missed |= not all(map(has_fitted, ours))
        points = {peer: [run] for peer, run in theirs.items()}
        points["A budget"] = [*filter(has_fitted, ours)]
        panels[name] = {
            label: [(run.reserved / 1e9, work_of(run)) for run in runs]
            for label, runs in points.items()
        }
    if panels:
        args.out.mkdir(parents=True, exist_ok=True)
        plot_peers(panels, work, f"On {where()}", args.out / "peers.png")
        print(f"\nThe plot is {args.out / 'peers.png'}.")
    for name in args.longest:
        show_longest(name, args.card)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
