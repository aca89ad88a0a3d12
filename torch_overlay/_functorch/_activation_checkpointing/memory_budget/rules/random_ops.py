"""Makes a recomputed op draw the random numbers that it drew in the forward pass.

Where it can, the op is replayed from the generators' saved state, as in a checkpoint
region. Otherwise, or if that is smaller, its results are saved.
"""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING

from ..graph.joint import is_checkpointed, results_of
from . import replay
from .known_ops import arguments_of, is_random, is_unknown


if TYPE_CHECKING:
    from torch import fx

    from ..graph.joint import JointGraph


# Set for code that the script did not compile. Its draws are to be those of eager code
# and not of Inductor's layouts, and a replay keeps eager's.
must_draw_as_eager = contextvars.ContextVar("must_draw_as_eager", default=False)


class RandomOps:
    """Sorts the forward pass's ops that may draw by how their draw can be kept."""

    def __init__(self, joint: JointGraph) -> None:
        # Ops that may run again, with the bytes of generator state that costs.
        self.replayable: dict[fx.Node, int] = {}
        self.unrepeatable: list[fx.Node] = []
        for node in joint.node_info.required_fw_nodes:
            if is_random(node):
                state = replay.state_bytes(node) * _uses_default_generator(node)
                # Inductor picks new layouts for the operands of PyTorch's own ops,
                # which changes the draw. Its own random ops need only their seeds.
                may_wrap = joint.backend == "eager" or must_draw_as_eager.get()
            # A checkpoint runs an unknown op again, with or without a budget.
            elif is_unknown(node) and not is_checkpointed(node):
                state, may_wrap = replay.state_bytes(node), True
            else:
                continue
            if state and (
                is_checkpointed(node) or (may_wrap and state < joint.size_of(node))
            ):
                self.replayable[node] = state
            else:
                self.unrepeatable.append(node)


def keep_random_draws(
    joint: JointGraph, saved_values: list[fx.Node], saved_sym_nodes: list[fx.Node]
) -> None:
    """Wrap the ops to replay, and extend saved_values.

    Those in a checkpoint region are left to the partitioner, which replays them itself.
    """
    ops = joint.analysis(RandomOps)
    if not ops.replayable and not ops.unrepeatable:
        return
    results = [result for node in ops.unrepeatable for result in results_of(node)]
    saved = dict.fromkeys(saved_values + saved_sym_nodes)
    reads, runs = joint.backward([*saved, *results])
    saved_values += [node for node in reads if node not in saved]
    replayed = [n for n in runs if n in ops.replayable and not is_checkpointed(n)]
    saved_values += [replay.wrap(node, k) for k, node in enumerate(replayed)]


def _uses_default_generator(node: fx.Node) -> bool:
    """Inductor's seeds, and custom ops that say that they draw, need not."""
    arguments = arguments_of(node)
    return getattr(node.target, "namespace", None) == "aten" and all(
        arguments.get(name) is None for name in ("generator", "dropout_state")
    )
