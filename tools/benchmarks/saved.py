"""Shows what Swin-T and T5-small in fact save at activation_memory_budget=0.05."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.compile_fx import compile_fx

from .memory import EXACT, Measurement, watch_partitioner
from .models import swin_tiny, t5, Workload


BUDGET = 0.05


class Partitioned(Exception):
    pass


def _compile_nothing(*args: Any, **kwargs: Any) -> Any:
    def stop(*inputs: Any) -> None:
        raise Partitioned

    return make_boxed_func(stop)


BACKENDS: dict[str, Any] = {
    "aot_eager": aot_autograd(
        fw_compiler=_compile_nothing, partition_fn=min_cut_rematerialization_partition
    ),
    "inductor": functools.partial(compile_fx, inner_compile=_compile_nothing),
}


def plan(workload: Workload, backend: str, budget: float, solver: str) -> Measurement:
    """Partition as the backend does, but neither generate kernels nor run."""
    result = Measurement()
    torch._dynamo.reset()
    with (
        config.patch(
            activation_memory_budget=budget,
            activation_memory_budget_solver=solver,
            enable_autograd_cache=False,
        ),
        watch_partitioner(result),
        contextlib.suppress(Partitioned),
    ):
        torch.compile(workload.forward, backend=BACKENDS[backend], fullgraph=True)()
    return result


def main() -> int:
    logging.disable(logging.WARNING)
    fits = True
    torch.set_default_dtype(torch.bfloat16)
    workloads = {"Swin-T": swin_tiny(), "T5-small": t5(0.1, 16, (512, 114))}
    for name, workload in workloads.items():
        for backend in BACKENDS:
            full = plan(workload, backend, 1.0, "dp").saved
            for solver in ("dp", EXACT):
                result = plan(workload, backend, BUDGET, solver)
                fits &= solver != EXACT or result.saved <= BUDGET * full
                print(
                    f"{name:9}{backend:10}{solver:31}saves {result.saved / full:.5f}, "
                    f"recomputes {result.recomputed:.1%}",
                    flush=True,
                )
    return not fits


if __name__ == "__main__":
    sys.exit(main())
