"""Calls a backend on one of Dynamo's graphs, at first and later under other plans.

Dynamo knows nothing of the later compiles, so it traces nothing again, counts nothing
towards its limit, and cannot send a call to another graph because of them. They happen
during a call, when the global state is the one that Dynamo has guarded on.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any, TYPE_CHECKING
from weakref import WeakKeyDictionary

import sympy

import torch
from torch import fx
from torch._guards import compile_context, CompileContext, tracing, TracingContext
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.utils._python_dispatch import _disable_current_modes

from .... import config
from ..costs.kernels import fork_rng
from ..device.lookup import device_of
from ..graph.sizes import tensors_in
from ..plan.request import active_compilation, Given


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence

    from ..plan.request import Compilation

    Backend = Callable[[fx.GraphModule, list[Any]], Any]


# By ShapeEnv, which DDP's pieces share: the number of its guards that Dynamo checks.
_checked_by_dynamo: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@contextlib.contextmanager
def compiling(compilation: Compilation) -> Iterator[None]:
    """Make a request known to the planner, and part of the compile cache's key."""
    request = compilation.request
    settings: dict[str, Any] = {"_memory_plan_key": request and request.cache_key()}
    # A plan that is handed over is checked on its real code, before any of it runs.
    eager_backward = "force_non_lazy_backward_lowering"
    if request and isinstance(request.goal, Given) and not request.retains_graph:
        settings |= {eager_backward: True} if hasattr(config, eager_backward) else {}
    if not compilation.may_use_cache:
        settings["enable_autograd_cache"] = False
    token = active_compilation.set(compilation)
    try:
        with config.patch(settings):
            yield
    finally:
        active_compilation.reset(token)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy for a backend to change. Tensors and submodules are shared."""
    graph, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
        nodes[node].name = node.name
        # It refers to the real input.
        nodes[node].meta.pop("grapharg", None)
        if hasattr(node, "_dynamo_source"):
            nodes[node]._dynamo_source = node._dynamo_source
    twin = fx.GraphModule(module, graph)
    twin.meta = dict(module.meta)
    for name in ("_param_name_to_source", "compile_subgraph_reason"):
        if hasattr(module, name):
            setattr(twin, name, copy.copy(getattr(module, name)))
    return twin


class Recompiler:
    """Keeps what it takes to call a backend again. It holds no real input.

    Make it during Dynamo's compile, with a module that the backend has not changed.
    """

    def __init__(
        self, backend: Backend, module: fx.GraphModule, inputs: Sequence[Any]
    ) -> None:
        from torch._dynamo.utils import to_fake_tensor

        self._backend, self._module = backend, module
        self._fake_mode: Any = TracingContext.get().fake_mode
        self._compile_id = CompileContext.current_compile_id()
        self._settings = [(each, each.get_config_copy()) for each in _configs()]
        fake_mode: Any = self._fake_mode
        self._inputs = [
            to_fake_tensor(x, fake_mode)
            if isinstance(x, torch.Tensor) and maybe_get_fake_mode(x) is not fake_mode
            else x
            for x in inputs
        ]
        # Dynamo passes each size that varies as an argument of its own.
        self.positions: dict[sympy.Symbol, int] = {
            x.node.expr: k
            for k, x in enumerate(self._inputs)
            if isinstance(x, torch.SymInt) and x.node.expr.is_Symbol
        }

    def compile(self, compilation: Compilation) -> tuple[Any, list[sympy.Basic]]:
        """Return the compiled function, and the guards that Dynamo does not check."""
        from torch._dynamo import convert_frame, utils
        from torch._dynamo.variables.torch_function import (
            torch_function_mode_stack_state_mgr,
        )

        shape_env = self._fake_mode.shape_env
        start = _checked_by_dynamo.setdefault(shape_env, len(shape_env.guards))
        with contextlib.ExitStack() as stack:
            stack.enter_context(convert_frame.compile_lock)
            stack.enter_context(_disable_current_modes())
            stack.enter_context(torch_function_mode_stack_state_mgr)
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            stack.enter_context(fork_rng(device_of(tensors_in(self._inputs))))
            for each, then in self._settings:
                now = each.get_config_copy()
                stack.enter_context(
                    each.patch({k: v for k, v in then.items() if v != now[k]})
                )
            for name in ("frozen", "runtime_asserts_frozen"):
                stack.callback(setattr, shape_env, name, getattr(shape_env, name))
                setattr(shape_env, name, False)
            stack.enter_context(tracing(TracingContext(self._fake_mode)))
            stack.enter_context(compile_context(CompileContext(self._compile_id)))
            stack.enter_context(utils.get_metrics_context())
            stack.enter_context(
                utils.dynamo_timed("memory_budget", log_pt2_compile_event=True)
            )
            stack.enter_context(compiling(compilation))
            function = self._backend(copy_of(self._module), list(self._inputs))
        return function, [guard.expr for guard in shape_env.guards[start:]]


def guards_hold(guards: list[sympy.Basic], values: Mapping[sympy.Symbol, int]) -> bool:
    """Guards on none of these sizes are those of another of DDP's pieces."""
    return all(
        guard.xreplace({s: sympy.Integer(n) for s, n in values.items()}) is sympy.true
        for guard in guards
        if not guard.free_symbols.isdisjoint(values)
    )


def uses_cuda_graphs() -> bool:
    """Whether the compile that is running has been asked for them."""
    return bool(_configs()[-1].triton.cudagraphs)


def _configs() -> list[Any]:
    from torch._dynamo import config as dynamo_config
    from torch._inductor import config as inductor_config

    return [config, dynamo_config, inductor_config]
