"""Runs a frozen convolutional network on a few samples of its batch at a time.

A convolution that needs no gradient may return a tensor with no memory. That stays so
through the ops that treat each sample alone, until a result is small.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch

from ..context import is_in_backward
from ..heads.lazy_tensor import announce_read, LazyTensor, LazyValue
from ..storages import is_dense
from ..tape.recorder import run_as_eager, TransparentMode
from ..tape.stretch import as_a_kernel_runs
from .nodes import Given, Held, Node, RowOp
from .tensor import failing_quietly


if TYPE_CHECKING:
    from collections.abc import Callable


aten = torch.ops.aten
# A chunk is computed by recursion, which Python limits.
_MOST_DEPTH = 128
# Of these, only the first argument has the batch as its first axis.
_LAYERS = (
    *(aten.convolution, aten.native_group_norm, aten.constant_pad_nd),
    *(aten.max_pool2d_with_indices, aten.avg_pool2d, aten.upsample_nearest2d),
    aten.native_batch_norm,
)


class _Samples(LazyValue):
    """Stands for a storage. Once a result has least bytes or fewer, it is computed."""

    def __init__(self, node: Node, least: int) -> None:
        super().__init__()
        self.node, self.least = node, least

    @torch._disable_dynamo
    def make(self) -> None:
        announce_read(self.node.nbytes)
        with torch.inference_mode(False), as_a_kernel_runs():
            whole = self.node.whole()
            del self.node
            self.set(whole)


class SampleTensor(LazyTensor):
    """A lazy tensor that stays so through the ops that treat each sample alone."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_frozen = all(_storage_of(x) or _is_plain(x) for x in args)
        if is_frozen and not (torch.is_inference_mode_enabled() or is_in_backward()):
            with as_a_kernel_runs(), failing_quietly():
                if (result := _by_samples(op, args, kwargs or {})) is not None:
                    return result
        if not op.is_view:
            # A lazy copy would miss a later edit of what it was made from.
            for x in args:
                _ = isinstance(x, SampleTensor) and x.value
        return super().__torch_dispatch__(op, types, args, kwargs)


class SampleMode(TransparentMode):
    """Lets a large frozen convolution return a lazy tensor.

    chunking is given the bytes of a result, and returns those of a chunk, or None to
    compute it whole.
    """

    def __init__(self, chunking: Callable[[int], int | None]) -> None:
        super().__init__()
        self._chunking, self.has_chunked = chunking, False

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.convolution.default and not kwargs and _may_begin(args):
            with as_a_kernel_runs(), failing_quietly():
                x, empty = args[0], op(args[0][:0], *args[1:])
                each = empty.shape[1:].numel() * empty.element_size()
                if each and (size := self._chunking(len(x) * each)) is not None:
                    self.has_chunked, given = True, Given(x, max(size // each, 1))
                    return _wrap(RowOp(op, given, *map(_held, args[1:])), size)
        return run_as_eager(op, args, kwargs)


def _may_begin(args: Any) -> bool:
    x = args[0]
    return (
        all(map(_is_plain, args))
        and len(x) > 1
        and not torch.is_inference_mode_enabled()
        # A CUDA graph would replay its ops, but no copy on write.
        and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _is_plain(x: Any) -> bool:
    """Whether a result of it is contiguous, as a node's is, and needs no gradient."""
    if not isinstance(x, torch.Tensor):
        return not isinstance(x, list) or all(isinstance(y, int) for y in x)
    is_trained = x.requires_grad and torch.is_grad_enabled()
    return is_dense(x) and x.is_contiguous() and not is_trained


def _held(x: Any) -> Any:
    return Held(x) if isinstance(x, torch.Tensor) else x


def _storage_of(x: Any) -> Any:
    """Return what x stands for, if it is all of that and has not been computed."""
    is_lazy = isinstance(x, SampleTensor) and not x.is_computed and not x.requires_grad
    return x._value if is_lazy and isinstance(x._value, _Samples) else None


def _by_samples(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the op's result, or None if its arguments have to be computed."""
    lazy = [*filter(None, map(_storage_of, args))]
    if not lazy:
        return None
    name, least = op.overloadpacket.__name__, lazy[0].least
    if op is aten._to_copy.default and kwargs.keys() == {"dtype"}:
        return _wrap(RowOp(op, lazy[0].node, **kwargs), least)
    if kwargs:
        return None
    if op.overloadpacket in _LAYERS and lazy == [_storage_of(args[0])]:
        return _layer(op, lazy[0], [*args[1:]])
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if is_random or torch.Tag.pointwise not in op.tags:
        return None
    if not op._schema.is_mutable:
        node = _elementwise(op, args)
        return None if node is None else _wrap(node, least)
    functional = getattr(getattr(aten, name[:-1], None), op._overloadname, None)
    target = _storage_of(args[0])
    node = _elementwise(functional, args) if functional and target else None
    if node is None or node.sample.dtype != args[0].dtype or node.depth > _MOST_DEPTH:
        return None
    target.node = node
    return args[0]


def _elementwise(op: Any, args: Any) -> Node | None:
    shape, operands = next(x.shape for x in args if _storage_of(x)), list[Any]()
    shapes = [x.shape for x in args if isinstance(x, torch.Tensor)]
    if any(_storage_of(x) and x.shape != shape for x in args) or not all(
        len(each) <= len(shape)
        and all(n in (1, m) for n, m in zip(each[::-1], shape[::-1]))
        for each in shapes
    ):
        return None
    for x in args:
        if found := _storage_of(x):
            operands.append(found.node)
        elif isinstance(x, torch.Tensor) and x.dim() == len(shape) and len(x) > 1:
            operands.append(Given(x))
        else:
            operands.append(_held(x))
    node = RowOp(op, *operands)
    return node if isinstance(node.sample, torch.Tensor) else None


def _layer(op: Any, x: _Samples, rest: list[Any]) -> Any:
    kind = op.overloadpacket
    if kind is aten.constant_pad_nd and len(rest[0]) >= 2 * x.node.sample.dim():
        return None
    is_batch_norm = kind is aten.native_batch_norm
    if op._overloadname != "default" or (is_batch_norm and rest[4]):
        return None

    def run(batch: torch.Tensor, *others: Any) -> Any:
        if kind is aten.native_group_norm:
            others = *others[:2], len(batch), *others[3:]
        return op(batch, *others)

    held = [*map(_held, rest)]
    if len(op._schema.returns) == 1:
        return _wrap(RowOp(run, x.node, *held), x.least)
    if is_batch_norm:
        # In evaluation its other results have no batch. It refuses an empty one.
        extra = run(x.node.sample.new_zeros(1, *x.node.sample.shape[1:]), *rest)[1:]
        node = RowOp(lambda *xs: run(*xs)[0] if len(xs[0]) else xs[0], x.node, *held)
        return _wrap(node, x.least), *extra
    first, *others = (
        RowOp(lambda *xs, k=k: run(*xs)[k], x.node, *held)
        for k in range(len(op._schema.returns))
    )
    # Only a backward pass would read the others.
    return _wrap(first, x.least), *(_wrap(node, -1) for node in others)


def _wrap(node: Node, least: int) -> torch.Tensor:
    if node.nbytes <= least or node.depth > _MOST_DEPTH:
        return node.whole()
    sample = node.sample
    like = torch.empty(node.count, *sample.shape[1:], dtype=sample.dtype, device="meta")
    return SampleTensor(like, sample.device, _Samples(node, least))
