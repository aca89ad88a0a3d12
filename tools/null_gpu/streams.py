"""Queues work on the null GPU's streams, and shows the card's memory to the CPU."""

from __future__ import annotations

import ctypes
import gc
import itertools
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable


driver = ctypes.CDLL(None)
_native: Any = torch._C
_tasks: dict[int, Callable[[], object]] = {}
_numbers = itertools.count()
_errors: list[BaseException] = []


def stream_of(card: int) -> tuple[int, ctypes.c_void_p]:
    """Return the two arguments by which the driver knows a card's current stream."""
    return card, ctypes.c_void_p(_native._cuda_getCurrentRawStream(card))


def address_of(x: torch.Tensor) -> ctypes.c_void_p:
    """Unlike data_ptr, it leaves a copy-on-write storage as it is."""
    return ctypes.c_void_p(_native._data_address(x))


def on_cpu(x: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor on the same bytes, which does not keep them allocated."""
    cpu, size = torch.device("cpu"), x.untyped_storage().nbytes()
    storage = _native._construct_storage_from_data_pointer(
        address_of(x).value or 0, cpu, size
    )
    view = torch.empty(0, dtype=x.dtype, device=cpu)
    view.set_(storage, x.storage_offset(), x.shape, x.stride())
    _native._set_conj(view, x.is_conj())
    _native._set_neg(view, x.is_neg())
    return view


def enqueue(card: int, task: Callable[[], object]) -> None:
    """Run task once something waits for it. An error shows in a later call."""
    _raise_any_error()
    number = next(_numbers)
    _tasks[number] = task
    driver.null_gpu_enqueue(*stream_of(card), _callback, ctypes.c_long(number))


def finish(card: int | None) -> None:
    """Run what is queued on a card's current stream, or with None on every stream."""
    driver.null_gpu_finish(*(stream_of(card) if card is not None else (-1, None)))
    _raise_any_error()


def _raise_any_error() -> None:
    if _errors:
        first, _errors[:] = _errors[0], []
        raise RuntimeError("A kernel has failed on the null GPU.") from first


def _run(number: int, is_in_graph: int) -> None:
    """The driver calls this from anywhere, even from the middle of the allocator."""
    collects, tracer = gc.isenabled(), _native._dynamo.eval_frame.set_eval_frame(None)
    gc.disable()
    try:
        with (
            _native._DisableTorchDispatch(),
            _native.DisableTorchFunction(),
            _native._DisableAutocast(),
            _native._DisableFuncTorch(),
            torch.inference_mode(),
        ):
            (_tasks[number] if is_in_graph else _tasks.pop(number))()
    except Exception as error:
        _errors.append(error)
    finally:
        _native._dynamo.eval_frame.set_eval_frame(tracer)
        if collects:
            gc.enable()


_callback = ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_int)(_run)
