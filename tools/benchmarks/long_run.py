"""Trains for 2,000 steps of random lengths, with evaluations, on a card of the budget.

The longest batch first comes a quarter of the way in. Exits with 1 if a step runs out
of memory or warns, or if the host's memory or time grows from the third quarter of the
run to the last.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys

from .cuda_models import Job
from .cuda_training import launch, where
from .long_training import QUARTERS


# What the last quarter may take, against the one before it.
_MOST_GROWTH = {"host_bytes": 1.02, "pinned_bytes": 1.1, "step_seconds": 1.25}
RUNS = {
    "recomputing": Job("qwen0.5b", 3.5, layers=4, compile="none"),
    "weights-on-host": Job("llama8b", 3.5, layers=4, lora=True, compile="none"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, default=2000)
    args, has_missed = parser.parse_args(), False
    if args.steps < QUARTERS:
        parser.error(f"--steps must be at least {QUARTERS}")
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    print(f"On {where()}. Sizes are in GB, and each list has the run's quarters.\n")
    print("| Run | Card | Reserved | Resident | Pinned | CPU seconds a step |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in args.runs:
        job = dataclasses.replace(RUNS[name], steps=args.steps)
        run = launch(job, True, module="benchmarks.long_training")
        if run.error or run.warnings:
            print(name, run.error, *run.warnings, file=sys.stderr)
            has_missed = True
            continue
        cells = [name, f"{job.limit:g}", f"{run.reserved / 1e9:.2f}"]
        for key, most in _MOST_GROWTH.items():
            values, unit = [x[key] for x in run.quarters], 1e9 if "bytes" in key else 1
            cells.append(", ".join(f"{x / unit:.2f}" for x in values))
            has_missed |= values[-1] > most * values[-2]
        print(f"| {' | '.join(cells)} |", flush=True)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
