"""Says what an op writes, and whether it is known to repeat its results bit for bit."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from ..rules.known_ops import is_collective, is_seeded, UNDECLARED_MUTATIONS


# Their kernels depend on state that is no argument: the grad mode, or cuDNN's own.
_STATEFUL = ("rnn", "lstm", "gru", "_fused_moving_avg", "_lazy_clone", "record_stream")
# These change which memory a tensor has.
_REALLOCATING = ("resize_", "resize_as_", "set_", "_resize_output_")
# These return views, though their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# Threads race to write their results.
_RACING = ("put", "index_put", "_index_put_impl", "_unsafe_index_put")
_RACING_ON_ACCELERATORS = (
    *("index_add", "index_copy", "index_reduce", "scatter", "scatter_add", "cumsum"),
    *("scatter_reduce", "bincount", "histc", "max_unpool2d", "max_unpool3d"),
)
_MATMULS = ("mm", "mv", "dot", "linear", "matmul")


class Traits(NamedTuple):
    """What holds for every call of an op."""

    # It reads and writes no element.
    is_view: bool = False
    may_repeat: bool = False
    races_on_accelerators: bool = False
    # The positions and names of the arguments that it writes.
    written: tuple[tuple[int, str], ...] = ()
    # It returns something other than its arguments.
    allocates: bool = False
    is_seeded: bool = False
    # Matmuls, convolutions and attention, whose kernels global flags choose.
    is_heavy: bool = False
    # Integers that it makes of floats choose nothing that runs later.
    may_make_integers: bool = False


@functools.cache
def traits_of(op: Any) -> Traits:
    if not isinstance(op, torch._ops.OpOverload):
        return Traits()
    schema = op._schema
    name = schema.name.partition("::")[2]
    is_aten, family = op.namespace == "aten", name.rstrip("_")
    written = tuple(
        (k, arg.name)
        for k, arg in enumerate(schema.arguments)
        if (arg.alias_info is not None and arg.alias_info.is_write)
        or (op in UNDECLARED_MUTATIONS and arg.name.startswith("running_"))
        or (name == "record_stream" and k == 0)
    )
    reallocates = name in _REALLOCATING or any(arg.is_out for arg in schema.arguments)
    is_view = (
        op.is_view or torch.Tag.inplace_view in op.tags or name in _UNDECLARED_VIEWS
    )
    is_stateful = any(part in name for part in _STATEFUL)
    return Traits(
        is_view=is_aten and is_view and not (reallocates or is_stateful),
        may_repeat=is_aten
        and not (reallocates or is_stateful or is_collective(op))
        and family not in _RACING
        and torch.Tag.nondeterministic_bitwise not in op.tags,
        races_on_accelerators=family in _RACING_ON_ACCELERATORS,
        written=written,
        allocates=any(result.alias_info is None for result in schema.returns),
        is_seeded=is_seeded(op),
        is_heavy=family.endswith(_MATMULS) or "conv" in name or "attention" in name,
        may_make_integers="pool" in name or "attention" in name or "norm" in name,
    )


def written_by(traits: Traits, args: Any, kwargs: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    for k, name in traits.written:
        x = args[k] if k < len(args) else kwargs.get(name)
        found += x if isinstance(x, (list, tuple)) else [x]
    return [x for x in found if isinstance(x, torch.Tensor)]


def races(op: Any, traits: Traits, args: Any) -> bool:
    """Whether on an accelerator the order of this call's additions may vary."""
    if op is torch.ops.aten.convolution.default:
        is_transposed = args[6]
        return is_transposed and not torch.backends.cudnn.deterministic
    if not traits.races_on_accelerators:
        return False
    return not torch.are_deterministic_algorithms_enabled()


def generator_of(
    op: Any, args: Any, kwargs: Any, where: torch.device
) -> torch.Generator | None:
    """Return what a call of a seeded op draws from, unless it draws nothing."""
    given = {a.name: a.default_value for a in op._schema.arguments}
    given |= dict(zip(given, args)) | kwargs
    if given.get("dropout_p", 1) == 0:
        return None
    if (generator := given.get("generator")) is not None:
        return generator  # type: ignore[no-any-return]
    if where.type == "cpu":
        return torch.default_generator
    generators = torch.get_device_module(where).default_generators
    return generators[where.index]  # type: ignore[no-any-return]
