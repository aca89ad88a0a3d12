"""Turns the partitioner's shares of activation memory back into whole bytes."""

from __future__ import annotations

import math


def bytes_allowed(budget: float, total: int) -> int:
    """Return the largest k with k / total <= budget, as floats compare them."""
    k = math.floor(budget * total) + 1
    while k > 0 and k / total > budget:
        k -= 1
    return k


def capacity_in_bytes(sizes: list[float], shares: list[float], budget: float) -> int:
    """Return budget in bytes, given that shares[i] stands for sizes[i] bytes."""
    if not any(sizes):
        return 0
    return bytes_allowed(budget, round(max(sizes) / max(shares)))
