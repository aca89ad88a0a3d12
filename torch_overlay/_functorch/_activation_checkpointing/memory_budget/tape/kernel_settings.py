"""Reads and restores the global flags that choose an op's kernel or its rounding.

A script may set one around a part of its forward pass, so a replay has to set it again.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    Flag = tuple[Callable[[], Any], Callable[..., Any]]
    Settings = tuple[Any, ...]


_FLAGS = {
    "cpu": ("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled"),
    "cuda": (
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
        "cublas_allow_fp16_reduced_precision_reduction",
        "cublas_allow_bf16_reduced_precision_reduction",
        *("cublas_allow_fp16_accumulation", "blas_preferred_backend"),
    ),
}
_PRECISION_BACKENDS = {"cpu": "mkldnn", "cuda": "cuda"}


def read(device_type: str) -> Settings:
    return tuple([get() for get, _ in _flags(device_type)])


@contextlib.contextmanager
def applied(device_type: str, settings: Settings) -> Iterator[None]:
    before = read(device_type)
    _change(device_type, before, settings)
    try:
        yield
    finally:
        _change(device_type, settings, before)


def _change(device_type: str, old: Settings, new: Settings) -> None:
    for (_, put), was, value in zip(_flags(device_type), old, new):
        if value != was:
            put(*(value if isinstance(value, tuple) else (value,)))


@functools.cache
def _flags(device_type: str) -> list[Flag]:
    native: Any = torch._C
    flags: list[Flag] = [
        (getattr(native, f"_get_{name}"), getattr(native, f"_set_{name}"))
        for name in _FLAGS[device_type]
    ]
    for kind in ("matmul", "conv"):
        place = _PRECISION_BACKENDS[device_type], kind
        get, put = native._get_fp32_precision_getter, native._set_fp32_precision_setter
        flags.append((functools.partial(get, *place), functools.partial(put, *place)))
    if device_type == "cpu":
        flags.append((torch.get_num_threads, torch.set_num_threads))
    return flags
