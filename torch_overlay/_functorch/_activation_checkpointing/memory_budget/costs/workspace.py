"""The memory that a kernel takes beyond its results: measured, or else estimated."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet

from ..device.base import KernelMemory
from ..device.lookup import device_for
from ..graph.op_call import frozen, OpCall
from ..rules import replay
from . import kernels


if TYPE_CHECKING:
    from collections.abc import Callable


aten = torch.ops.aten

_MATMULS_WITH_OUT = (aten.mm.out, aten.addmm.out, aten.bmm.out, aten.baddbmm.out)
# By call and number of threads. A graph is compiled again when there is less room.
_measured: dict[tuple[OpCall, int], KernelMemory] = {}


class WorkspaceEstimator:
    """Finds the workspace of kernels, by running each distinct one once if it may.

    room is the most memory that measuring one kernel may take.
    """

    def __init__(self, may_measure: bool, room: float = math.inf) -> None:
        self.may_measure, self._room = may_measure, room
        # Ops that work out their own workspace, which does not grow with their
        # operands. Each function is also told whether its figure has to be exact.
        self.declared: dict[object, Callable[[OpCall, bool], int]] = {}
        # The ops whose figure is only an estimate.
        self.unmeasured: OrderedSet[str] = OrderedSet()
        self._known: dict[OpCall, KernelMemory] = {}

    def beyond_results(
        self, call: OpCall, result_bytes: int, is_check: bool = False
    ) -> KernelMemory:
        """Return what call allocates beyond result_bytes, the size of new results."""
        if call.op in self.declared:
            return KernelMemory(self.declared[call.op](call, is_check), 0)
        if call.op is replay.with_rng_state:
            _, tensors, sizes, text = call.args
            op, args, named = replay.parse(text).bind([*tensors, *sizes])
            call = OpCall(op, frozen(args), frozen([*named.items()]), call.result)
        if call.op in _MATMULS_WITH_OUT:
            # The same kernel as without out=, which has probably been run already.
            kwargs = tuple(pair for pair in call.kwargs if pair[0] != "out")
            call = call._replace(op=call.packet.default, kwargs=kwargs)
            result_bytes = call.result.nbytes
        if call not in self._known:
            self._known[call] = self._find(call, result_bytes)
        return KernelMemory(*(max(n - result_bytes, 0) for n in self._known[call]))

    def _find(self, call: OpCall, result_bytes: int) -> KernelMemory:
        device, key = device_for(call.device), (call, torch.get_num_threads())
        if not device.has_exact_estimate(call):
            if self.may_measure:
                memory = _measured.get(key) or kernels.measure_memory(call, self._room)
                if memory is not None:
                    return _measured.setdefault(key, memory)
            self.unmeasured.add(str(call.op))
        has_formula = call.inputs and call.results and call.is_builtin
        estimate = device.estimate_workspace(call) if has_formula else 0
        return KernelMemory(result_bytes + estimate, result_bytes)
