"""Wraps Dynamo's backend, so that a graph can later be compiled under other plans."""

from __future__ import annotations

import functools
import warnings
from typing import Any, TYPE_CHECKING

import torch

from .... import config
from ..graph.sizes import tensors_in
from ..plan.request import active_compilation
from ..report import messages
from ..runtime.graph import CompiledGraph
from ..runtime.peak_budget import PeakBudget
from ..runtime.tracker import CallTracker


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ..plan.request import PlanRecord
    from ..runtime.controller import BudgetController

    Backend = Callable[[fx.GraphModule, list[Any]], Any]


tracker = CallTracker()
# While a whole run has a budget or is measured, this returns its controller.
controller_for: Callable[[list[torch.Tensor]], BudgetController] | None = None


def under_budget(backend: Backend) -> Backend:
    """Return what Dynamo should call in place of backend."""
    if controller_for or config.activation_peak_memory_budget is not None:
        return functools.partial(_compile, backend)
    return backend


def on_compiled(apply: Callable[..., Any], record: PlanRecord | None) -> Any:
    """AOTAutograd has compiled or loaded an autograd function. Return what to call."""
    compilation = active_compilation.get()
    if compilation is not None and compilation.wrap is not None:
        return compilation.wrap(apply, record)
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
    if compile_id is None or not any(x.requires_grad for x in tensors):
        return backend(module, inputs)

    graph = CompiledGraph(module, compile_id, tracker)
    if controller_for is not None:
        controller = controller_for(tensors)
        if request is None:
            graph.choose_plan, graph.is_shared = controller.choose_plan, True
        first = controller.add(graph, tensors)
    if request is not None:
        first = PeakBudget(graph, request).first_request
    return graph.compile_first(backend, module, inputs, first)


def _has_traced_backward(module: fx.GraphModule) -> bool:
    """Such a graph, as Dynamo captured it, never gets to the partitioner."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call"))
    names = {getattr(target, "__name__", target) for target in calls}
    return bool(names & {"grad", "backward", "_autograd_grad"})
