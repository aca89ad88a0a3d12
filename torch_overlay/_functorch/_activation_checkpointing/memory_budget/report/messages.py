"""Words the warnings about a budget that does not hold."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .text import format_bytes


if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..options import Options
    from ..peak.frontier import Choice, Limits


def about(choice: Choice, limits: Limits, options: Options) -> Iterator[str]:
    setting, peak = options.peak_budget and options.peak_budget.text, choice.plan.peak
    if not choice.fits:
        yield (
            f"{setting} allows {format_bytes(limits.peak)}, but no plan for this graph "
            f"fits. Using the lowest peak found, {format_bytes(peak)} ({peak} bytes)."
        )
    elif not choice.meets_held:
        yield (
            f"No plan for this graph meets both {setting} and a memory budget of "
            f"{options.memory_budget}. Keeping to the peak, and saving more."
        )
