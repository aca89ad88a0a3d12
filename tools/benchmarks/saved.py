"""Shows what Swin-T and T5-small in fact save at activation_memory_budget=0.05."""

from __future__ import annotations

import logging
import sys
from typing import Any

import torch
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config

from .memory import Measurement, watch_partitioner
from .models import swin_tiny, t5, Workload


BUDGET = 0.05
EXACT = "dp_knapsack_sliding_hirschberg"


def plan(workload: Workload, backend: str, budget: float, solver: str) -> Measurement:
    """Partition as the backend does, but generate no kernels."""

    def inductor_without_kernels(module: Any, inputs: Any) -> Any:
        from torch._inductor.compile_fx import compile_fx

        def interpret(graph: Any, args: Any, **_: Any) -> Any:
            return boxed_nop(graph, args)

        return compile_fx(module, inputs, interpret)

    result = Measurement()
    torch._dynamo.reset()
    compiler: Any = inductor_without_kernels if backend == "inductor" else backend
    with (
        config.patch(
            activation_memory_budget=budget,
            activation_memory_budget_solver=solver,
            enable_autograd_cache=False,
        ),
        watch_partitioner(result),
    ):
        torch.compile(workload.loss, backend=compiler)()
    return result


def main() -> int:
    logging.disable(logging.WARNING)
    fits = True
    for name, workload in [("Swin-T", swin_tiny()), ("T5-small", t5(0.1, 4, 256))]:
        for backend in ("aot_eager", "inductor"):
            full = plan(workload, backend, 1.0, "dp").saved
            for solver in ("dp", EXACT):
                result = plan(workload, backend, BUDGET, solver)
                fits &= solver != EXACT or result.saved <= BUDGET * full
                print(
                    f"{name:9}{backend:10}{solver:31}saves {result.saved / full:.4f}, "
                    f"recomputes {result.recomputed:.1%}",
                    flush=True,
                )
    return not fits


if __name__ == "__main__":
    sys.exit(main())
