"""Turns a region into loops: one for each pass, and one more after each barrier.

A barrier is a sum over all rows, or an op outside the region, whose result leads back
in. A later loop computes again, chunk by chunk, whatever wide values it needs.
"""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
from torch import fx

from ..device.lookup import device_for
from ..graph.joint import tangents_of, viewed_node
from ..graph.op_text import Value
from .axes import (
    argument,
    formula_of,
    is_elementwise,
    is_one_run,
    operands_of,
    product,
    reduced_axes,
    RowAxes,
    shape_of,
)
from .loop_body import Input, LoopBody, Output, ROWS
from .regions import width_of
from .row_ops import MEANS, RESHAPES


if TYPE_CHECKING:
    from collections.abc import Container

    from .axes import RowMapping
    from .regions import Region


aten = torch.ops.aten


class CannotChunk(Exception):
    """A region has turned out not to be expressible as loops."""


def stages_of(region: Region, editable: Container[fx.Node]) -> list[Stage]:
    """Return a region's loops, in the order that they run.

    Rows that the script may edit are computed again by the backward pass.
    """
    graph, ops = region.seed.graph, region.ops
    when = dict.fromkeys(tangents_of(graph), (True, 0))
    for node in graph.nodes:
        is_backward, level = when.get(node, (False, 0))
        for arg in node.all_input_nodes:
            is_barrier = arg in ops and (node not in ops or ops[arg].result is None)
            is_backward |= when[arg][0]
            level = max(level, when[arg][1] + is_barrier)
        when[node] = is_backward, level
    groups: dict[tuple[bool, int], list[fx.Node]] = {}
    for sink in region.sinks:
        groups.setdefault(when[sink], []).append(sink)
    stages, done = [], set[fx.Node]()
    for time in sorted(groups):
        if time[0]:
            done = {n for n in done if n not in editable or ops[n].result is None}
        stages.append(Stage(region, groups[time], done, is_backward=time[0]))
        done.update(groups[time])
    return stages


class Stage:
    """The part of a region that one loop runs: the ops that lead to some of its sinks.

    done are the sinks of earlier stages, which are read and not computed again.
    """

    def __init__(
        self,
        region: Region,
        sinks: list[fx.Node],
        done: Container[fx.Node],
        is_backward: bool,
    ) -> None:
        self.region, self.sinks, self.is_backward = region, sinks, is_backward
        self.ops = {sink: region.ops[sink] for sink in sinks}
        self.inputs: dict[tuple[fx.Node, RowAxes | None], None] = {}
        pending = list(sinks)
        for node in pending:
            for operand in operands_of(node):
                rows = self.ops[node].operands.get(operand)
                mapping = self.ops.get(operand)
                if mapping is None and operand not in done:
                    mapping = region.ops.get(operand) or self._lead_in(operand, rows)
                if mapping is None or mapping.result != rows:
                    self.inputs[operand, rows] = None
                elif operand not in self.ops:
                    self.ops[operand] = mapping
                    pending.append(operand)
        self.scalars = [
            *dict.fromkeys(
                arg
                for node in self.ops
                if not _is_reshaped(node) and not self.ops[node].cut
                for arg in node.all_input_nodes
                if isinstance(arg.meta["val"], torch.SymInt)
            )
        ]

    def _lead_in(self, node: fx.Node, rows: RowAxes | None) -> RowMapping | None:
        """Take in a cheap op before the region, such as a cast, to avoid storing it."""
        if rows is None or width_of(node, rows) == 1:
            return None
        if not is_elementwise(node) and viewed_node(node) is None:
            return None
        mapping = self.region.mapping(node, node, rows)
        if mapping is None or mapping.cut:
            return None
        # Before a transpose, as of attention's heads, the rows may lie apart.
        if not all(
            is_one_run(shape_of(n), r.axes) for n, r in mapping.operands.items()
        ):
            return None
        full = [n for n, r in mapping.operands.items() if width_of(n, r) != 1]
        is_chain = len(full) == 1 and isinstance(full[0].meta["val"], torch.Tensor)
        is_free = is_chain and width_of(full[0], mapping.operands[full[0]]) == width_of(
            node, rows
        )
        return mapping if is_free else None

    def body(self, is_compiled: bool, optional: Container[fx.Node]) -> LoopBody:
        cut = self.region.cut
        # The length of a cut sequence comes first among the scalars.
        first = len(self.inputs) + bool(cut)
        self._given = first + len(self.scalars) + bool(cut)
        self._steps: list[Any] = []
        self._values: dict[tuple[fx.Node, RowAxes | None], Value] = {
            **{key: Value(k) for k, key in enumerate(self.inputs)},
            **{(n, None): Value(first + k) for k, n in enumerate(self.scalars)},
        }
        for node in sorted(self.ops):
            if (rows := self.ops[node].result) is not None:
                self._values[node, rows] = self._repeat(node, rows)
        inputs = [_input(node, rows, node in optional) for node, rows in self.inputs]
        if all(x.is_optional or not x.span for x in inputs):
            raise CannotChunk("nothing gives the number of rows")
        return LoopBody(
            inputs,
            len(self.scalars) + bool(cut),
            self._steps,
            [*map(self._output, self.sinks)],
            cut and [cut.stride, cut.head, cut.tail],
            is_compiled,
        )

    def _step(self, op: Any, *args: Any, **kwargs: Any) -> Value:
        name = "getitem" if op is operator.getitem else str(op)
        self._steps.append((name, list(args), [*kwargs.items()]))
        return Value(self._given + len(self._steps) - 1)

    def _value(self, user: fx.Node, node: fx.Node) -> Value:
        return self._values[node, self.ops[user].operands.get(node)]

    def _repeat(self, node: fx.Node, rows: RowAxes) -> Value:
        op, shape = node.target, chunk_shape(node, rows)
        operands = [self._value(node, n) for n in operands_of(node)]
        if self.ops[node].cut:
            # Rows that are cut off are computed too, and masked where it counts.
            if op is aten.slice.Tensor:
                return operands[0]
            return self._step(aten.where.self, self._mask(node, rows), *operands[::-1])
        if op in RESHAPES:
            return self._step(aten.reshape.default, operands[0], shape)
        if op is aten.expand.default:
            return self._step(node.target, operands[0], shape)
        if op is aten.full.default:
            if isinstance(node.args[1], fx.Node):
                raise CannotChunk(f"{node} is filled with a size")
            return self._step(node.target, shape, node.args[1], **node.kwargs)

        def chunk(x: Any) -> Any:
            if isinstance(x, (list, tuple)):
                return [*map(chunk, x)]
            return self._value(node, x) if isinstance(x, fx.Node) else x

        kwargs = {name: chunk(x) for name, x in node.kwargs.items()}
        return self._step(node.target, *chunk(node.args), **kwargs)

    def _mask(self, node: fx.Node, rows: RowAxes) -> Value:
        shape = [n if n == ROWS else 1 for n in chunk_shape(node, rows)]
        return self._step(aten.reshape.default, Value(self._given - 1), shape)

    def _output(self, sink: fx.Node) -> Output:
        mapping, value = self.ops[sink], sink.meta["val"]
        if not isinstance(value, torch.Tensor) or not is_contiguous(value):
            raise CannotChunk(f"{sink} is not a contiguous tensor")
        if (own := mapping.result) is not None:
            _span(sink, own)
            shape = chunk_shape(sink, own)
            return Output([self._values[sink, own]], shape, value.dtype, own.is_cut)
        terms = []
        for node, rows in mapping.operands.items():
            terms.append(self._values[node, rows])
            if rows.is_cut:
                zero = self._step(aten.zeros_like.default, terms[-1])
                mask = self._mask(node, rows)
                terms[-1] = self._step(aten.where.self, mask, terms[-1], zero)
        dtype, count = value.dtype, 0
        if dtype.is_floating_point:
            dtype = torch.promote_types(dtype, torch.float32)
        if sink.target is aten.mm.default:
            if dtype != value.dtype and not device_for(
                value.device
            ).has_mixed_precision_matmul(value.dtype):
                cast = torch.ops.prims.convert_element_type.default
                terms = [self._step(cast, term, dtype) for term in terms]
        else:
            axes, keepdim = reduced_axes(sink), bool(argument(sink, "keepdim"))
            total = self._step(aten.sum.dim_IntList, *terms, axes, keepdim, dtype=dtype)
            terms = [total]
            if sink.target in MEANS:
                count = product([shape_of(node)[a] for a in axes if a not in rows.axes])
        return Output(terms, shape_of(sink), dtype, rows.is_cut, count)


def chunk_shape(node: fx.Node, rows: RowAxes | None) -> list[Any]:
    shape = [n if isinstance(n, int) else None for n in shape_of(node)]
    if rows is None:
        return shape
    sizes = dict.fromkeys(rows.axes, 1) | {rows.axes[-1]: ROWS}
    return [sizes.get(axis, n) for axis, n in enumerate(shape)]


def is_contiguous(x: torch.Tensor) -> bool:
    """Like Tensor.is_contiguous, but it adds no guard."""
    shape = [*map(formula_of, x.shape)]
    return all(
        size == 1 or formula_of(stride) == product(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, x.stride()))
    )


def _is_reshaped(node: fx.Node) -> bool:
    return node.target in (*RESHAPES, aten.expand.default, aten.full.default)


def _input(node: fx.Node, rows: RowAxes | None, is_optional: bool) -> Input:
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor):
        raise CannotChunk(f"{node} is not a tensor")
    if rows is None:
        return Input(chunk_shape(node, None), value.dtype)
    shape, span = chunk_shape(node, rows), _span(node, rows)
    return Input(shape, value.dtype, span, rows.is_cut, is_optional)


def _span(node: fx.Node, rows: RowAxes) -> list[int]:
    if not is_one_run(shape_of(node), rows.axes):
        raise CannotChunk(f"the rows of {node} cannot be flattened")
    return [rows.axes[0], rows.axes[-1]]
