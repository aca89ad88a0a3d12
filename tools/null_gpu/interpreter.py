"""Has Triton's interpreter run each kernel from its stream's queue."""

from __future__ import annotations

import functools
from typing import Any

import numpy
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

import torch
from torch.utils import _pytree as pytree

from . import streams


# What Inductor's kernels call of libdevice, which the interpreter lacks.
_FUNCTIONS = {
    **{
        name: getattr(torch, name)
        for name in (
            *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "pow"),
            *("tanh", "erf", "sin", "cos", "floor", "ceil", "trunc", "fmod"),
            *("isnan", "isinf", "signbit"),
        )
    },
    "nearbyint": torch.round,
}

# What Inductor passes to a kernel with one axis of blocks, and the most that it may.
_TUNED, _ROWS, _ELEMENTS = {"XBLOCK", "R0_BLOCK", "stream"}, 128, 4096


def install() -> None:
    for name, function in _FUNCTIONS.items():
        setattr(libdevice, name, functools.partial(_elementwise, function))
    executor: Any = interpreter.GridExecutor
    executor.__call__ = functools.partialmethod(_launch, executor.__call__)
    interpreter._implicit_cvt = functools.partial(_argument, interpreter._implicit_cvt)
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    prepare = interpreter._patch_lang_tensor
    interpreter._patch_lang_tensor = functools.partial(_prepare_tensors, prepare)
    builder = interpreter.interpreter_builder
    builder.create_atomic_rmw = functools.partial(_atomic, builder.create_atomic_rmw)


def _prepare_tensors(prepare: Any, kind: Any, scope: Any) -> None:
    """Triton 3.6 calls int on an array of one element, which NumPy 2.4 refuses."""
    prepare(kind, scope)
    scope.set_attr(kind, "__index__", lambda x: int(x.handle.data.item()))


def _reduce_by_halves(reduction: Any, tensors: Any) -> list[Any]:
    """The interpreter's own calls Python for each element. Sizes are powers of two."""
    rank = tensors[0].handle.data.ndim
    tensors, axis = reduction.unravel(tensors, reduction.axis)
    while (size := tensors[0].handle.data.shape[axis]) > 1:
        pairs = [
            reduction.to_tensor(x.handle.data.take(range(k, size, 2), axis), x.dtype)
            for k in (0, 1)
            for x in tensors
        ]
        combined = reduction.combine_fn.fn(*pairs)
        tensors = combined if isinstance(combined, tuple) else (combined,)
    results = [x.handle.data for x in tensors]
    if not reduction.keep_dims:
        results = [x.squeeze(axis) for x in results]
    elif reduction.axis is None:
        results = [x.reshape((1,) * rank) for x in results]
    return [reduction.to_tensor(x, y.dtype) for x, y in zip(results, tensors)]


def _atomic(
    run: Any, kind: Any, pointers: Any, values: Any, mask: Any, *rest: Any
) -> Any:
    """The interpreter would read past the end of a mask that needs broadcasting."""
    whole = numpy.broadcast_to(mask.data, pointers.data.shape).copy()
    return run(
        kind, pointers, values, interpreter.TensorHandle(whole, mask.dtype), *rest
    )


def _in_fewer_blocks(executor: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Inductor's kernels take any size of block, and each block is slow to start."""
    given = dict(zip(executor.arg_names, args))
    if "xnumel" in given and "XBLOCK" in kwargs and {*kwargs} <= _TUNED:
        kwargs["XBLOCK"] = _ROWS if "r0_numel" in given else _ELEMENTS
        executor.grid = (-(-given["xnumel"] // kwargs["XBLOCK"]),)


def _launch(executor: Any, run: Any, /, *args: Any, **kwargs: Any) -> None:
    def for_the_cpu(x: torch.Tensor) -> torch.Tensor:
        # As in the real launcher, a copy-on-write storage gets its own bytes.
        x.data_ptr()
        return streams.on_cpu(x)

    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        args, kwargs = pytree.tree_map_only(torch.Tensor, for_the_cpu, (args, kwargs))

    _in_fewer_blocks(executor, args, kwargs)

    def task() -> None:
        # Lanes that are masked off may divide by zero.
        with numpy.errstate(all="ignore"):
            run(executor, *args, **kwargs)

    streams.enqueue(torch.cuda.current_device(), task)


def _argument(convert: Any, x: Any) -> Any:
    """A compiled kernel gets a float as a float32 scalar, which has methods."""
    if not isinstance(x, float):
        return convert(x)
    handle = interpreter.TensorHandle(numpy.array([x], numpy.float32), tl.float32)
    return tl.tensor(handle, tl.float32)


def _elementwise(function: Any, *args: Any) -> Any:
    tensors = [x for x in args if isinstance(x, tl.tensor)]
    widest = max(tensors, key=lambda x: x.handle.data.size)
    given = [
        torch.tensor(x.handle.data) if isinstance(x, tl.tensor) else x for x in args
    ]
    data = function(*given).numpy()
    dtype = tl.int1 if data.dtype == bool else widest.dtype
    kind = tl.block_type(dtype, widest.shape) if widest.type.is_block() else dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)
