"""Judges a script's run under TORCH_MEMORY_BUDGET, for the tests and the demo."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from .launch import Outcome
    from .scripts import Job


# From this optimizer step on, nothing may be compiled.
FINAL_STEP = 5
# Graphs leave room for all that uncompiled code saves, though their peaks come later.
_USED = 0.85


def budget_between(checkpoints: Outcome, free: Outcome, place: float) -> int:
    """place runs from 1.1 times the peak of checkpoints (0) to that of no budget."""
    low = min(1.1 * checkpoints.peak, free.peak)
    return math.ceil(low + place * (free.peak - low))


def steady(outcome: Outcome, job: Job) -> slice:
    """Select the entries after the plans are final. Each optimizer makes its own."""
    return slice(FINAL_STEP * len(outcome.peaks) // job.steps - 1, None)


def misses(
    run: Outcome, free: Outcome, budget: int, job: Job, script: str
) -> list[str]:
    if run.error:
        return [f"died: {run.error}"]
    late = steady(run, job)
    tolerance = 1e-2 if script == "accumulation" else 1e-4
    pairs = zip(run.losses, free.losses, strict=True)
    checks = {
        "over budget": run.peak > budget,
        f"warned: {run.warnings}": run.warnings,
        "other losses": not all(
            math.isclose(*pair, rel_tol=tolerance) for pair in pairs
        ),
        "compiled late": len(set(run.compiles[late])) > 1,
        "left memory unused": run.recompute_share
        and max(run.peaks[late]) < _USED * budget,
    }
    return [name for name, failed in checks.items() if failed]
