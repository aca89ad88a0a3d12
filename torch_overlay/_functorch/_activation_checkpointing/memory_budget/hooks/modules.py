"""Decides how a module's call, a checkpoint and a backward pass run under a budget."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import threading
from typing import Any, TYPE_CHECKING

import torch
from torch import nn
from torch.nn.modules import module as modules

from .... import config
from ..blocks import checkpoints
from ..blocks.compiler import AutoCompiler, is_compiled
from ..blocks.discovery import Roles
from ..context import is_compiling, is_in_backward, is_plain_eager, saved_tensors_hooks
from ..graph.sizes import tensors_in
from ..heads import borrowed
from ..offload import fetching
from ..rows import modes
from ..runtime.call_sizes import Weights
from ..runtime.state import Stage
from ..strict import may_fail
from ..tape import stacks, witness
from ..tape.values import guarding_marks
from .heads import Heads


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..runtime.controller import BudgetController
    from ..runtime.tracker import CallTracker

    # Given the tensors of a call and whether it is for training, returns the controller
    # of their device, if the budget is for that device.
    Lookup = Callable[[list[torch.Tensor], bool], BudgetController | None]


log = logging.getLogger(__name__)

_REPLICAS = (
    "all that the replicas of nn.DataParallel save stays in memory, on every card; "
    "DistributedDataParallel has no such limit"
)
_calls: ModuleCalls | None = None


class _Thread(threading.local):
    # Of the outermost call that is running.
    controller: BudgetController | None = None
    # Whether a module's call is not the outermost, and whether it just runs as it is.
    is_inside = is_left_alone = False


class ModuleCalls:
    """Runs modules, checkpoints and backward passes under one budget.

    present returns the controller, if there is one yet.
    """

    def __init__(
        self,
        setting: str,
        tracker: CallTracker,
        lookup: Lookup,
        present: Callable[[], BudgetController | None],
    ) -> None:
        self._lookup, self._present, self._roles = lookup, present, Roles()
        backend = config.activation_memory_auto_compile_backend
        self._compiler = AutoCompiler(setting, backend, tracker, self._roles)
        self._thread, self._weights = _Thread(), Weights()
        self.heads = Heads(self._roles)
        # The names of the checkpoints that ran as such the last time, by their keys.
        self._kept: dict[object, str] = {}
        self._unseen: tuple[str, ...] = ()

    @property
    def left_alone(self) -> tuple[str, ...]:
        """Describe each thing that the budget has no say in."""
        kept = dict.fromkeys(
            f"the checkpoint of {name}" for name in self._kept.values()
        )
        return (*self._compiler.left_alone, *kept, *self._unseen)

    def wrap_forward(self, module: nn.Module, forward: Any) -> Any:
        """Return what a call of module runs between its hooks."""
        thread = self._thread
        if thread.is_left_alone:
            return forward
        if not thread.is_inside and not is_in_backward():
            if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
                self._say_of_replicas()
            is_planned = is_compiled(module) and not _compiles_nothing()
            if is_planned or not _is_on() or _is_traced():
                return forward
            if _is_made_by_a_compiler(module):
                return functools.partial(self._run_as_it_is, forward)

            def inner(*args: Any, **kwargs: Any) -> Any:
                return self._wrapped(module, forward)(*args, **kwargs)

            return functools.partial(self._run_outermost, type(module), [module], inner)
        return self._wrapped(module, forward)

    def wrap_checkpoint(
        self, function: Any, args: Any, is_reentrant: bool, has_policy: bool
    ) -> tuple[Any, bool]:
        """Return the function to call, and whether to call it under the checkpoint."""
        if not torch.is_grad_enabled() or not _is_on() or _is_traced():
            return function, True
        found = checkpoints.inspect(function, self._roles.blocks.__contains__)
        with may_fail():
            for module in found.modules:
                self._roles.survey(module)
        place = found.key, *[(id(m), m.training) for m in found.modules]
        controller = self._thread.controller or self._present()
        # With such inputs a reentrant checkpoint gives its weights no gradient.
        is_cut_off = is_reentrant and not any(x.requires_grad for x in tensors_in(args))
        if not (has_policy or is_cut_off):
            compiles = config.activation_memory_auto_compile
            call = self._compiler.in_place_of_checkpoint(found, function, compiles)
            if call is not None:
                return call, False
        is_outermost = not (self._thread.is_inside or is_in_backward())
        outermost = functools.partial(self._run_outermost, found.key, found.modules)
        if controller is not None and not (has_policy or is_reentrant):
            script = controller.eager.checkpoints
            if script.may_skip(place) and _has_no_hooks_but_ours(controller):
                self._kept.pop(found.key, None)
                return functools.partial(
                    outermost, function
                ) if is_outermost else function, False
            is_compiled_inside = any(map(is_compiled, found.modules))
            # A run that keeps anything on the host has no room to skip a checkpoint.
            may_skip = not (is_compiled_inside or controller.run.uses_the_host)
            if controller.run.stage is Stage.OBSERVE and may_skip:
                function = script.watched(place, function)
        if is_outermost:
            # The budget still has to know of the batch, and of its size.
            outermost(_nothing, *args)
            self.heads.stop_watching()
        elif controller is not None and controller.eager.tape.is_recording:
            controller.eager.tape.before_checkpoint()
        self._kept[found.key] = found.name
        return functools.partial(self._run_checkpointed, function), True

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        self.heads.stop_watching()
        run = torch.autograd.Variable._execution_engine.run_backward
        if (controller := self._present()) is None or is_in_backward() or _is_traced():
            return run(*args, **kwargs)
        controller.before_backward()
        modes.before_backward(args[0])
        with controller.eager.backward():
            result = run(*args, **kwargs)
        borrowed.after_backward()
        return result

    def pause(self) -> contextlib.AbstractContextManager[None] | None:
        """If the tape's mode and hooks are on, return a context without them."""
        controller = self._thread.controller
        if controller is None or not controller.eager.tape.is_recording:
            return None
        return controller.eager.tape.paused()

    def pause_streaming(self) -> contextlib.AbstractContextManager[None] | None:
        controller = self._present() if fetching.active is not None else None
        placement = controller and controller.run.placement
        return placement.streamer.switched(False) if placement else None

    def _say_of_replicas(self) -> None:
        if not self._unseen:
            self._unseen = (_REPLICAS,)
            log.warning("Under a memory budget, %s.", _REPLICAS)

    def _run_as_it_is(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._thread.is_left_alone = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._thread.is_left_alone = False

    def _run_outermost(
        self,
        key: object,
        used: list[nn.Module],
        forward: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run a call that no other is around. used has the modules that it may call."""
        self.heads.stop_watching()
        thread, tensors = self._thread, tensors_in([args, kwargs])
        weights = [x for module in used for x in self._weights.of(module)]
        is_training, trained = False, 0
        with torch._C.DisableTorchFunction():
            if torch.is_grad_enabled():
                trained = sum([x.requires_grad for x in weights])
                is_training = trained > 0 or any(x.requires_grad for x in tensors)
            # A module with no weights, such as a transform, says nothing of the device.
            some = [*weights[:1], *weights[-1:], *tensors]
            controller = self._lookup(some, trained > 0) if weights else self._present()
        if controller is None:
            return forward(*args, **kwargs)
        with may_fail():
            for module in used:
                self._roles.survey(module)
        if controller.run.stage is Stage.OBSERVE and is_training:
            self._weights.forget()
            if (placement := controller.run.placement) is not None:
                is_sharded = any(_is_sharded(x) for m in used for x in m.modules())
                placement.note(() if is_sharded else weights)
        eager, where = controller.eager, controller.run.device.where
        eager.tape.recorder.make_lazy = functools.partial(self.heads.logits, eager)
        training = tuple(module.training for module in used)
        kind = key, training, trained, torch.is_autocast_enabled(where.type)

        def call() -> Any:
            plan = eager.plan
            thread.is_left_alone = (
                is_training
                and thread.is_inside
                and not (plan.allowance or plan.chunks_heads or eager.tape.is_recording)
                and not config.activation_memory_auto_compile
            )
            if is_training and not eager.has_graph_calls:
                self.heads.watch_the_call(eager)
            return forward(*args, **kwargs)

        before = thread.controller, thread.is_inside
        # If its arguments hide their tensors, those of the calls inside it are sized.
        thread.controller, thread.is_inside = controller, bool(tensors)
        try:
            if is_training:
                result = eager.run_training(kind, tensors, call)
            elif any(x.dim() > 3 for x in weights):
                sizes = kind, *[x.shape for x in tensors if not x.is_nested]
                frozen = functools.partial(self.heads.run_frozen, eager, sizes, call)
                result = eager.run_inference(kind, tensors, frozen)
            else:
                result = eager.run_inference(kind, tensors, call)
        finally:
            (thread.controller, thread.is_inside), thread.is_left_alone = before, False
        if is_training and thread.controller is None:
            self.heads.watch_the_script(eager, result)
        return result

    def _wrapped(self, module: nn.Module, forward: Any) -> Any:
        witness.note_module(module)
        if isinstance(module, nn.Linear) and module in self._roles.heads:
            if (
                found := self._thread.controller or self._present()
            ) and not _is_traced():
                forward = functools.partial(self.heads.run, found.eager, forward)
        elif config.activation_memory_auto_compile:
            forward = self._compiler.wrap_forward(module, forward)
        if fetching.active is not None:
            # It would keep a narrow copy of every weight on the device.
            torch.clear_autocast_cache()
        controller = self._thread.controller
        if controller is None or not (tape := controller.eager.tape).is_recording:
            return forward
        if not torch.is_grad_enabled():
            return tape.paused()(forward)
        return tape.sharded_unit()(forward) if _is_sharded(module) else forward

    def _run_checkpointed(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a checkpoint's function off the tape, so that both runs save the same."""
        thread = self._thread
        before = thread.is_inside, thread.is_left_alone
        thread.is_inside, thread.is_left_alone = True, False
        try:
            with self.pause() or contextlib.nullcontext():
                return function(*args, **kwargs)
        finally:
            thread.is_inside, thread.is_left_alone = before


@contextlib.contextmanager
def decided_by(calls: ModuleCalls) -> Iterator[None]:
    """Set the hooks in PyTorch's own code."""
    global _calls
    checkpoint: Any = importlib.import_module("torch.utils.checkpoint")
    graph: Any = torch.autograd.graph

    def wrap_function(function: Any, args: Any, reentrant: Any, context_fn: Any) -> Any:
        has_policy = context_fn is not checkpoint.noop_context_fn
        return calls.wrap_checkpoint(function, args, reentrant is not False, has_policy)

    _calls, modules._wrap_forward = calls, calls.wrap_forward
    checkpoint._wrap_function = wrap_function
    graph._run_backward, graph._pause_recording = calls.run_backward, calls.pause
    try:
        with guarding_marks():
            yield
    finally:
        calls.heads.stop_watching()
        _calls = modules._wrap_forward = checkpoint._wrap_function = None
        graph._run_backward = graph._pause_recording = None


def pause_for_compiled_code() -> Callable[[], object]:
    """Turn our modes off for compiled code, and return what turns them on again."""
    if _calls is not None:
        _calls.heads.stop_watching()
    if _calls is None or _compiles_nothing():
        return _nothing
    stack = contextlib.ExitStack()
    for paused in filter(None, (_calls.pause(), _calls.pause_streaming())):
        stack.enter_context(paused)
    return stack.close


def after_compiled_code() -> None:
    """Put our modes back in force, after Dynamo has restored older dispatch keys."""
    if _calls is not None:
        stacks.push_modes_again()


def inlines_checkpoint(context_fn: object) -> bool:
    """Whether Dynamo should trace a checkpoint as a plain call, for a plan to cover."""
    from torch.utils.checkpoint import noop_context_fn

    return _calls is not None and _is_on() and context_fn in (None, noop_context_fn)


def _has_no_hooks_but_ours(controller: BudgetController) -> bool:
    return saved_tensors_hooks() is None or controller.eager.tape.has_hooks_on_top


def _nothing(*_: object) -> None:
    pass


def _is_on() -> bool:
    """Whether the budget applies, which activation_peak_memory_budget turns off."""
    return config.activation_peak_memory_budget is None


def _is_traced() -> bool:
    """Whether this is the script's own compile, or some other kind of tracing."""
    is_in_compile = torch._C._dynamo.eval_frame.get_eval_frame_callback()
    return (
        bool(is_in_compile and not _compiles_nothing())
        or is_compiling()
        or not is_plain_eager()
    )


def _compiles_nothing() -> bool:
    """Whether the script has turned torch.compile off."""
    from torch._dynamo import config, eval_frame

    return bool(config.disable or eval_frame._stance.stance == "force_eager")


def _is_made_by_a_compiler(module: nn.Module) -> bool:
    """Whether it is a graph module with no parameters, as a compiled call's parts are.

    Each has a class of its own, so a new plan's would look like a new kind of batch.
    """
    is_graph = isinstance(module, torch.fx.GraphModule)
    return is_graph and next(module.parameters(), None) is None


def _is_sharded(module: nn.Module) -> bool:
    """Whether FSDP gathers its weights for each pass."""
    is_fsdp2 = hasattr(type(module), "_get_fsdp_state")
    return is_fsdp2 or "_fsdp_wrapped_module" in module._modules
