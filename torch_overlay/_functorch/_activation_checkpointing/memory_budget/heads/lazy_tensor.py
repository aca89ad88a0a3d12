"""A tensor that takes no memory until its values are read.

It has a place in the autograd graph from the start, so hooks, views and edits work as
on any tensor. Below autograd, a view or a cast of it is another such tensor, and any
other op has it computed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes

from .borrowed import BorrowedTensor, watch


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from typing_extensions import Self


aten = torch.ops.aten

# They take only the type and the device of their first argument.
FACTORIES = (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full)

# Each is given the script's line and the output's bytes, before an output is computed.
read_observers: list[Callable[[str, int], None]] = []
# The lazy tensors that exist, by their ids.
alive: weakref.WeakValueDictionary[int, LazyTensor] = weakref.WeakValueDictionary()


class LazyValue:
    """The values of one lazy tensor: made already, or to come from its parent's."""

    def __init__(self, parent: LazyValue | None = None, derive: Any = None) -> None:
        self.tensor: torch.Tensor | None = None
        self._parent, self._derive = parent, derive
        self._children: weakref.WeakKeyDictionary[LazyValue, None]
        self._children = weakref.WeakKeyDictionary()
        if parent is not None:
            parent._children[self] = None

    def make(self) -> None:
        if self._parent is not None:
            self._parent.make()

    def root(self) -> LazyValue:
        return self if self._parent is None else self._parent.root()

    def set(self, tensor: torch.Tensor) -> None:
        """Derive its children at once, since the script may now edit it."""
        self.tensor, self._parent = tensor, None
        for child in [*self._children]:
            child.set(child._derive(tensor))


class _ComputedValue(LazyValue):
    """The values of a lazy tensor that is derived from no other."""

    def __init__(self, computation: _Computation, size: int) -> None:
        super().__init__()
        self._computation, self._size = computation, size
        self.borrowed = [x for x in computation.args if isinstance(x, BorrowedTensor)]
        watch(self)

    def make(self) -> None:
        if any(x.has_changed for x in self.borrowed):
            line = _line_of_script()
            raise RuntimeError(
                f"{line} reads an output that the memory budget had left uncomputed, "
                f"but a weight that it needs has been changed since the forward pass. "
                f"Read it before that change, or set TORCH_MEMORY_LAZY_OUTPUTS=0."
            )
        announce_read(self._size)
        self._compute()

    def protect(self, tensors: list[BorrowedTensor]) -> None:
        is_smaller = self._size <= sum(x.tensor.nbytes for x in tensors)
        if is_smaller and not any(x.has_changed for x in self.borrowed):
            self._compute()
        else:
            for x in tensors:
                x.copy()

    @torch._disable_dynamo
    def _compute(self) -> None:
        # Leaving inference mode also brings autograd back within __torch_dispatch__.
        with torch.inference_mode(self._computation.is_inference):
            with torch._C._DisableAutocast():
                tensor = self._computation.run()
                self.borrowed = []
                self.set(tensor)


class _Computation:
    """A function with its arguments. Once it has run, it can give their gradients."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self.args, self._function = [*args], function
        self.is_inference = torch.is_inference_mode_enabled()
        self.needs_gradient: Sequence[bool] = [False] * len(args)
        self._leaves: list[torch.Tensor] = []
        self._edge: Any = None

    def run(self) -> torch.Tensor:
        args = [x.tensor if isinstance(x, BorrowedTensor) else x for x in self.args]
        for k, is_needed in enumerate(self.needs_gradient):
            args[k] = args[k].detach().requires_grad_() if is_needed else args[k]
        # A checkpoint around the read must not see what this saves.
        hooks: Any = contextlib.nullcontext()
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)
        with torch.enable_grad(), hooks:
            result: torch.Tensor = self._function(*args)
            if result.requires_grad:
                self._edge = torch.autograd.graph.get_gradient_edge(result)
        self._leaves = [x for x, is_in in zip(args, self.needs_gradient) if is_in]
        self.args = []
        return result.detach()

    def gradients(self, incoming: torch.Tensor) -> list[torch.Tensor | None]:
        keeps = torch._C._autograd._get_current_graph_task_keep_graph()
        found = iter(
            torch.autograd.grad(
                [self._edge], self._leaves, [incoming], keeps, allow_unused=True
            )
        )
        return [next(found) if is_in else None for is_in in self.needs_gradient]


class LazyOutput(torch.autograd.Function):
    """Links a lazy tensor to the tensors that it would be computed from."""

    @staticmethod
    def forward(ctx: Any, computation: Any, size: int, wrap: Any, *args: Any) -> Any:
        value = _ComputedValue(computation, size)
        ctx.set_materialize_grads(False)
        ctx.computation, ctx.value = computation, weakref.ref(value)
        return wrap(value)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Any) -> Any:
        computation = ctx.computation
        if incoming is None:
            return (None,) * (3 + len(computation.needs_gradient))
        if computation.args:
            # The gradient was given outright, with no value ever read.
            (ctx.value() or _ComputedValue(computation, incoming.nbytes)).make()
        return None, None, None, *computation.gradients(incoming)


def lazily(
    function: Callable[..., torch.Tensor],
    args: Sequence[Any],
    borrowed: dict[int, BorrowedTensor],
    like: torch.Tensor,
) -> LazyTensor:
    """Return function(*args), to be computed when it is read. like is its meta tensor.

    borrowed has, by place, the arguments that the script may change. Nothing else may
    hold the others.
    """
    where = next(x.device for x in args if isinstance(x, torch.Tensor) and x.dim())
    plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
    computation = _Computation(function, [borrowed.get(*x) for x in enumerate(plain)])
    wrap = functools.partial(LazyTensor, like.detach(), where)
    with torch.set_grad_enabled(like.requires_grad):
        result: LazyTensor = LazyOutput.apply(computation, like.nbytes, wrap, *args)
    if result.requires_grad:
        computation.needs_gradient = [getattr(x, "requires_grad", False) for x in args]
    return result


def _reading(name: str) -> Callable[..., Any]:
    """Return a method for what reaches a tensor's memory without the dispatcher."""

    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            plain = self.value.detach()
            if self.requires_grad:
                plain.requires_grad_()
        return getattr(plain, name)(*args, **kwargs)

    return method


class LazyTensor(torch.Tensor):
    """Stands for an output that may never be read. Make one with lazily."""

    _like: torch.Tensor
    _value: LazyValue

    @staticmethod
    def __new__(cls, like: torch.Tensor, where: torch.device, value: LazyValue) -> Self:
        self: Any = torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=where,
        )
        # An extension that asks for its address in C++ would be given a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(self)
        self._like, self._value = like, value
        alive[id(self)] = self
        _guard_assignments()
        return self  # type: ignore[no-any-return]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def is_computed(self) -> bool:
        return self._value.tensor is not None

    @property
    def value(self) -> torch.Tensor:
        if self._value.tensor is None:
            # It may be Dynamo that asks, under a fake mode.
            with _disable_current_modes():
                self._value.make()
        return self._value.tensor  # type: ignore[return-value]

    def as_plain(self) -> torch.Tensor:
        """Compute it, and return a view that has memory and passes gradients on."""
        return self.view_as(self.value)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, x = kwargs or {}, args[0] if args else None
        if isinstance(x, LazyTensor) and not x.is_computed:
            if op.overloadpacket in FACTORIES:
                empty = torch.empty(0, dtype=x.dtype, device=x.device)
                return op(empty, *args[1:], **kwargs)
            is_copy = op in (aten._to_copy.default, aten.clone.default)
            is_here = (kwargs.get("device") or x.device) == x.device
            is_view = op.is_view or op is aten._unsafe_view.default
            if (is_view or is_copy) and is_here and not _has_tensor(args[1:]):
                return x._derived(op, args[1:], kwargs)
        real = pytree.tree_map_only(LazyTensor, lambda x: x.value, (args, kwargs))
        result = op(*real[0], **real[1])
        if isinstance(x, LazyTensor) and torch.Tag.inplace_view in op.tags:
            value = x.value
            with no_dispatch():
                x.as_strided_(value.shape, value.stride(), value.storage_offset())
        return result

    def _derived(self, op: Any, args: Any, kwargs: Any) -> Any:
        like = op(
            self._like, *args, **{k: x for k, x in kwargs.items() if k != "device"}
        )

        def child(like: torch.Tensor, pick: Callable[[Any], Any]) -> LazyTensor:
            value = LazyValue(self._value, lambda x: pick(op(x, *args, **kwargs)))
            return type(self)(like, self.device, value)

        if isinstance(like, torch.Tensor):
            return child(like, lambda x: x)
        return [child(each, lambda x, k=k: x[k]) for k, each in enumerate(like)]  # type: ignore[misc]

    # A compiled function takes it as a wrapper of its value, or by as_plain.
    def __tensor_flatten__(self) -> tuple[list[str], type[LazyTensor]]:
        return ["value"], type(self)

    @staticmethod
    def __tensor_unflatten__(inner: Any, kind: type[LazyTensor], *_: Any) -> LazyTensor:
        value, x = LazyValue(), inner["value"]
        value.set(x)
        return kind(x, x.device, value)

    def untyped_storage(self) -> Any:
        # Dynamo cannot trace a wrapper that is an alias of what it wraps.
        if torch._guards.TracingContext.try_get() is not None:
            return super().untyped_storage()
        return _reading("untyped_storage")(self)

    numpy, tolist, data_ptr = map(_reading, ("numpy", "tolist", "data_ptr"))
    const_data_ptr = _reading("const_data_ptr")
    __array__, __dlpack__ = map(_reading, ("__array__", "__dlpack__"))
    __repr__, __format__ = map(_reading, ("__repr__", "__format__"))  # type: ignore[assignment]
    __reduce_ex__ = _reading("__reduce_ex__")

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.value.clone().requires_grad_(self.requires_grad)


def announce_read(size: int) -> None:
    for observer in read_observers:
        observer(_line_of_script(), size)


@functools.cache
def _guard_assignments() -> torch.library.Library:
    """Compute lazy tensors in x.data = y, whose only op is a check of their types."""

    def check(target: Any, source: Any) -> Any:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            if isinstance(source, LazyTensor):
                value = source.value
                with no_dispatch():
                    aten.set_.source_Tensor(source, value)
            else:
                value = source
            agrees = op.decompose(target, source)
            if agrees and isinstance(target, LazyTensor):
                # Its views keep the values that they have had.
                _, target._value = target.value, LazyValue()
                target._value.set(value.detach())
            return agrees

    op = aten._has_compatible_shallow_copy_type.default
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, check, "PythonTLSSnapshot")
    return library


def _has_tensor(args: Any) -> bool:
    return any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(args))


def _line_of_script() -> str:
    ours = os.path.dirname(torch.__file__) + os.sep
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(ours):
            return f"{frame.f_code.co_filename}:{line}"
    return "PyTorch"
