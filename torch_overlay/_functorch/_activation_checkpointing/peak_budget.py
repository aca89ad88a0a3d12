"""Reads activation_peak_memory_budget, and writes sizes for people."""

from __future__ import annotations

import math
import re
from numbers import Real
from typing import NamedTuple


_SIZE = re.compile(
    r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgt])(i?)b?|(b|bytes?))?\s*",
    re.IGNORECASE | re.ASCII,
)


class PeakBudget(NamedTuple):
    amount: float
    is_share: bool

    def in_bytes(self, peak_at_budget_1: int) -> int:
        return int(self.amount * peak_at_budget_1 if self.is_share else self.amount)


def parse_peak_budget(setting: object) -> PeakBudget:
    amount, unit = math.nan, 0
    if isinstance(setting, Real) and not isinstance(setting, bool):
        amount = float(setting)
    elif isinstance(setting, str) and (match := _SIZE.fullmatch(setting)):
        number, prefix, is_binary, plain_bytes = match.groups()
        amount, unit = float(number), int(bool(plain_bytes))
        if prefix:
            unit = (1024 if is_binary else 1000) ** (1 + "kmgt".index(prefix.lower()))
    if not 0 <= amount * (unit or 1) < math.inf:
        raise ValueError(
            f"activation_peak_memory_budget is {setting!r}, but must be None, a number "
            f"of bytes (8e9), a size ('8GiB', '8 GB', '512mib', '1.5G') or a number "
            f"from 0 to 1, as a share of the peak at activation_memory_budget=1."
        )
    if unit:
        return PeakBudget(round(amount * unit), False)
    return PeakBudget(amount, amount <= 1)


def format_bytes(size: int) -> str:
    """Round up, so that a printed peak can be given back as a budget."""
    for name, unit in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= unit:
            return f"{-(-100 * size // unit) / 100:.2f} {name}"
    return f"{size} B"
