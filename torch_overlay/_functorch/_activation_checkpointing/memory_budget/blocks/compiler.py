"""Compiles a model's blocks, for a script that asks for that speed."""

from __future__ import annotations

import dataclasses
import functools
import logging
import threading
import types
import warnings
from typing import Any, TYPE_CHECKING

import torch
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..context import is_compiling, is_plain_eager
from ..graph.sizes import tensors_in
from .backend import AutoBackend, CannotCompile, CompiledFunction


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import nn

    from ..runtime.tracker import CallTracker
    from .checkpoints import Checkpointed
    from .discovery import Roles


log = logging.getLogger(__name__)

# Dynamo may trace a kind of block this often, and twice more for each such block, since
# blocks that differ in a size or in a number such as their index share no graph.
_TRACES = 16
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


@dataclasses.dataclass
class BlockKind:
    """What is known of the blocks of one class."""

    name: str
    function: CompiledFunction | None = None
    # Why they could not be compiled, if they could not.
    failure: str = ""


def _call(forward: Any, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _unbound(forward: Any, args: Any) -> tuple[Any, Any]:
    """Unbind a method, as 2.9 guards on its identity, which is new each time."""
    if isinstance(forward, types.MethodType):
        return forward.__func__, (forward.__self__, *args)
    return forward, args


class AutoCompiler:
    """Compiles blocks as they are called."""

    def __init__(
        self, setting: str, backend: str, tracker: CallTracker, roles: Roles
    ) -> None:
        self._setting, self._tracker, self._roles = setting, tracker, roles
        self._backend = AutoBackend(backend, self._warn)
        self._kinds: dict[type, BlockKind] = {}
        # The checkpoints that were found to be around more than compiled graphs.
        self._around_eager: set[object] = set()
        # Those that have been around nothing else, at least once.
        self._around_graphs: set[object] = set()
        self._said: set[str] = set()
        self._thread = threading.local()

    @property
    def left_alone(self) -> tuple[str, ...]:
        kinds = self._kinds.values()
        return tuple(
            f"{k.name}, not compiled ({k.failure})" for k in kinds if k.failure
        )

    def wrap_forward(self, module: nn.Module, forward: Any) -> Any:
        """Return what a call of module runs between its hooks."""
        if module not in self._roles.blocks or not self._may_compile():
            return forward
        return functools.partial(self._run_block, module, forward)

    def in_place_of_checkpoint(
        self, found: Checkpointed, function: Any, compiles_blocks: bool
    ) -> Callable[..., Any] | None:
        """Return what to call if the checkpoint is only around compiled code."""
        if not (found.modules and self._may_compile()):
            return None
        is_planned = found.key not in self._around_eager and all(
            self._is_planned(m, compiles_blocks) for m in found.modules
        )
        # If only this rank falls back, a second run would repeat collectives alone.
        stays_skipped = found.key in self._around_graphs and _has_peers()
        if not (is_planned or stays_skipped) or any(
            map(_updates_statistics, found.modules)
        ):
            return None
        if found.is_method and compiles_blocks:
            function = functools.partial(self._run_block, found.modules[0], function)

        def run(*args: Any, **kwargs: Any) -> Any:
            before = self._tracker.count
            result = function(*args, **kwargs)
            # More graphs than blocks mean graph breaks, with eager code between them.
            calls = self._tracker.count - before
            if 0 < calls <= len(found.modules):
                self._around_graphs.add(found.key)
            elif any(x.requires_grad for x in tensors_in(result)):
                self._around_eager.add(found.key)
            return result

        return run

    def _is_planned(self, module: nn.Module, compiles_blocks: bool) -> bool:
        if is_compiled(module):
            return True
        is_block = compiles_blocks and module in self._roles.blocks
        return is_block and not self._kind(module).failure and not _has_hooks(module)

    def _kind(self, block: nn.Module) -> BlockKind:
        return self._kinds.setdefault(type(block), BlockKind(type(block).__name__))

    def _may_compile(self) -> bool:
        """Whether the call is outside the script's compile, a block and any tracing."""
        return not (
            torch._C._dynamo.eval_frame.get_eval_frame_callback()
            or getattr(self._thread, "is_in_block", False)
            or is_compiling()
            or not is_plain_eager()
            or any(map(_must_see_each_op, _get_current_dispatch_mode_stack()))
            or torch.autograd.forward_ad._current_level >= 0
        )

    def _run_block(
        self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        tensors = [*tensors_in([args, kwargs]), *block.parameters()]
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
            return forward(*args, **kwargs)
        kind = self._kind(block)
        self._thread.is_in_block = True
        try:
            if _has_hooks(block):
                why = (
                    f"does not compile {kind.name} while modules inside it have hooks."
                )
                self._warn(f"hooks {kind.name}", why)
            elif not kind.failure:
                self._announce(self._roles.blocks.get(block, kind.name))
                compiled = self._compiled(kind, _call, self._roles.counts[type(block)])
                try:
                    return compiled(*_unbound(forward, args), kwargs)
                except CannotCompile as error:
                    kind.failure = str(error)
                self._warn(
                    kind.name,
                    f"cannot compile {kind.name} ({kind.failure}). It runs uncompiled, "
                    f"within the budget.",
                )
            return forward(*args, **kwargs)
        finally:
            self._thread.is_in_block = False

    def _compiled(self, kind: BlockKind, function: Any, count: int) -> CompiledFunction:
        if kind.function is None:
            most = _TRACES + 2 * count
            kind.function = CompiledFunction(function, self._backend, most)
        return kind.function

    def _announce(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            log.warning("%s compiles %s.", self._setting, line)

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            warnings.warn(f"{self._setting} {message}", stacklevel=2)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def _has_peers() -> bool:
    dist = torch.distributed
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _updates_statistics(module: nn.Module) -> bool:
    """Whether it has running statistics, which a second run would update again."""
    return any(
        m.training and getattr(m, "track_running_stats", False)
        for m in module.modules()
    )


def _must_see_each_op(mode: Any) -> bool:
    """Whether a dispatch mode rules out compiled code."""
    return bool(mode.is_infra_mode() or not mode.ignore_compile_internals())


def _has_hooks(block: nn.Module) -> bool:
    """Whether any hook would run inside the block's forward, and so be traced."""
    inner = [vars(module) for module in block.modules()][1:]
    return any(
        getattr(modules, f"_global_{name}") or any(each[f"_{name}"] for each in inner)
        for name in _HOOKS
    )
