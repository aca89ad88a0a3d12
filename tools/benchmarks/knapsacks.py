"""The knapsack instances of the solver benchmark."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterator


GRAPHS = Path(__file__).parents[2] / "test/functorch/knapsack_graphs.json"
PAPER_CAPACITY = 380_000_000


@dataclass
class Case:
    suite: str
    name: str
    weights: list[int]
    values: list[float]
    capacity: int
    optimum: float | None = None
    # The stock solvers get weights / unit, and round that to 1e-4. The default
    # makes their grid exact.
    unit: int = 10_000


def graph_cases(noisy: bool) -> Iterator[Case]:
    for name, graph in json.loads(GRAPHS.read_text()).items():
        items = [(w, v) for w, v, n in graph["bytes_runtime_count"] for _ in range(n)]
        rng = random.Random(0)
        weights = [w for w, _ in items]
        values = [v * rng.uniform(0.97, 1.03) if noisy else v for _, v in items]
        for budget, capacity, optimum in graph["budget_capacity_optimum"]:
            yield Case(
                "noisy" if noisy else "graphs",
                f"{name} at {budget}",
                weights,
                values,
                capacity,
                None if noisy else optimum,
                graph["scale_bytes"],
            )


def _weights(rng: random.Random, n: int, capacity: int) -> list[int]:
    """Uniform, and scaled so that the capacity is half their total."""
    draws = [rng.random() for _ in range(n)]
    scale = 2 * capacity / sum(draws)
    return [max(1, round(draw * scale)) for draw in draws]


def random_case(suite: str, n: int) -> Case:
    """W grows with n as in the paper: 1.4e8 at 10 items, 3.8e8 from 100 on."""
    rng = random.Random(n)
    capacity = min(PAPER_CAPACITY, 140_000_000 + 240_000_000 * (n - 10) // 90)
    weights = _weights(rng, n, capacity)
    values = [rng.uniform(1, 1000) for _ in weights]
    return Case(suite, f"n = {n}", weights, values, capacity)


def subset_sum_cases() -> Iterator[Case]:
    rng = random.Random(0)
    weights = _weights(rng, 100, PAPER_CAPACITY)
    for name, noise in [("equal", 0), ("nearly equal", 100)]:
        values: list[float] = [w + rng.randint(-noise, noise) for w in weights]
        yield Case("subset-sum", name, weights, values, PAPER_CAPACITY)


def published_cases(folder: Path) -> Iterator[Case]:
    """Each file is JSON with weights, values, capacity and optimum."""
    for file in sorted(folder.glob("*.json")):
        fields = json.loads(file.read_text())
        suite = next((s for s in ("knapPI", "jooken") if s in file.name), "published")
        keys = "weights", "values", "capacity", "optimum"
        yield Case(suite, file.stem, *(fields[key] for key in keys))
