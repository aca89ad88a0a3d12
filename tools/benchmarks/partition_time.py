"""Times the partitioner on a deep Llama of full width, built from fake tensors."""

from __future__ import annotations

import logging
import time
from typing import Any
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config, partitioners
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode

from .memory import EXACT
from .models import transformer


SETTINGS: dict[str, dict[str, Any]] = {
    "stock budget 0.1, dp": {"activation_memory_budget": 0.1},
    "stock budget 0.1, exact": {
        "activation_memory_budget": 0.1,
        "activation_memory_budget_solver": EXACT,
    },
    "peak budget 0.5": {"activation_peak_memory_budget": 0.5},
}


def partition_seconds(
    layers: int, decompose: bool, settings: dict[str, Any]
) -> tuple[float, float]:
    """Return the time in the partitioner, and the part in the stock knapsack call."""
    seconds = {"partition": 0.0, "knapsack": 0.0}

    def timed(name: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[name] += time.perf_counter() - start
            return result

        return call

    backend = aot_autograd(
        fw_compiler=boxed_nop,
        partition_fn=timed(
            "partition", partitioners.min_cut_rematerialization_partition
        ),
        decompositions=select_decomp_table() if decompose else None,
    )
    knapsack = timed("knapsack", partitioners._optimize_runtime_with_given_memory)
    torch._dynamo.reset()
    with (
        FakeTensorMode(),
        config.patch(settings),
        mock.patch.object(
            partitioners, "_optimize_runtime_with_given_memory", knapsack
        ),
    ):
        workload = transformer(True, 8, 8192, 0, layers, width=8192)
        torch.compile(workload.loss, backend=backend, fullgraph=True)()
    return seconds["partition"], seconds["knapsack"]


def main() -> None:
    logging.disable(logging.WARNING)
    partition_seconds(2, True, {"activation_memory_budget": 0.1})
    for decompose in (False, True):
        print(f"80 layers, {'Inductor' if decompose else 'no'} decompositions")
        times = {
            name: partition_seconds(80, decompose, s) for name, s in SETTINGS.items()
        }
        stock = next(iter(times.values()))[0]
        for name, (total, knapsack) in times.items():
            share = f"  knapsack {knapsack / total:.2%}" if knapsack else ""
            print(
                f"  {name:24} {total:5.1f} s  {total / stock:.2f}x{share}", flush=True
            )


if __name__ == "__main__":
    main()
