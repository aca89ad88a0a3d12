"""Compiles a function that the script did not ask to have compiled."""

from __future__ import annotations

import itertools
import types
from typing import Any, TYPE_CHECKING

import torch

from .... import config
from ..context import is_in_backward
from ..graph.sizes import tensors_in
from ..rules.random_ops import must_draw_as_eager
from ..runtime.recompile import copy_of
from ..strict import is_strict


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx


_numbers = itertools.count()


def _traceable(function: Any, name: str) -> Any:
    """Return a copy of function that Dynamo does not skip as one of PyTorch's own."""
    code = function.__code__.replace(co_filename="<memory budget>", co_name=name)
    return types.FunctionType(code, function.__globals__, None, function.__defaults__)


class CannotCompile(Exception):
    """A function has to run eagerly. None of it has run yet."""


class AutoBackend:
    """Inductor for as long as it works, and then aot_eager, which is planned too."""

    def __init__(self, name: str, warn: Callable[[str, str], None]) -> None:
        self.compiler_name = self.__name__ = name
        self._warn = warn

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._dynamo import exc, lookup_backend
        from torch.fx.experimental.symbolic_shapes import (
            free_unbacked_symbols,
            has_free_symbols,
        )

        values = [node.meta.get("example_value") for node in module.graph.nodes]
        if free_unbacked_symbols(tensors_in(values)):
            raise CannotCompile("the size of a tensor depends on data")
        # With donated buffers, a later retain_graph=True would be an error.
        with config.patch(donated_buffer=False):
            if self.compiler_name == "inductor":
                from torch._inductor import config as inductor
                from torch._inductor.compile_fx import compile_fx

                token = must_draw_as_eager.set(True)
                try:
                    options = {"fallback_random": True}
                    if hasattr(inductor.triton, "mix_order_reduction"):
                        # It can leave slices of a gradient unwritten (pytorch#193061).
                        options["triton.mix_order_reduction"] = False
                    if has_free_symbols(tensors_in(values)):
                        # As on a GPU. On the CPU, channels-last may fail to compile.
                        options["layout_optimization"] = False
                    return compile_fx(copy_of(module), inputs, self._lower, options)
                except (exc.RestartAnalysis, Warning):
                    raise
                except Exception as error:
                    if is_strict():
                        raise
                    self._give_up_inductor(error)
                finally:
                    must_draw_as_eager.reset(token)
            return lookup_backend(self.compiler_name)(module, inputs)

    def _lower(self, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        """Compile a graph. If a backward graph fails, run its ops uncompiled."""
        from torch._functorch._aot_autograd.utils import make_boxed_func
        from torch._inductor.compile_fx import compile_fx_inner

        if not is_in_backward() or is_strict():
            return compile_fx_inner(module, *args, **kwargs)
        unchanged = copy_of(module)
        try:
            return compile_fx_inner(module, *args, **kwargs)
        except Exception as error:
            self._give_up_inductor(error)
            return make_boxed_func(unchanged.forward)

    def _give_up_inductor(self, error: Exception) -> None:
        self.compiler_name = "aot_eager"
        self._warn(
            "inductor",
            f"goes on without Inductor, which failed ({first_line(error)}). Memory is "
            f"still saved, but no kernels are fused.",
        )


class CompiledFunction:
    """A function that is compiled as one graph, or raises CannotCompile.

    most is the number of times that Dynamo may trace it.
    """

    def __init__(
        self, function: Callable[..., Any], backend: AutoBackend, most: int
    ) -> None:
        # Dynamo keeps its graphs, and what it knows of varying sizes, by code and name.
        twin = _traceable(function, f"{function.__name__}_{next(_numbers)}")
        self._compiled = torch.compile(twin, backend=backend, fullgraph=True)
        self._settings = {
            "recompile_limit": most,
            "accumulated_recompile_limit": most,
            # DDP's buckets overlap with the next block's backward pass as it is.
            "optimize_ddp": False,
            "suppress_errors": False,
        }

    def __call__(self, *args: Any) -> Any:
        from torch._dynamo import exc

        try:
            with torch._dynamo.config.patch(self._settings):
                return self._compiled(*args)
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
            cause = getattr(error, "inner_exception", error)
            if (
                is_strict()
                and cause is not error
                and not isinstance(cause, CannotCompile)
            ):
                raise
            raise CannotCompile(first_line(cause)) from None


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
