"""Keeps Inductor's timing trials within the budget. Its hooks call this.

Inductor times padded against plain matmuls, one matmul kernel against another, and the
configurations of each Triton kernel, all on tensors of full size and in the middle of
a step. With no budget, every trial runs.
"""

from __future__ import annotations

import math
from typing import Any, TYPE_CHECKING

import sympy

import torch

from .... import config
from ..device.accelerator import Accelerator
from ..device.lookup import device_for
from ..graph.sizes import traced_values
from ..settings import parse_peak_budget
from . import process


if TYPE_CHECKING:
    from collections.abc import Iterable


# The allocator reserves in pages of 20 MiB, and a trial may start two.
_ROUNDING_BYTES = 40 << 20


def may_time_padding(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether there is room for both factors, padded copies of them, and a product."""
    shapes = a.shape, b.shape, (*a.shape[:-1], b.shape[-1])
    shape_env = a.fake_mode.shape_env if hasattr(a, "fake_mode") else None
    elements = sum(_elements(shape, shape_env) for shape in shapes)
    return _fits(a.device, 2 * elements * a.element_size())


def affordable_choices(choices: list[Any], operands: list[Any], out: Any) -> list[Any]:
    """Return one choice, the library's if it has one, unless a trial of all fits."""
    from torch._inductor.select_algorithm import ExternKernelCaller
    from torch._inductor.virtualized import V

    if len(choices) < 2 or _room(out.device, 0) == math.inf:
        return choices
    tensors = [(out.size, out.dtype)]
    tensors += [(x.get_size(), x.get_dtype()) for x in operands]
    shape_env = V.graph.sizevars.shape_env
    size = sum(_elements(shape, shape_env) * dtype.itemsize for shape, dtype in tensors)
    # Each kernel has workspace, and its result may be compared with a reference.
    if _fits(out.device, 2 * size):
        return choices
    return ([c for c in choices if isinstance(c, ExternKernelCaller)] or choices)[:1]


def may_time_kernel(device_type: str) -> bool:
    return _fits(_current(device_type), 0)


def room_for_clones(device_type: str) -> float:
    """Return the room for clones of what a timed kernel overwrites."""
    return _room(_current(device_type), 0)


def _fits(device: torch.device, size: float) -> bool:
    return size <= _room(device, size)


def _room(where: torch.device, wanted: float) -> float:
    """Return what a trial may allocate now, beside what the timer itself takes."""
    device, setting = device_for(where), config.activation_peak_memory_budget
    if not isinstance(device, Accelerator):
        return math.inf
    if process.controller is not None and process.controller.run.device is device:
        process.controller.run.is_warming_up = True
    if (process.budget is None and setting is None) or device.in_use() is None:
        return math.inf
    timer = device.timer_bytes() + _ROUNDING_BYTES
    room = device.available(wanted + timer)
    if setting is not None and (size := parse_peak_budget(setting).size) is not None:
        room = min(room, size)
    return room - timer


def _current(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    kind = "cuda" if device_type == "hip" else device_type
    return torch.device(kind, torch.accelerator.current_device_index())


def _elements(shape: Iterable[Any], shape_env: Any) -> float:
    """Return infinity if a size depends on data."""
    sizes = [n.node.expr if isinstance(n, torch.SymInt) else n for n in shape]
    count = sympy.sympify(math.prod(sizes))
    count = count.xreplace(traced_values(shape_env)) if count.free_symbols else count
    return int(count) if sympy.sympify(count).is_number else math.inf
