"""The benchmarks' plots."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from matplotlib.figure import Figure


if TYPE_CHECKING:
    from pathlib import Path

Rows = list[dict[str, Any]]

_PEAK_LINES = {
    "ours": ("activation_peak_memory_budget", "o-"),
    "stock": ("activation_memory_budget (0.05 to 1)", "s--"),
    "checkpoint": ("checkpoint around each block", "k*"),
}


def plot_peaks(rows: Rows, file: Path) -> None:
    models = list(dict.fromkeys(row["model"] for row in rows))
    columns = min(3, len(models))
    lines = -(-len(models) // columns)
    figure = Figure(figsize=(4 * columns, 3.2 * lines + 0.4), layout="constrained")
    for number, model in enumerate(models, 1):
        axes = figure.add_subplot(lines, columns, number)
        for kind, (label, style) in _PEAK_LINES.items():
            points = sorted(
                (100 * row["recomputed"], -row["peak"] / 1e6)
                for row in rows
                if (row["model"], row["kind"]) == (model, kind)
            )
            peaks, shares = [-p for _, p in points], [s for s, _ in points]
            size = 12 if kind == "checkpoint" else 5
            axes.plot(peaks, shares, style, label=label, markersize=size)
        axes.set(title=model, xlabel="measured peak (MB)", ylim=(-4, 106))
        axes.set_ylabel("forward FLOPs recomputed (%)")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=columns)
    figure.savefig(file, dpi=80)


def plot_solvers(rows: Rows, folder: Path) -> None:
    """Draw time, memory and greedy's gap against n, on the paper's kind of input."""
    rows = [row for row in rows if row["suite"] == "random"]
    solvers = list(dict.fromkeys(row["solver"] for row in rows))
    for name, key, label, shown in [
        ("time", "seconds", "time (s)", solvers),
        ("memory", "megabytes", "memory added (MB, at least 0.1)", solvers),
        ("greedy-gap", "gap_percent", "short of the optimum (%)", ["greedy"]),
    ]:
        figure = Figure(figsize=(6.4, 4.2), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="items", ylabel=label)
        for solver in shown:
            mine = [row for row in rows if row["solver"] == solver]
            done = [row for row in mine if row["outcome"] == "ok"]
            failed = min((row["n"] for row in mine if row not in done), default=None)
            note = f" (hits a cap at n = {failed})" if failed else ""
            values = [max(r[key], 0.1) if name == "memory" else r[key] for r in done]
            axes.plot([row["n"] for row in done], values, "o-", label=solver + note)
        if name != "greedy-gap":
            axes.set_yscale("log")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside upper center", ncols=3, fontsize=8)
        figure.savefig(folder / f"solver-{name}.png", dpi=90)
