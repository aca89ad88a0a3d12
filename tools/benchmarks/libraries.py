"""Trains scripts of the real libraries on the CPU, with only the variable set.

The budget, and a hard limit, are 1.05 times the peak of the script's own checkpointed
form. Exits with 1 if a script does not fit, warns, or has other losses than eager.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys

from .launch import launch
from .library_scripts import LIBRARY_SCRIPTS
from .scripts import Job


_BFLOAT16 = ("trl-sft", "trl-dpo", "trainer-bf16")


def compare(script: str, job: Job) -> tuple[list[float], list[str]]:
    """Return the peaks of checkpoints, our first plans and our run; and any misses."""
    eager = launch(script, dataclasses.replace(job, checkpoints=True))
    if eager.error:
        return [], [f"fails with no budget: {eager.error}"]
    budget = math.ceil(1.05 * eager.peak)
    run = launch(script, job, budget, limit=budget)
    if run.error:
        return [], [f"died: {run.error}"]
    tolerance = 1e-2 if script in _BFLOAT16 else 1e-4
    pairs = zip(run.losses, eager.losses, strict=True)
    is_equal = all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs)
    missed = run.warnings + ["other losses"] * (not is_equal)
    return [eager.peak, max(run.peaks[:2]), run.peak], missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(LIBRARY_SCRIPTS)
    parser.add_argument("--scripts", nargs="+", choices=names, default=names)
    parser.add_argument("--backend", default="inductor")
    args, has_missed = parser.parse_args(), False
    print("| Script | Checkpoints | Our first steps | Our peak | Missed |")
    print("|---|---|---|---|---|", flush=True)
    for script in args.scripts:
        peaks, missed = compare(script, Job(args.backend, width=64, layers=4, steps=5))
        cells = [f"{peak / 1e6:.1f} MB" for peak in peaks] or [""] * 3
        print(f"| {' | '.join([script, *cells, '; '.join(missed)])} |", flush=True)
        has_missed |= bool(missed)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
