"""Wraps an op so that it draws the same random numbers each time that it runs.

    state = new_rng_state(...)
    results = with_rng_state(state, tensors, sizes, call)

The state starts empty. The first call records the generators' states in it, and later
calls run from those and then put the generators back, as a checkpoint does. So the
wrapper is a pure function to the partitioner, which has only to save the state.

Unlike run_and_save_rng_state it keeps its operands' strides under Inductor, covers the
CPU's generator and that of the op's own device, and leaves the sequence of draws as it
is with no budget.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ..graph import op_text
from ..graph.op_text import Value


if TYPE_CHECKING:
    from collections.abc import Sequence


# An accelerator's generator state is a 64-bit seed and a 64-bit offset.
_DEVICE_STATE_BYTES = {"cpu": 0, "cuda": 16, "xpu": 16}
# Inductor gives a custom op's operands the strides of these.
_TRACED_OPERANDS = "eager_input_vals"

_VMAP_MODE = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))

_library = torch.library.Library("memory_budget", "FRAGMENT")
# The number keeps one state from being taken for another.
_library.define(
    "new_rng_state(int size, int number) -> Tensor", tags=torch.Tag.cudagraph_unsafe
)
_library.define(
    "with_rng_state(Tensor state, Tensor[] tensors, SymInt[] sizes, str call)"
    " -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe),
)
new_rng_state = torch.ops.memory_budget.new_rng_state.default
with_rng_state = torch.ops.memory_budget.with_rng_state.default


class WrappedCall(NamedTuple):
    """In the arguments, a Value numbers the wrapper's tensors and then its sizes."""

    op: str
    args: list[Any]
    kwargs: list[tuple[str, Any]]
    device: torch.device

    def bind(self, values: Sequence[Any]) -> tuple[Any, list[Any], dict[str, Any]]:
        kwargs = {name: _resolve(x, values) for name, x in self.kwargs}
        return op_text.op_named(self.op), _resolve(self.args, values), kwargs


def _resolve(x: Any, values: Sequence[Any]) -> Any:
    """As a closure this would be a reference cycle, and keep the tensors alive."""
    if isinstance(x, Value):
        return values[x.number]
    return [_resolve(part, values) for part in x] if isinstance(x, list) else x


@functools.cache
def parse(text: str) -> WrappedCall:
    call: WrappedCall = op_text.loads(text, WrappedCall)
    return call


def state_bytes(node: fx.Node) -> int:
    """Return the size of the state that replays node, or 0 if it cannot be wrapped."""
    if (wrapped := _describe(node)) is None:
        return 0
    return _cpu_state_bytes() + _DEVICE_STATE_BYTES[parse(wrapped[2]).device.type]


def wrap(node: fx.Node, number: int) -> fx.Node:
    """Change node in place, so that it has the same users. Return its state's node."""
    graph, value, size = node.graph, node.meta["val"], state_bytes(node)
    with graph.inserting_before(node), _first_tensor(value).fake_mode:
        state = graph.call_function(new_rng_state, (size, number))
        state.meta["val"] = _new_state(size, number)
        args = (state, *(_describe(node) or ()))
        wrapper = node
        if isinstance(value, torch.Tensor):
            wrapper = graph.call_function(with_rng_state)
            wrapper.meta = {k: v for k, v in node.meta.items() if k != "tensor_meta"}
            node.target, node.args, node.kwargs = operator.getitem, (wrapper, 0), {}
            node.meta.pop(_TRACED_OPERANDS, None)
        wrapper.target, wrapper.args, wrapper.kwargs = with_rng_state, args, {}
        wrapper.meta["val"] = _results(value, fills_gaps=True)
    wrapper.meta[_TRACED_OPERANDS] = fx.map_arg(args, lambda n: n.meta["val"]), {}
    return state


def _describe(node: fx.Node) -> tuple[list[fx.Node], list[fx.Node], str] | None:
    """Return the wrapper's arguments, bar the state."""
    op, value = node.target, node.meta.get("val")
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    tensors, sizes = (
        [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), kind)]
        for kind in (torch.Tensor, torch.SymInt)
    )
    parts = [] if isinstance(value, torch.Tensor) else list(node.users)
    values = [*_results(value), *(n.meta["val"] for n in tensors)]
    devices = {x.device for x in values if isinstance(x, torch.Tensor)}
    device = next(iter(devices - {torch.device("cpu")}), torch.device("cpu"))
    if (
        len(tensors) + len(sizes) < len(node.all_input_nodes)
        or not any(isinstance(x, torch.Tensor) for x in _results(value))
        or not all(
            isinstance(n.meta.get("val"), torch.Tensor) for n in parts if n.users
        )
        or node.meta.get("unbacked_bindings")
        or not devices <= {device, torch.device("cpu")}
        or device.type not in _DEVICE_STATE_BYTES
    ):
        return None
    places = {n: Value(k) for k, n in enumerate(tensors + sizes)}
    args, kwargs = fx.map_arg((node.args, node.kwargs), places.__getitem__)
    with contextlib.suppress(TypeError):
        call = WrappedCall(str(op), list(args), [*kwargs.items()], device)
        return tensors, sizes, op_text.dumps(call)
    return None


def _first_tensor(value: Any) -> Any:
    return next(x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor))


def _results(value: Any, fills_gaps: bool = False) -> list[Any]:
    """The wrapper returns only tensors, so an empty one stands for any other result."""
    results = list(value) if isinstance(value, (tuple, list)) else [value]
    if not fills_gaps:
        return results
    return [
        x if isinstance(x, torch.Tensor) else torch.empty(0, device="cpu")
        for x in results
    ]


@functools.cache
def _cpu_state_bytes() -> int:
    with _disable_current_modes():
        return torch.get_rng_state().nbytes


def _new_state(size: int, number: int) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device="cpu")


def _call(
    state: torch.Tensor, tensors: list[torch.Tensor], sizes: list[int], text: str
) -> list[torch.Tensor]:
    op, args, kwargs = parse(text).bind([*tensors, *sizes])
    return _results(op(*args, **kwargs), fills_gaps=True)


def _run(
    state: torch.Tensor, tensors: list[torch.Tensor], sizes: list[int], text: str
) -> list[torch.Tensor]:
    device = parse(text).device
    now = _get_states(device)
    # The CPU generator's state is never all zeros.
    if not state.any():
        state.copy_(now)
        return _call(state, tensors, sizes, text)
    _set_states(device, state)
    try:
        # Batched gradients forbid random ops, but this draw has been made already.
        with torch._C._ExcludeDispatchKeyGuard(_VMAP_MODE):
            return _call(state, tensors, sizes, text)
    finally:
        _set_states(device, now)


def _get_states(device: torch.device) -> torch.Tensor:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return torch.cat(states)


def _set_states(device: torch.device, states: torch.Tensor) -> None:
    size = _cpu_state_bytes()
    torch.set_rng_state(states[:size].clone())
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[size:].clone(), device)


_library.impl("new_rng_state", _new_state, "CompositeExplicitAutograd")
_library.impl("with_rng_state", _run, "CompositeExplicitAutograd")
torch.library.register_fake(new_rng_state, _new_state, lib=_library)
torch.library.register_fake(with_rng_state, _call, lib=_library)
