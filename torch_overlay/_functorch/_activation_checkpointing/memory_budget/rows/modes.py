"""The two places at which an op on real tensors returns rows that are not in memory."""

from __future__ import annotations

import functools
import math
from typing import Any, TYPE_CHECKING

import torch

from ..storages import is_dense
from ..tape import stacks
from ..tape.recorder import run_as_eager, TransparentMode
from ..tape.stretch import as_a_kernel_runs
from . import rules, tensor
from .nodes import Head


if TYPE_CHECKING:
    from collections.abc import Callable

    # Given the elements of some logits and the bytes of each, returns how many bytes of
    # them to compute at a time, or None for all.
    Chunking = Callable[[int, int], int | None]


aten = torch.ops.aten
_MATMULS = aten.mm.default, aten.addmm.default


def lazy_logits(chunking: Chunking, op: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of a head's matmul, or None if that is to run as it is."""
    if op not in _MATMULS or kwargs:
        return None
    *biases, hidden, weight = args
    is_usual = (
        all(is_dense(x) and x.dtype == hidden.dtype for x in args)
        and all(x.device == hidden.device for x in args)
        and hidden.is_floating_point()
        and hidden.dim() == weight.dim() == 2
        and hidden.shape[1] == len(weight)
        and all(x.shape == weight.shape[1:] for x in biases)
        and not torch.is_inference_mode_enabled()
        # A CUDA graph would replay its ops, but no copy on write.
        and not (hidden.is_cuda and torch.cuda.is_current_stream_capturing())
    )
    count = len(hidden) * weight.shape[1] if is_usual else 0
    if not count or (size := chunking(count, hidden.element_size())) is None:
        return None
    with as_a_kernel_runs():
        head = Head(size, hidden, weight, biases[0] if biases else None)
        return tensor.wrap(rules.Lazy(head, (len(hidden),)))


class HeadMode(TransparentMode):
    """Passes each matmul to the callback logits, which may return a lazy result."""

    def __init__(self, logits: Callable[..., Any]) -> None:
        super().__init__()
        self._logits = logits

    def run(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        stacks.add_mode(self)
        try:
            return forward(*args, **kwargs)
        finally:
            stacks.remove_mode(self)

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self._logits(op, args, kwargs) if op in _MATMULS else None
        return run_as_eager(op, args, kwargs) if result is None else result


def before_backward(roots: Any) -> None:
    """Hook the backward of each sum or gather, so that its wide gradient is lazy."""
    if not (found := dict(tensor.reductions)):
        return
    tensor.reductions.clear()
    pending = [x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in roots]
    first, seen = min(found), set()
    for node in pending:
        if node is None or node in seen or (number := node._sequence_nr()) < first:
            continue
        seen.add(node)
        pending += [each for each, _ in node.next_functions]
        if number in found:
            mode = _WideGradientMode(*found[number])
            node.register_prehook(functools.partial(_switch, stacks.add_mode, mode))
            node.register_hook(functools.partial(_switch, stacks.remove_mode, mode))


def _switch(change: Any, mode: Any, *_: object) -> None:
    change(mode)


class _WideGradientMode(TransparentMode):
    """Keeps lazy the gradient that one autograd node makes for a lazy input."""

    def __init__(self, shape: tuple[int, ...], chunk: int) -> None:
        super().__init__()
        self._shape, self._chunk = [*shape], chunk

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_diagonal = op is aten.diagonal_backward.default and len(self._shape) == 2
        is_main = is_diagonal and [*args[1:3]] == [self._shape, 0]
        if is_main and is_dense(args[0]) and not torch.is_grad_enabled():
            with as_a_kernel_runs():
                return tensor.wrap(rules.on_a_diagonal(args[0], args[1], self._chunk))
        is_zeros = op in (aten.zeros.default, aten.new_zeros.default)
        makes_one = is_zeros or op is aten.expand.default
        # A second derivative would have to know that an expanded tensor is a view.
        if not makes_one or args[-1] != self._shape or torch.is_grad_enabled():
            return op(*args, **kwargs)
        if is_zeros:
            args = op(*args[:-1], [], **kwargs), self._shape
        x = aten.expand.default(*args)
        if not is_dense(x) or x.stride(-1) or not math.prod(self._shape):
            return x.contiguous() if is_zeros else x
        with as_a_kernel_runs():
            return tensor.wrap(rules.repeated(x, self._chunk))
