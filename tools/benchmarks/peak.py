"""Compares the peak budget with stock budgets and with checkpointing every block.

Every figure is measured from the allocator. Exits with 1 if a check fails.
"""

from __future__ import annotations

import argparse
import json
import logging
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

import torch

from .memory import measure, Measurement
from .models import MODELS
from .plots import plot_peaks


STOCK_BUDGETS = (0.05, 0.15, 0.3, 0.5)
ALLOWED_OVERRUN = {"aot_eager": 1.02, "inductor": 1.10}


def run_model(
    name: str, backend: str, dropout: float, shares: list[float], compare: bool
) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    workload = MODELS[name](dropout)
    rows: list[dict[str, Any]] = []
    progress = tqdm(desc=name, unit=" compiles", leave=False, disable=None)
    full = measure(workload, backend)

    def add(kind: str, result: Measurement, **fields: Any) -> Measurement:
        rows.append(
            {
                "model": name,
                "kind": kind,
                "peak": result.peak,
                "recomputed": result.recomputed,
                "gradient_error": result.gradient_error(full),
                "reachable": not result.warnings,
                **fields,
            }
        )
        progress.update()
        return result

    def ask(limit: float, why: str, to_beat: float | None = None) -> None:
        result = measure(workload, backend, activation_peak_memory_budget=limit)
        add("ours", result, asked=limit, why=why, to_beat=to_beat)

    add("stock", full, why="budget 1")
    for share in shares:
        ask(int(share * full.peak), f"{share} of budget 1")
    if compare:
        for budget in STOCK_BUDGETS:
            stock = measure(workload, backend, activation_memory_budget=budget)
            add("stock", stock, why=f"budget {budget}")
            ask(stock.peak, f"peak of stock {budget}", stock.recomputed)
        if name == "llama-long":
            ask(50e6, "50 MB", 0.5)
        torch.manual_seed(0)
        wrapped = MODELS[name](dropout)
        wrapped.checkpoint_blocks()
        blocks = add("checkpoint", measure(wrapped, backend), why="every block")
        ask(1.05 * blocks.peak, "1.05x checkpoint", blocks.recomputed)
    progress.close()
    return rows


def problems(row: dict[str, Any], backend: str) -> list[str]:
    if row["kind"] != "ours":
        return []
    checks = {
        "over budget": row["reachable"]
        and row["peak"] > ALLOWED_OVERRUN[backend] * row["asked"],
        "gradients differ": row["gradient_error"] > 1e-4,
        "not as good": row["to_beat"] is not None
        and (not row["reachable"] or row["recomputed"] > row["to_beat"]),
    }
    return [name for name, failed in checks.items() if failed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--backend", choices=ALLOWED_OVERRUN, default="aot_eager")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument(
        "--shares",
        nargs="+",
        type=float,
        help="ask only for these shares of the measured peak at budget 1",
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)

    rows = []
    for name in args.models:
        shares = args.shares or [0.0]
        for row in run_model(name, args.backend, args.dropout, shares, not args.shares):
            rows.append(row)
            asked = row.get("asked") if row["reachable"] else None
            print(
                f"{name:11}{row['kind']:11}{row['why']:20}{row['peak'] / 1e6:7.1f} MB"
                f"{row['recomputed']:7.1%} recomputed",
                f"error {row['gradient_error']:.0e}",
                f"{row['peak'] / asked:.3f} of what was asked" if asked else "",
                "" if row["reachable"] else "lowest found",
                *(problem.upper() for problem in problems(row, args.backend)),
                flush=True,
            )
    args.out.mkdir(parents=True, exist_ok=True)
    stem = f"peak-{args.backend}{'-dropout' if args.dropout else ''}"
    (args.out / f"{stem}.json").write_text(json.dumps(rows, indent=1))
    plot_peaks(rows, args.out / f"{stem}.png")
    return any(problems(row, args.backend) for row in rows)


if __name__ == "__main__":
    sys.exit(main())
