"""Measures the CPU time until the plans of compiled code are final, against no budget.

Each run starts with empty compile caches. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
import tempfile

from .cuda import JOBS
from .cuda_training import launch, where


_ROOMY = 1000
# Each with the highest ratio that it may take.
RUNS = {
    "llama8b": (dataclasses.replace(JOBS["llama8b"], auto_compile=True), 1.5),
    "vit": (JOBS["vit"], 1.5),
    "qwen": (JOBS["qwen"], 2),
    "vit-roomy": (dataclasses.replace(JOBS["vit"], batch=32, limit=40), 1.15),
    "gpt-roomy": (
        dataclasses.replace(JOBS["gpt-ddp"], wrap="", batch=2, limit=30),
        1.15,
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    names, has_missed = parser.parse_args().runs, False
    print(f"On {where()}.\n")
    print("| Run | No budget | Budget | Ratio | Target | Cache misses when repeated |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in names:
        job, target = RUNS[name]
        with tempfile.TemporaryDirectory() as cache:
            # With no budget, the script compiles what the budget would.
            how = "blocks" if job.compile == "none" else job.compile
            by_hand = dataclasses.replace(job, limit=_ROOMY, compile=how)
            stock = launch(by_hand, False, cache)
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (launch(job, True, cache) for _ in range(2))
        if error := stock.error or cold.error or warm.error:
            sys.exit(f"{name} ran out of memory: {error}")
        ratio = cold.cpu_seconds / stock.cpu_seconds
        print(
            f"| {name} | {stock.cpu_seconds:.0f} s | {cold.cpu_seconds:.0f} s "
            f"| {ratio:.2f} | {target} | {warm.cache_misses} |",
            flush=True,
        )
        has_missed |= ratio > target or warm.cache_misses > 0
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
