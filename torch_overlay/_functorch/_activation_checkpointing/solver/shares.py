"""Turns the partitioner's shares of activation memory back into whole bytes."""

from __future__ import annotations

import math


def bytes_allowed(budget: float, total: int) -> int:
    """Return the largest k with k / total <= budget, as floats compare them."""
    k = math.floor(budget * total) + 1
    while k > 0 and k / total > budget:
        k -= 1
    return k
