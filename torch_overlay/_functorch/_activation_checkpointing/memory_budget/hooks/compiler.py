"""Wraps Dynamo's backend, so that a graph can later be compiled under other plans."""

from __future__ import annotations

import functools
import warnings
from typing import Any, TYPE_CHECKING

import torch

from .... import config
from ..chunking.loop import is_in_loop
from ..graph.sizes import tensors_in
from ..plan.request import active_compilation
from ..report import messages
from ..runtime.graph import CompiledGraph
from ..runtime.peak_budget import PeakBudget
from ..runtime.tracker import CallTracker


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ..plan.request import PlanRecord, PlanRequest
    from ..runtime.recompile import Backend


tracker = CallTracker()
# While a whole run has a budget or is measured, this is given each new graph with its
# backend, module and inputs. It returns the backend to use, and the first request.
follow: Callable[..., tuple[Backend, PlanRequest | None]] | None = None
# Once a whole run has had a budget, this wraps every backend, for lazy tensors' sake.
wrap_backend: Callable[[Backend], Backend] | None = None


def under_budget(backend: Backend) -> Backend:
    """Return what Dynamo should call in place of backend."""
    if is_in_loop.get():
        return backend
    if follow or config.activation_peak_memory_budget is not None:
        backend = functools.partial(_compile, backend)
    return wrap_backend(backend) if wrap_backend else backend


def on_inference_graph(module: fx.GraphModule) -> PlanRecord | None:
    """Plan a graph that has no backward pass, which may rewrite it."""
    if active_compilation.get() is None:
        return None
    from .partitioner import plan_inference

    return plan_inference(module)


def on_compiled(apply: Any, record: PlanRecord | None, has_backward: bool) -> Any:
    """Return what to call for a function that AOTAutograd has compiled or loaded."""
    compilation = active_compilation.get()
    if compilation is not None and compilation.wrap is not None:
        return compilation.wrap(apply, record, has_backward)
    # Without Dynamo a graph keeps its one plan, and its calls are not followed.
    if record is not None and record.optional_gradients is not None:
        return record.optional_gradients.spare(apply, lambda size: None)
    return apply


def _compile(backend: Backend, module: fx.GraphModule, inputs: list[Any]) -> Any:
    # Importing the planner takes time, which a compile with no budget should not pay.
    from .partitioner import peak_budget_request

    compile_id = torch._guards.CompileContext.current_compile_id()
    tensors, request = tensors_in(list(inputs)), peak_budget_request()
    if request is not None and _has_traced_backward(module):
        warnings.warn(messages.traced_backward(request.setting), stacklevel=2)
    # A graph that only prepares data says nothing of the device that is trained on.
    is_model = follow and any(isinstance(x, torch.nn.Parameter) for x in tensors)
    if compile_id is None or not (is_model or any(x.requires_grad for x in tensors)):
        return backend(module, inputs)

    # torch.compile has wrapped it, unless it is Inductor.
    given = getattr(backend, "func", backend)
    given = getattr(given, "compiler_fn", given)
    graph = CompiledGraph(module, compile_id, tracker, given)
    graph.is_shared = request is None
    if follow is not None:
        backend, first = follow(graph, backend, module, tensors)
    if request is not None:
        first = PeakBudget(graph, request).first_request
    return graph.compile_first(backend, module, inputs, first)


def _has_traced_backward(module: fx.GraphModule) -> bool:
    """Such a graph, as Dynamo captured it, never gets to the partitioner."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call"))
    names = {getattr(target, "__name__", target) for target in calls}
    return bool(names & {"grad", "backward", "_autograd_grad"})
