"""Makes one of Dynamo's graphs return a lazy tensor in place of its logits.

The graph returns a copy of the hidden states instead. The few ops from those to the
logits become a module of their own, which runs if the script reads the lazy tensor.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import torch
from torch import fx

from ..graph.sizes import tensors_in
from . import ops
from .borrowed import BorrowedTensor
from .lazy_tensor import lazily
from .ops import node_name, value_of
from .selections import wide_matmuls


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    # The bytes of a fake tensor, at the sizes to plan for.
    Measure = Callable[[Any], int]


_REPEATABLE = (*ops.MATMULS, *ops.TRANSPOSES, *ops.SELECTIONS, *ops.ELEMENTWISE)


class DeferredOutput:
    """One output that a graph no longer computes, and how to compute it later."""

    def __init__(
        self, node: fx.Node, tail: list[fx.Node], leaves: list[fx.Node]
    ) -> None:
        graph = node.graph
        results, inputs = graph_results(graph), graph.find_nodes(op="placeholder")
        self._module = _module_of(tail, leaves)
        self._place = results.index(node)
        # Other outputs that are views of it, each with the module that takes the view.
        self._views = {
            k: _module_of([view], [node])
            for k, view in enumerate(results)
            if _is_view_of(view, node)
        }
        # For each argument of the module: whether it is an input, and its place.
        self._sources: list[tuple[bool, int]] = []
        for leaf in leaves:
            if _is_parameter(leaf):
                self._sources.append((True, inputs.index(leaf)))
                continue
            self._sources.append((False, len(results)))
            if isinstance(value_of(leaf), torch.Tensor):
                with graph.inserting_before(min(n for n in leaf.users if n in tail)):
                    if not value_of(node).requires_grad:
                        leaf = graph.call_method("detach", (leaf,))
                    leaf = graph.call_method("clone", (leaf,))
            results.append(leaf)
        for k in (self._place, *self._views):
            results[k] = None
        graph.output_node().args = (tuple(results),)
        self._like = functools.lru_cache(64)(self._meta_result)

    def borrow(self, inputs: Sequence[Any]) -> dict[int, BorrowedTensor]:
        """Call this before the graph runs, since it may update a weight itself."""
        return {
            k: BorrowedTensor(inputs[place])
            for k, (is_input, place) in enumerate(self._sources)
            if is_input
        }

    def fill_in(
        self,
        inputs: Sequence[Any],
        results: list[Any],
        borrowed: dict[int, BorrowedTensor] | None,
    ) -> None:
        """Put the output among results. With borrowed None, it is computed at once."""
        args = [(inputs if is_input else results)[k] for is_input, k in self._sources]
        with torch._C._DisableAutocast():
            if borrowed is None:
                output = self._module(*args)
            else:
                like = self._like(*map(_description, args))
                output = lazily(self._module, args, borrowed, like)
        results[self._place] = output
        for k, module in self._views.items():
            results[k] = module(output)

    def _meta_result(self, *descriptions: Any) -> Any:
        with torch.inference_mode(False):
            return self._module(*map(_on_meta, descriptions))


def defer_outputs(graph: fx.Graph, size: Measure, least: int) -> list[DeferredOutput]:
    """Rewrite graph. Only outputs of more than least bytes are deferred."""
    deferred, matmuls = [], set(wide_matmuls(graph))
    for node in graph_results(graph) if matmuls else ():
        x = value_of(node)
        if ops.is_plain(x) and size(x) > least and node in graph_results(graph):
            if found := _tail_of(node, matmuls, size):
                deferred.append(DeferredOutput(node, *found))
    return deferred


def _tail_of(
    output: fx.Node, matmuls: set[fx.Node], size: Measure
) -> tuple[list[fx.Node], list[fx.Node]] | None:
    """Return the ops that make output from small tensors and weights, and those."""

    def count(node: fx.Node) -> int:
        x = value_of(node)
        return size(x) // x.element_size() if isinstance(x, torch.Tensor) else 0

    tail, leaves, pending = [], [], [output]
    for node in pending:
        is_wide = 2 * count(node) > count(output)
        if _is_parameter(node) or not (is_wide or _is_weight(node)):
            leaves.append(node)
        elif node_name(node) in _REPEATABLE and ops.is_plain(value_of(node)):
            tail.append(node)
            pending += [n for n in node.all_input_nodes if n not in pending]
        else:
            return None
    values = tensors_in(value_of([*tail, *leaves]))
    others = [n for n in graph_results(output.graph) if not _is_view_of(n, output)]
    others.remove(output)
    is_possible = (
        not matmuls.isdisjoint(tail)
        and all(map(ops.is_plain, values))
        and len({x.device for x in values if x.dim()}) == 1
        # An edit in place, or a second name for the same memory, would be lost.
        and not any(value_of(node)._version for node in tail)
        and not any(_shares_memory(n, output) for n in others)
        and all(value_of(n) is not None for n in leaves)
    )
    # If nothing else reads the logits, they are what the graph is called for.
    logits = [node for node in tail if not _is_weight(node)]
    logits += [user for user in output.users if _is_view_of(user, output)]
    readers = [user for node in logits for user in node.users if user not in logits]
    has_loss = any(
        tensors_in(value_of(user)) for user in readers if user.op != "output"
    )
    copied = sum(count(node) for node in leaves if not _is_parameter(node))
    is_worth_it = has_loss and 2 * copied <= count(output)
    return (sorted(tail), leaves) if is_possible and is_worth_it else None


def _module_of(tail: list[fx.Node], leaves: list[fx.Node]) -> fx.GraphModule:
    """Return a module that repeats tail, whatever the modes that it is called in."""
    graph = fx.Graph()
    copies = {leaf: graph.placeholder(f"input_{k}") for k, leaf in enumerate(leaves)}
    for node in tail:
        x, name = value_of(node), node_name(node)
        copy = graph.node_copy(node, copies.__getitem__)
        if name in ops.MATMULS:
            with graph.inserting_before(copy):
                # Autocast may have been on.
                for arg in copy.all_input_nodes:
                    copy.replace_input_with(
                        arg, graph.call_method("to", (arg, x.dtype))
                    )
        elif name == "to":
            # It may name the device, and this module also runs on meta tensors.
            copy.args, copy.kwargs = (copy.args[0], x.dtype), {}
        elif name == "tanh":
            # Its backward pass reads its result, which the script may edit.
            copy = graph.call_method("clone", (copy,))
        copies[node] = copy if x.requires_grad else graph.call_method("detach", (copy,))
    graph.output(copies[tail[-1]])
    return fx.GraphModule(torch.nn.Module(), graph)


def graph_results(graph: fx.Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return [*results]


def _is_parameter(node: fx.Node) -> bool:
    return node.op == "placeholder" and isinstance(value_of(node), torch.nn.Parameter)


def _is_weight(node: fx.Node) -> bool:
    """Whether it is a parameter, or a transpose or a cast of one."""
    inputs = node.all_input_nodes
    is_simple = len(inputs) == 1 and node_name(node) in _REPEATABLE
    return _is_parameter(node) or (is_simple and _is_weight(inputs[0]))


def _shares_memory(node: Any, other: fx.Node) -> bool:
    x, y = value_of(node), value_of(other)
    return ops.is_plain(x) and x.untyped_storage() is y.untyped_storage()


def _is_view_of(node: Any, base: fx.Node) -> bool:
    is_view = _shares_memory(node, base) and node.all_input_nodes == [base]
    return is_view and node_name(node) in _REPEATABLE


def _description(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return x.shape, x.stride(), x.dtype, x.requires_grad


def _on_meta(description: Any) -> Any:
    if not isinstance(description, tuple):
        return description
    shape, strides, dtype, requires_grad = description
    x = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return x.requires_grad_(requires_grad)
