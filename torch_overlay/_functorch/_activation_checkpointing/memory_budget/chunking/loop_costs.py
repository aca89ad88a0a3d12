"""The time and the workspace that a loop takes, for a size of chunk."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ..costs.op_costs import DECLARED_COST, FUSED_SHARE, OpCost, roofline
from ..device.base import whole_ticks
from ..device.lookup import device_for
from ..graph import op_text
from ..graph.joint import does_work
from ..graph.op_call import OpCall
from ..plan.model import peak_of_forward
from .loop import INDUCTOR_OPTIONS
from .loop_body import parse, ROWS, sized
from .row_ops import MATMULS


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from ..backends.eager import EagerBackend
    from ..graph.op_call import Operand
    from ..graph.sizes import Sizes
    from .loop_body import Input, LoopBody, Output
    from .regions import Region


# Starting a chunk takes about this long in Python, on any device.
_START_SECONDS = 1e-4
# For each row of a chunk, to find those that a cut keeps: a few tensors of int64.
_INDEX_BYTES = 64


class Loop(NamedTuple):
    """A call of by_rows, and the region that it runs a part of."""

    node: fx.Node
    region: Region


def cost_of_ops(nodes: Iterable[fx.Node], sizes: Sizes, is_fused: bool) -> OpCost:
    """Return the cost of running these ops on all rows at once."""
    costs = [roofline(OpCall.of_node(n, sizes)) for n in nodes if does_work(n)]
    share = FUSED_SHARE if is_fused else 1
    seconds = sum(c.seconds * (share if c.is_cheap else 1) for c in costs)
    return OpCost(seconds, sum(c.flops for c in costs), is_cheap=False)


def seconds_of_chunks(loop: Loop, rows: int, sizes: Sizes) -> float:
    """Return what chunks add: each launches kernels, and moves weights and totals."""
    call, body = OpCall.of_node(loop.node, sizes), parse(str(loop.node.args[2]))
    moved = sum(x.nbytes for x, spec in zip(call.inputs, body.inputs) if not spec.span)
    moved += sum(
        2 * x.nbytes
        for x, out in zip(call.results, body.outputs)
        if ROWS not in out.shape
    )
    chunks = math.ceil(sizes.evaluate(loop.region.count) / rows)
    device = device_for(call.device)
    # A compiled body has a kernel for each matmul, and about one between any two.
    matmuls = sum(op_text.op_named(name) in MATMULS for name, _, _ in body.steps)
    kernels = 2 * matmuls + 1 if body.is_compiled else len(body.steps)
    launches = (kernels + len(body.outputs)) * device.launch_seconds
    # A matmul moves its operands while it computes, so large chunks hide much of that.
    busy = loop.node.meta[DECLARED_COST].seconds / chunks * bool(matmuls)
    waiting = math.hypot(busy, device.seconds(moved)) - busy
    return (chunks - 1) * whole_ticks(waiting + launches + _START_SECONDS)


class LoopWorkspace:
    """The memory that one chunk takes: simulated, or for a check the backend's own."""

    def __init__(self, backend: EagerBackend) -> None:
        self._backend = backend
        self._known: dict[tuple[Any, ...], int] = {}

    def __call__(self, call: OpCall, is_check: bool) -> int:
        _, _, text, rows = call.args
        if (key := (text, rows, is_check)) not in self._known:
            module = self._trace(call)
            peak = (
                self._backend.check_forward(module, INDUCTOR_OPTIONS)
                if is_check
                else None
            )
            if peak is None:
                peak = peak_of_forward(module.graph, self._backend)
            self._known[key] = peak + _around_body(parse(text), rows)
        return self._known[key]

    def _trace(self, call: OpCall) -> fx.GraphModule:
        inputs, scalars, text, chunk = call.args
        body, device = parse(text), call.device
        module = body.module()

        def run(*args: Any) -> Any:
            return module(*args[: len(inputs)], *scalars, *args[len(inputs) :])

        def chunk_of(x: Operand, spec: Input) -> torch.Tensor:
            options: Any = {"dtype": x.dtype, "device": x.device}
            if spec.span:
                return torch.empty(sized(spec.shape, chunk), **options)
            return torch.empty_strided(x.shape, x.strides, **options)

        fake_mode: Any = torch._guards.TracingContext.get().fake_mode
        with fake_mode, torch.no_grad(), torch._C._DisableAutocast():
            args = [*map(chunk_of, inputs, body.inputs)]
            if body.cut:
                args.append(torch.empty(chunk, dtype=torch.bool, device=device))
            traced: fx.GraphModule = make_fx(run)(*args)
        return traced


def _around_body(body: LoopBody, chunk: int) -> int:
    """Return what loop.py itself allocates for a chunk."""

    def size(spec: Input | Output) -> int:
        return math.prod(sized(spec.shape, chunk)) * spec.dtype.itemsize

    copies = [x for x in body.inputs if x.is_cut or x.is_optional]
    kept_rows = [out for out in body.outputs if out.is_cut and ROWS in out.shape]
    indices = bool(body.cut) * chunk * _INDEX_BYTES
    return sum(map(size, copies)) + sum(map(size, kept_rows)) + indices
