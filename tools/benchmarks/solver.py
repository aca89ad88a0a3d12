"""Runs the exact solver beside its peers, each case in a capped process."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import scipy.optimize  # noqa: F401  (loaded once, before the processes fork)
from tqdm import tqdm

import torch
from torch_knapsack.errors import Refusal

from . import knapsacks
from .contenders import contenders, run_capped
from .plots import plot_solvers, Rows


def _cases(quick: bool, published: Path | None) -> list[knapsacks.Case]:
    stride = 7 if quick else 1
    sizes = (10, 100, 2000) if quick else (10, 20, 50, 100, 200, 500, 1000, 2000)
    return [
        *itertools.islice(knapsacks.graph_cases(noisy=False), 0, None, stride),
        *itertools.islice(knapsacks.graph_cases(noisy=True), 0, None, stride),
        *(knapsacks.random_case("random", n) for n in sizes),
        *(knapsacks.random_case("scaling", n) for n in (2000, 20_000)),
        *knapsacks.subset_sum_cases(),
        *(knapsacks.published_cases(published) if published else ()),
    ]


def _enters(solver: str, case: knapsacks.Case) -> bool:
    if solver == "one-pass":
        return case.suite == "jooken" and case.capacity == 10**6
    # The random suite already shows that the full-row solvers run out at this size.
    return case.suite != "scaling" or solver not in ("dp", "shipped")


def _score(case: knapsacks.Case, results: dict[str, dict[str, Any]]) -> Rows:
    """Without a known optimum, the best set that fits stands for it."""
    for result in results.values():
        if (saved := result.pop("saved", None)) is not None:
            result["value"] = sum(case.values[i] for i in saved)
            result["over"] = max(0, sum(case.weights[i] for i in saved) - case.capacity)
    fitting = [r["value"] for r in results.values() if r.get("over") == 0]
    best = case.optimum or max(fitting, default=0)
    for result in results.values():
        if "value" in result:
            result["gap_percent"] = 100 * (best - result["value"]) / (best or 1)
    fields = {"suite": case.suite, "case": case.name, "n": len(case.weights)}
    fields["capacity"] = case.capacity
    return [fields | {"solver": name} | result for name, result in results.items()]


def summary(rows: Rows) -> list[str]:
    ours = {(r["suite"], r["case"]): r for r in rows if r["solver"] == "ours"}
    lines = [
        f"{'suite':11}{'solver':9}{'solved':>7}{'time / ours: mean':>19}{'least':>8}"
        f"{'most MB':>9}{'most over':>11}{'worst gap':>11}"
    ]
    for suite, solver in dict.fromkeys((r["suite"], r["solver"]) for r in rows):
        mine = [r for r in rows if (r["suite"], r["solver"]) == (suite, solver)]
        done = [r for r in mine if r["outcome"] == "ok"]
        ratios = [
            r["seconds"] / ours[suite, r["case"]]["seconds"]
            for r in done
            if "seconds" in ours[suite, r["case"]]
        ] or [math.nan]
        over = max((r.get("over", 0) / r["capacity"] for r in done), default=math.nan)
        gap = max((r.get("gap_percent", 0) for r in done), default=math.nan)
        lines.append(
            f"{suite:11}{solver:9}{f'{len(done)}/{len(mine)}':>7}"
            f"{statistics.geometric_mean(ratios):19.2f}{min(ratios):8.2f}"
            f"{max(r['megabytes'] or 0 for r in mine):9.1f}{over:11.2%}{gap:10.2g}%"
        )
    small, large = ours["scaling", "n = 2000"], ours["scaling", "n = 20000"]
    if small["outcome"] == large["outcome"] == "ok":
        lines.append(
            f"From 2,000 to 20,000 items ours takes "
            f"{large['seconds'] / small['seconds']:.1f}x the time, and "
            f"{small['megabytes']:.1f} then {large['megabytes']:.1f} MB."
        )
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few cases, 1 s each")
    parser.add_argument("--published", type=Path, help="a folder of JSON instances")
    parser.add_argument("--seconds", type=float, default=3, help="cap for one run")
    parser.add_argument("--gigabytes", type=float, default=12, help="cap for one run")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    if args.published and not any(args.published.glob("*.json")):
        parser.error(f"{args.published} holds no JSON files")
    try:
        solvers = contenders()
    except Refusal as problem:
        parser.error(str(problem))
    torch.set_num_threads(1)
    # A monitor thread does not survive a fork.
    tqdm.monitor_interval = 0

    rows: Rows = []
    for case in tqdm(_cases(args.quick, args.published), unit="case", disable=None):
        # At the paper's sizes the full-row solvers need the time to show anything.
        is_long = case.suite in ("random", "subset-sum")
        seconds = 1 if args.quick else args.seconds * (8 if is_long else 1)
        results = {
            name: run_capped(solver, case, seconds, args.gigabytes)
            for name, solver in solvers.items()
            if _enters(name, case)
        }
        rows += _score(case, results)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "solver.json").write_text(json.dumps(rows, indent=1))
    plot_solvers(rows, args.out)
    print("\n".join(summary(rows)))
    print(f"Every run, and the plots, are in {args.out}.")
    return any(
        row["over"] or row["gap_percent"] > 1e-10
        for row in rows
        if row["solver"] == "ours" and row["outcome"] == "ok"
    )


if __name__ == "__main__":
    sys.exit(main())
