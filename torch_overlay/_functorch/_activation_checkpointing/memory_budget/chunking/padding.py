"""Undoes the padding that Inductor adds to the rows of a matmul.

On CUDA it pads odd sizes with zeros, and slices the result. Padding along a row, as of
a vocabulary, is row-wise and stays, since it makes the kernel faster. Extra rows would
hide a region, and a loop aligns its chunks by itself.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch

from ..graph.joint import descendants, tangents_of
from .axes import argument, padding_of, shape_of
from .hoisting import is_zero
from .row_ops import MATMULS


if TYPE_CHECKING:
    from torch import fx


aten = torch.ops.aten

# For each of a matmul's sizes m, k and n: the factors and their axes that have it.
_SIZES = ([(0, 0)], [(0, 1), (1, 0)], [(1, 1)])


def unpad_rows(graph: fx.Graph) -> None:
    matmuls = [n for n in graph.nodes if n.target in MATMULS]
    backward = descendants(tangents_of(graph))
    counts = {_unpadded_size(_factors(n)[0], 0) for n in matmuls if n not in backward}
    for node in matmuls:
        for places, result_axis in zip(_SIZES, (0, None, 1)):
            pads = [(_factors(node)[k], axis) for k, axis in places]
            extra = {_extra(*pad) for pad in pads}
            if len(extra) > 1 or 0 in extra or _unpadded_size(*pads[0]) not in counts:
                continue
            if result_axis is None or _remove_slice(node, result_axis, *extra):
                for k, axis in places:
                    _unpad(node, len(node.args) - 2 + k, axis)
                for changed in (node, *_slices_after(node)):
                    _update_value(changed)


def _factors(matmul: fx.Node) -> Any:
    return matmul.args[-2:]


def _extra(node: fx.Node, axis: int) -> int:
    """Return how many zeros node adds at the end of axis, if that is all it does."""
    if node.target is not aten.constant_pad_nd.default:
        return 0
    before, after = padding_of(node, axis)
    is_plain = before == 0 and isinstance(after, int) and after > 0
    return after if is_plain and is_zero(argument(node, "value")) else 0


def _unpadded_size(node: fx.Node, axis: int) -> Any:
    return shape_of(node)[axis] - _extra(node, axis)


def _slices_after(node: fx.Node) -> list[fx.Node]:
    """Return the chain of slices that is the only use of node."""
    users = list(node.users)
    if len(users) != 1 or users[0].target is not aten.slice.Tensor:
        return []
    return [*users, *_slices_after(users[0])]


def _remove_slice(matmul: fx.Node, axis: int, extra: int) -> bool:
    """Remove the slice that drops the padding. Return False if there is none."""
    if matmul.target is aten.addmm.default:
        bias = shape_of(matmul.all_input_nodes[0])
        if [1, 1, *bias][axis - 2] != 1:
            return False
    for node in _slices_after(matmul):
        if argument(node, "dim") % 2 == axis:
            kept = shape_of(node)[axis] == shape_of(matmul)[axis] - extra
            if not kept or argument(node, "start") not in (0, None):
                return False
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.graph.erase_node(node)
            return True
    return False


def _unpad(matmul: fx.Node, position: int, axis: int) -> None:
    """Another matmul may share the padded factor, so it is replaced and not changed."""
    old: Any = matmul.args[position]
    pad = [n for a in (1, 0) for n in ([0, 0] if a == axis else padding_of(old, a))]
    new = old.args[0]
    if any(pad):
        with matmul.graph.inserting_before(old):
            new = matmul.graph.node_copy(old)
        new.update_arg(1, pad)
        _update_value(new)
    matmul.update_arg(position, new)


def _update_value(node: Any) -> None:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
    with node.meta["val"].fake_mode:
        node.meta["val"] = node.target(*args, **kwargs)
    node.meta.pop("tensor_meta", None)
