"""Writes a graph's trade-off of peak against recomputation, as a table and a plot."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..graph.sizes import format_bytes
from ..plan.select import fastest
from . import messages
from .plan_log import graph_name, log
from .plot import tradeoff_svg


if TYPE_CHECKING:
    from ..partition.planner import Planner


# The log's short form fits on a screen with the plan.
_ROWS_LOGGED = 12
# The number of rows where each takes a check: enough to see the curve's shape.
_ROWS_CHECKED = 8


def _points(planner: Planner) -> list[tuple[int, int, float]]:
    """Return the peak, the bytes saved and the share recomputed, by rising peak.

    One row, the lowest, may be chunked. The others only recompute.
    """
    lowest, top = planner.lowest(), planner.estimate(planner.default).peak
    costs = {
        plan: cost
        for plan, cost in planner.estimates.items()
        if plan.is_binding and not plan.chunking and cost.peak < top
    }
    levels = sorted({cost.peak for cost in costs.values()})
    if planner.backend.error and levels:
        count, low = _ROWS_CHECKED - 1, levels[0]
        levels = [low + k * (top - low) // count for k in range(count)]
    plans = filter(None, (fastest(costs, level, math.inf) for level in levels))
    checked = {
        p: planner.check(p) for p in dict.fromkeys([lowest, planner.default, *plans])
    }
    points, least = [], math.inf
    for plan in sorted(checked, key=lambda plan: checked[plan].peak):
        variant, (*_, saved_bytes, _) = (
            planner.variants.get(plan.chunking),
            checked[plan],
        )
        share = variant.model.flops_share(variant.buffers(plan))
        if share < least and checked[plan].peak >= checked[lowest].peak:
            points.append((checked[plan].peak, saved_bytes, share))
            least = math.inf if plan.chunking else share
    return points


def write_tradeoff(planner: Planner, directory: str) -> None:
    points, caveat = _points(planner), messages.why_an_estimate(planner)
    folder, name = Path(directory), graph_name()
    lines = [f"{peak},{held},{share:.6f}\n" for peak, held, share in points]
    curve = [(peak, share) for peak, _, share in points]
    folder.mkdir(parents=True, exist_ok=True)
    _write(
        folder / f"{name}.csv",
        "".join(["peak_bytes,saved_bytes,recomputed_share\n", *lines]),
    )
    _write(
        folder / f"{name}.svg",
        tradeoff_svg(f"{name} (an estimate)" if caveat else name, curve),
    )

    stride = -(-len(points) // _ROWS_LOGGED)
    table = [
        f"{format_bytes(peak):>14}{format_bytes(held):>14}{share:>12.1%}"
        for peak, held, share in [*points[:-1:stride], points[-1]]
    ]
    head = f"{'peak':>14}{'saved':>14}{'recomputed':>12}"
    log.info(
        "Trade-off, in full in %s.csv\n%s",
        folder / name,
        "\n".join([head, *table, caveat]).rstrip(),
    )


def _write(file: Path, text: str) -> None:
    """Write the file whole or not at all."""
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_text(text)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
