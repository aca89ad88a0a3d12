"""The benchmarks' plots."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from matplotlib.figure import Figure


if TYPE_CHECKING:
    from pathlib import Path

Rows = list[dict[str, Any]]


def plot_peers(
    panels: dict[str, dict[str, list[tuple[float, float]]]],
    work: str,
    title: str,
    file: Path,
) -> None:
    """Draw work against reserved memory: a panel a model, and a mark a way to train."""
    figure = Figure(figsize=(max(3.2 * len(panels), 8), 3.9), layout="constrained")
    marks, handles = iter("xs^Dv"), {}
    styles = {"A budget": "ko-"}
    for number, (model, ways) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), number)
        least = min((y for points in ways.values() for _, y in points), default=1)
        for way, points in ways.items():
            if way not in styles:
                styles[way] = f"C{len(styles) - 1}{next(marks)}"
            sizes, works = [x for x, _ in points], [y / least for _, y in points]
            (handles[way],) = axes.plot(sizes, works, styles[way], fillstyle="none")
        axes.set(title=model, xlabel="reserved (GB)", ylabel=f"{work} / the least")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    figure.suptitle(title, fontsize=10)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3)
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
