"""Wraps the CUDA kernels of ATen's ops, to time them and to give them values.

An op's own host code runs first, so that it allocates as it would on a card. Its CPU
kernel is then queued on the stream, to compute in that same memory.
"""

from __future__ import annotations

import functools
import os
import threading
import warnings
from typing import Any

import torch
from torch.utils import _pytree as pytree

from . import clock, streams
from .cpu_kernels import KERNELS
from .streams import driver


# These have no kernel. The last is a plain copy, which the driver does itself.
_UNWRAPPED = {
    *("empty", "empty_strided", "set_", "resize_", "as_strided", "view", "unfold"),
    *("_reshape_alias", "view_as_real", "view_as_complex", "_efficientzerotensor"),
    *("is_set_to", "is_pinned", "_pin_memory", "_fused_sdp_choice"),
    "_local_scalar_dense",
}
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_HAS_VALUES = "NULL_GPU_VALUES" in os.environ
_COUNTS_BYTES = "NULL_GPU_COUNTS_BYTES" in os.environ

_native: Any = torch._C
_thread = threading.local()
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    names = {*clock.ATTENTION}
    if _HAS_VALUES or _COUNTS_BYTES:
        names = {*_native._dispatch_get_registrations_for_dispatch_key("CUDA")}
        names.add("aten::copy_")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in sorted(names):
            space, _, rest = name.partition("::")
            base, _, overload = rest.partition(".")
            if space == "aten" and base not in _UNWRAPPED:
                op = getattr(getattr(torch.ops.aten, base), overload or "default")
                call = functools.partial(
                    _call, op, torch.library.get_kernel(op, "CUDA")
                )
                _library.impl(op, call, "CUDA", with_keyset=True, allow_override=True)


def _call(op: Any, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op is torch.ops.aten.pow.Scalar:
        # Its kernel would wrap the base as a number on the card, which Python refuses.
        return torch.pow(
            args[1].new_full((), args[0], dtype=torch.result_type(*args)), args[1]
        )
    tracer = _native._dynamo.eval_frame.set_eval_frame(None)
    is_nested, _thread.is_in_op = getattr(_thread, "is_in_op", False), True
    try:
        with _native._DisableTorchDispatch(), _native.DisableTorchFunction():
            call = _Call(op, args, kwargs)
            if _HAS_VALUES and call.reads_values:
                return call.compute_now()
            driver.null_gpu_mute(True)
            results = kernel.call_boxed(keys, *call.boxed_args, **kwargs)
            if not is_nested:
                call.after_launch(results)
            return results
    finally:
        _thread.is_in_op = is_nested
        driver.null_gpu_mute(is_nested)
        _native._dynamo.eval_frame.set_eval_frame(tracer)


class _Call:
    """One call of an op."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._op, self._schema = op, op._schema.arguments
        self._name, self._args = op.name().removeprefix("aten::"), args
        self._given = {x.name: x.default_value for x in self._schema}
        self._given |= dict(zip(self._given, args)) | kwargs
        self._tensors = _tensors_in(self._given)

    @property
    def reads_values(self) -> bool:
        """Whether the host must wait for it, as for the size of nonzero's result."""
        if self._name == "index.Tensor":
            return any(x.element_size() == 1 for x in _tensors_in(self._args[1]))
        return (
            bool(_READS_VALUES & {*self._op.tags}) and not self._op._schema.is_mutable
        )

    @property
    def boxed_args(self) -> list[Any]:
        """Python is given a number where the kernel takes a tensor that wraps it."""
        args = [*self._args]
        for k, (x, wanted) in enumerate(zip(args, self._schema)):
            is_number = isinstance(x, (int, float, complex))
            if is_number and isinstance(wanted.type, torch.TensorType):
                dtype = torch.result_type(next(iter(self._tensors), x), x)
                args[k] = torch.tensor(x, device="cpu").to(dtype)
        return args

    def compute_now(self) -> Any:
        where = next(x.device for x in self._tensors if x.is_cuda)
        torch.cuda.current_stream(where).synchronize()

        def to_the_card(value: torch.Tensor) -> torch.Tensor:
            result = torch.empty(value.shape, dtype=value.dtype, device=where)
            target = streams.on_cpu(result)
            streams.enqueue(where.index, lambda: target.copy_(value))
            return result

        values = self._op(**pytree.tree_map(_for_the_cpu, self._given))
        return pytree.tree_map_only(torch.Tensor, to_the_card, values)

    def after_launch(self, results: Any) -> None:
        tensors = [*self._tensors, *_tensors_in(results)]
        if not (cards := [x.device.index for x in tensors if x.is_cuda]):
            return
        if self._name == "record_stream":
            driver.null_gpu_share(streams.address_of(self._args[0]))
            return
        if self._op.name() in clock.ATTENTION:
            clock.time_attention(self._op, self._given)
        elif _COUNTS_BYTES:
            clock.time_bytes(self._op, cards[0], self._given, results)
        if not _HAS_VALUES:
            return
        # A copy between cards makes each wait for the other, before it is queued here.
        is_between_cards = len({*cards}) > 1
        if is_between_cards:
            streams.finish(None)
        streams.enqueue(cards[0], self._task(cards[0], results))
        if is_between_cards or self._is_blocking:
            streams.finish(cards[0])

    @property
    def _is_blocking(self) -> bool:
        """Whether it is a copy to or from the host that has ended when it returns."""
        if self._name != "copy_" or not (
            host := [x for x in self._tensors if x.is_cpu]
        ):
            return False
        is_pageable_target = host[0] is self._args[0] and not host[0].is_pinned()
        return is_pageable_target or not self._given["non_blocking"]

    def _task(self, card: int, results: Any) -> Any:
        given = pytree.tree_map(_for_the_cpu, self._given)
        if self._name == "copy_" and self._args[0].is_cpu:
            given["self"] = streams.on_cpu(self._args[0])
        targets = [
            streams.on_cpu(x) if isinstance(x, torch.Tensor) and x.is_cuda else None
            for x in pytree.tree_leaves(results)
        ]
        seed = None
        if torch.Tag.nondeterministic_seeded in self._op.tags:
            # As on a card, its draws follow from the state of the card's generator.
            source = self._given.get("generator") or torch.cuda.default_generators[card]
            is_captured = torch.cuda.is_current_stream_capturing()
            seed = (
                0 if is_captured else hash((source.initial_seed(), source.get_offset()))
            )
        compute = KERNELS.get(self._name) or functools.partial(_run_on_cpu, self._op)
        return functools.partial(_compute, compute, given, targets, seed)


def _run_on_cpu(op: Any, given: dict[str, Any]) -> Any:
    return op(**given)


def _compute(kernel: Any, given: Any, targets: list[Any], seed: int | None) -> None:
    with torch.random.fork_rng([], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        values = kernel(given)
    for target, value in zip(targets, pytree.tree_leaves(values)):
        if target is not None and value is not None and target.numel():
            if target.data_ptr() != value.data_ptr():
                is_same_size = value.numel() == target.numel()
                target.copy_(value.reshape(target.shape) if is_same_size else value)


def _for_the_cpu(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        # A kernel takes a scalar, and a copy takes pageable memory, as it is launched.
        return streams.on_cpu(x) if x.is_cuda or x.is_pinned() else x.clone()
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return None if isinstance(x, torch.Generator) else x


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]
