"""Draws recomputation against peak memory as an SVG, with no plotting library."""

from __future__ import annotations

import math
from html import escape


_WIDTH, _HEIGHT = 720, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 690, 40, 380


def tradeoff_svg(title: str, points: list[tuple[int, float]]) -> str:
    """Plot points of (peak bytes, share recomputed), sorted by rising peak."""
    unit, name = (1e9, "GB") if points[-1][0] >= 2e9 else (1e6, "MB")
    x_ticks = _ticks(1.02 * points[-1][0] / unit)
    y_ticks = _ticks(100 * points[0][1])

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / x_ticks[-1], 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / y_ticks[-1], 1)

    def text(left: float, top: float, label: str, style: str = "") -> str:
        return f'<text x="{left}" y="{top}" {style}>{escape(label)}</text>'

    # A staircase: a plan serves every budget up to the next plan's peak.
    stairs = "".join(f"H{x(peak / unit)}V{y(100 * share)}" for peak, share in points)
    start = f"M{x(points[0][0] / unit)} {y(100 * points[0][1])}"
    grid = [f"M{x(t)} {_TOP}V{_BOTTOM}" for t in x_ticks]
    grid += [f"M{_LEFT} {y(t)}H{_RIGHT}" for t in y_ticks]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        'font-family="sans-serif" font-size="13" text-anchor="middle">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        f'<path d="{"".join(grid)}" stroke="#ddd"/>',
        f'<path d="{start}{stairs}H{_RIGHT}" fill="none" stroke="#06c" '
        'stroke-width="2"/>',
        *(text(x(t), _BOTTOM + 18, f"{t:g}") for t in x_ticks),
        *(text(_LEFT - 22, y(t) + 4, f"{t:g}%") for t in y_ticks),
        text(_WIDTH / 2, _TOP - 16, f"Recomputation against peak memory: {title}"),
        text(_WIDTH / 2, _BOTTOM + 44, f"activation_peak_memory_budget ({name})"),
        text(-_HEIGHT / 2, 18, "forward pass recomputed", 'transform="rotate(-90)"'),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _ticks(highest: float) -> list[float]:
    """Return round values from 0 that reach highest."""
    highest = highest or 1
    power = 10.0 ** math.floor(math.log10(highest / 8))
    gap = next(m * power for m in (1, 2, 5, 10, 20) if 8 * m * power >= highest)
    return [k * gap for k in range(math.ceil(highest / gap) + 1)]
