"""Measures one compiled training step from the CPU allocator's own events."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch.profiler import profile, ProfilerActivity
from torch.utils import flop_counter


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import fx

    from .models import Workload


EXACT = "dp_knapsack_sliding_hirschberg"
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@dataclass
class Measurement:
    peak: int = 0
    # Saved beyond the size of the inputs: the measure of activation_memory_budget.
    saved: int = 0
    forward_flops: float = 0
    recomputed_flops: float = 0
    warnings: list[str] = field(default_factory=list)
    gradients: list[torch.Tensor] = field(default_factory=list)

    @property
    def recomputed(self) -> float:
        return self.recomputed_flops / self.forward_flops

    def gradient_error(self, reference: Measurement) -> float:
        """Return the norm of the difference, relative to the reference's norm."""
        ours, theirs = (
            torch.cat([g.flatten() for g in m.gradients]) for m in (self, reference)
        )
        return float((ours - theirs).norm() / theirs.norm())


@contextlib.contextmanager
def watch_partitioner(
    result: Measurement, attention_is_item: bool = False
) -> Iterator[None]:
    """Fill in result from the graphs that are compiled meanwhile."""
    registry = flop_counter.flop_registry
    # Some releases count attention's FLOPs only on CUDA.
    registry.setdefault(
        CPU_ATTENTION, registry[torch.ops.aten._scaled_dot_product_flash_attention]
    )
    op_types = partitioners.get_default_op_list()
    if attention_is_item:
        op_types.compute_intensive_ops.add(CPU_ATTENTION)
    choose = partitioners.choose_saved_values_set
    extract = partitioners._extract_fwd_bwd_modules

    def spy_choose(graph: fx.Graph, node_info: Any, *args: Any, **kwargs: Any) -> Any:
        result.saved -= sum(map(partitioners._size_of, node_info.inputs))
        return choose(graph, node_info, *args, **kwargs)

    def spy_extract(joint: Any, saved: Any, *args: Any, **kwargs: Any) -> Any:
        forward, backward = extract(joint, saved, *args, **kwargs)
        result.saved += sum(map(partitioners._size_of, saved))
        again = {n.name for n in backward.graph.nodes if n.op == "call_function"}
        for node in forward.graph.nodes:
            if getattr(node.target, "overloadpacket", None) in registry:
                flops = partitioners.estimate_runtime(node)
                result.forward_flops += flops
                result.recomputed_flops += flops * (node.name in again)
        return forward, backward

    with (
        mock.patch.multiple(
            partitioners,
            choose_saved_values_set=spy_choose,
            _extract_fwd_bwd_modules=spy_extract,
            get_default_op_list=lambda: op_types,
        ),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        yield
    result.warnings += [str(w.message) for w in caught if "budget" in str(w.message)]


def measure(workload: Workload, backend: str, **settings: Any) -> Measurement:
    """Compile with the given torch._functorch.config settings and run two steps."""
    result = Measurement()
    torch._dynamo.reset()
    step = torch.compile(workload.loss, backend=backend, fullgraph=True)
    with (
        config.patch(enable_autograd_cache=False, **settings),
        watch_partitioner(result, workload.attention_is_item),
    ):
        step().backward()
    workload.model.zero_grad()
    torch.manual_seed(0)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step().backward()
    events = profiler.profiler.kineto_results.events()
    allocations = [e for e in events if e.name() == "[memory]"]
    allocations.sort(key=lambda event: event.start_ns())
    result.peak = max(itertools.accumulate(event.nbytes() for event in allocations))
    result.gradients = [
        p.grad for p in workload.model.parameters() if p.grad is not None
    ]
    workload.model.zero_grad()
    return result
