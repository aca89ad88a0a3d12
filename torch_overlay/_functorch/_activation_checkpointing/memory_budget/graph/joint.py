"""A joint forward and backward graph, and what follows from saving some values."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any, NamedTuple, TYPE_CHECKING, TypeVar

import torch
from torch import fx
from torch.types import py_sym_types
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ...._aot_autograd.descriptors import TangentAOTInput


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from ....partitioners import NodeInfo


_T = TypeVar("_T")


class Backward(NamedTuple):
    """The saved values that the backward graph reads and the nodes that it runs."""

    reads: list[fx.Node]
    runs: list[fx.Node]


class OutputUse(NamedTuple):
    """What the script has been seen to do with a graph's outputs, by their places."""

    # Those that it lets go of before the backward pass.
    released: tuple[int, ...] = ()
    # Those of released that the first plan saves. They were in memory in every
    # measurement between the passes, so no plan is charged for saving them.
    measured: tuple[int, ...] = ()


class JointGraph:
    """A graph with both passes, the partitioner's view of it, and analyses of it."""

    def __init__(
        self, graph: fx.Graph, node_info: NodeInfo, size_of: Callable[[fx.Node], int]
    ) -> None:
        self.graph, self.node_info, self.measure = graph, node_info, size_of
        self._analyses: dict[object, Any] = {}

    @classmethod
    def forward_only(cls, graph: fx.Graph) -> JointGraph:
        """Treat a graph that has no backward pass as one whose backward is empty."""
        from .... import partitioners

        nodes = [node for node in graph.nodes if node.op != "output"]
        kind: Any = partitioners.NodeInfo
        fields = {field.name: OrderedSet[Any]() for field in dataclasses.fields(kind)}
        known = {
            "inputs": [*graph.find_nodes(op="placeholder")],
            "_required_fw_nodes": OrderedSet(nodes),
            "fw_order": {node: k for k, node in enumerate(nodes)},
        }
        joint = cls(graph, kind(**fields | known), partitioners._size_of)
        joint.default_plan = []
        return joint

    def analysis(self, kind: Callable[..., _T], *options: object) -> _T:
        """Return kind(self, *options), which is worked out only once."""
        if (kind, options) not in self._analyses:
            self._analyses[kind, options] = kind(self, *options)
        result: _T = self._analyses[kind, options]
        return result

    def inherit(self, kind: Callable[..., object], original: JointGraph) -> None:
        """Use original's analysis of this kind for this graph, a rewritten copy."""
        self._analyses[kind, ()] = original.analysis(kind)

    @functools.cached_property
    def default_plan(self) -> list[fx.Node]:
        """What the partitioner saves with no budget of any kind."""
        from ....partitioners import choose_saved_values_set

        return choose_saved_values_set(self.graph, self.node_info, 1)

    @property
    def backend(self) -> str:
        """The name of the compiler, or "eager" if it runs the ops as they stand."""
        name: str = getattr(self.graph.owning_module, "meta", {}).get(
            "backend", "eager"
        )
        return name

    def size_of(self, node: fx.Node) -> int:
        """Return the partitioner's size of a value, or 0 for a script object."""
        value = node.meta.get("val")
        has_size = isinstance(value, (torch.Tensor, tuple, list, dict, *py_sym_types))
        return self.measure(node) if has_size else 0

    def backward(self, saved: Iterable[fx.Node]) -> Backward:
        """Return, in graph order, what the backward pass does if these are saved."""
        is_saved = OrderedSet(saved)
        needed = OrderedSet(self.node_info.required_bw_nodes)
        reads, runs = [], []
        for node in reversed(self.graph.nodes):
            if node not in needed or node.op == "output":
                continue
            if node in is_saved:
                reads.append(node)
            elif node.op != "placeholder":
                runs.append(node)
                needed.update(node.all_input_nodes)
        return Backward(reads[::-1], runs[::-1])


def tangents_of(graph: fx.Graph) -> list[fx.Node]:
    """Return the inputs that are gradients of the forward pass's outputs."""
    return [n for n in graph.find_nodes(op="placeholder") if "tangents" in n.name]


def is_freed_early(tangent: fx.Node) -> bool:
    """Whether the last use of an incoming gradient frees it, as it can from 2.13.

    That of a loss is held by backward() itself.
    """
    is_plain = isinstance(tangent.meta.get("desc"), TangentAOTInput)
    is_plain = is_plain and bool(getattr(tangent.meta.get("val"), "shape", ()))
    return is_plain and hasattr(torch.autograd.Function, "boxed_grads_call")


def results_of(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that can be saved in place of node, which may be a tuple."""
    parts = [user for user in node.users if user.target is operator.getitem]
    if not parts:
        return [node]
    return [result for part in parts for result in results_of(part)]


def is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in (
        CheckpointPolicy.MUST_RECOMPUTE,
        CheckpointPolicy.PREFER_RECOMPUTE,
    )


def viewed_node(node: fx.Node) -> fx.Node | None:
    """Return the argument whose memory node shares, if there is one."""
    base = node.args[0] if node.args else None
    if node.op != "call_function" or not isinstance(base, fx.Node):
        return None
    if node.target is operator.getitem:
        return base if viewed_node(base) is not None else None
    if node.target is torch.ops.aten._unsafe_view.default or (
        isinstance(node.target, torch._ops.OpOverload) and node.target.is_view
    ):
        return base
    return None


def base_of(node: fx.Node) -> fx.Node:
    """Return the node that makes the memory of node, which may be a view."""
    while (base := viewed_node(node)) is not None:
        node = base
    return node


def descendants(nodes: Iterable[fx.Node]) -> OrderedSet[fx.Node]:
    """Return nodes, and all that depend on them."""
    found = OrderedSet(nodes)
    pending = list(found)
    for node in pending:
        pending += [user for user in node.users if user not in found]
        found.update(node.users)
    return found


def outputs_of(graph: fx.Graph) -> list[Any]:
    """Return the graph's results: nodes, and None for an input with no gradient."""
    return pytree.tree_leaves(graph.output_node().args)


def with_views(nodes: Iterable[fx.Node]) -> OrderedSet[fx.Node]:
    found = list(nodes)
    for node in found:
        found += [user for user in node.users if viewed_node(user) is node]
    return OrderedSet(found)


def does_work(node: fx.Node) -> bool:
    """Whether it is an op that runs a kernel, rather than a view or a getitem."""
    return (
        node.op == "call_function"
        and isinstance(node.target, torch._ops.OperatorBase)
        and viewed_node(node) is None
    )


def subgraphs_of(node: fx.Node) -> Iterator[fx.Graph]:
    """Yield the graphs that a higher-order op calls."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return
    for arg in node.all_input_nodes:
        if arg.op == "get_attr" and node.graph.owning_module is not None:
            module = operator.attrgetter(str(arg.target))(node.graph.owning_module)
            if isinstance(module, fx.GraphModule):
                yield module.graph


def fill_in_values(graph: fx.Graph) -> None:
    """Give calls of subgraphs the meta["val"] that Inductor's auto_chunker omits."""
    for node in graph.nodes:
        if "val" not in node.meta:
            for subgraph in subgraphs_of(node):
                results = subgraph.output_node().args[0]
                node.meta["val"] = fx.map_arg(results, lambda n: n.meta.get("val"))


def wrapped_nodes(node: fx.Node, recurse: bool = True) -> Iterator[fx.Node]:
    for graph in subgraphs_of(node):
        for inner in graph.nodes:
            yield inner
            if recurse:
                yield from wrapped_nodes(inner)
