"""The time and the scratch memory that a loop takes, for a size of block."""

from __future__ import annotations

import math
from typing import Any, TYPE_CHECKING

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ..costs.call import Call
from ..costs.prices import cost_of_moving, FUSED_COST, Price, roofline
from ..joint_graph import does_work
from .program import parse, ROWS, sized


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from ..backends.eager import Eager
    from ..costs.call import Operand
    from ..sizes import Sizes
    from .program import Input, Output, Program
    from .rewrite import Loop


# Starting a block takes about a tenth of a millisecond of Python, on any device. This
# is what can be moved in that time: megabytes on the CPU, gigabytes on an accelerator.
_START_BYTES = {"cpu": 10**6, "other": 10**8}
# For each row of a block, to find those that a cut keeps: a few tensors of int64.
_INDEX_BYTES = 64


def price_of(nodes: Iterable[fx.Node], sizes: Sizes, is_fused: bool) -> Price:
    prices = [roofline(Call.of_node(n, sizes)) for n in nodes if does_work(n)]
    cost = sum(p.cost * (FUSED_COST if is_fused and p.is_cheap else 1) for p in prices)
    return Price(cost, sum(p.flops for p in prices), is_cheap=False)


def cost_of_blocks(loop: Loop, block: int, sizes: Sizes) -> int:
    """Each block reads the weights again, and reads and writes every total."""
    call, program = Call.of_node(loop.node, sizes), parse(str(loop.node.args[2]))
    moved = _START_BYTES.get(call.device.type, _START_BYTES["other"])
    moved += sum(
        x.nbytes for x, spec in zip(call.inputs, program.inputs) if not spec.span
    )
    moved += sum(
        2 * x.nbytes
        for x, out in zip(call.results, program.outputs)
        if ROWS not in out.shape
    )
    blocks = math.ceil(sizes.evaluate(loop.region.count) / block)
    return cost_of_moving((blocks - 1) * moved, call.device)


class LoopScratch:
    """What one block takes, by the backend's own account of the body."""

    def __init__(self, backend: Eager) -> None:
        self._backend = backend
        self._known: dict[tuple[Any, ...], int] = {}

    def __call__(self, call: Call) -> int:
        inputs, scalars, text, block = call.args
        program = parse(text)
        key = text, block, *(x for x, s in zip(inputs, program.inputs) if not s.span)
        if key not in self._known:
            self._known[key] = self._measure(call)
        return self._known[key]

    def _measure(self, call: Call) -> int:
        inputs, scalars, text, block = call.args
        program, device = parse(text), call.device
        body = program.module()

        def run(*args: Any) -> Any:
            return body(*args[: len(inputs)], *scalars, *args[len(inputs) :])

        def block_of(x: Operand, spec: Input) -> torch.Tensor:
            options: Any = {"dtype": x.dtype, "device": x.device}
            if spec.span:
                return torch.empty(sized(spec.shape, block), **options)
            return torch.empty_strided(x.shape, x.strides, **options)

        fake_mode: Any = torch._guards.TracingContext.get().fake_mode
        with fake_mode, torch.no_grad(), torch._C._DisableAutocast():
            args = [*map(block_of, inputs, program.inputs)]
            if program.cut:
                args.append(torch.empty(block, dtype=torch.bool, device=device))
            module = make_fx(run)(*args)
        return self._backend.peak_of(module) + _around_body(program, block)


def _around_body(program: Program, block: int) -> int:
    """Return what loop.py itself allocates for a block."""

    def size(spec: Input | Output) -> int:
        return math.prod(sized(spec.shape, block)) * spec.dtype.itemsize

    copies = [x for x in program.inputs if x.is_cut or x.is_optional]
    kept_rows = [out for out in program.outputs if out.is_cut and ROWS in out.shape]
    indices = bool(program.cut) * block * _INDEX_BYTES
    return sum(map(size, copies)) + sum(map(size, kept_rows)) + indices
