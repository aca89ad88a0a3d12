"""The body of a loop over rows, as text, so that cached code can carry it.

Values are numbered: the inputs, the scalars, the mask if rows are cut, then the steps.
In a chunk, the rows are all on the last of their axes, and the others have size 1.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import fx

from ..graph import op_text
from ..graph.op_text import Value


# Stands for the number of rows, in a shape.
ROWS = "rows"


class Input(NamedTuple):
    """One operand of a loop: a tensor that is cut into chunks, or is needed whole."""

    # Of a chunk. None stands for any other size that varies.
    shape: list[Any]
    dtype: torch.dtype
    # The first and last axis of its rows, unless it is needed whole.
    span: list[int] | None = None
    is_cut: bool = False
    # A gradient that is zero as a rule: see optional_gradients.py.
    is_optional: bool = False


class Output(NamedTuple):
    """One result of a loop, and how it is made from the results of the chunks."""

    # Two are the factors of a matmul, which adds into the total in place.
    values: list[Value]
    # With ROWS, it is put together from its chunks. Otherwise it is their sum.
    shape: list[Any]
    dtype: torch.dtype
    is_cut: bool = False
    # For a mean, the terms in each row.
    terms: int = 0


class LoopBody(NamedTuple):
    """The ops that a loop runs on each chunk."""

    inputs: list[Input]
    scalars: int
    # Each has the name of an op, its arguments and its keyword arguments.
    steps: list[tuple[str, list[Any], list[tuple[str, Any]]]]
    outputs: list[Output]
    # The stride, head and tail of a RowSlice, whose length is the first scalar.
    cut: list[int] | None
    # Whether Inductor compiles the body.
    is_compiled: bool

    def text(self) -> str:
        return op_text.dumps(self)

    def module(self) -> fx.GraphModule:
        """Return a module from one chunk of each input to the outputs' values."""
        graph = fx.Graph()
        given = len(self.inputs) + self.scalars + bool(self.cut)
        values = [graph.placeholder(f"input_{k}") for k in range(given)]
        first, spec = next(pair for pair in zip(values, self.inputs) if pair[1].span)
        rows = graph.call_function(
            torch.ops.aten.sym_size.int, (first, spec.shape.index(ROWS))
        )

        def resolve(x: Any) -> Any:
            if isinstance(x, Value):
                return values[x.number]
            if isinstance(x, (list, tuple)):
                return [*map(resolve, x)]
            return rows if x == ROWS else x

        for name, args, kwargs in self.steps:
            op = op_text.op_named(name)
            options = {key: resolve(x) for key, x in kwargs}
            values.append(graph.call_function(op, tuple(resolve(args)), options))
        graph.output(tuple(resolve([v for out in self.outputs for v in out.values])))
        return fx.GraphModule(torch.nn.Module(), graph)


def sized(shape: list[Any], count: int) -> list[int]:
    return [count if size == ROWS else size for size in shape]


@functools.cache
def parse(text: str) -> LoopBody:
    body: LoopBody = op_text.loads(text, Input, Output, LoopBody)
    return body
