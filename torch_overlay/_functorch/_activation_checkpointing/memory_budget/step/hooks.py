"""All that PyTorch calls for a budget that several graphs share.

Until a budget is set or a report is asked for, nothing is registered anywhere.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import functools
import math
import os
import warnings
from typing import Any, TYPE_CHECKING

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .... import config
from .. import compiles
from ..device import allocator, peaks
from ..options import parse_peak_budget
from ..sizes import tensors_in, traced_values
from . import out_of_memory
from .budget import parse_step_budget
from .governor import Governor, NOTHING_IS_COMPILED
from .graphs import Graph, install_guard, is_in_backward
from .pieces import Pieces
from .timeline import Ran


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx

    from ..options import Allowance
    from ..promise import Promise
    from .budget import StepBudget
    from .report import MemoryReport

    # Given a graph's compiled function and its promise, returns what to call instead.
    Wrapper = Callable[[Callable[..., Any], Promise | None], Callable[..., Any]]


_budget: StepBudget | None = None
# It is made once the device is known.
_governor: Governor | None = None
_hooks = contextlib.ExitStack()
_is_hooked = False
_wrapper: contextvars.ContextVar[Wrapper | None] = contextvars.ContextVar(
    "wrapper", default=None
)


def set_memory_budget(setting: object, name: str = "The memory budget") -> None:
    global _budget, _governor, _is_hooked
    budget = parse_step_budget(setting, name)
    if budget == _budget and budget is not None:
        return
    # Code that is compiled already has the plans of another budget.
    if budget != _budget and "_dynamo" in vars(torch):
        torch._dynamo.reset_code_caches()
    _stop_meter()
    _hooks.close()
    _budget, _governor, _is_hooked = budget, None, False
    if budget is not None:
        _hook()
        _hooks.enter_context(out_of_memory.noting(_explain_out_of_memory))


def memory_report() -> MemoryReport:
    governor = _governor
    if governor is None:
        device = _likely_device()
        if device.type != "cpu" and not peaks.in_use(device).allocated:
            device = torch.device("cpu")
        governor = Governor(_budget, device)
        # The device is only a guess, and no step may follow.
        governor.watch.meter.stop()
        if device.type != "cpu":
            governor.measured = torch.accelerator.max_memory_allocated(device)
            governor.reserved = torch.accelerator.max_memory_reserved(device)
    _hook()
    return governor.report()


def room_for_trial(device: torch.device, wanted: float) -> float:
    """Return what a timing trial may allocate now, if there is a budget to keep to."""
    if _governor is not None and _governor.watch.device == device:
        _governor.is_warming_up = True
    setting = config.activation_peak_memory_budget
    if (_budget is None and setting is None) or not peaks.has_statistics(device):
        return math.inf
    room = allocator.available(device, wanted)
    if setting is None or (budget := parse_peak_budget(setting)).is_share:
        return room
    return min(room, budget.amount)


def note_pieces(module: fx.GraphModule) -> None:
    """DDP is about to compile each child of module."""
    setting = config.activation_peak_memory_budget
    context = torch._guards.TracingContext.try_get()
    if setting is not None and context is not None:
        if not (budget := parse_peak_budget(setting)).is_share:
            vars(context)["memory_pieces"] = Pieces(module, budget)


@contextlib.contextmanager
def compiling(
    module: fx.GraphModule, inputs: Any, other: contextlib.AbstractContextManager[Any]
) -> Iterator[None]:
    """Enter other, and give one graph's compile its allowance if it shares a budget."""
    context = torch._guards.TracingContext.try_get()
    pieces: Pieces | None = getattr(context, "memory_pieces", None)
    allowance = pieces.next_allowance() if pieces else None
    graph = None
    if _is_hooked and context and torch._guards.CompileContext.current_compile_id():
        graph = _graph_of(module, inputs, context)
    if graph is None and allowance is None:
        with other:
            yield
        return
    governor, shape_env = _governor, context and context.fake_mode.shape_env  # type: ignore[union-attr]
    if graph is not None and graph.start is not None:
        allowance = graph.wanted(*_values_of(graph, shape_env))

    def wrap(
        forward: Callable[..., Any], promise: Promise | None
    ) -> Callable[..., Any]:
        if pieces is not None and promise is not None:
            pieces.add(promise)
        if graph is None or governor is None:
            return forward
        governor.graphs[graph.key] = graph
        if graph.start is not None:
            _guard(graph, allowance, promise, shape_env)
        return functools.partial(governor.run, graph, allowance, forward)

    with other, contextlib.ExitStack() as stack:
        stack.callback(_wrapper.reset, _wrapper.set(wrap))
        stack.enter_context(config.patch(_memory_allowance=allowance))
        if governor is not None and not is_in_backward():
            governor.is_warming_up = True
            governor.watch.mark(Ran.EAGER)
            stack.callback(governor.watch.mark, Ran.COMPILER)
            stack.callback(governor.watch.meter.release_cache)
        yield


def watch(forward: Callable[..., Any], promise: Promise | None) -> Callable[..., Any]:
    """Call for a graph that has a backward pass, when it is compiled or loaded."""
    wrap = _wrapper.get()
    return forward if wrap is None else wrap(forward, promise)


def _graph_of(module: fx.GraphModule, inputs: Any, context: Any) -> Graph | None:
    """Return None if it has nothing to differentiate."""
    tensors = tensors_in(list(inputs))
    if not any(x.requires_grad for x in tensors):
        return None
    governor = _governor_on(tensors)
    # It may be an evaluation pass, which must fit too.
    governor.safely(governor.look_again)
    frame = torch._guards.CompileContext.current_compile_id()
    piece = vars(context)["memory_graphs"] = vars(context).get("memory_graphs", -1) + 1
    values = [
        n.meta.get("example_value") for n in module.graph.find_nodes(op="placeholder")
    ]
    types = str([(x.shape, x.dtype, x.requires_grad) for x in tensors_in(values)])
    modes = torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()
    key = frame.frame_id, piece, module.code, types, modes  # type: ignore[union-attr]
    if key in governor.graphs:
        return governor.graphs[key]
    start = None
    if config.activation_peak_memory_budget is None:
        if not piece and governor.graphs:
            governor.safely(governor.watch.count, False)
        parameters = [x for x in tensors if isinstance(x, torch.nn.Parameter)]
        size = sum(x.numel() * x.element_size() for x in parameters)
        outputs = [
            n.meta.get("example_value")
            for n in module.graph.output_node().all_input_nodes
        ]
        has_loss = any(x.requires_grad and not x.dim() for x in tensors_in(outputs))
        is_first = sum(x.requires_grad for x in tensors) == sum(
            x.requires_grad for x in parameters
        )
        start = governor.first_allowance(size, is_whole_model=has_loss and is_first)
    # A decorator's wrapper would say nothing of the model.
    names = [getattr(code, "co_qualname", code.co_name) for code in context.traced_code]
    plain = [n for n in names[:1] if "<locals>" not in n]
    # What is inlined is listed as it returns, so the outermost comes last.
    forwards = [n for n in reversed(names) if n.endswith(".forward")]
    name = (*plain, *forwards, *names, "graph")[0]
    name = f"{name} [{frame}]" + f" piece {piece + 1}" * bool(piece)
    ops = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    return Graph(key, name, start, any(op.startswith("conv") for op in ops))


def _guard(
    graph: Graph, allowance: Allowance | None, promise: Any, shape_env: Any
) -> None:
    graph.add_plan(allowance, promise)
    graph.values = _values_of(graph, shape_env)
    install_guard(graph, allowance, shape_env)
    if promise is None:
        # Like any plan's, this compile is not to count towards Dynamo's limit.
        compiles.record(compiles.Compile(True, False, set()))


def _values_of(graph: Graph, shape_env: Any) -> tuple[int, ...]:
    return tuple(int(traced_values(shape_env)[symbol]) for symbol in graph.symbols)


def _governor_on(tensors: list[torch.Tensor]) -> Governor:
    global _governor
    if _governor is None:
        devices = [x.device for x in tensors if x.device.type not in ("cpu", "meta")]
        device = devices[0] if devices else torch.device("cpu")
        _governor = Governor(_budget, device)
        if _governor.limit is not None and peaks.has_statistics(device):
            _governor.limit.segments = segments = allocator.ExpandableSegments(device)
            _hooks.callback(segments.restore)
            allocator.limits[device] = _governor.limit.asked
            _hooks.callback(allocator.limits.clear)
    return _governor


def _likely_device() -> torch.device:
    """For use before any graph has shown the device."""
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        if getattr(torch.get_device_module(accelerator), "is_initialized", bool)():
            index = torch.accelerator.current_device_index()
            if peaks.has_statistics(device := torch.device(accelerator.type, index)):
                return device
    return torch.device("cpu")


def _explain_out_of_memory() -> str | None:
    device = _governor.watch.device if _governor else _likely_device()
    if _budget is None or not peaks.has_statistics(device):
        return None
    return out_of_memory.respond(_budget, device, _governor)


def _hook() -> None:
    global _is_hooked
    if not _is_hooked:
        _is_hooked = True
        _hooks.enter_context(register_optimizer_step_post_hook(_after_optimizer))
        torch.autograd.profiler._before_profiler_start.append(_stop_meter)
        _hooks.callback(
            torch.autograd.profiler._before_profiler_start.remove, _stop_meter
        )
        atexit.register(_at_exit)
        _hooks.callback(atexit.unregister, _at_exit)
        _stop_meter_in_children()


@functools.cache
def _stop_meter_in_children() -> None:
    """A data loader's workers would go on recording for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_stop_meter)


def _stop_meter() -> None:
    """Only the CPU's is in a profiler's way."""
    if _governor is not None and _governor.watch.device.type == "cpu":
        _governor.watch.meter.stop()


@torch._disable_dynamo
def _after_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    # One that steps for each parameter, in a hook, does not end a step.
    if not is_in_backward():
        governor = _governor or _governor_on(optimizer.param_groups[0]["params"])
        governor.safely(governor.after_optimizer, optimizer)


def _at_exit() -> None:
    if _governor is not None:
        _governor.safely(_governor.finish)
        if not _governor.graphs:
            _governor.say_nothing_is_compiled()
    # Launchers and workers inherit the variable, but differentiate nothing.
    elif _budget is not None and torch.autograd._get_sequence_nr():
        warnings.warn(f"{_budget.text} {NOTHING_IS_COMPILED}", stacklevel=1)
