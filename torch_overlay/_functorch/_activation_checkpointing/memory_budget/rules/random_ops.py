"""Makes a recomputed random op draw what it drew in the forward pass.

Where it can, the op is replayed from the generator's saved state, as in a
checkpoint region. Otherwise, or if that is smaller, its results are saved.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import torch
from torch._library.fake_class_registry import FakeScriptObject
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from ..joint_graph import is_checkpointed, results_of, tangents_of, wrapped_nodes


if TYPE_CHECKING:
    from torch import fx

    from ..joint_graph import JointGraph


# The devices whose generator run_with_rng_state can restore.
_REPLAY_DEVICES = ("cpu", "cuda", "hpu", "xpu")
# An accelerator's generator state is a 64-bit seed and a 64-bit offset.
_PHILOX_STATE_BYTES = 16


class RandomOps:
    """Sorts the forward pass's random ops by how their draw can be kept."""

    def __init__(self, joint: JointGraph) -> None:
        # Ops that may run again, with the bytes of generator state that costs.
        self.replayable: dict[fx.Node, int] = {}
        self.unrepeatable: list[fx.Node] = []
        # Inductor reorders replayed ops and picks new layouts for their inputs, and
        # either changes the draw. Its own random ops need only their seeds.
        can_replay = joint.backend == "eager" and _has_room_for_states(joint.graph)
        for node in joint.node_info.required_fw_nodes:
            if not is_random(node):
                continue
            state = _state_bytes(node)
            if state and (
                is_checkpointed(node) or (can_replay and state < joint.size_of(node))
            ):
                self.replayable[node] = state
            else:
                self.unrepeatable.append(node)


def keep_random_draws(
    joint: JointGraph, saved_values: list[fx.Node], saved_sym_nodes: list[fx.Node]
) -> bool:
    """Extend saved_values, and tag the ops to replay. Return whether there are any."""
    ops = joint.analysis(RandomOps)
    if not ops.replayable and not ops.unrepeatable:
        return False
    results = [result for node in ops.unrepeatable for result in results_of(node)]
    saved = dict.fromkeys(saved_values + saved_sym_nodes)
    reads, runs = joint.backward([*saved, *results])
    saved_values += [node for node in reads if node not in saved]
    replayed = [node for node in runs if node in ops.replayable]
    for node in replayed:
        if not is_checkpointed(node):
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
            # On CUDA a checkpoint's ops get generators of their own. That would change
            # this op's draws, and those of every op after it.
            node.meta["keeps_default_generator"] = True
    return bool(replayed)


def _is_seeded(target: object) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_random(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        wraps_op = any(
            isinstance(a, torch._ops.OpOverload) and _is_seeded(a) for a in node.args
        )
        return wraps_op or any(map(is_random, wrapped_nodes(node)))
    # Attention is tagged as seeded even without dropout.
    return _is_seeded(node.target) and _arguments(node).get("dropout_p", 1) != 0


def _arguments(node: fx.Node) -> dict[str, Any]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return {}
    schema = node.target._schema.arguments
    defaults = {arg.name: arg.default_value for arg in schema}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def _state_bytes(node: fx.Node) -> int:
    """Return the size of the state that replays node, or 0 if none does."""
    # Inductor's seeds and custom ops need not draw from the default generator.
    if getattr(node.target, "namespace", None) != "aten":
        return 0
    arguments = _arguments(node)
    if any(arguments.get(name) is not None for name in ("generator", "dropout_state")):
        return 0
    first_result = pytree.tree_leaves(node.meta.get("val"))[:1]
    values = [*first_result, *(arg.meta.get("val") for arg in node.all_input_nodes)]
    devices = [v.device.type for v in values if isinstance(v, torch.Tensor)]
    if not devices or devices[0] not in _REPLAY_DEVICES:
        return 0
    if any(device != devices[0] for device in devices):
        return 0
    return _cpu_state_bytes() if devices[0] == "cpu" else _PHILOX_STATE_BYTES


@functools.cache
def _cpu_state_bytes() -> int:
    with _disable_current_modes():
        return torch.get_rng_state().nbytes


def _has_room_for_states(graph: fx.Graph) -> bool:
    """States are passed just before the tangents, where script objects also go."""
    return bool(tangents_of(graph)) and not any(
        isinstance(node.meta.get("val"), FakeScriptObject) for node in graph.nodes
    )
