"""Applies an ATen op to matrices that are not in memory, if it treats each row alone.

An op that has no rule here gets None, and is then given the real tensors. So this lists
only what is known to be safe.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from . import columns, cross_entropy, elements
from .columns import is_elementwise, terms_of, transposed
from .nodes import Given, heads_of, Held, Node, Pass, Rearranged, RowOp, Run
from .products import head_for, key_of, Products


aten = torch.ops.aten


class Lazy(NamedTuple):
    """A tensor whose last axis is that of node's rows, and whose others number them."""

    node: Node
    lead: tuple[int, ...]


class Transposed(NamedTuple):
    """The transpose of a node's matrix."""

    node: Node


# Each run of rows takes a matmul of its own.
_MOST_RUNS = 1024
# These work along one axis. Each has the place of that axis among its arguments.
_WIDE_RESULTS = {
    **dict.fromkeys((aten._softmax.default, aten._log_softmax.default), 1),
    **dict.fromkeys((aten.scatter_add.default, aten.scatter.src), 1),
    aten._softmax_backward_data.default: 2,
    aten._log_softmax_backward_data.default: 2,
}
SMALL_RESULTS = {
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim, aten.logsumexp.default), 1),
    **dict.fromkeys((aten.amax.default, aten.max.dim, aten.argmax.default), 1),
    **dict.fromkeys((aten.amin.default, aten.min.dim, aten.argmin.default), 1),
    aten.gather.default: 1,
    aten.topk.default: 2,
}
SOFTMAXES = aten._softmax.default, aten._log_softmax.default
BACKWARDS = (
    *(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default),
    aten.nll_loss_backward.default,
)


def apply(op: Any, args: Any, kwargs: dict[str, Any], trains: bool) -> Any:
    """Return lazy or real results. trains is whether autograd records the op."""
    if trains and op in (aten.amax.default, aten.amin.default):
        # Their backward looks for the result, which another matmul may round otherwise.
        return None
    if op is aten.mm.default:
        return _matmul(*args)
    if op in (aten.index.Tensor, aten.index_put.default):
        return _at_positions(*args, **kwargs)
    if not all(map(_is_flat, args[1:])):
        return None
    if any(isinstance(x, (torch.Tensor, Lazy)) for x in kwargs.values()):
        return None
    if op in (aten.cat.default, aten.stack.default):
        return _joined(op, *args)
    if op in (aten.slice_backward.default, aten.select_backward.default):
        return _padded(op, *args)
    if op is aten.nll_loss_forward.default:
        return _likelihood(*args, trains)
    if op is aten.nll_loss_backward.default:
        return _likelihood_backward(*args)
    if op in (aten.sum.default, aten.mean.default):
        return None if kwargs else _total(op, args[0])
    if op in _WIDE_RESULTS or op in SMALL_RESULTS:
        return _along_an_axis(op, [*args], kwargs, trains)
    if not is_elementwise(op) or op._schema.is_mutable:
        return None
    return _elementwise(op, args, kwargs, trains)


def rearranged(numbers: torch.Tensor, sources: list[Node]) -> Node | None:
    """Return the numbered rows, counted through all sources. -1 gives zeros."""
    numbers, count = numbers.flatten(), numbers.numel()
    ends = torch.tensor([x.count for x in sources], device="cpu").cumsum(0)
    owners = torch.bucketize(numbers, ends, right=True).where(numbers >= 0, -1)
    is_next = (owners.diff() == 0) & (numbers.diff() == (numbers[1:] >= 0).long())
    places = [0, *((~is_next).nonzero().flatten() + 1).tolist()]
    if not count or len(places) > _MOST_RUNS:
        return None
    starts = [0, *ends.tolist()]
    runs = [
        Run(place, None if k < 0 else sources[k], number - starts[k])
        for place, k, number in zip(
            places, owners[places].tolist(), numbers[places].tolist()
        )
    ]
    return Rearranged(count, runs, sources[0].sample, sources[0].chunk)


def numbers_for(lead: tuple[int, ...], first: int = 0) -> torch.Tensor:
    return torch.arange(first, first + math.prod(lead), device="cpu").view(lead)


def _is_flat(x: object) -> bool:
    return not isinstance(x, list) or all(isinstance(y, int) for y in x)


def _row_op(op: Any, args: Any, kwargs: Any, trains: bool, broadcasts: bool) -> Any:
    """Return the op on nodes and its leading sizes, if all arguments have those."""
    node, lead = next(x for x in args if isinstance(x, Lazy))
    shape, operands = (*lead, node.sample.shape[1]), list[Any]()
    for x in args:
        if isinstance(x, Lazy):
            if (*x.lead, x.node.sample.shape[1]) != shape:
                return None
            x = x.node
        elif isinstance(x, torch.Tensor):
            # Its gradient would not be in memory, and its own graph may need that.
            if trains and x.requires_grad and x.numel() == math.prod(shape):
                return None
            if broadcasts and x.dim() < 2:
                x = Held(x)
            elif x.dim() == len(shape) and x.shape[:-1] == lead or broadcasts:
                x = _given(x.expand(*lead, x.shape[-1]))
            else:
                return None
        operands.append(x)
    return Lazy(RowOp(op, *operands, **kwargs), lead)


def _given(x: torch.Tensor, chunk: int = 0) -> Given:
    width = x.shape[-1]
    x = x[..., :1] if x.stride(-1) == 0 else x
    return Given(x.reshape(-1, x.shape[-1]).expand(-1, width), chunk)


def repeated(x: torch.Tensor, chunk: int) -> Lazy:
    """Describe an expanded tensor, whose last axis takes no memory."""
    return Lazy(_given(x, chunk), x.shape[:-1])


def _elementwise(op: Any, args: Any, kwargs: Any, trains: bool) -> Lazy | None:
    where = next(x for x in args if isinstance(x, Lazy)).node.sample.device
    is_usual = (
        kwargs.get("device") in (None, where)
        and kwargs.get("layout") in (None, torch.strided)
        and kwargs.get("memory_format")
        in (None, torch.preserve_format, torch.contiguous_format)
    )
    found = _row_op(op, args, kwargs, trains, broadcasts=True) if is_usual else None
    return found if found and isinstance(found.node.sample, torch.Tensor) else None


def _along_an_axis(op: Any, args: list[Any], kwargs: Any, trains: bool) -> Any:
    node, lead = next(x for x in args if isinstance(x, Lazy))
    place, rank = (_WIDE_RESULTS | SMALL_RESULTS)[op], len(lead) + 1
    given = (
        args[place] if place < len(args) else op._schema.arguments[place].default_value
    )
    axes = given if isinstance(given, list) else [] if given is None else [given]
    if not all(-rank <= k < rank for k in axes):
        return None
    axes = sorted(k % rank for k in axes)
    if (
        op is aten.sum.dim_IntList
        and lead
        and axes == [*range(len(lead))]
        and not kwargs
    ):
        keeps = len(args) > 2 and args[2]
        total = _product(node, "bias", None)
        return total if total is None else total.view(*[1] * len(lead) * keeps, -1)
    args[place : place + 1] = [[-1] if isinstance(given, list) else -1]
    if (rank, axes) == (2, [0]):
        return None if kwargs else _along_columns(op, args, trains)
    if axes != [rank - 1]:
        return None
    found = _row_op(op, args, kwargs, trains, broadcasts=False)
    return found if found is None or op in _WIDE_RESULTS else _computed(found)


def _along_columns(op: Any, args: list[Any], trains: bool) -> Any:
    """Apply an op along a matrix's first axis, which args already give as -1."""
    x, *rest = args
    if not (isinstance(x, Lazy) and x.node.sample.is_floating_point()):
        return None
    node, dtype = x.node, x.node.sample.dtype
    if op in SOFTMAXES:
        dtype = torch.float32 if rest[1] else dtype
        return by_rows(columns.softmax(node, op is SOFTMAXES[1], dtype))
    if op in BACKWARDS and isinstance(rest[0], Lazy):
        result, is_logarithm = rest[0].node, op is BACKWARDS[1]
        return by_rows(columns.softmax_backward(node, result, is_logarithm, rest[2]))
    if op is aten.logsumexp.default:
        return columns.logsumexp(node).view(*[1] * (rest[1:] == [True]), -1)
    if op is aten.gather.default and getattr(rest[1], "shape", ())[:1] == (1,):
        rows = rest[1][0]
        found = _at_positions(x, [rows, _numbers_like(rows)])
        return None if found is None else found[None]
    if op is aten.scatter_add.default and getattr(rest[1], "shape", ())[:1] == (1,):
        rows, values = rest[1][0], rest[2][0]
        return _at_positions(x, [rows, _numbers_like(rows)], values, True)
    if op not in SMALL_RESULTS or not has_one_tensor(args):
        return None
    other = transposed(node)
    found = other and _along_an_axis(op, [by_rows(other), *rest], {}, trains)
    return pytree.tree_map_only(torch.Tensor, lambda y: y.t().contiguous(), found)


def _at_positions(x: Any, index: Any, values: Any = None, adds: bool = False) -> Any:
    """Read the elements of a matrix that two vectors name, or add values to them."""
    if not isinstance(x, Lazy) or len(x.lead) != 1 or len(index) != 2:
        return None
    if (found := elements.positions(x.node, *index)) is None:
        return None
    if values is None:
        return elements.picked(x.node, *found)
    is_usual = isinstance(values, torch.Tensor) and values.shape == found[0].shape
    if not (adds and is_usual and values.dtype == x.node.sample.dtype):
        return None
    return by_rows(elements.Scattered(x.node, *found, values))


def on_a_diagonal(values: torch.Tensor, shape: list[int], chunk: int) -> Any:
    """Return a matrix of zeros but for its main diagonal."""
    zeros = repeated(values.new_zeros(()).expand(shape), chunk)
    return _at_positions(zeros, [_numbers_like(values)] * 2, values, True)


def _numbers_like(x: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(x), device=x.device)


def by_rows(node: Node) -> Lazy:
    return Lazy(node, (node.count,))


def has_one_tensor(args: Any) -> bool:
    return sum([isinstance(x, (torch.Tensor, Lazy, Transposed)) for x in args]) == 1


def _computed(x: Lazy) -> Any:
    run = Pass(x.node)
    chunks = [run.get(x.node, start, stop) for start, stop in run.chunks()]

    def joined(parts: Any) -> torch.Tensor:
        whole = parts[0].new_empty((*x.lead, *parts[0].shape[1:]))
        torch.cat(parts, out=whole.view(x.node.count, *parts[0].shape[1:]))
        return whole  # type: ignore[no-any-return]

    is_one = isinstance(chunks[0], torch.Tensor)
    return joined(chunks) if is_one else tuple(map(joined, zip(*chunks)))


def _total(op: Any, x: Lazy) -> Any:
    sample = x.node.sample
    if not sample.is_floating_point():
        return None
    wide = torch.promote_types(sample.dtype, torch.float32)
    sums = RowOp(aten.sum.dim_IntList, x.node, [-1], dtype=wide)
    total = op(_computed(Lazy(sums, x.lead)))
    return (total / sample.shape[1] if op is aten.mean.default else total).to(
        sample.dtype
    )


def _likelihood(x: Any, target: Any, weight: Any, *rest: Any) -> Any:
    if not _are_labels(x, target, weight):
        return None
    return cross_entropy.negative_log_likelihood(x.node, target, weight, *rest)


def _likelihood_backward(
    gradient: Any, x: Any, target: Any, weight: Any, *rest: Any
) -> Any:
    if not _are_labels(x, target, weight) or not isinstance(gradient, torch.Tensor):
        return None
    reduction, ignored, count = rest
    scale = Held(gradient) if reduction else Given(gradient)
    labels = Given(target), None if weight is None else Held(weight)
    args = scale, x.node, *labels, reduction, ignored, Held(count)
    return Lazy(RowOp(aten.nll_loss_backward.default, *args), x.lead)


def _are_labels(x: Any, target: Any, weight: Any) -> bool:
    is_lazy = isinstance(target, Lazy) or isinstance(weight, Lazy)
    return not is_lazy and len(x.lead) == 1 and target.shape == x.lead


def _joined(op: Any, parts: list[Any], axis: int = 0) -> Lazy | None:
    if any(isinstance(x, Transposed) for x in parts):
        return None
    node, lead = next(x for x in parts if isinstance(x, Lazy))
    rank = len(lead) + 1 + (op is aten.stack.default)
    sources, numbers, first = [], [], 0
    for x in parts:
        if not isinstance(x, Lazy):
            # Autograd fills in zeros for the parts that have no gradient.
            if x.requires_grad or not x.numel() or x.dim() <= len(lead):
                return None
            x = Lazy(_given(x, node.chunk), x.shape[:-1])
        if _kind_of(x.node) != _kind_of(node):
            return None
        sources.append(x.node)
        numbers.append(numbers_for(x.lead, first)[..., None])
        first += x.node.count
    joined = op(numbers, axis)
    found = None if axis % rank == rank - 1 else rearranged(joined, sources)
    return None if found is None else Lazy(found, joined.shape[:-1])


def _kind_of(node: Node) -> object:
    return node.sample.shape, node.sample.dtype, node.sample.device


def _padded(op: Any, x: Lazy, sizes: list[int], axis: int, *rest: Any) -> Lazy | None:
    """Apply the backward of a slice or a select, which pads a gradient with zeros."""
    if axis % len(sizes) == len(sizes) - 1:
        return None
    numbers = op(numbers_for(x.lead, 1)[..., None], [*sizes[:-1], 1], axis, *rest) - 1
    found = rearranged(numbers, [x.node])
    return None if found is None else Lazy(found, tuple(sizes[:-1]))


def _matmul(a: Any, b: Any) -> Any:
    if isinstance(b, torch.Tensor) and b.dim() == 2:
        if isinstance(a, Transposed) and len(b) == a.node.count:
            return _product(a.node, "weight", b)
        if isinstance(a, Lazy) and len(a.lead) == 1:
            return _product(a.node, "hidden", b)
    elif isinstance(a, torch.Tensor) and isinstance(b, Lazy) and a.shape[1:] == b.lead:
        found = _product(b.node, "weight", a.T)
        return found if found is None else found.T.contiguous()
    return None


def _product(node: Node, name: str, factor: Any) -> Any:
    dtype, key = node.sample.dtype, key_of(name, factor)
    if not dtype.is_floating_point or (factor is not None and factor.dtype != dtype):
        return None
    if factor is not None and len(terms := terms_of(node)) > 1:
        other = "weight" if name == "hidden" else "hidden"
        return sum(_product(x, other if flag else name, factor) for x, flag in terms)
    if key not in node.products:
        if (head := head_for(heads_of(node), node, key)) is None:
            weight, hidden = (
                factor if name == x else None for x in ("hidden", "weight")
            )
            products = Products(node, weight, hidden, name == "bias")
            return products.add_all(node).results()[key]
        node.products |= (
            cross_entropy.guessed_products(node, head)
            or Products.for_head(node, head).add_all(node).results()
        )
    return node.products.pop(key)
