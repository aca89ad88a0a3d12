"""Shows what Swin-T and T5-small in fact save at activation_memory_budget=0.05."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing.memory_budget.costs.flops import flops
from torch._functorch._activation_checkpointing.memory_budget.graph.op_call import (
    OpCall,
)
from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import Sizes
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.compile_fx import compile_fx


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx


BUDGET, EXACT = 0.05, "dp_knapsack_sliding_hirschberg"


@dataclass
class Measurement:
    # Saved beyond the size of the inputs: the measure of activation_memory_budget.
    saved: int = 0
    forward_flops: float = 0
    recomputed_flops: float = 0


@contextlib.contextmanager
def watch_partitioner(result: Measurement) -> Iterator[None]:
    """Fill in result from the graphs that are compiled meanwhile. Changes no plan."""
    extract = partitioners._extract_fwd_bwd_modules

    def spy(joint: fx.GraphModule, saved: Any, *args: Any, **kwargs: Any) -> Any:
        forward, backward = extract(joint, saved, *args, **kwargs)
        # Others partition graphs too, to check their plans.
        if sys._getframe(1).f_globals is not vars(partitioners):
            return forward, backward
        inputs = forward.graph.find_nodes(op="placeholder")
        result.saved += Sizes().nbytes([node.meta["val"] for node in saved])
        result.saved -= Sizes().nbytes([node.meta["val"] for node in inputs])
        again = {n.name for n in backward.graph.nodes if n.op == "call_function"}
        for node in forward.graph.nodes:
            if node.op == "call_function":
                count = flops(OpCall.of_node(node, Sizes()))
                result.forward_flops += count
                result.recomputed_flops += count * (node.name in again)
        return forward, backward

    with mock.patch.object(partitioners, "_extract_fwd_bwd_modules", spy):
        yield


def swin_tiny() -> Callable[[], Any]:
    from transformers import SwinConfig, SwinForImageClassification

    model = SwinForImageClassification(SwinConfig(num_labels=1000)).train()
    images, labels = torch.randn(64, 3, 224, 224), torch.randint(2, (64,))
    return lambda: model(pixel_values=images, labels=labels).loss


def t5_small() -> Callable[[], Any]:
    from transformers import T5Config, T5ForConditionalGeneration

    settings = T5Config(dropout_rate=0.1, use_cache=False, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(settings).train()
    tokens, labels = (torch.randint(settings.vocab_size, (16, n)) for n in (512, 114))
    return lambda: model(input_ids=tokens, labels=labels).loss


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


def plan(workload: Any, backend: str, budget: float, solver: str) -> Measurement:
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
        torch.compile(workload, backend=BACKENDS[backend], fullgraph=True)()
    return result


def main() -> int:
    logging.disable(logging.WARNING)
    fits = True
    torch.set_default_dtype(torch.bfloat16)
    workloads = {"Swin-T": swin_tiny(), "T5-small": t5_small()}
    for name, workload in workloads.items():
        for backend in BACKENDS:
            full = plan(workload, backend, 1.0, "dp").saved
            for solver in ("dp", EXACT):
                result = plan(workload, backend, BUDGET, solver)
                fits &= solver != EXACT or result.saved <= BUDGET * full
                print(
                    f"{name:9}{backend:10}{solver:31}saves {result.saved / full:.5f}, "
                    f"recomputes {result.recomputed_flops / result.forward_flops:.1%}",
                    flush=True,
                )
    return not fits


if __name__ == "__main__":
    sys.exit(main())
