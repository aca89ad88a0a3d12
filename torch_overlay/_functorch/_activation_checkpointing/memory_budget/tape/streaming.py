"""The dispatch mode under which ops run while some tensors live on the host."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TYPE_CHECKING

import torch
from torch.utils import flop_counter

from ..offload import fetching, mapped
from ..offload.optimizers import parameters_of
from ..rules.known_ops import is_collective
from ..storages import unobserved
from . import stacks
from .ops import generator_of, traits_of, written_by
from .recorder import run_as_eager, TransparentMode
from .retry import retrying
from .values import before_write, UNRECORDED, Value


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..device.base import Device


aten, _is_capturing = torch.ops.aten, torch.cuda.is_current_stream_capturing
_data_ptr = torch._C.TensorBase.data_ptr
_COUNTED = aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward


class Streamer(TransparentMode):
    """Fetches weights for each op. Other modes are above it, and see no copy."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        # Is called when an op has run out of memory, and says whether it freed any.
        self.make_room: Callable[[], bool] = bool
        self.fetcher = fetching.Fetcher(device.where)
        # The estimated time of the matmuls, for as long as they are counted.
        self.is_counting, self.seconds = True, 0.0

    @property
    def is_on(self) -> bool:
        return stacks.has_mode(self)

    def start(self) -> None:
        if not self.is_on:
            stacks.add_mode(self, is_lowest=True)
            self.fetcher.begin()
            fetching.active = self.fetcher
            torch.Tensor.data_ptr = self._watching_data_ptr()  # type: ignore[method-assign]

    def stop(self) -> None:
        """Remove the mode and drop every copy, as writes go unseen from here on."""
        if self.is_on:
            stacks.remove_mode(self)
        self.fetcher.drop()
        fetching.active = None
        if hasattr(torch.Tensor.data_ptr, "__wrapped__"):
            del torch.Tensor.data_ptr

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Take an optimizer's weights as written, since it may bypass dispatch."""
        if self.is_on:
            self._before_writing(parameters_of(optimizer))

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        was_on = self.is_on
        (self.start if is_on else self.stop)()
        try:
            yield
        finally:
            (self.start if was_on else self.stop)()

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        if traits.is_view:
            return op(*args, **kwargs)
        if traits.written or not traits.may_repeat:
            # A collective does not say what it writes.
            written = args if is_collective(op) else written_by(traits, args, kwargs)
            self._before_writing(written)
            return run_as_eager(op, args, kwargs)
        source = traits.is_seeded and generator_of(op, args, kwargs, self._device.where)
        # A CUDA graph that is being captured lets nothing read its generator.
        is_captured = source and source.device.type == "cuda" and _is_capturing()
        result = retrying(
            lambda: run_as_eager(op, self.fetcher.operands(op, args), kwargs),
            self.make_room,
            (source, source.get_state()) if source and not is_captured else None,
        )
        if self.is_counting and op.overloadpacket in _COUNTED:
            formula = flop_counter.flop_registry[op.overloadpacket]
            count = formula(*args, **kwargs, out_val=result)
            self.seconds += self._device.seconds(0, count, args[0].dtype)
        return result

    def _watching_data_ptr(self) -> Any:
        """Return a data_ptr that counts as a write, since a raw kernel may follow."""

        @functools.wraps(_data_ptr)
        def data_ptr(x: torch.Tensor) -> int:
            if mapped.is_on_host(x) and self.is_on:
                self.fetcher.never_ahead.add(mapped.home_of(x.untyped_storage()))
                self._before_writing([x])
            return _data_ptr(x)

        return data_ptr

    def _before_writing(self, tensors: Any) -> None:
        for x in tensors:
            if isinstance(x, (list, tuple)):
                self._before_writing(x)
            elif isinstance(x, torch.Tensor) and mapped.is_on_host(x):
                home: Any = mapped.home_of(x.untyped_storage())
                home.version += 1
                self.fetcher.drop(home)
                with unobserved():
                    # Later readers must not be replayed from the copy of earlier ones.
                    Value(x.untyped_storage(), before_write(x).is_temporary, UNRECORDED)
