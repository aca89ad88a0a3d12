"""Watches code run on fake tensors, and records the bytes in use at every op."""

from __future__ import annotations

import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._python_dispatch import _disable_current_modes, TorchDispatchMode

from ...graph.op_call import OpCall
from ...graph.sizes import tensors_in


if TYPE_CHECKING:
    from collections.abc import Callable

    from ...costs.workspace import WorkspaceEstimator
    from ...graph.sizes import Formula, Sizes


aten = torch.ops.aten

_NO_KERNEL = (aten.empty_strided.default, aten.empty.memory_format)
_REPLAYS = (
    *("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state"),
)


class AllocationTracker(TorchDispatchMode):
    """Counts a storage from the op that makes it until Python lets go of it.

    answer gives the result of an op that depends on data, and otherwise None.
    """

    supports_higher_order_operators = True

    def __init__(
        self, sizes: Sizes, workspace: WorkspaceEstimator, answer: Callable[..., Any]
    ) -> None:
        super().__init__()
        self._sizes, self._workspace, self._answer = sizes, workspace, answer
        self._seen: dict[int, Formula] = {}
        self._live: Formula = 0
        self.live_bytes: dict[Formula, None] = {0: None}

    def count(self, values: Any, is_free: bool = False) -> Formula:
        """Start to count the storages in values that are new. Return their bytes."""
        total = 0
        for tensor in tensors_in(values):
            storage = tensor.untyped_storage()
            if storage._cdata not in self._seen:
                size = 0 if is_free else self._sizes.formula(storage.nbytes())
                self._seen[storage._cdata] = size
                weakref.finalize(storage, self._free, storage._cdata).atexit = False
                total += size
        self._live += total
        return total

    def _free(self, key: int) -> None:
        self._live -= self._seen.pop(key)

    def bytes_of(self, values: Any) -> Formula:
        keys = dict.fromkeys(x.untyped_storage()._cdata for x in tensors_in(values))
        return sum(self._seen.get(key, 0) for key in keys)

    def take(self) -> list[Formula]:
        """Return the bytes that were in use at each op since the last call."""
        live_bytes, self.live_bytes = list(self.live_bytes), {}
        return live_bytes

    def note(self, extra: Formula = 0) -> None:
        self.live_bytes[self._live + extra] = None

    def _higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run a higher-order op, such as the wrapper of a checkpoint's random op."""
        if op.name() not in _REPLAYS:
            self.count(result := op(*args, **kwargs))
            self.note()
            return result
        inner, *rest = args[op.name() == "run_with_rng_state" :]
        kwargs = {name: x for name, x in kwargs.items() if name != "rng_state"}
        result = self.__torch_dispatch__(inner, (), rest, kwargs)
        if op.name() != "run_and_save_rng_state":
            return result
        with _disable_current_modes():
            size = torch.get_rng_state().shape
        self.count(state := torch.empty(size, dtype=torch.uint8, device="cpu"))
        return state, result

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._higher_order(op, args, kwargs)
        result = self._answer(op, args, kwargs)
        if result is None:
            result = op(*args, **kwargs)
        if op.is_view or op.namespace == "prim":
            return result
        made = self.count(result)
        if op in _NO_KERNEL or not tensors_in(result):
            self.note()
            return result
        call = OpCall.of(op, args, kwargs, result, self._sizes)
        usage = self._workspace.beyond_results(call, self._sizes.value(made), True)
        grows_with = () if op in self._workspace.declared else (args, kwargs, result)
        self.note(self._sizes.growing(usage.highest, grows_with))
        return result
