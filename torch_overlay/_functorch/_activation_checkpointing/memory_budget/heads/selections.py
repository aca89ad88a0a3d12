"""Moves a choice of rows from the logits to the hidden states, in Dynamo's graph.

Trainers take their sequences one by one, as in `head(h)[i]`, and a contrastive loss
reads its scores along both axes. Both need the logits whole. Written as `head(h[i])`,
or with the factors swapped, each part is a head of its own, which can be chunked.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch import fx

from ..graph.sizes import tensors_in
from . import ops
from .ops import node_name, value_of


if TYPE_CHECKING:
    from collections.abc import Callable


_CHANGES_OF_MODE = ("_enter_autocast", "_exit_autocast", "_set_grad_enabled")


class _Path(NamedTuple):
    """The ops from a matmul to one part of its result."""

    selections: tuple[fx.Node, ...] = ()
    # Each with the operand that leads to it.
    row_wise: tuple[tuple[fx.Node, fx.Node], ...] = ()
    is_transposed: bool = False

    def key(self) -> str:
        """Equal for a part that the script has spelled out twice."""
        steps = [(n.target, n.args[1:], n.kwargs) for n in self.selections]
        return repr((steps, self.is_transposed))


def wide_matmuls(graph: fx.Graph) -> list[fx.Node]:
    """Return the matmuls by a matrix that at least double the width of their rows."""
    found = []
    for node in graph.nodes:
        if node_name(node) in ops.MATMULS and not node.kwargs:
            x, weight, *_ = values = value_of(node.args)
            if all(map(ops.is_plain, tensors_in(values))) and weight.dim() == 2:
                widths = x.shape[-1], value_of(node).shape[-1]
                if x.dim() > 1 and all(isinstance(n, int) for n in widths):
                    found += [node] * (widths[1] >= 2 * widths[0])
    return found


def move_selections(matmul: fx.Node, size: Callable[[Any], int]) -> None:
    """Give each part of matmul's result a matmul of its own, if that is safe."""
    parts = _parts_of(matmul)
    distinct = {path.key(): node for node, path in parts.items()}
    if len(distinct) < 2 or not _is_safe(matmul, parts):
        return

    def count(node: fx.Node) -> int:
        return size(value_of(node)) // int(value_of(node).element_size())

    # No row may be computed more often than the two axes of a contrastive loss need.
    for is_transposed in (False, True):
        nodes = [
            n for n in distinct.values() if parts[n].is_transposed == is_transposed
        ]
        if sum(map(count, nodes)) > count(matmul):
            return
    products: dict[str, fx.Node] = {}
    readers = {n: [user for user in n.users if not _step(user, n)] for n in parts}
    for node in sorted(parts):
        path = parts[node]
        with matmul.graph.inserting_before(node):
            if path.key() not in products:
                products[path.key()] = _product(matmul, path)
            result = products[path.key()]
            for step, operand in path.row_wise:
                result, previous = matmul.graph.node_copy(step), result
                result.replace_input_with(operand, previous)
                result.meta.pop("example_value", None)
        for user in readers[node]:
            user.replace_input_with(node, result)


def _parts_of(matmul: fx.Node) -> dict[fx.Node, _Path]:
    """Return the parts of its result that some other kind of op reads."""
    parts, pending = {}, [(matmul, _Path())]
    for node, path in pending:
        for user in node.users:
            kind = _step(user, node)
            if kind == "selection":
                longer = path._replace(selections=(*path.selections, user))
            elif kind == "row-wise":
                longer = path._replace(row_wise=(*path.row_wise, (user, node)))
            elif kind == "transpose":
                # Nothing may follow it that depends on which axis is the wide one.
                steps = [node_name(step) for step, _ in path.row_wise]
                if path.selections or not set(steps) <= {*ops.ELEMENTWISE}:
                    return {}
                if path.is_transposed or len(tensors_in(value_of(matmul.args))) > 2:
                    return {}
                longer = path._replace(is_transposed=True)
            else:
                if user.op == "output" or tensors_in(value_of(user)):
                    parts[node] = path
                continue
            pending.append((user, longer))
    return parts


def _step(user: fx.Node, node: fx.Node) -> str | None:
    """Say what kind of step on a path user is, if any."""
    name, x, result = node_name(user), value_of(node), value_of(user)
    args, kwargs = value_of(user.args), value_of(user.kwargs)
    if not isinstance(x, torch.Tensor):
        is_item = user.target is operator.getitem and isinstance(result, torch.Tensor)
        return "selection" if is_item else None
    if not tensors_in(result) or tensors_in(result)[0].device != x.device:
        return None
    if ops.is_row_wise(name, args, kwargs, x):
        return "row-wise"
    if name in ops.TRANSPOSES and x.dim() == 2 and result.stride() != x.stride():
        return "transpose"
    return "selection" if ops.selects_rows(name, args, x, result) else None


def _is_safe(matmul: fx.Node, parts: dict[fx.Node, _Path]) -> bool:
    """Whether computing the parts later, and apart, changes nothing."""
    steps = [step for path in parts.values() for step, _ in path.row_wise]
    read = [
        n for node in (matmul, *steps, *parts) for n in (node, *node.all_input_nodes)
    ]
    between = [node for node in matmul.graph.nodes if matmul < node < max(parts)]
    return not (
        any(x._version for x in tensors_in(value_of(read)))
        or any(getattr(n.target, "__name__", "") in _CHANGES_OF_MODE for n in between)
        or any(user.op == "output" for node in parts for user in node.users)
        or not all(isinstance(value_of(node), torch.Tensor) for node in parts)
    )


def _product(matmul: fx.Node, path: _Path) -> fx.Node:
    graph = matmul.graph
    x: Any
    x, weight, *bias = matmul.args
    width = value_of(x).shape[-1]
    if path.is_transposed and node_name(matmul) == "linear":
        x, weight = weight, x
    elif path.is_transposed:
        x, weight = (graph.call_method("t", (factor,)) for factor in (weight, x))
    for step in path.selections:
        if node_name(step) in ops.RESHAPES:
            x = graph.call_method("reshape", (x, ops.reshaped_rows(step.args, width)))
        else:
            x = graph.create_node(
                step.op, step.target, (x, *step.args[1:]), step.kwargs
            )
    product = graph.create_node(matmul.op, matmul.target, (x, weight, *bias))
    product.meta = {k: v for k, v in matmul.meta.items() if k != "example_value"}
    return product
