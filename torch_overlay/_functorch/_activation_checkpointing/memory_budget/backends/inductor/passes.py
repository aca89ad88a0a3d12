"""Takes both passes through Inductor and then through a dry run, as autograd would."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch._prims import rng_prims
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ....._aot_autograd import descriptors
from ...joint_graph import is_freed_early, tangents_of
from ...sizes import highest
from ..eager import Check
from . import wrapper
from .data_dependent import Answers
from .dry_run import Ledger
from .lowering import generate_code


if TYPE_CHECKING:
    from collections.abc import Iterator

    from ...costs.scratch import Scratch
    from ...joint_graph import Caller
    from ...sizes import Formula, Sizes
    from .schedule import Code, Schedule


_NOT_THE_USERS = (
    descriptors.InputMutationAOTOutput,
    descriptors.IntermediateBaseAOTOutput,
)


class Passes:
    def __init__(
        self,
        forward: fx.GraphModule,
        backward: fx.GraphModule,
        num_fwd_outputs: int,
        sizes: Sizes,
        scratch: Scratch,
        caller: Caller | None = None,
    ) -> None:
        self._caller = caller
        self._forward, self._backward = forward, backward
        self._num_outputs, self._sizes, self._scratch = num_fwd_outputs, sizes, scratch
        self._fake_mode: Any = torch._guards.TracingContext.get().fake_mode
        self._code: list[Code] = []

    def generate_forward(self, schedule: Schedule) -> None:
        forward, count = self._forward, self._num_outputs
        descs = forward.graph.output_node().meta.get("desc") or [None] * count
        visible = [
            i
            for i, node in enumerate(_outputs(forward)[:count])
            if isinstance(node, fx.Node) and not isinstance(descs[i], _NOT_THE_USERS)
        ]
        self._code = [
            generate_code(forward, _values(_inputs(forward)), schedule, visible)
        ]

    def generate_backward(self, schedule: Schedule, may_donate: bool) -> None:
        from ....._aot_autograd.graph_compile import collect_fw_donated_buffer_idxs

        forward, backward, count = self._forward, self._backward, self._num_outputs
        # The backward pass is compiled for the layouts that the forward pass chose.
        strides = dict(zip(_names(_outputs(forward)), self._code[0].output_strides))
        with self._faking():
            saved = [
                self._with_strides(node.meta["val"], strides.get(node.name))
                for node in _inputs(backward)
            ]
        donated = []
        if may_donate:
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
        self._code.append(generate_code(backward, saved, schedule, visible, donated))

    def replace(self, is_backward: bool, code: Code) -> bool:
        """Take the code of the real compile. Return whether it is any different."""
        before = self._code[is_backward]
        # Code in C++ cannot be followed, but allocates as its Python twin does.
        if "def call(" not in code.text:
            return False
        self._code[is_backward] = code
        return wrapper.outline(before.text) != wrapper.outline(code.text)

    def replay(self) -> Check:
        """Take the highest moments, down either side of any branch."""
        branches = any("false_graph" in code.text for code in self._code)
        sides = (True, False) if branches else (True,)
        with self._faking():
            forwards, backwards, held = zip(*map(self._replay, sides))
        forward, backward = (
            highest(itertools.chain(*m)) for m in (forwards, backwards)
        )
        extra = self._caller.forward_extra if self._caller else 0
        moments = highest([*(moment + extra for moment in forward), *backward])
        figures = (max(map(self._sizes.value, m)) for m in (forward, backward, held))
        return Check(moments, self, *figures)

    def _replay(self, side: bool) -> tuple[list[Formula], list[Formula], Formula]:
        """Return the moments of each pass, and the bytes held between them."""
        answers = Answers([self._forward, self._backward], self._sizes, side)
        ledger = Ledger(self._sizes, self._scratch, answers)
        forward, *backward = (
            wrapper.load(code.text, self._made_up(code.constants))
            for code in self._code
        )
        inputs = self._made_up(_values(_inputs(self._forward)))
        ledger.count(inputs, is_free=True)
        with ledger:
            results = list(forward(inputs.copy()))
        forward_moments = ledger.turn_page()
        if not backward:
            return forward_moments, [], 0
        saved = dict(zip(_names(_outputs(self._forward)), results))
        # A checkpoint's generator states have other names in the backward pass.
        states = [n.name for n in _outputs(self._forward) if _is_rng_state(n)]
        names = [
            n for n in _names(_inputs(self._backward)) if "rng_state_output" in str(n)
        ]
        saved |= zip(names, [saved[name] for name in states])
        # The caller holds the outputs, and autograd gives up everything else.
        released = self._caller.released if self._caller else ()
        measured = [results[k] for k in (self._caller.measured if self._caller else ())]
        results = [results[k] for k in range(self._num_outputs) if k not in released]
        args = [
            saved[node.name] if node.name in saved else self._made_up(node.meta["val"])
            for node in _inputs(self._backward)
        ]
        saved.clear()
        held = ledger.bytes_of([args, results, measured])
        held -= ledger.bytes_of([results, measured])
        measured.clear()
        tangents = tangents_of(self._backward.graph)
        results += [
            arg
            for node, arg in zip(_inputs(self._backward), args)
            if node in tangents and not is_freed_early(node)
        ]
        ledger.count(args)
        ledger.note()
        with ledger:
            gradients = backward[0](args)
        ledger.note(self._copied_by_autograd(inputs, gradients))
        return forward_moments, ledger.turn_page(), held

    def _copied_by_autograd(self, inputs: list[Any], gradients: Any) -> Formula:
        """A gradient becomes .grad as it is only if its layout is the input's.

        A copy replaces it, so only one is extra at a time, unless it is shared.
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
    return pytree.tree_leaves(module.graph.output_node().args)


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
