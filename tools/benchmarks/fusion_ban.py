"""Measures what keeping Inductor from distant fusions costs, on the lowest plan."""

from __future__ import annotations

import argparse
import contextlib
import logging
from typing import Any
from unittest import mock

import torch
from torch._functorch._activation_checkpointing.memory_budget.backends.inductor import (
    constraints,
)
from torch._inductor import config as inductor_config

from .memory import keep_freed_memory, measure, step_seconds
from .real_models import REAL_MODELS


LOWEST: dict[str, Any] = {
    "activation_peak_memory_budget": 0,
    "activation_peak_memory_split_rows": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=REAL_MODELS, default=["vit-base"]
    )
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    logging.disable(logging.WARNING)
    # Its key does not show whether the ban is lifted.
    inductor_config.fx_graph_cache = False
    lifted = mock.patch.object(
        constraints.Constraints, "forbids_fusion", return_value=False
    )
    for name in args.models:
        with args.device:
            workload = REAL_MODELS[name](0.0)
        results = []
        for context in (contextlib.nullcontext(), lifted):
            with context:
                results.append(measure(workload, "inductor", **LOWEST))
        times = step_seconds(results, args.device, rounds=9)
        for label, result, time in zip(("with the ban", "without"), results, times):
            print(
                f"{name:13}{label:13}{result.peak / 1e6:7.1f} MB {time:6.2f} s "
                f"({time / times[1]:.3f}x) {result.recomputed:4.0%} recomputed"
            )


if __name__ == "__main__":
    main()
