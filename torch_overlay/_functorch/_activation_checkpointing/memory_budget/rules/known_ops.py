"""Says which ops are known to give the same results when they run a second time.

PyTorch tags those of its own ops that draw random numbers. Nobody checks that a custom
op is tagged, and flash-attn's is not, so any op from elsewhere may draw.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch.utils import _pytree as pytree

from ..graph.joint import wrapped_nodes


if TYPE_CHECKING:
    from torch import fx


CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)
# These update their running statistics, though their schemas do not say so.
UNDECLARED_MUTATIONS = tuple(
    getattr(torch.ops.aten, name).default
    for name in (
        *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
        *("batch_norm_update_stats", "batch_norm_gather_stats"),
        "batch_norm_gather_stats_with_counts",
    )
)

_TAGGED_NAMESPACES = ("aten", "prims", "rngprims", "inductor", "memory_budget")
# These draw from the default generator, but lack the tag.
_UNTAGGED_DRAWS = ("prims::normal", "prims::uniform")
# They only run their subgraphs, or a Triton kernel, whose seed is an argument.
_PLAIN_HIGHER_ORDER = (
    *("cond", "while_loop", "scan", "associative_scan", "map_impl", "invoke_subgraph"),
    *("invoke_quant", "invoke_quant_packed", "hints_wrapper", "flex_attention"),
    *("out_dtype", "triton_kernel_wrapper_functional"),
)
# Other libraries' collectives are known by taking a process group.
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d", "symm_mem")
_GROUP_ARGUMENTS = ("group_name", "process_group")


def is_random(node: fx.Node) -> bool:
    """Whether it is known to draw random numbers."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return any(map(is_seeded, node.args)) or any(
            map(is_random, wrapped_nodes(node))
        )
    # Attention is tagged as seeded even without dropout.
    return is_seeded(node.target) and arguments_of(node).get("dropout_p", 1) != 0


def is_unknown(node: fx.Node) -> bool:
    """Whether nothing says that it draws no random numbers."""
    op, values = node.target, pytree.tree_leaves(node.meta.get("val"))
    if node.op != "call_function" or op is operator.getitem or is_collective(op):
        return False
    if isinstance(op, torch._ops.OpOverload):
        return op.namespace not in _TAGGED_NAMESPACES and not op.is_view
    if isinstance(op, torch._ops.HigherOrderOperator):
        inner = [x for x in node.args if isinstance(x, torch._ops.OpOverload)]
        return (
            op.name() not in _PLAIN_HIGHER_ORDER
            or any(x.namespace not in _TAGGED_NAMESPACES for x in inner)
            or any(map(is_unknown, wrapped_nodes(node, recurse=False)))
        )
    # What is left is arithmetic on sizes, unless it makes a tensor.
    return any(isinstance(x, torch.Tensor) for x in values)


def may_draw(node: fx.Node) -> bool:
    return is_random(node) or is_unknown(node)


def is_collective(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverload) and _takes_a_group(op)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return an op's arguments by name, with its defaults."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return {}
    schema = node.target._schema.arguments
    defaults = {arg.name: arg.default_value for arg in schema}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def is_seeded(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverload) and (
        torch.Tag.nondeterministic_seeded in op.tags or op.name() in _UNTAGGED_DRAWS
    )


@functools.cache
def _takes_a_group(op: torch._ops.OpOverload) -> bool:
    return op.namespace.startswith(_COLLECTIVE_NAMESPACES) or any(
        arg.name in _GROUP_ARGUMENTS or "ProcessGroup" in str(arg.type)
        for arg in op._schema.arguments
    )
