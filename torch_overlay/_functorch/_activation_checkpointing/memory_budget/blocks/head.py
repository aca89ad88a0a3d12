"""Joins an eager head and its loss, wherever the loss is computed.

The head returns lazy logits, which remember the hidden states behind each of their
rows. If they reach a loss by ops that heads/ops.py knows, the head, those ops and the
loss run as one function, a chunk of rows at a time. Any other op has them computed, as
it would any lazy tensor.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any, TYPE_CHECKING

import torch
import torch.nn.functional as F

from ..graph.sizes import tensors_in
from ..heads import ops
from ..heads.borrowed import BorrowedTensor
from ..heads.chunked_loss import row_losses
from ..heads.lazy_tensor import lazily, LazyTensor
from .backend import traceable


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import nn

    # A method's name, its arguments and its keyword arguments.
    Step = tuple[str, tuple[Any, ...], dict[str, Any]]


# A lazy tensor stays lazy through these by itself.
_COPIES = ("float", "double", "half", "bfloat16", "to", "contiguous", "clone", "detach")
_WATCHERS = (torch.Tensor.register_hook, torch.Tensor.retain_grad)
_TRANSPOSES = (torch.Tensor.transpose, torch.transpose, torch.Tensor.permute)


@traceable
def logits_of(
    steps: tuple[Step, ...],
    dtype: torch.dtype,
    hidden: Any,
    weight: Any,
    bias: Any = None,
) -> Any:
    x = F.linear(hidden, weight.to(dtype), bias if bias is None else bias.to(dtype))
    return _after(steps, x)


@traceable
def _after(steps: tuple[Step, ...], x: Any) -> Any:
    for name, args, kwargs in steps:
        x = getattr(x, name)(*args, **kwargs)
    return x


def head_and_loss(head: Any, loss: Any, args: Any, kwargs: Any) -> Any:
    """This is what is compiled. head has the arguments of logits_of."""
    with torch.autocast(head[2].device.type, enabled=False):
        logits = logits_of(*head)
    return loss(logits, *args, **kwargs)


def chunked_head_and_loss(
    chunk_bytes: int, head: Any, loss: Any, args: Any, kwargs: Any
) -> Any:
    """As head_and_loss, with no compiler."""
    steps, _, hidden, *weights = head
    if loss is torch.gather:
        options: dict[str, Any] = {"reduction": "none"}
        target = args[1]
    else:
        given = inspect.signature(loss).bind(None, *args, **kwargs)
        given.apply_defaults()
        _, target, *_ = given.args
        options = dict([*given.arguments.items()][2:])
    reduction, classes = options["reduction"], options.get("weight")
    is_legacy = (options.get("size_average"), options.get("reduce")) != (None, None)
    if is_legacy or reduction not in ("none", "sum", "mean") or not len(hidden):
        return None
    if classes is not None and classes.requires_grad:
        return None
    options["reduction"] = "none"

    def of_rows(logits: torch.Tensor, target: torch.Tensor) -> Any:
        with torch.autocast(logits.device.type, enabled=False):
            x = _after(steps, logits)
        return (
            x.gather(-1, target) if loss is torch.gather else loss(x, target, **options)
        )

    losses = row_losses(of_rows, chunk_bytes, target, hidden, *weights)
    if reduction == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if reduction == "mean":
        counts = target != options["ignore_index"]
        if classes is not None:
            counts = classes[target.long() * counts] * counts
        total = total / counts.sum(dtype=total.dtype)
    return total.to(losses.dtype)


@dataclasses.dataclass
class _HeadCall:
    """What all the lazy tensors that come of one call of a head have in common."""

    weights: list[torch.Tensor]
    borrowed: list[BorrowedTensor]
    versions: list[int]
    dtype: torch.dtype
    # Returns what head_and_loss would, or None to have the logits computed.
    run: Callable[..., Any]
    # Whether a gradient has to pass through the logits, for a hook to see it.
    is_watched: bool = False

    @property
    def may_be_fused(self) -> bool:
        is_same = self.versions == [x._version for x in self.weights]
        is_there = all(x.has_memory and not x.is_copy for x in self.borrowed)
        return is_same and is_there and not self.is_watched


@dataclasses.dataclass(frozen=True)
class _Origin:
    """How one lazy tensor follows from the head's call."""

    call: _HeadCall
    hidden: torch.Tensor
    steps: tuple[Step, ...] = ()
    # Whether the wide axis has been moved to second place, where a loss wants it.
    is_transposed: bool = False

    def lazy_logits(self) -> LazyLogits:
        call, operands = self.call, [self.hidden, *self.call.weights]
        # The backward pass of the last step may read its result, which can be edited.
        steps = (*self.steps, ("clone", (), {})) if self.steps else ()
        function = functools.partial(logits_of, steps, call.dtype)
        like = function(*(x.detach().to("meta") for x in operands))
        is_detached = any(name == "detach" for name, _, _ in steps)
        if torch.is_grad_enabled() and not is_detached:
            like.requires_grad_(any(x.requires_grad for x in operands))
        borrowed = dict(enumerate(call.borrowed, 1))
        logits: Any = lazily(function, operands, borrowed, like, LazyLogits)
        logits._origin = self
        return logits  # type: ignore[no-any-return]


def may_be_lazy(head: nn.Linear, args: Any) -> bool:
    """Whether lazy_head would give what this call of head does."""
    weights = [x for x in (head.weight, head.bias) if x is not None]
    if len(args) != 1 or not all(map(ops.is_plain, [*args, *weights])):
        return False
    x = args[0]
    return (
        "forward" not in vars(head)
        and not torch.is_inference_mode_enabled()
        and x.dim() > 1
        and x.shape[-1] == head.in_features
        and (x.dtype == head.weight.dtype or torch.is_autocast_enabled(x.device.type))
    )


def lazy_head(
    hidden: torch.Tensor, weights: list[torch.Tensor], run: Callable[..., Any]
) -> LazyLogits:
    """Return what F.linear would."""
    dtype, device = hidden.dtype, hidden.device.type
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    borrowed, versions = [*map(BorrowedTensor, weights)], [x._version for x in weights]
    call = _HeadCall(weights, borrowed, versions, dtype, run)
    return _Origin(call, hidden.to(dtype, copy=True)).lazy_logits()


class LazyLogits(LazyTensor):
    """A lazy tensor that may know which hidden states its rows come from."""

    _origin: _Origin | None = None

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        x: Any = args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            origin = x._origin if isinstance(x, LazyLogits) else None
            if origin is not None:
                origin.call.is_watched |= function in _WATCHERS
                if not x.is_computed and origin.call.may_be_fused:
                    return _follow(origin, function, args, kwargs)
            return function(*args, **kwargs)


@torch._disable_dynamo
def _follow(origin: _Origin, function: Any, args: Any, kwargs: Any) -> Any:
    """Call function on logits that have not been computed."""
    x, name = args[0], ops.name_of(function)
    if (loss := _fused_loss(origin, function, args, kwargs)) is not None:
        return loss
    is_row_wise = not origin.is_transposed and ops.is_row_wise(name, args, kwargs, x)
    is_row_wise = is_row_wise and "out" not in kwargs
    if is_row_wise and name not in _COPIES and not tensors_in([args[1:], kwargs]):
        steps: list[Step] = [("div" if name == "truediv" else name, args[1:], kwargs)]
        if name not in ops.ELEMENTWISE:
            # An argument may widen a softmax, and on some devices autocast does.
            sample = function(x.new_zeros(1), *args[1:], **kwargs)
            steps = [("to", (sample.dtype,), {}), (name, (-1,), {})]
        return dataclasses.replace(origin, steps=(*origin.steps, *steps)).lazy_logits()

    result = function(*args, **kwargs)
    parts = [y for y in tensors_in(result) if isinstance(y, LazyLogits) and y is not x]
    if not parts or x.is_computed or origin.is_transposed:
        return result
    if x.requires_grad and not parts[0].requires_grad:
        origin = dataclasses.replace(origin, steps=(*origin.steps, ("detach", (), {})))
    if is_row_wise:
        cast: list[Step] = [("to", (result.dtype,), {})] * (result.dtype != x.dtype)
        result._origin = dataclasses.replace(origin, steps=(*origin.steps, *cast))
    elif function in _TRANSPOSES and x.dim() == 3:
        if result.stride() == x.mT.stride():
            result._origin = dataclasses.replace(origin, is_transposed=True)
    elif ops.selects_rows(name, args, x, result):
        if name in ops.RESHAPES:
            rows = origin.hidden.reshape(*result.shape[:-1], origin.hidden.shape[-1])
        else:
            rows = function(origin.hidden, *args[1:], **kwargs)
        for part, hidden in zip(parts, tensors_in(rows)):
            part._origin = dataclasses.replace(origin, hidden=hidden)
    return result


def _fused_loss(origin: _Origin, function: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of function if it is a loss that can be joined to the head."""
    x, *others = args
    if not all(map(ops.is_plain, tensors_in([others, kwargs]))):
        return None
    hidden, shape = origin.hidden.flatten(0, -2) if x.dim() > 1 else None, None
    if function in (F.cross_entropy, F.nll_loss):
        target = others[0]
        if x.dim() != 2 + origin.is_transposed or target.is_floating_point():
            return None
        if target.shape != origin.hidden.shape[:-1]:
            return None
        others[0], shape = target.flatten(), target.shape
    elif function in (torch.gather, torch.Tensor.gather) and not origin.is_transposed:
        # After any other step, a script gathers and then reads the logits again.
        if hidden is None or [step[0] for step in origin.steps[-1:]] != ["log_softmax"]:
            return None
        named = dict(zip(("dim", "index"), others)) | kwargs
        index = named["index"]
        if named["dim"] not in (-1, x.dim() - 1) or index.shape[:-1] != x.shape[:-1]:
            return None
        function, shape = torch.gather, index.shape
        others, kwargs = [-1, index.flatten(0, -2)], {}
    else:
        return None
    head = (origin.steps, origin.call.dtype, hidden, *origin.call.weights)
    result = origin.call.run(head, function, others, kwargs)
    return result if result is None or not result.dim() else result.view(shape)
