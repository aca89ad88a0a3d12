"""Decides how each call of a module, and each of the script's checkpoints, is run."""

from __future__ import annotations

import dataclasses
import functools
import logging
import threading
import types
import warnings
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

from ..graph.sizes import tensors_in
from ..heads import ops
from ..runtime.tracker import is_compiling, saved_tensors_hooks
from ..strict import may_fail
from . import checkpoints, discovery
from .backend import AutoBackend, CannotCompile, CompiledFunction
from .fallback import checkpointed
from .head import head_and_loss, lazy_head


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..runtime.tracker import CallTracker


log = logging.getLogger(__name__)

# Dynamo may trace a kind of block this often, and twice more for each such block, since
# blocks that differ in a size or in a number such as their index share no graph.
_TRACES = 16
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


@dataclasses.dataclass
class BlockKind:
    """What is known of the blocks of one class."""

    name: str
    count: int = 0
    function: CompiledFunction | None = None
    # Why they could not be compiled, if they could not.
    failure: str = ""
    # Whether their forward method has a checkpoint of its own.
    has_checkpoint: bool = False


def _call(forward: Any, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _unbound(forward: Any, args: Any) -> tuple[Any, Any]:
    """PyTorch 2.9 guards on the identity of a bound method, which is new each time."""
    if isinstance(forward, types.MethodType):
        return forward.__func__, (forward.__self__, *args)
    return forward, args


class AutoCompiler:
    """Compiles blocks and heads as they are called.

    is_large says whether logits of so many bytes, made with that weight, need chunking.
    """

    def __init__(
        self,
        setting: str,
        backend: str,
        tracker: CallTracker,
        is_large: Callable[[int, torch.Tensor], bool],
    ) -> None:
        self._setting, self._tracker, self._is_large = setting, tracker, is_large
        self._backend = AutoBackend(backend, self._warn)
        # For every module seen: the method that runs it, if any, and what to log then.
        self._roles = WeakIdKeyDictionary()
        self._kinds: dict[type, BlockKind] = {}
        self._head = BlockKind("the head and its loss")
        # The checkpoints that stay, and their names.
        self._kept: dict[object, str] = {}
        self._said: set[str] = set()
        self._thread = threading.local()
        # The number of checkpoints that Dynamo has traced as plain calls.
        self.inlined = 0

    @property
    def left_alone(self) -> tuple[str, ...]:
        """Describe each thing that the budget has no say in."""
        kinds = [*self._kinds.values(), self._head]
        return (
            *(f"{k.name}, not compiled ({k.failure})" for k in kinds if k.failure),
            *dict.fromkeys(f"the checkpoint of {name}" for name in self._kept.values()),
        )

    def wrap_forward(self, module: nn.Module, forward: Any) -> Any:
        """Return what a call of module runs between its hooks."""
        run, _ = self._role(module)
        if run is None or not self._may_compile():
            return forward
        return functools.partial(run, module, forward)

    def in_place_of_checkpoint(
        self, function: Any, args: Any, is_reentrant: bool, has_policy: bool
    ) -> Callable[..., Any] | None:
        """Return what to call if the checkpoint is only around code that is planned."""
        if not torch.is_grad_enabled() or getattr(self._thread, "is_ours", False):
            self._thread.is_ours = False
            return None
        found = checkpoints.inspect(function, self._is_block)
        # With such inputs a reentrant checkpoint gives its weights no gradient.
        is_cut_off = is_reentrant and not any(x.requires_grad for x in tensors_in(args))
        if (
            has_policy
            or is_cut_off
            or found.key in self._kept
            or not self._may_compile()
            or not (found.modules and all(map(self._is_planned, found.modules)))
        ):
            self._kept[found.key] = found.name
            return None
        if found.is_method:
            function = functools.partial(self._run_block, found.modules[0], function)

        def run(*args: Any, **kwargs: Any) -> Any:
            before = self._tracker.count
            result = function(*args, **kwargs)
            # More graphs than blocks mean graph breaks, with eager code between them.
            calls = self._tracker.count - before
            if not 0 < calls <= len(found.modules):
                if any(x.requires_grad for x in tensors_in(result)):
                    self._kept[found.key] = found.name
            return result

        return run

    def _role(self, module: nn.Module) -> tuple[Any, str]:
        if module not in self._roles:
            self._roles[module] = None, ""
            is_new = (
                m is module or m not in self._roles
                for m in module.modules()
                if m._parameters
            )
            if any(is_new):
                with may_fail(
                    lambda why: self._warn("survey", f"finds no blocks ({why}).")
                ):
                    self._survey()
        return self._roles[module]  # type: ignore[no-any-return]

    def _survey(self) -> None:
        everything, counts = discovery.all_modules(), Counter[type]()
        roles: dict[int, tuple[Any, str]] = {}
        for model in discovery.outermost(everything):
            blocks, heads = discovery.parts_of(model)
            kinds = Counter(map(type, blocks.values()))
            names = [f"{count} x {kind.__name__}" for kind, count in kinds.items()]
            last = [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]
            names += [
                f"the head {name!r} if it needs chunking"
                for name, head in heads.items()
                if [head] == last or not blocks
            ]
            line = f"{', '.join(names)}, in {type(model).__name__}"
            roles |= {id(head): (self._run_head, line) for head in heads.values()}
            roles |= {id(block): (self._run_block, line) for block in blocks.values()}
            counts += kinds
        for module in everything:
            self._roles[module] = roles.get(id(module), (None, ""))
        for kind, count in counts.items():
            self._kinds.setdefault(kind, BlockKind(kind.__name__)).count = count

    def _is_block(self, module: nn.Module) -> bool:
        return bool(self._role(module)[0] == self._run_block)

    def _is_planned(self, module: nn.Module) -> bool:
        if module._compiled_call_impl is not None or "_orig_mod" in module._modules:
            return True
        is_block = self._is_block(module)
        return is_block and not self._kind(module).failure and not _has_hooks(module)

    def _kind(self, block: nn.Module) -> BlockKind:
        return self._kinds.setdefault(type(block), BlockKind(type(block).__name__))

    def _may_compile(self) -> bool:
        """Not within the script's own compile, a block, or other kinds of tracing."""
        return not (
            torch._C._dynamo.eval_frame.get_eval_frame_callback()
            or getattr(self._thread, "is_in_block", False)
            or is_compiling()
            or torch.compiler.is_compiling()
            or torch.jit.is_tracing()
            or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
            or any(map(_must_see_each_op, _get_current_dispatch_mode_stack()))
            or torch._C._are_functorch_transforms_active()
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
                message = (
                    f"leaves {kind.name} as it is while modules inside it have hooks."
                )
                self._warn(f"hooks {kind.name}", message)
                return forward(*args, **kwargs)
            if not kind.failure:
                self._announce(block)
                inlined = self.inlined
                try:
                    return self._compiled(kind, _call)(*_unbound(forward, args), kwargs)
                except CannotCompile as error:
                    kind.failure = str(error)
                    kind.has_checkpoint = self.inlined > inlined
            return self._run_eagerly(kind, block, forward, args, kwargs)
        finally:
            self._thread.is_in_block = False

    def _run_eagerly(
        self, kind: BlockKind, block: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        is_covered = kind.has_checkpoint or saved_tensors_hooks() is not None
        call = None if is_covered else checkpointed(block, forward, args, kwargs)
        outcome = "under a checkpoint" if call or is_covered else "and saves no memory"
        message = (
            f"cannot compile {kind.name} ({kind.failure}). It runs eagerly, {outcome}."
        )
        self._warn(kind.name, message)
        if call is None:
            return forward(*args, **kwargs)
        self._thread.is_ours = True
        return call()

    def _run_head(self, head: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        weights = [x for x in (head.weight, head.bias) if x is not None]
        is_plain = len(args) == 1 and all(map(ops.is_plain, [*args, *weights]))
        if (
            is_plain
            and "forward" not in vars(head)
            and not (self._head.failure or torch.is_inference_mode_enabled())
            and saved_tensors_hooks() is None
            and args[0].dim() > 1
            and args[0].shape[-1] == head.in_features
            and (
                args[0].dtype == head.weight.dtype
                or torch.is_autocast_enabled(args[0].device.type)
            )
        ):
            # As a rule, the loss widens the logits to float32.
            count = args[0].numel() // head.in_features * head.out_features
            size = count * max(args[0].element_size(), 4)
            if self._is_large(size, head.weight):
                self._announce(head)
                return lazy_head(args[0], weights, self._run_loss)
        return forward(*args, **kwargs)

    def _run_loss(self, *args: Any) -> Any:
        if self._head.failure or not self._may_compile():
            return None
        try:
            return self._compiled(self._head, head_and_loss)(*args)
        except CannotCompile as error:
            self._head.failure = str(error)
            self._warn("head", f"cannot compile a head with its loss ({error}).")
            return None

    def _compiled(self, kind: BlockKind, function: Any) -> CompiledFunction:
        if kind.function is None:
            most = _TRACES + 2 * kind.count
            kind.function = CompiledFunction(function, self._backend, most)
        return kind.function

    def _announce(self, module: nn.Module) -> None:
        if (line := self._roles[module][1]) not in self._said:
            self._said.add(line)
            log.warning(
                "%s compiles %s. TORCH_MEMORY_AUTO_COMPILE=0 turns that off.",
                self._setting,
                line,
            )

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            warnings.warn(f"{self._setting} {message}", stacklevel=2)


def _must_see_each_op(mode: Any) -> bool:
    """A dispatch mode may say that it does not mind compiled code."""
    return bool(mode.is_infra_mode() or not mode.ignore_compile_internals())


def _has_hooks(block: nn.Module) -> bool:
    """Whether any hook would run inside the block's forward, and so be traced."""
    inner = [vars(module) for module in block.modules()][1:]
    return any(
        getattr(modules, f"_global_{name}") or any(each[f"_{name}"] for each in inner)
        for name in _HOOKS
    )
