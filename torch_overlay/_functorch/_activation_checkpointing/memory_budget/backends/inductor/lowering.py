"""Has Inductor generate the code of one pass, and stops it before it compiles any.

This is Inductor's own path, on a copy of the graph, so that the code is what a real
compile gives. It adds no guard, tunes nothing and leaves no count behind.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from types import SimpleNamespace
from typing import Any, NoReturn, TYPE_CHECKING

import torch
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, config as inductor_config, metrics
from torch._inductor.debug import DebugContext
from torch._inductor.utils import BoxedBool
from torch.utils._python_dispatch import _disable_current_modes

from ...graph import node_meta


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import fx

    from .constraints import Constraints, WrapperCode


# These read a clock, compile, write files, talk to other ranks, or give code that
# is not Python.
_SWITCHED_OFF = (
    *("max_autotune", "max_autotune_gemm", "max_autotune_pointwise"),
    *("coordinate_descent_tuning", "benchmark_fusion", "benchmark_combo_kernel"),
    *("cpp_wrapper", "fx_wrapper", "triton.cudagraphs", "trace.enabled"),
    *("triton.autotune_at_compile_time", "nan_asserts", "profile_bandwidth"),
    *("reorder_for_compute_comm_overlap", "aten_distributed_optimizations.spmd_check"),
    *("aten_distributed_optimizations.enable_overlap_scheduling",),
)


class _Generated(BaseException):
    """Carries the code out. As an Exception it would be taken for a failure."""


def generate_code(
    module: fx.GraphModule,
    inputs: list[Any],
    constraints: Constraints,
    user_visible: list[int],
    donated: list[int] | None = None,
) -> WrapperCode:
    """Return one pass's code. A backward pass has donated, the inputs it may reuse."""

    def stop(is_backward: bool, code: WrapperCode) -> NoReturn:
        raise _Generated(code)

    with _disable_current_modes():
        module = copy.deepcopy(module)
    node_meta.write(
        module.graph,
        node_meta.CONSTRAINTS,
        dataclasses.replace(constraints, on_code=stop),
    )
    module.graph.output_node().meta["user_visible_output_idxs"] = user_visible
    compile_fx._recursive_record_user_visible_output_idxs(module)
    try:
        with _leaving_no_trace(donated):
            compile_fx._InProcessFxCompile().codegen_and_compile(
                module,
                inputs,
                (),
                {"cudagraphs": BoxedBool(False), "is_backward": donated is not None},
            )
    except _Generated as generated:
        code: WrapperCode = generated.args[0]
        return code
    raise RuntimeError("Inductor did not hand over its code")


@contextlib.contextmanager
def _leaving_no_trace(donated: list[int] | None) -> Iterator[None]:
    context: Any = torch._guards.TracingContext.get()
    shape_env = context.fake_mode.shape_env
    known = inductor_config._config  # type: ignore[attr-defined]
    counts = copy.deepcopy(counters)
    numbers = {k: v for k, v in vars(metrics).items() if type(v) is int}
    settings: dict[str, Any] = {"compile_threads": 1}
    settings |= {name: False for name in _SWITCHED_OFF if name in known}
    with contextlib.ExitStack() as stack:
        stack.callback(vars(metrics).update, numbers)
        stack.callback(counters.update, counts)
        stack.callback(counters.clear)
        stack.callback(setattr, context, "fw_metadata", context.fw_metadata)
        context.fw_metadata = SimpleNamespace(bw_donated_idxs=donated)
        if shape_env is not None:
            frozen = shape_env.runtime_asserts_frozen
            stack.callback(setattr, shape_env, "runtime_asserts_frozen", frozen)
            stack.enter_context(shape_env.suppress_guards())
        stack.enter_context(inductor_config.patch(settings))
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(DebugContext())
        yield
