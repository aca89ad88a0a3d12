"""The op that runs a body on one chunk of rows after another.

No compiler sees into it, so none can fuse across chunks or hold several at once. The
body is compiled once, for any number of rows.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import math
import warnings
from typing import Any, TYPE_CHECKING

import torch

from ..strict import is_strict
from .loop_body import parse, ROWS, sized
from .optional_gradients import given_gradient


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .loop_body import Input, LoopBody, Output


# Chunks start at multiples of this many rows, so that their memory is aligned.
ALIGNMENT = 16

INDUCTOR_OPTIONS: dict[str, Any] = {
    # The plan has no room for padded copies of the weights, or for a graph's pool.
    "shape_padding": False,
    "triton.cudagraphs": False,
    # The gradient of a softmax reads many small tensors. For that Inductor would store
    # it in float32, which doubles a chunk's memory and the bytes that it moves.
    "realize_reads_threshold": 32,
    "realize_acc_reads_threshold": 32,
    "realize_opcount_threshold": 128,
}
# A body is part of its caller's plan, so no budget plans it as a graph of its own.
is_in_loop = contextvars.ContextVar("is_in_loop", default=False)
# By a body and its planned chunk, which has run out of memory: the rows that did fit.
_reduced: dict[tuple[str, int], int] = {}

_library = torch.library.Library("memory_budget", "FRAGMENT")
_library.define(
    "by_rows(Tensor[] inputs, SymInt[] scalars, str body, int rows) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe),
)
by_rows = torch.ops.memory_budget.by_rows.default


class _RowCounter:
    """Counts the rows of a call, and finds those that a cut keeps."""

    def __init__(
        self, body: LoopBody, inputs: list[torch.Tensor], scalars: list[int]
    ) -> None:
        x, spec, (first, last) = next(
            (x, spec, spec.span)
            for x, spec in zip(inputs, body.inputs)
            if spec.span and not spec.is_optional
        )
        self.device = x.device
        self.count = self.kept = math.prod(list(x.shape[first : last + 1]))
        if body.cut:
            stride, head, tail = body.cut
            self._period, self._head = scalars[0] * stride, head * stride
            self._run = self._period - (head + tail) * stride
            if spec.is_cut:
                self.count = self.kept // self._run * self._period
            self.kept = self.count // self._period * self._run

    def kept_before(self, row: int) -> int:
        sequences, place = divmod(row, self._period)
        return sequences * self._run + min(max(place - self._head, 0), self._run)

    def nearest_kept(self, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return for each row its number among those kept, and whether it is kept."""
        row = torch.arange(start, end, device=self.device)
        place = row % self._period - self._head
        near = place.clamp(0, self._run - 1)
        return row // self._period * self._run + near, place == near

    def places(self, first: int, last: int) -> torch.Tensor:
        """Return where the kept rows of these numbers are among all rows."""
        row = torch.arange(first, last, device=self.device)
        return row // self._run * self._period + row % self._run + self._head


def _results(body: LoopBody, rows: _RowCounter) -> list[torch.Tensor]:
    return [
        (torch.empty if ROWS in out.shape else torch.zeros)(
            sized(out.shape, rows.kept if out.is_cut else rows.count),
            dtype=out.dtype,
            device=rows.device,
        )
        for out in body.outputs
    ]


def _shapes(
    inputs: list[torch.Tensor], scalars: list[int], text: str, chunk: int
) -> list[torch.Tensor]:
    return _results(parse(text), _RowCounter(parse(text), inputs, scalars))


def _run(
    inputs: list[torch.Tensor], scalars: list[int], text: str, chunk: int
) -> list[torch.Tensor]:
    body = parse(text)
    # The same state whoever calls, or the body would be compiled for each.
    below_autograd = torch._C._AutoDispatchBelowADInplaceOrView()
    with torch.no_grad(), torch._C._DisableAutocast(), below_autograd:
        rows = _RowCounter(body, inputs, scalars)
        results = _results(body, rows)
        flat = [_flattened(x, spec) for x, spec in zip(inputs, body.inputs)]
        most = _reduced.get((text, chunk), chunk)
        bounds = _chunks(rows.count, most)
        # Fixed sizes compile faster, but each would be compiled apart.
        is_even = not bounds or bounds[0][1] * len(bounds) == rows.count
        while bounds:
            start, end = bounds[0]
            try:
                values = _run_chunk(text, flat, scalars, rows, start, end, is_even)
            except torch.OutOfMemoryError:
                if end - start < 4 * ALIGNMENT:
                    raise
                rest = _chunks(rows.count - start, (end - start) // 2)
                most, is_even = rest[0][1], False
                bounds = [(start + first, start + last) for first, last in rest]
                continue
            for out, result in zip(body.outputs, results):
                _collect([next(values) for _ in out.values], out, result, rows, start)
            # The next chunk needs the room.
            del bounds[0], values
        if most < chunk:
            _reduced[text, chunk] = most
        for out, result in zip(body.outputs, results):
            if out.terms:
                result /= out.terms * (rows.kept if out.is_cut else rows.count)
    return results


torch.library.register_fake(by_rows, _shapes, lib=_library)
_library.impl("by_rows", _run, "CompositeExplicitAutograd")


def _run_chunk(
    text: str,
    flat: list[torch.Tensor | None],
    scalars: list[int],
    rows: _RowCounter,
    start: int,
    end: int,
    is_even: bool,
) -> Iterator[torch.Tensor]:
    """It writes nothing, so it can be run again on fewer rows."""
    body = parse(text)
    index, *mask = rows.nearest_kept(start, end) if body.cut else [None]
    chunks = [
        _chunk_of(x, spec, rows, start, end, index)
        for x, spec in zip(flat, body.inputs)
    ]
    if not is_even:
        for x, spec in zip(chunks, body.inputs):
            if spec.span:
                torch._dynamo.maybe_mark_dynamic(x, spec.span[1])
        for x in mask:
            torch._dynamo.maybe_mark_dynamic(x, 0)
    values: list[torch.Tensor] = _compiled(text)(*chunks, *scalars, *mask)
    return iter(values)


def _chunks(count: int, most: int) -> list[tuple[int, int]]:
    """Return the bounds of chunks that are about equal. None has a single row."""
    size = math.ceil(count / max(math.ceil(count / most), 1) / ALIGNMENT) * ALIGNMENT
    starts = [min(k, max(count - 2, 0)) for k in range(0, count, max(size, 1))]
    return [*itertools.pairwise([*starts, count])]


def _flattened(x: torch.Tensor, spec: Input) -> torch.Tensor | None:
    if (given := given_gradient(x) if spec.is_optional else x) is None:
        return None
    return given.detach().flatten(*spec.span) if spec.span else given.detach()


def _chunk_of(
    x: torch.Tensor | None,
    spec: Input,
    rows: _RowCounter,
    start: int,
    end: int,
    index: torch.Tensor | None,
) -> torch.Tensor | None:
    if spec.span is None:
        return x
    shape = sized(spec.shape, end - start)
    if x is None:
        x = torch.zeros(shape, dtype=spec.dtype, device=rows.device)
    elif spec.is_cut and index is not None:
        x = x.index_select(spec.span[0], index)
    else:
        x = x.narrow(spec.span[0], start, end - start)
    return x.view(shape).detach()


def _collect(
    values: list[torch.Tensor],
    out: Output,
    result: torch.Tensor,
    rows: _RowCounter,
    start: int,
) -> None:
    if ROWS in out.shape:
        axis, (x,) = out.shape.index(ROWS), values
        if out.is_cut:
            first, last = map(rows.kept_before, (start, start + x.shape[axis]))
            x, start = x.index_select(axis, rows.places(first, last) - start), first
        result.narrow(axis, start, x.shape[axis]).copy_(x)
    elif len(values) == 1:
        result += values[0]
    elif values[0].dtype == result.dtype:
        result.addmm_(*values)
    else:
        torch.addmm(result, values[0], values[1], out_dtype=result.dtype, out=result)


@functools.cache
def _compiled(text: str) -> Callable[..., Any]:
    body = parse(text)
    eager = body.module().forward
    if not body.is_compiled:
        return eager
    current = torch.compile(eager, options=dict(INDUCTOR_OPTIONS))

    def run(*args: Any) -> Any:
        nonlocal current
        tracker = torch._dynamo.mutation_guard.GenerationTracker
        generation, token = tracker.generation, is_in_loop.set(True)
        try:
            return current(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            if is_strict():
                raise
            warnings.warn(
                f"The memory budget may be exceeded: a loop over rows could not be "
                f"compiled, and runs eagerly ({error}).",
                stacklevel=2,
            )
            current = eager
            return eager(*args)
        finally:
            # To CUDA graphs, entering a compiled function is the start of a new step,
            # in which they may overwrite what the graph around this loop has made.
            tracker.generation = generation
            is_in_loop.reset(token)

    return run
