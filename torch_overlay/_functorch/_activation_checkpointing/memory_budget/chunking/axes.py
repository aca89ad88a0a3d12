"""Says whether an op treats each row alone, and where its operands hold the rows.

Rows may be spread over several axes, as [batch, tokens] are before a flatten. An op
is taken to be row-wise only if row_ops.py lists it or PyTorch tags it as pointwise.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import sympy

import torch
from torch import fx

from ..graph.sizes import tensors_in
from ..rules.known_ops import arguments_of
from . import row_ops


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..graph.sizes import Formula


aten = torch.ops.aten

Axes = tuple[int, ...]


class RowAxes(NamedTuple):
    """The axes along which a tensor holds its rows."""

    # In rising order, and none of size 1. Rows are numbered as a flatten would.
    axes: Axes
    # It holds only the rows that the region's RowSlice keeps.
    is_cut: bool = False


class RowSlice(NamedTuple):
    """Drops rows at both ends of each sequence, as a shift of the labels does."""

    # A sequence has length * stride rows.
    length: Formula
    stride: int
    head: int
    tail: int


class RowMapping(NamedTuple):
    """One way in which an op is row-wise."""

    # None for a sum over the rows.
    result: RowAxes | None
    # Any other operand is needed whole.
    operands: dict[fx.Node, RowAxes]
    # If the op makes, or undoes, a cut.
    cut: RowSlice | None = None


def shape_of(node: fx.Node) -> list[Formula]:
    """Return the shape of a result, or of a tuple's first, which its others share."""
    tensors = tensors_in(node.meta.get("val"))
    return [formula_of(n) for n in tensors[0].shape] if tensors else []


def formula_of(size: Any) -> Formula:
    return _canonical(size.node.expr) if isinstance(size, torch.SymInt) else size


def product(shape: Sequence[Formula]) -> Formula:
    return _canonical(math.prod(shape))


def _canonical(size: Formula) -> Formula:
    """Give one form to sizes that a guard makes equal, as of logits and labels."""
    if isinstance(size, int) or size.is_number:
        return int(size)
    size, context = sympy.expand(size), torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    if not shape_env:
        return size
    return _equal_sizes(shape_env, len(shape_env.guards)).get(size, size)


@functools.lru_cache(maxsize=1)
def _equal_sizes(shape_env: Any, count: int) -> dict[Formula, Formula]:
    """Map each size that the first count guards equate with others to one of them."""
    facts = [shape_env.replace(guard.expr) for guard in shape_env.guards[:count]]
    groups: dict[Formula, set[Formula]] = {}
    for fact in facts:
        if fact.is_Equality and all(side.free_symbols for side in fact.args):
            sides = map(sympy.expand, fact.args)
            group = set().union(*(groups.get(side, {side}) for side in sides))
            groups |= dict.fromkeys(group, group)
    return {size: min(group, key=str) for size, group in groups.items()}


def argument(node: fx.Node, name: str) -> Any:
    return arguments_of(node).get(name)


def operands_of(node: fx.Node) -> list[fx.Node]:
    return [n for n in node.all_input_nodes if tensors_in(n.meta.get("val"))]


def is_elementwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags or node.target in row_ops.ELEMENTWISE


def row_mappings(node: fx.Node, count: Formula, is_cut: bool) -> Iterator[RowMapping]:
    """Yield each way in which node is row-wise over count rows."""
    if not _is_plain(node):
        return
    for axes in _axes_holding(shape_of(node), count):
        found = _operand_axes(node, axes)
        if found is not None:
            operands = {n: RowAxes(a, is_cut) for n, a in found.items()}
            yield RowMapping(RowAxes(axes, is_cut), operands)
        elif node.target is aten.slice_scatter.default and not is_cut:
            base, part = argument(node, "self"), argument(node, "src")
            if cut := _cut(node, base, part, axes):
                operands = {base: RowAxes(axes), part: RowAxes(axes, True)}
                yield RowMapping(RowAxes(axes), operands, cut)
    for x in operands_of(node)[:1]:
        for axes in _axes_holding(shape_of(x), count):
            rows = RowAxes(axes, is_cut)
            if node.target in row_ops.TOTALS and set(axes) <= set(reduced_axes(node)):
                yield RowMapping(None, {x: rows})
            elif node.target is aten.mm.default and axes == (1,):
                if (right := argument(node, "mat2")) is not x:
                    yield RowMapping(None, {x: rows, right: RowAxes((0,), is_cut)})
            elif node.target is aten.slice.Tensor and not is_cut:
                if cut := _cut(node, x, node, axes):
                    yield RowMapping(RowAxes(axes, True), {x: rows}, cut)


def reduced_axes(node: fx.Node) -> list[int]:
    rank, dims = len(shape_of(operands_of(node)[0])), argument(node, "dim")
    # To any, an empty list means no axis, and to the others all.
    if dims == [] and node.target is aten.any.dims:
        return []
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % max(rank, 1) for dim in dims]


def padding_of(node: fx.Node, axis: int) -> list[Any]:
    """Return what a constant_pad_nd adds before and after axis."""
    start = 2 * (len(shape_of(node)) - 1 - axis)
    return [*argument(node, "pad")[start : start + 2]] or [0, 0]


def _is_plain(node: fx.Node) -> bool:
    op = node.target
    values = [n.meta.get("val") for n in (node, *node.all_input_nodes)]
    tensors = tensors_in(values)
    if op is not operator.getitem and (
        not isinstance(op, torch._ops.OpOverload)
        or op.namespace not in ("aten", "prims")
        or op._schema.is_mutable
        or torch.Tag.nondeterministic_seeded in op.tags
    ):
        return False
    return (
        all(isinstance(x, (torch.Tensor, torch.SymInt, tuple, list)) for x in values)
        and all(x.layout == torch.strided and not x.is_complex() for x in tensors)
        and len({x.device for x in tensors if x.dim()}) == 1
    )


def _axes_holding(shape: list[Formula], count: Formula) -> Iterator[Axes]:
    long = [axis for axis, size in enumerate(shape) if size != 1]
    for number in range(1, len(long) + 1):
        for axes in itertools.combinations(long, number):
            if product([shape[axis] for axis in axes]) == count:
                yield axes


def _operand_axes(node: fx.Node, axes: Axes) -> dict[fx.Node, Axes] | None:
    """Given the axes of the result's rows, return those of each operand's."""
    op, shape, operands = node.target, shape_of(node), operands_of(node)
    if is_elementwise(node):
        return _broadcast(operands, shape, axes)
    if op in row_ops.MATMULS:
        *bias, left, right = node.args
        factor, other = (left, right) if axes == (0,) else (right, left)
        found = _broadcast([n for n in operands if n in bias], shape, axes)
        if len(axes) > 1 or found is None or len({*node.args}) < len(node.args):
            return None
        return found | {n: axes for n in operands if n is factor and n is not other}
    if not operands:
        return None
    x, before = operands[0], shape_of(operands[0])
    if op in row_ops.RESHAPES:
        moved = _reshaped(shape, axes, before)
        return None if moved is None else {x: moved}
    if op in row_ops.PERMUTES:
        order = _permutation(node, len(shape))
        moved = tuple(order[axis] for axis in axes)
        return {x: moved} if list(moved) == sorted(moved) else None
    if op is operator.getitem:
        return {x: axes}
    if op is aten.constant_pad_nd.default:
        return None if any(any(padding_of(node, a)) for a in axes) else {x: axes}
    if op in row_ops.ALONG_AN_AXIS:
        is_alike = all(
            len(other) == len(shape) and all(other[a] == shape[a] for a in axes)
            for other in map(shape_of, operands)
        )
        dim = argument(node, "dim") % len(shape)
        return dict.fromkeys(operands, axes) if is_alike and dim not in axes else None
    if op in row_ops.SELECTS:
        dim = argument(node, "dim") % len(before)
        return {x: tuple(axis + (axis >= dim) for axis in axes)}
    if op in row_ops.REDUCTIONS and len(operands) == 1:
        gone = () if argument(node, "keepdim") else reduced_axes(node)
        kept = [axis for axis in range(len(before)) if axis not in gone]
        return {x: tuple(kept[axis] for axis in axes)}
    return None


def _broadcast(
    operands: list[fx.Node], shape: list[Formula], axes: Axes
) -> dict[fx.Node, Axes] | None:
    found = {}
    for operand in operands:
        own = shape_of(operand)
        moved = tuple(axis - len(shape) + len(own) for axis in axes)
        sizes = [own[axis] if axis >= 0 else 1 for axis in moved]
        if sizes == [shape[axis] for axis in axes]:
            found[operand] = moved
        elif any(size != 1 for size in sizes):
            return None
    return found


def _reshaped(shape: list[Formula], axes: Axes, other: list[Formula]) -> Axes | None:
    long, others = ([a for a, n in enumerate(s) if n != 1] for s in (shape, other))
    if [shape[a] for a in long] == [other[a] for a in others]:
        return tuple(others[long.index(axis)] for axis in axes)
    if not is_one_run(shape, axes):
        return None
    count, ahead = product([shape[a] for a in axes]), product(shape[: axes[0]])
    for moved in _axes_holding(other, count):
        if is_one_run(other, moved) and product(other[: moved[0]]) == ahead:
            return moved
    return None


def is_one_run(shape: list[Formula], axes: Axes) -> bool:
    """Whether flattening from the first axis to the last gives just the rows."""
    return all(a in axes or shape[a] == 1 for a in range(axes[0], axes[-1]))


def _permutation(node: fx.Node, rank: int) -> list[int]:
    if node.target is aten.permute.default:
        return [dim % rank for dim in argument(node, "dims")]
    order, a, b = list(range(rank)), 0, -1
    if node.target is aten.transpose.int:
        a, b = argument(node, "dim0"), argument(node, "dim1")
    order[a], order[b] = order[b], order[a]
    return order


def _cut(node: fx.Node, whole: fx.Node, part: fx.Node, axes: Axes) -> RowSlice | None:
    shape, start = shape_of(whole), argument(node, "start") or 0
    dim = argument(node, "dim") % len(shape)
    if dim not in axes or argument(node, "step") != 1 or whole is part:
        return None
    kept, stride = shape_of(part)[dim], product([shape[a] for a in axes if a > dim])
    if not isinstance(start, int) or not isinstance(stride, int) or start < 0:
        return None
    tail = sympy.expand(shape[dim] - kept - start)
    if kept in (0, 1) or not tail.is_number:
        return None
    return RowSlice(shape[dim], stride, start, int(tail))
