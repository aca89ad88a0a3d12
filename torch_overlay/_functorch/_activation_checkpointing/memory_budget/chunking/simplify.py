"""Puts a copy of a joint graph in terms that the search for regions can read."""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch._decomp import decomposition_table, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._ordered_set import OrderedSet

from ..graph.sizes import tensors_in
from .axes import argument, formula_of
from .hoisting import is_zero
from .padding import unpad_rows
from .stages import CannotChunk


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
_SCATTERS = (
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten._unsafe_masked_index_put_accumulate.default,
)
# What says where an op came from.
ORIGIN = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "custom")


def simplify(graph: fx.Graph) -> None:
    unpad_rows(graph)
    for node in list(graph.nodes):
        if node.target in _COMPOSITES:
            _decompose(node)
        elif node.target is aten.add.Tensor:
            _scatter_in_place(node)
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


def _scatter_in_place(total: fx.Node) -> None:
    """Add an embedding's gradient into the head's that it is tied to, not into zeros.

    Once the logits are split, the second tensor of that size would be the peak.
    """
    terms = total.all_input_nodes
    for part, other in (terms, terms[::-1]) if len(terms) == 2 else ():
        values = [n.meta["val"] for n in (total, part, other)]
        if (
            part.target in _SCATTERS
            and argument(part, "accumulate") is not False
            and is_zero(part.args[0])
            and len(part.users) == 1
            and argument(total, "alpha") == 1
            and all(isinstance(x, torch.Tensor) for x in values)
            and len({str((x.shape, x.stride(), x.dtype)) for x in values}) == 1
        ):
            total.prepend(part)
            part.update_arg(0, other)
            total.replace_all_uses_with(part)
            return


def _decompose(node: fx.Node) -> None:
    op: Any = node.target
    graph = node.graph
    operands = node.all_input_nodes

    def call(*values: Any) -> Any:
        given = dict(zip(operands, values))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        result = decomposition_table[op](*args, **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    if op not in decomposition_table:
        return
    values = [n.meta["val"] for n in operands]
    table: Any = get_decompositions(_LIKE_FULL)
    with tensors_in(values)[0].fake_mode, torch.no_grad():  # type: ignore[attr-defined]
        traced = make_fx(call, table)(*values).graph
    traced.eliminate_dead_code()
    if any(n.op == "get_attr" for n in traced.nodes):
        return
    copies = dict(zip(traced.find_nodes(op="placeholder"), operands))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(traced, copies)
    for copy in OrderedSet(copies.values()) - OrderedSet(operands):
        kept = (*ORIGIN, "recompute", "ac_graph_id")
        copy.meta.update({k: node.meta[k] for k in kept if k in node.meta})
    if isinstance(results, fx.Node):
        node.replace_all_uses_with(results)
    for part in list(node.users):
        part.replace_all_uses_with(results[part.args[1]])
        graph.erase_node(part)
    graph.erase_node(node)
