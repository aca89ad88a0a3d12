"""Takes both passes through Inductor and then through a dry run, as autograd would."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch._prims import rng_prims
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ....._aot_autograd import descriptors
from ...graph.joint import is_freed_early, outputs_of, tangents_of
from ...graph.sizes import highest
from ...plan.plan import CheckResult
from . import wrapper
from .constraints import Constraints
from .data_dependent import DataDependentResults
from .dry_run import AllocationTracker
from .lowering import generate_code


if TYPE_CHECKING:
    from collections.abc import Iterator

    from ...graph.sizes import Formula
    from ..eager import EagerBackend
    from .constraints import WrapperCode


_NOT_THE_USERS = (
    descriptors.InputMutationAOTOutput,
    descriptors.IntermediateBaseAOTOutput,
)


class GeneratedPasses:
    """Inductor's code for the two passes of one plan, and the memory that it takes.

    The code is generated on demand, unless the real compile has supplied it.
    """

    def __init__(
        self,
        forward: fx.GraphModule,
        backward: fx.GraphModule | None,
        backend: EagerBackend,
        is_binding: bool,
    ) -> None:
        self._forward, self._backend = forward, backend
        self._backward: Any = backward
        self._num_outputs, self._sizes = backend.num_fwd_outputs, backend.sizes
        self._constraints = Constraints(is_binding, backend.sizes)
        self._fake_mode: Any = torch._guards.TracingContext.get().fake_mode
        # By whether it is the backward pass's.
        self._code: dict[bool, WrapperCode] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._code) == 1 + (self._backward is not None)

    def check(self, enough: float = math.inf) -> CheckResult:
        """Stop after the forward pass if that alone takes more than enough."""
        if False not in self._code:
            self._code[False] = self._generate_forward()
        if not self.is_complete:
            if enough < math.inf:
                if (result := self._run()).cost(self._sizes).peak > enough:
                    return result
            self._code[True] = self._generate_backward()
        return self._run()

    def _generate_forward(self) -> WrapperCode:
        forward, count = self._forward, self._num_outputs
        descs = forward.graph.output_node().meta.get("desc") or [None] * count
        visible = [
            i
            for i, node in enumerate(_outputs(forward)[:count])
            if isinstance(node, fx.Node) and not isinstance(descs[i], _NOT_THE_USERS)
        ]
        inputs = _values(_inputs(forward))
        return generate_code(forward, inputs, self._constraints, visible)

    def _generate_backward(self) -> WrapperCode:
        from ....._aot_autograd.graph_compile import collect_fw_donated_buffer_idxs

        forward, backward, count = self._forward, self._backward, self._num_outputs
        # The backward pass is compiled for the layouts that the forward pass chose.
        strides = dict(zip(_names(_outputs(forward)), self._code[False].output_strides))
        with self._faking():
            saved = [
                self._with_strides(node.meta["val"], strides.get(node.name))
                for node in _inputs(backward)
            ]
        donated = []
        if self._backend.may_donate:
            tangents = tangents_of(backward.graph)
            donated = collect_fw_donated_buffer_idxs(
                _tensors(_inputs(forward)),
                _tensors(_outputs(forward)[:count]),
                _tensors(_outputs(backward)),
                _tensors([None if n in tangents else n for n in _inputs(backward)]),
            )
        visible = [
            i for i, n in enumerate(_outputs(backward)) if isinstance(n, fx.Node)
        ]
        return generate_code(backward, saved, self._constraints, visible, donated)

    def replace(self, is_backward: bool, code: WrapperCode) -> bool:
        """Take the code of the real compile. Return whether it is new or different."""
        # Code in C++ cannot be followed, but allocates as its Python twin does.
        if "def call(" not in code.text:
            return False
        old, self._code[is_backward] = self._code.get(is_backward), code
        return old is None or wrapper.outline(old.text) != wrapper.outline(code.text)

    def _run(self) -> CheckResult:
        """Run the code on fake tensors, down either side of any branch."""
        branches = any("false_graph" in code.text for code in self._code.values())
        sides = (True, False) if branches else (True,)
        with self._faking():
            forwards, backwards, saved = zip(*map(self._run_side, sides))
        return CheckResult(
            highest(itertools.chain(*forwards)),
            highest(itertools.chain(*backwards)),
            max(saved, key=self._sizes.value),
        )

    def _run_side(self, side: bool) -> CheckResult:
        modules = [*filter(None, (self._forward, self._backward))]
        answers = DataDependentResults(modules, self._sizes, side)
        tracker = AllocationTracker(self._sizes, self._backend.workspace, answers)
        forward, *backward = (
            wrapper.load(code.text, self._made_up(code.constants))
            for _, code in sorted(self._code.items())
        )
        inputs = self._made_up(_values(_inputs(self._forward)))
        tracker.count(inputs, is_free=True)
        with tracker:
            results = list(forward(inputs.copy()))
        forward_bytes = tracker.take()
        if not backward:
            return CheckResult(forward_bytes, [], 0)
        saved = dict(zip(_names(_outputs(self._forward)), results))
        # A checkpoint's generator states have other names in the backward pass.
        states = [n.name for n in _outputs(self._forward) if _is_rng_state(n)]
        names = [
            n for n in _names(_inputs(self._backward)) if "rng_state_output" in str(n)
        ]
        saved |= zip(names, [saved[name] for name in states])
        # The caller holds the outputs, and autograd gives up everything else.
        use = self._backend.output_use
        measured = [results[k] for k in use.measured]
        results = [
            results[k] for k in range(self._num_outputs) if k not in use.released
        ]
        args = [
            saved[node.name] if node.name in saved else self._made_up(node.meta["val"])
            for node in _inputs(self._backward)
        ]
        saved.clear()
        saved_bytes = tracker.bytes_of([args, results, measured])
        saved_bytes -= tracker.bytes_of([results, measured])
        measured.clear()
        tangents = tangents_of(self._backward.graph)
        results += [
            arg
            for node, arg in zip(_inputs(self._backward), args)
            if node in tangents and not is_freed_early(node)
        ]
        tracker.count(args)
        tracker.note()
        with tracker:
            gradients = backward[0](args)
        tracker.note(self._copied_by_autograd(inputs, gradients))
        return CheckResult(forward_bytes, tracker.take(), saved_bytes)

    def _copied_by_autograd(self, inputs: list[Any], gradients: Any) -> Formula:
        """Return the bytes that autograd takes to copy gradients into .grad.

        It copies one whose layout is not the input's. The copy replaces it, so only
        one is extra at a time, unless it is shared.
        """
        sizes = self._sizes
        pairs = [
            (x, g) for x, g in zip(inputs, gradients) if isinstance(g, torch.Tensor)
        ]
        storages = [g.untyped_storage()._cdata for _, g in pairs]
        lasting, largest = 0, 0
        for (x, g), storage in zip(pairs, storages):
            size = sizes.bytes_formula(g)
            if any(
                sizes.value(n) != 1 and sizes.value(a) != sizes.value(b)
                for n, a, b in zip(g.shape, x.stride(), g.stride())
            ):
                is_whole = sizes.value(g.untyped_storage().nbytes()) >= sizes.value(
                    size
                )
                if storages.count(storage) > 1 or not is_whole:
                    lasting += size
                else:
                    largest = max(largest, size, key=sizes.value)
            elif sum(g is other for _, other in pairs) > 1:
                lasting += size
        return lasting + largest

    def _made_up(self, values: Any) -> Any:
        values = pytree.tree_map_only(torch.Tensor, self._sizes.tensor, values)
        return pytree.tree_map_only(torch.SymInt, self._sizes.symint, values)

    def _with_strides(self, value: Any, strides: tuple[int, ...] | None) -> Any:
        if strides is None or not isinstance(value, torch.Tensor):
            return value
        if strides == tuple(
            s if isinstance(s, int) else s.node.hint for s in value.stride()
        ):
            return value
        return torch.empty_strided(
            value.shape, strides, dtype=value.dtype, device=value.device
        )

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        shape_env = self._fake_mode.shape_env
        with (
            _disable_current_modes(),
            self._fake_mode,
            torch.no_grad(),
            torch._C._DisableAutocast(),
            shape_env.suppress_guards() if shape_env else contextlib.nullcontext(),
        ):
            yield


def _inputs(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def _outputs(module: fx.GraphModule) -> list[Any]:
    return outputs_of(module.graph)


def _is_rng_state(node: Any) -> bool:
    source = node.args[0] if isinstance(node, fx.Node) and node.args else None
    is_saver = getattr(source, "target", None) is rng_prims.run_and_save_rng_state
    return is_saver and node.args[1] == 0


def _names(nodes: list[Any]) -> list[str | None]:
    return [getattr(node, "name", None) for node in nodes]


def _values(nodes: list[Any]) -> list[Any]:
    return [n.meta.get("val") if isinstance(n, fx.Node) else None for n in nodes]


def _tensors(nodes: list[Any]) -> list[Any]:
    return [x if isinstance(x, torch.Tensor) else None for x in _values(nodes)]
