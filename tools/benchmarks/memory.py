"""Compiles a training step, and measures its memory at the allocator and its time."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import platform
import sys
import time
import types
import warnings
from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing.memory_budget.costs.flops import flops
from torch._functorch._activation_checkpointing.memory_budget.graph import node_meta
from torch._functorch._activation_checkpointing.memory_budget.graph.op_call import (
    OpCall,
)
from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import Sizes
from torch.profiler import profile, ProfilerActivity


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx

    from .models import Workload


EXACT = "dp_knapsack_sliding_hirschberg"

_numbers = itertools.count()


@dataclass
class Measurement:
    peak: int = 0
    # The peak that the planner gave for its plan, if there was a peak budget.
    quoted: int | None = None
    # Saved beyond the size of the inputs: the measure of activation_memory_budget.
    saved: int = 0
    forward_flops: float = 0
    recomputed_flops: float = 0
    # Of the first step, which compiles both passes.
    first_seconds: float = 0
    warnings: list[str] = field(default_factory=list)
    gradients: list[torch.Tensor] = field(default_factory=list)
    # Runs one more step, and returns its loss.
    step: Callable[[], torch.Tensor] = field(init=False)

    @property
    def recomputed(self) -> float:
        return self.recomputed_flops / (self.forward_flops or 1)

    def gradient_error(self, reference: Measurement) -> float:
        """Return the norm of the difference, relative to the reference's norm."""
        pairs = zip(self.gradients, reference.gradients)
        error = sum(float((ours - theirs).square().sum()) for ours, theirs in pairs)
        return float(
            (error / sum(float(g.square().sum()) for g in reference.gradients)) ** 0.5
        )


@contextlib.contextmanager
def watch_partitioner(result: Measurement) -> Iterator[None]:
    """Fill in result from the graphs that are compiled meanwhile. Changes no plan."""
    extract = partitioners._extract_fwd_bwd_modules

    def spy(joint: fx.GraphModule, saved: Any, *args: Any, **kwargs: Any) -> Any:
        forward, backward = extract(joint, saved, *args, **kwargs)
        # The planner also partitions graphs, to check its plans.
        if sys._getframe(1).f_globals is not vars(partitioners):
            return forward, backward
        inputs = forward.graph.find_nodes(op="placeholder")
        result.saved += Sizes().nbytes([node.meta["val"] for node in saved])
        result.saved -= Sizes().nbytes([node.meta["val"] for node in inputs])
        if (record := node_meta.record_of(forward)) and record.check:
            result.quoted = record.check.cost(record.sizes).peak
        again = {n.name for n in backward.graph.nodes if n.op == "call_function"}
        for node in forward.graph.nodes:
            if node.op == "call_function":
                count = flops(OpCall.of_node(node, Sizes()))
                result.forward_flops += count
                result.recomputed_flops += count * (node.name in again)
        return forward, backward

    with (
        mock.patch.object(partitioners, "_extract_fwd_bwd_modules", spy),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        yield
    result.warnings += [str(w.message) for w in caught if "budget" in str(w.message)]


def measure(
    workload: Workload, backend: str | None, fullgraph: bool = True, **settings: Any
) -> Measurement:
    """Compile with the given torch._functorch.config settings and run two steps.

    With no backend it runs eagerly.
    """
    result = Measurement()
    forward = _twin(workload.forward)
    if backend is not None:
        forward = torch.compile(forward, backend=backend, fullgraph=fullgraph)
    device = next(workload.model.parameters()).device

    def step() -> torch.Tensor:
        workload.model.zero_grad()
        # Any call may compile: a model's first changes it enough to fail a guard.
        with config.patch(enable_autograd_cache=False, **settings):
            outputs: tuple[torch.Tensor, ...] = forward()
        outputs[0].backward()
        return outputs[0].detach()

    with (
        config.patch(enable_autograd_cache=False, **settings),
        watch_partitioner(result),
    ):
        result.first_seconds = seconds(step, device)
    workload.model.zero_grad()
    torch.manual_seed(0)
    result.step, result.peak = step, peak_of(step, device)
    parameters = workload.model.parameters()
    result.gradients = [p.grad for p in parameters if p.grad is not None]
    workload.model.zero_grad()
    return result


def peak_of(run: Callable[[], object], device: torch.device) -> int:
    """Return the most bytes that run has allocated at a time."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        run()
        return torch.accelerator.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = profiler.profiler.kineto_results.events()
    allocations = [e for e in events if e.name() == "[memory]"]
    allocations.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in allocations)))


def seconds(run: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    run()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def step_seconds(
    results: list[Measurement], device: torch.device, rounds: int
) -> list[float]:
    """Return the best of each. They take turns, so that drift affects all alike."""
    table = [[seconds(r.step, device) for r in results] for _ in range(rounds)]
    return [min(column) for column in zip(*table)]


def keep_freed_memory() -> None:
    """Have glibc reuse memory, as an accelerator's allocator does.

    Otherwise page faults take up to a third of a step, and vary from one to the next.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _twin(function: Any) -> Any:
    """Dynamo keeps compiled code by code object, and each plan needs its own."""
    code = function.__code__.replace(co_name=f"forward_{next(_numbers)}")
    return types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
