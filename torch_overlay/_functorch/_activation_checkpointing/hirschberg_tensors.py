"""Keeps an import path working. knapsack.py offers the same error."""

from .solver.tensor_rows import KnapsackTooHardError


__all__ = ["KnapsackTooHardError"]
