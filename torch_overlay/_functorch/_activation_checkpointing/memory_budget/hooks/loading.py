"""Keeps a model that is larger than the budget within it while it is loaded."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TYPE_CHECKING

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from ..context import is_plain_eager
from ..heads.borrowed import observing_resizes
from ..offload import mapped
from ..offload.host import SMALLEST_PIECE
from ..runtime.placement import Weights
from ..storages import is_dense, unobserved
from ..strict import may_fail


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..runtime.placement import Placement


class Loading:
    """Sees each parameter as it is made, converted or copied.

    placement_on returns the placement of a device, if the budget is for that device.
    budget_bytes returns about how large the budget is, without touching a device.
    """

    def __init__(
        self,
        placement_on: Callable[[torch.device], Placement | None],
        budget_bytes: Callable[[], float],
    ) -> None:
        self._placement_on, self._budget_bytes = placement_on, budget_bytes
        self.weights, self._hooks = WeakIdKeyDictionary(), contextlib.ExitStack()
        self._last: Any = lambda: None
        # Since a module was last called: the largest parameter, and the total of those
        # that are waiting on the meta device for a checkpoint.
        self._largest = self._awaited = 0
        self._watches_copies = False

    def hooked(self) -> contextlib.ExitStack:
        parameters: Any = torch.nn.parameter
        parameters._note_parameter = self.note
        self._hooks.callback(setattr, parameters, "_note_parameter", None)
        hook = register_module_parameter_registration_hook(self._on_registration)
        self._hooks.enter_context(hook)
        self._hooks.enter_context(observing_resizes(mapped.keep_on_device))
        return self._hooks

    def end(self) -> None:
        self._largest = self._awaited = 0

    def note(self, x: torch.Tensor) -> None:
        """Leave room for another parameter as large as the largest so far.

        x may be about to go to the device, where the one before it is by now.
        """
        if not is_plain_eager():
            return
        with may_fail(), unobserved():
            if not is_dense(x) or x.nbytes < SMALLEST_PIECE:
                return
            self._largest = max(self._largest, x.nbytes)
            if x.is_meta:
                self._await(x.nbytes)
                return
            last, self._last, self.weights[x] = self._last(), TensorWeakRef(x), None
            where = (last if x.is_cpu and last is not None else x).device
            if (placement := self._placement_on(where)) is not None:
                placement.note([x])
                # A loader may hold a tensor twice, as it converts it.
                size = self._largest * (2 if self._awaited else 1)
                if placement.is_full_for(size):
                    placement.move_weights()
                elif placement.state is Weights.ON_HOST and last is not None:
                    placement.move_weights([last])

    def _on_registration(self, module: Any, name: str, x: Any) -> None:
        if x is not None and not torch.compiler.is_dynamo_compiling():
            self.note(x)

    def _await(self, size: int) -> None:
        """Count a meta weight. Its loader may copy a whole checkpoint to the card."""
        self._awaited += size
        if not self._watches_copies and self._awaited > self._budget_bytes() / 2:
            self._watches_copies, op = True, torch.ops.aten._to_copy.default
            copy = functools.partial(self._copy, torch.library.get_kernel(op, "CUDA"))
            library = torch.library._scoped_library("aten", "IMPL")
            self._hooks.enter_context(library).impl(
                op, torch._disable_dynamo(copy), "CUDA", with_keyset=True
            )

    def _copy(self, kernel: Any, keys: Any, x: torch.Tensor, **options: Any) -> Any:
        """Copy straight to the host's memory what the card has no room for."""
        placement = None
        if self._awaited and x.is_cpu and x.nbytes >= SMALLEST_PIECE and is_dense(x):
            where = options["device"]
            index = torch.cuda.current_device() if where.index is None else where.index
            placement = self._placement_on(torch.device(where.type, index))
        if placement is None:
            return kernel.call_boxed(keys, x, **options)
        with placement.host.lock:
            kept = {k: options[k] for k in ("dtype", "memory_format") if k in options}
            like = torch.empty_like(x, device="meta", **kept)
            self._largest = max(self._largest, like.nbytes)
            if placement.is_full_for(like.nbytes + self._largest):
                if (result := mapped.empty_like(like, placement.host)) is not None:
                    return result.copy_(x)
            return kernel.call_boxed(keys, x, **options)
