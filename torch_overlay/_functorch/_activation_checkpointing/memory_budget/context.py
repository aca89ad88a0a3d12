"""Says what the calling thread is in the middle of."""

from __future__ import annotations

from typing import Any

import torch


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def current_node() -> object:
    """Identify the autograd node that is running and its pass, or return None."""
    native: Any = torch._C
    node = native._current_autograd_node()
    return node and (native._current_graph_task_id(), node._sequence_nr())


def keeps_graph() -> bool:
    """Whether the backward pass that is running has retain_graph=True."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_compiling() -> bool:
    """Whether a compile is under way, in which DDP calls pieces on fake tensors."""
    return torch._guards.TracingContext.try_get() is not None


def current_stream(where: torch.device) -> object:
    """Return what tells a device's streams apart, without making a Stream object."""
    return where.type == "cuda" and torch._C._cuda_getCurrentRawStream(where.index)


def saved_tensors_hooks() -> Any:
    """Return the pack and unpack hooks in force, as under a checkpoint, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_plain_eager() -> bool:
    """Whether ops will really run, with no tracer or transform around them."""
    native: Any = torch._C
    keys = native._TorchDispatchModeKey
    return not (
        any(map(native._get_dispatch_mode, (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)))
        or native._functorch.peek_interpreter_stack() is not None
        or native._get_tracing_state()
        or torch.compiler.is_compiling()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )
