"""Applies the rewrites of this package to one of Dynamo's graphs, if it needs them."""

from __future__ import annotations

import logging
from typing import Any, TYPE_CHECKING

import torch

from ..graph.sizes import tensors_in
from ..plan.request import active_compilation, Lowest
from ..strict import may_fail
from .lazy_tensor import LazyTensor
from .ops import value_of
from .outputs import defer_outputs, graph_results
from .selections import move_selections, wide_matmuls


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from .outputs import DeferredOutput


log = logging.getLogger(__name__)

# Logits are left as they are if they take less than this part of a first request.
_SMALL = 1 / 8


def with_plain_inputs(
    backend: Callable[..., Any], module: fx.GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    """Compile a graph so that any lazy input is computed before it is called.

    Dynamo may trace it as a plain tensor, as it does if it needs a gradient. A kernel
    would then read its memory, of which it has none.
    """
    places = [
        k
        for k, x in enumerate(map(value_of, module.graph.find_nodes(op="placeholder")))
        if isinstance(x, torch.Tensor)
        and not isinstance(x, (LazyTensor, torch.nn.Parameter))
    ]
    function = backend(module, inputs)

    def run(*args: Any) -> Any:
        given = [*args]
        for k in places:
            if isinstance(given[k], LazyTensor):
                given[k] = given[k].as_plain()
        return function(*given)

    return run


class HeadRewriter:
    """A backend that rewrites the heads of one graph, and then calls the real backend.

    Each request for a base plan decides anew which logits are too large. Faster plans
    are chosen from that plan's table, so they get the same graph.
    """

    def __init__(
        self,
        backend: Callable[..., Any],
        copy: Callable[[fx.GraphModule], fx.GraphModule],
        may_defer: bool,
    ) -> None:
        self._backend, self._copy, self._may_defer = backend, copy, may_defer
        self._least = 0
        self._sizes: dict[str, int] = {}

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        compilation = active_compilation.get()
        request = compilation.request if compilation else None
        if request is not None and isinstance(request.goal, Lowest):
            self._least, self._sizes = (
                int(_SMALL * request.goal.peak),
                dict(request.sizes),
            )
        deferred: list[DeferredOutput] = []
        with may_fail(lambda why: log.warning("Could not rewrite a head: %s", why)):
            if self._large_matmuls(module):
                count = len(graph_results(module.graph))
                module, deferred = self._rewritten(self._copy(module))
        if not deferred:
            return self._backend(module, inputs)
        # DDP cannot take None for an output.
        outputs = graph_results(module.graph)
        is_given = [x is not None for x in outputs]
        module.graph.output_node().args = (tuple(x for x in outputs if x is not None),)
        module.recompile()
        function = self._backend(module, inputs)

        def run(*args: Any) -> Any:
            # DDP calls each of its pieces on fake tensors while it compiles the next.
            is_fake = torch._guards.TracingContext.try_get() is not None
            borrowed = [None if is_fake else each.borrow(args) for each in deferred]
            given = iter(function(*args))
            results = [next(given) if each else None for each in is_given]
            for each, tensors in zip(deferred, borrowed):
                each.fill_in(args, results, tensors)
            return results[:count]

        return run

    def _rewritten(
        self, module: fx.GraphModule
    ) -> tuple[fx.GraphModule, list[DeferredOutput]]:
        deferred = []
        if self._may_defer:
            deferred = defer_outputs(module.graph, self._bytes, self._least)
        for matmul in self._large_matmuls(module):
            move_selections(matmul, self._bytes)
        module.recompile()
        return module, deferred

    def _large_matmuls(self, module: fx.GraphModule) -> list[fx.Node]:
        found = wide_matmuls(module.graph)
        return [node for node in found if self._bytes(value_of(node)) > self._least]

    def _bytes(self, value: Any) -> int:
        """Return a tensor's bytes at the sizes to plan for. Sizes from data give 0."""
        (x,) = tensors_in(value)
        count = x.numel()
        if isinstance(count, torch.SymInt):
            formula = count.node.expr
            given = {s: self._sizes.get(str(s)) for s in formula.free_symbols}
            count = count.node.hint or 0
            if None not in given.values():
                count = formula.subs(given)
        return int(count) * x.element_size()
