"""Puts a copy of a joint graph in terms that the search for regions can read."""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch._decomp import decomposition_table, get_decompositions

from ..graph.joint import base_of, descendants, tangents_of, with_views
from .axes import argument, formula_of, shape_of
from .embeddings import add_in_place
from .inlining import ORIGIN, replace_by
from .padding import unpad_rows
from .regions import is_widening
from .stages import CannotChunk, is_contiguous


if TYPE_CHECKING:
    from ..graph.sizes import Formula


aten = torch.ops.aten

# They name a tensor only for its type.
_LIKE_FULL = (aten.new_full.default, aten.new_zeros.default, aten.new_ones.default)
# Each mixes row-wise work with a sum over the rows. Inductor has none of them left.
_COMPOSITES = (
    *(aten.nll_loss_forward.default, aten.nll_loss_backward.default),
    *(aten.nll_loss2d_forward.default, aten.nll_loss2d_backward.default),
    *(aten.mse_loss.default, aten.mse_loss_backward.default),
    *(aten.binary_cross_entropy_with_logits.default, aten.slice_backward.default),
    *_LIKE_FULL,
)


def simplify(graph: fx.Graph) -> None:
    unpad_rows(graph)
    for node in list(graph.nodes):
        if node.target in _COMPOSITES:
            _decompose(node)
        elif node.target is aten.add.Tensor:
            add_in_place(node)
        elif node.target in (aten.stack.default, aten.view.default):
            _stack_by_new_axis(node)
    # Neither a slice of everything nor a question of size may keep a tensor whole.
    for node in list(graph.nodes):
        if node.target in (aten.slice.Tensor, aten.slice_scatter.default):
            part = argument(node, "src") or argument(node, "self")
            values = [n.meta["val"] for n in (node, part)]
            layouts = {str([*map(formula_of, (*x.shape, *x.stride()))]) for x in values}
            if len(layouts) == 1 and graph.output_node() not in node.users:
                node.replace_all_uses_with(part)
                graph.erase_node(node)
        elif node.target in (aten.sym_size.int, aten.sym_numel.default):
            with graph.inserting_before(node), contextlib.suppress(CannotChunk):
                size = size_node(graph, formula_of(node.meta["val"]))
                if isinstance(size, fx.Node) and size < node:
                    node.replace_all_uses_with(size)
                    graph.erase_node(node)
    for node in descendants(tangents_of(graph)):
        if node.target is aten.slice.Tensor and is_widening(base_of(node)):
            _copy_if_narrow(node)
    graph.eliminate_dead_code()


def size_node(graph: fx.Graph, size: Formula) -> fx.Node | int:
    """Compute it from the first node that gives each of its symbols."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Add or size.is_Mul:
        op = operator.add if size.is_Add else operator.mul

        def combine(*args: Any) -> fx.Node:
            node = graph.call_function(op, args)
            node.meta["val"] = op(*fx.map_arg(args, lambda n: n.meta["val"]))
            return node

        return functools.reduce(combine, (size_node(graph, x) for x in size.args))
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and formula_of(value) == size:
            return node  # type: ignore[no-any-return]
    raise CannotChunk(f"no node gives the size {size}")


def _stack_by_new_axis(node: fx.Node) -> None:
    """Write a stack as a cat along an axis of its own, which leaves the rows apart.

    Inductor's decomposition joins the parts along an axis of theirs, and views that.
    """
    is_view = node.target is aten.view.default
    source: Any = node.args[0] if is_view else node
    if is_view and (source.target is not aten.cat.default or len(source.users) > 1):
        return
    parts, shape = argument(source, "tensors"), shape_of(node)
    dim = argument(source, "dim") % max(len(shape) - is_view, 1)
    each = [*shape[:dim], *shape[dim + 1 :]]
    is_stack = shape[dim : dim + 1] == [len(parts)] and all(
        shape_of(x) == each for x in parts
    )
    if is_stack and is_contiguous(node.meta["val"]):
        graph = node.graph
        with graph.inserting_before(node), node.meta["val"].fake_mode:
            wider = [
                graph.call_function(aten.unsqueeze.default, (x, dim)) for x in parts
            ]
            for part, x in zip(wider, parts):
                part.meta["val"] = x.meta["val"].unsqueeze(dim)
        node.target, node.args, node.kwargs = aten.cat.default, (wider, dim), {}


def _copy_if_narrow(node: fx.Node) -> None:
    """Copy a few columns of a wide gradient, so that they do not hold the others.

    A block that joins its attention's result to its MLP's has such a slice.
    """
    source, views = argument(node, "self"), sorted(with_views([node]))[1:]
    width, whole = shape_of(node)[-1], shape_of(source)[-1]
    is_narrow = isinstance(width, int) and isinstance(whole, int) and 2 * width < whole
    is_strided = any(view.target is aten.as_strided.default for view in views)
    if not is_narrow or is_strided or not is_contiguous(source.meta["val"]):
        return
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(aten.clone.default, (node,))
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    copy.meta.update({k: node.meta[k] for k in ORIGIN if k in node.meta})
    with node.meta["val"].fake_mode:
        for each in (copy, *views):
            args, kwargs = fx.map_arg((each.args, each.kwargs), lambda n: n.meta["val"])
            each.meta["val"] = each.target(*args, **kwargs)  # type: ignore[operator]
            each.meta.pop("tensor_meta", None)


def _decompose(node: fx.Node) -> None:
    op: Any = node.target
    operands = node.all_input_nodes

    def call(*values: Any) -> Any:
        given = dict(zip(operands, values))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        result = decomposition_table[op](*args, **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    if op in decomposition_table:
        replace_by(node, call, operands, get_decompositions(_LIKE_FULL))
