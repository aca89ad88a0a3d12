"""Watches both runs of a checkpoint, to show that the second one changes nothing."""

from __future__ import annotations

import sys
import threading
from typing import Any, TYPE_CHECKING

import torch
from torch.utils import _pytree as pytree

from ..storages import is_dense, layout_of, StorageRef
from . import stacks
from .ops import generator_of, traits_of, written_by
from .recorded_op import flattened
from .recorder import run_as_eager, TransparentMode
from .values import mark_of


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import nn


_CONSTANTS = (
    *(int, float, complex, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# Autograd detaches what it saves, and differently in the two runs.
_IGNORED = ("aten::detach", "aten::alias")
# A tensor made from Python's data, or one for a kernel that no mode can see.
_OPAQUE = ("aten::lift_fresh", "aten::empty", "aten::new_empty")

_thread = threading.local()


class Witness:
    """Stands for a checkpoint's function.

    After its second run, report is told whether that was redundant, and how many bytes
    it had saved.
    """

    def __init__(
        self, function: Callable[..., Any], report: Callable[[bool, int], None]
    ) -> None:
        self._function, self._report = function, report
        self._first: _Run | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer, run = getattr(_thread, "run", None), _Run()
        if outer is not None:
            # The runs of one checkpoint inside another do not come in pairs.
            outer.is_pure = False
            return self._function(*args, **kwargs)
        draws, _thread.run = _python_draws(), run
        stacks.add_mode(run)
        try:
            return self._function(*args, **kwargs)
        finally:
            stacks.remove_mode(run)
            _thread.run = None
            run.is_pure &= draws == _python_draws() and run.left_modules_alone()
            if (first := self._first) is None:
                self._first = run
            else:
                # A checkpoint ends its second run at the last tensor that it needs.
                is_same = run.calls == first.calls[: len(run.calls)]
                self._report(first.is_pure and run.is_pure and is_same, run.live_bytes)


def note_module(module: nn.Module) -> None:
    """Remember a module's attributes before its call, to see if that changes them."""
    if (run := getattr(_thread, "run", None)) is not None:
        run.modules.append((module, _attributes(module)))


class _Run(TransparentMode):
    """Describes each op by its arguments, and each tensor by where it comes from."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []
        self.modules: list[tuple[nn.Module, object]] = []
        # Whether it is known to write only to tensors of its own.
        self.is_pure = True
        # By the id of each storage that it has made: which one that is.
        self._made: dict[int, tuple[int, StorageRef]] = {}
        self._count = 0

    @property
    def live_bytes(self) -> int:
        storages = [ref() for _, ref in self._made.values()]
        return sum(x.nbytes() for x in storages if x is not None)

    def left_modules_alone(self) -> bool:
        modules, self.modules = self.modules, []
        return all(before == _attributes(module) for module, before in modules)

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.name() if isinstance(op, torch._ops.OpOverload) else ""
        if not self.is_pure or name in _IGNORED:
            return run_as_eager(op, args, kwargs)
        traits, leaves = traits_of(op), pytree.tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        self.is_pure = (
            name.startswith("aten::")
            and all(map(is_dense, tensors))
            and all(self._number_of(x) for x in written_by(traits, args, kwargs))
            and not any(isinstance(x, torch.Generator) for x in leaves)
        )
        if not self.is_pure:
            return run_as_eager(op, args, kwargs)
        call: list[object] = [op, *map(self._describe, leaves)]
        if traits.is_seeded:
            where = kwargs.get("device") or (tensors and tensors[0].device) or "cpu"
            if generator := generator_of(op, args, kwargs, torch.device(where)):
                call.append(generator.get_state().tolist())
        result = run_as_eager(op, args, kwargs)
        given = {id(x.untyped_storage()) for x in tensors}
        for x in flattened(result):
            if not isinstance(x, torch.Tensor):
                call.append(x)
            elif not is_dense(x):
                self.is_pure = False
            elif id(storage := x.untyped_storage()) not in given:
                self._count += 1
                self._made[id(storage)] = self._count, StorageRef(storage)
        if name.startswith(_OPAQUE) and not torch._C._is_fwd_grad_enabled():
            # A custom function may hand it to a kernel that no mode can see.
            self.is_pure = False
        elif name.startswith(_OPAQUE[0]):
            self.is_pure = result.is_cpu and not result.dim()
            call.append(self.is_pure and result.item())
        self.calls.append(call)
        return result

    def _number_of(self, x: torch.Tensor) -> int:
        """Return 0 for a tensor that comes from outside."""
        storage = x.untyped_storage()
        number, ref = self._made.get(id(storage), (0, None))
        return number if ref is not None and ref() is storage else 0

    def _describe(self, x: Any) -> object:
        if isinstance(x, torch.Tensor):
            return self._number_of(x) or mark_of(x), layout_of(x)
        return x if isinstance(x, _CONSTANTS) else type(x)


def _attributes(module: nn.Module) -> object:
    values = {**vars(module), **module._buffers}
    return {
        name: x if isinstance(x, _CONSTANTS) else (id(x), _length(x))
        for name, x in values.items()
    }


def _length(x: object) -> int:
    return len(x) if isinstance(x, (list, dict, set)) else 0


def _python_draws() -> list[object]:
    """Return the state of each generator that a checkpoint does not restore."""
    states: list[object] = []
    if (python := sys.modules.get("random")) is not None:
        states.append(python.getstate())
    if (numpy := sys.modules.get("numpy.random")) is not None:
        states.append([repr(x) for x in numpy.get_state()])
    return states
