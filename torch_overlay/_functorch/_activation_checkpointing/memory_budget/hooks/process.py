"""The budget of the whole process: setting it, reporting on it, and its hooks.

Until a budget is set or a report is asked for, nothing is registered anywhere.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import sys
from typing import Any, TYPE_CHECKING

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .... import config
from ..blocks.backend import AutoBackend
from ..device.lookup import device_for, device_of, likely_device
from ..heads import borrowed, lazy_tensor
from ..heads.rewrite import HeadRewriter, with_plain_inputs
from ..rows import tensor as row_tensors
from ..runtime import out_of_memory
from ..runtime.controller import BudgetController
from ..runtime.limit import Limit
from ..runtime.placement import Placement
from ..runtime.recompile import copy_of
from ..runtime.tracker import CallTracker
from ..settings import parse_host_budget, parse_run_budget
from . import compiler, modules
from .loading import Loading


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ..device.base import Device
    from ..plan.request import PlanRequest
    from ..runtime.graph import CompiledGraph
    from ..runtime.offloading import Offloader
    from ..runtime.recompile import Backend
    from ..runtime.report import MemoryReport
    from ..settings import Budget


# torch.optim does not keep the name of this module.
_optimizers = sys.modules[torch.optim.Optimizer.__module__]

budget: Budget | None = None
# It is made once the device is known.
controller: BudgetController | None = None
_controller_hooks = contextlib.ExitStack()
_calls: modules.ModuleCalls | None = None
_loading: Loading | None = None
# It is made for the first card that gets a weight, and follows the controller.
_placement: Placement | None = None
# Undoes all that has been registered. None if nothing has.
_hooks: contextlib.ExitStack | None = None


def set_memory_budget(setting: object, name: str = "The memory budget") -> None:
    global budget, controller, _calls, _hooks, _loading
    new = parse_run_budget(setting, name)
    if new is not None:
        parse_host_budget(config.activation_memory_host_budget)
    if new == budget and new is not None:
        return
    # Code that is compiled already belongs to another budget.
    if (new != budget or controller) and "_dynamo" in vars(torch):
        torch._dynamo.reset_code_caches()
    if controller is not None:
        controller.judge_last_step()
    _controller_hooks.close()
    weights = _loading.weights if _loading else {}
    _place_on(None)
    if _hooks is not None:
        _hooks.close()
    budget, controller, _calls, _hooks = new, None, None, None
    compiler.follow, compiler.tracker, _loading = None, CallTracker(), None
    if new is not None:
        compiler.wrap_backend = _for_lazy_inputs
        _hook().enter_context(out_of_memory.noting(_explain_out_of_memory))
        _hook().callback(borrowed.stop_watching)
        _hook().enter_context(register_optimizer_step_pre_hook(_before_optimizer))
        for name, hook in (
            ("_run_step", _step),
            ("_place_loaded_state", _place_loaded),
        ):
            setattr(_optimizers, name, hook)
            _hook().callback(setattr, _optimizers, name, None)
        _loading = Loading(_placement_on, _budget_bytes)
        _loading.weights.update(weights)
        _hook().enter_context(_loading.hooked())
        _calls = modules.ModuleCalls(
            new.text, compiler.tracker, _controller_on, lambda: controller
        )
        _hook().enter_context(modules.decided_by(_calls))


def memory_report() -> MemoryReport:
    _hook()
    if controller is not None:
        return controller.report()
    # The device is only a guess, and no step may follow.
    device = likely_device()
    if not ((now := device.in_use()) and now.level):
        device = device_of([])
    with contextlib.closing(
        BudgetController(budget, device, compiler.tracker)
    ) as passing:
        if device.is_accelerator:
            passing.run.monitor.measured = torch.accelerator.max_memory_allocated(
                device.where
            )
            passing.run.monitor.reserved = torch.accelerator.max_memory_reserved(
                device.where
            )
        return passing.report()


def _controller_for(tensors: list[torch.Tensor]) -> BudgetController:
    """Return the controller. If there is none yet, tensors give its device."""
    return controller or _start_on(device_of(tensors))


def _controller_on(
    tensors: list[torch.Tensor], is_training: bool
) -> BudgetController | None:
    """Return the controller for the device of tensors, if the budget is or moves there.

    A script may check its shapes on the CPU, or encode its data on another device,
    before it trains.
    """
    device = device_of(tensors)
    if _loading is not None:
        _loading.end()
    if controller is None or controller.run.device is device:
        return controller or _start_on(device)
    passes, old = controller.backward_passes, controller.run.device
    is_promoted = device.is_accelerator and not old.is_accelerator
    if is_training:
        # More than one backward pass since its last batch means training elsewhere.
        moves = is_promoted or (passes != 1 and not controller.is_in_batch)
    else:
        moves = is_promoted and passes is None and not controller.is_in_batch
    return _start_on(device) if moves else None


def _start_on(device: Device) -> BudgetController:
    global controller
    _controller_hooks.close()
    placement = _place_on(device) if device.host_bytes_per_second else None
    if placement is not None:
        placement.host.set_limit(_host_limit())
    new = BudgetController(budget, device, compiler.tracker, placement)
    _controller_hooks.callback(new.close)
    lazy_tensor.read_observers.append(new.before_read)
    _controller_hooks.callback(lazy_tensor.read_observers.remove, new.before_read)
    new.left_alone = lambda: _calls.left_alone if _calls else ()
    if new.run.limit is not None:
        _controller_hooks.enter_context(device.limited_to(new.run.limit.asked))
    controller = new
    return new


def _placement_on(where: torch.device) -> Placement | None:
    if _placement is None and where.type == "cuda":
        _place_on(device_for(where))
    return _placement if _placement and _placement.device.where == where else None


def _place_on(device: Device | None) -> Placement | None:
    """Have the placement be that of device. None ends it."""
    global _placement
    if _placement is not None and _placement.device is not device:
        _placement.close()
        _placement = None
    if _placement is None and budget and _loading and device:
        limit = Limit(budget, device, 0).reserved
        _placement = Placement(device, lambda: limit, _host_limit(), _loading.weights)
        _placement.note([*_loading.weights])
    return _placement


def _budget_bytes() -> float:
    if budget is None or not torch.cuda.device_count():
        return math.inf
    size = budget.size or torch.cuda.get_device_properties(0).total_memory
    return size * (budget.share or 1)


def _host_limit() -> Callable[[int], int]:
    """Return a function for the host's limit, since its free memory changes."""
    setting = parse_host_budget(config.activation_memory_host_budget)
    return lambda pinned: Limit(setting, device_of([]), pinned).asked


def _offloader_for(optimizer: Any) -> Offloader | None:
    """Return the offloader, unless the script compiles this optimizer's step."""
    if torch._C._dynamo.eval_frame.get_eval_frame_callback():
        return None
    return _controller_for(optimizer.param_groups[0]["params"]).run.offloader


def _step(optimizer: Any, step: Any, args: Any, kwargs: Any) -> Any:
    if (offloader := _offloader_for(optimizer)) is None:
        return step(*args, **kwargs)
    return offloader.step(optimizer, step, args, kwargs)


def _place_loaded(optimizer: Any, parameter: Any, state: Any) -> None:
    if (offloader := _offloader_for(optimizer)) is not None:
        offloader.place_loaded(optimizer, state)


def _follow(
    graph: CompiledGraph,
    backend: Backend,
    module: fx.GraphModule,
    tensors: list[torch.Tensor],
) -> tuple[Backend, PlanRequest | None]:
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    follower = _controller_on(tensors, is_training) or _controller_for(tensors)
    first = follower.graphs.add(graph, module, tensors)
    if budget is not None and isinstance(graph.backend, AutoBackend):
        graph.second_derivative_warning = (
            f"{budget.text} has compiled {graph.name}, and compiled code has no second "
            f"derivative. If the script needs one, unset TORCH_MEMORY_AUTO_COMPILE."
        )
    if first and graph.is_shared and config.activation_peak_memory_split_rows:
        backend = HeadRewriter(backend, copy_of, config.activation_memory_lazy_outputs)
    return backend, first


def _for_lazy_inputs(backend: Backend) -> Backend:
    """Let a backend take lazy tensors, which may outlive the budget."""
    if budget is None and not lazy_tensor.alive:
        return backend
    return functools.partial(with_plain_inputs, backend)


def _hook() -> contextlib.ExitStack:
    global _hooks
    if _hooks is None:
        _hooks, compiler.follow = contextlib.ExitStack(), _follow
        _hooks.enter_context(register_optimizer_step_post_hook(_after_optimizer))
        before_profiler = torch.autograd.profiler._before_profiler_start
        before_profiler.append(_yield_to_profiler)
        _hooks.callback(before_profiler.remove, _yield_to_profiler)
        atexit.register(_at_exit)
        _hooks.callback(atexit.unregister, _at_exit)
        _stop_profiling_in_children()
    return _hooks


@functools.cache
def _stop_profiling_in_children() -> None:
    """Stop the profiler after a fork, or a loader's workers would record for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_yield_to_profiler)


def _yield_to_profiler() -> None:
    if controller is not None:
        controller.run.recorder.meter.yield_to_profiler()


@torch._disable_dynamo
def _before_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if controller is not None:
        controller.eager.tape.before_update()
    row_tensors.before_update()
    if _placement is not None:
        _placement.streamer.note_update(optimizer)


@torch._disable_dynamo
def _after_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _placement is not None:
        _placement.streamer.note_update(optimizer)
    _controller_for(optimizer.param_groups[0]["params"]).after_optimizer(optimizer)


def _explain_out_of_memory(asked: int) -> str | None:
    device = controller.run.device if controller else likely_device()
    if budget is None or device.in_use() is None:
        return None
    obstacle = _placement.obstacle if _placement else ""
    return out_of_memory.respond(budget, device, controller, obstacle, asked)


def _at_exit() -> None:
    if _placement is not None:
        _placement.streamer.stop()
    if controller is not None:
        with contextlib.closing(controller):
            controller.judge_last_step()
