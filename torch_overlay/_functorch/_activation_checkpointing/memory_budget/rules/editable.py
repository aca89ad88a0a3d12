"""Finds the tensors that a script may edit between the forward and the backward pass.

With no budget, a script can overwrite any input, output, frozen weight or buffer that
the backward pass does not read, and its gradients stay right. So no plan may read one
of those either. Parameters that are trained are taken to stay as they are, as under a
checkpoint, since copying them would defeat a memory budget.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import FakeTensor, get_plain_tensors
from torch.utils._ordered_set import OrderedSet

from ..graph.joint import base_of, is_checkpointed, outputs_of, with_views
from .known_ops import CASTS


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx

    from ..graph.joint import JointGraph


aten = torch.ops.aten

# The places of a layer's weight and bias among its arguments.
_WEIGHTS: dict[object, tuple[int, ...]] = {
    aten.mm.default: (1,),
    aten.addmm.default: (0, 2),
    aten.convolution.default: (1, 2),
    aten.embedding.default: (0,),
}


class EditableTensors:
    """The inputs and outputs that the script may edit between the passes.

    They are known by name and by place, which a chunked copy of the graph keeps.
    """

    def __init__(self, joint: JointGraph) -> None:
        info = joint.node_info
        read = OrderedSet(map(base_of, joint.backward(joint.default_plan).reads))
        inputs = [node for node in info.inputs if _storage(node) is not None]
        trained, frozen, leaves = _parameters(inputs)
        self._inputs = set()
        for node in inputs:
            if _storage(node) in trained:
                continue
            if _storage(node) in leaves and _is_weight(node, joint):
                continue
            if _storage(node) in frozen:
                is_read = node in read or _is_read_through_a_cast(node, read)
            elif node in info.static_lifetime_input_nodes:
                # Scripts are written for eager autograd, which may read less.
                is_read = node in read and _is_read_by_eager(node, joint)
            else:
                is_read = node in read
            if not is_read:
                self._inputs.add(node.name)
        self._outputs = [
            k
            for k, node in enumerate(outputs_of(joint.graph))
            if isinstance(node, torch.fx.Node)
            and info.is_required_fw(node)
            and _storage(node) is not None
            and base_of(node).op != "placeholder"
            and base_of(node) not in read
        ]

    def inputs(self, graph: fx.Graph) -> OrderedSet[fx.Node]:
        placeholders = graph.find_nodes(op="placeholder")
        return OrderedSet(node for node in placeholders if node.name in self._inputs)

    def outputs(self, graph: fx.Graph) -> OrderedSet[fx.Node]:
        """Return the nodes that make their memory."""
        outputs = outputs_of(graph)
        return OrderedSet(base_of(outputs[k]) for k in self._outputs)


def _storage(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    if isinstance(value, FakeTensor) and value.layout == torch.strided:
        return int(value.untyped_storage()._cdata)
    return None


def _parameters(inputs: list[fx.Node]) -> tuple[set[int], set[int], set[int]]:
    """Return the storages of trained and frozen parameters, and of other leaves.

    A node's value is detached, so only its storage tells what it is.
    """
    trained, frozen, leaves = set[int](), set[int](), set[int]()
    for node in inputs[:1]:
        converter = node.meta["val"].fake_mode.fake_tensor_converter
        for tensor in list(converter.tensor_memo.values()):
            if isinstance(tensor, torch.nn.Parameter):
                kind = trained if tensor.requires_grad else frozen
            elif tensor.requires_grad and tensor.is_leaf:
                kind = leaves
            else:
                continue
            kind.update(
                part.untyped_storage()._cdata
                for part in get_plain_tensors(tensor, out=[])
                if isinstance(part, torch.Tensor) and part.layout == torch.strided
            )
    return trained, frozen, leaves


def _is_weight(node: fx.Node, joint: JointGraph) -> bool:
    """Whether a plain tensor is used as a weight, as in a model that is a function."""
    return any(
        _is_weight(user, joint)
        if user.target in CASTS
        else any(user.args[k] is view for k in _WEIGHTS.get(user.target, ()))
        for view in with_views([node])
        for user in filter(joint.node_info.is_required_fw, view.users)
    )


def _users(node: fx.Node) -> Iterable[fx.Node]:
    return (user for view in with_views([node]) for user in view.users)


def _is_read_through_a_cast(weight: fx.Node, read: OrderedSet[fx.Node]) -> bool:
    """Whether the default plan saves a cast of weight, as it does under autocast.

    Holding those would add half of a frozen model's size to every plan. A script that
    edited such a weight would be wrong without autocast.
    """
    return any(user.target in CASTS and user in read for user in _users(weight))


def _is_read_by_eager(node: fx.Node, joint: JointGraph) -> bool:
    is_forward = joint.node_info.is_required_fw
    return any(not is_forward(user) or is_checkpointed(user) for user in _users(node))
