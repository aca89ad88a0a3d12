"""Follows each call of a compiled graph, from its forward to its backward pass."""

from __future__ import annotations

import functools
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING

import torch

from ..context import is_compiling, is_in_backward, keeps_graph
from ..graph.joint import OutputUse


if TYPE_CHECKING:
    from collections.abc import Callable

    from .graph import CompiledGraph, CompiledPlan, Values


@dataclass(eq=False)
class GraphCall:
    """One call of a graph. It is alive for as long as its saved tensors are."""

    graph: CompiledGraph
    compiled: CompiledPlan
    values: Values
    # The number of the graph's other calls that were alive when it began.
    depth: int
    has_backward: bool = False
    # Returns its autograd node, for as long as that is alive.
    node: Callable[[], Any] = field(default=lambda: None)
    # Only while a step is measured: weak references to its outputs' memory, and the
    # bytes of the gradients that flowed in.
    outputs: list[Any] = field(default_factory=list)
    incoming: int = 0

    @property
    def held_bytes(self) -> int:
        """What it saves, and its outputs."""
        saved = self.compiled.cost(self.values, OutputUse()).saved_bytes
        return saved + self.compiled.kept_outputs(self.values, OutputUse())


class CallObserver:
    """Is told of the calls of the graphs that list it. Every method is optional."""

    def run_forward(
        self, call: GraphCall, forward: Callable[..., Any], *args: Any
    ) -> Any:
        return forward(*args)

    def before_backward(self, call: GraphCall, gradients: Any) -> None:
        pass

    def after_backward(self, call: GraphCall) -> None:
        pass

    def on_optional_gradient(self, size: int) -> None:
        """An output that was planned to be unused has got a gradient of size bytes."""


class CallTracker:
    """Knows which calls are alive, in the order that they were made."""

    def __init__(self) -> None:
        self.alive: dict[GraphCall, None] = {}
        # All the calls that there have been.
        self.count = 0

    def track(
        self, graph: CompiledGraph, compiled: CompiledPlan, apply: Any
    ) -> Callable[..., Any]:
        """Return what to call in place of apply, the method of an autograd function."""
        function = apply.__self__

        # A hook on the node would make autograd hold its gradients until it returns.
        def backward(ctx: Any, *args: Any) -> Any:
            if torch.is_grad_enabled() and graph.second_derivative_warning:
                warnings.warn(graph.second_derivative_warning, stacklevel=2)
            if (call := getattr(ctx, "graph_call", None)) is None:
                return function.backward(ctx, *args)
            call.has_backward = True
            graph.retains_graph |= keeps_graph()
            for observer in graph.observers:
                observer.before_backward(call, args)
            gradients = function.backward(ctx, *args)
            if not keeps_graph():
                self._end(call)
            for observer in graph.observers:
                observer.after_backward(call)
            return gradients

        methods = {"backward": staticmethod(backward)}
        apply = type(function)(function.__name__, (function,), methods).apply

        def begin(call: GraphCall, *args: Any) -> Any:
            outputs = apply(*args)
            nodes = (getattr(x, "grad_fn", None) for x in outputs)
            if (node := next(filter(None, nodes), None)) is not None:
                node.graph_call, self.alive[call] = call, None
                call.node = weakref.ref(node)
                graph.depth += 1
                weakref.finalize(node, self._end, call).atexit = False
            return outputs

        def tracked(*args: Any) -> Any:
            self.count += 1
            # What a checkpoint runs again is part of the backward pass around it.
            if is_in_backward() or is_compiling():
                return apply(*args)
            call = GraphCall(graph, compiled, graph.values, graph.depth)
            forward = functools.partial(begin, call)
            for observer in graph.observers:
                forward = functools.partial(observer.run_forward, call, forward)
            return forward(*args)

        return tracked

    def _end(self, call: GraphCall) -> None:
        if self.alive.pop(call, False) is None:
            call.graph.depth -= 1
