"""A joint forward and backward graph, and what follows from saving some values."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple, TYPE_CHECKING, TypeVar

import torch
from torch import fx
from torch.types import py_sym_types
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ..._aot_autograd.descriptors import TangentAOTInput


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from ...partitioners import NodeInfo


_T = TypeVar("_T")


class Backward(NamedTuple):
    """The saved values that the backward graph reads and the nodes that it runs."""

    reads: list[fx.Node]
    runs: list[fx.Node]


class Caller(NamedTuple):
    """What has been seen of the code around a graph."""

    # The places of the outputs that it lets go of before their backward pass.
    released: tuple[int, ...] = ()
    # How much more of its own memory it holds in the forward pass than in the backward.
    forward_extra: int = 0
    # Those of released that the first plan saves. They were in memory in every
    # measurement between the passes, so no plan is charged for holding them.
    measured: tuple[int, ...] = ()


class JointGraph:
    """All hooks of one partition share one of these, and with it every analysis."""

    def __init__(
        self, graph: fx.Graph, node_info: NodeInfo, size_of: Callable[[fx.Node], int]
    ) -> None:
        self.graph, self.node_info, self.measure = graph, node_info, size_of
        self._analyses: dict[object, Any] = {}

    @classmethod
    def of(
        cls, graph: fx.Graph, node_info: NodeInfo, size_of: Callable[[fx.Node], int]
    ) -> JointGraph:
        joint: JointGraph = vars(node_info).setdefault(
            "_joint_graph", cls(graph, node_info, size_of)
        )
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
        from ...partitioners import choose_saved_values_set

        return choose_saved_values_set(self.graph, self.node_info, 1)

    def take_over(self, other: JointGraph) -> None:
        """Put a rewritten copy in this graph's place, as the partitioner sees it."""
        module: Any = self.graph.owning_module
        module.graph = other.graph
        vars(self.node_info).clear()
        vars(self.node_info).update(vars(other.node_info))

    def forget(self) -> None:
        """Call after changing the graph."""
        self._analyses.clear()
        vars(self).pop("default_plan", None)

    @property
    def backend(self) -> str:
        """A compiler that does not run the ops as they stand gives its name."""
        name: str = getattr(self.graph.owning_module, "meta", {}).get(
            "backend", "eager"
        )
        return name

    def size_of(self, node: fx.Node) -> int:
        """The partitioner's measure, but 0 for what it refuses, as script objects."""
        value = node.meta.get("val")
        has_size = isinstance(value, (torch.Tensor, tuple, list, dict, *py_sym_types))
        return self.measure(node) if has_size else 0

    def backward(self, saved: Iterable[fx.Node]) -> Backward:
        """Both lists are in graph order."""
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
    """From 2.13 autograd lets go of a plain tangent, so that its last use frees it.

    A loss's is held by backward() itself.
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
    """Inductor's auto_chunker leaves a call of a subgraph without its value."""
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
