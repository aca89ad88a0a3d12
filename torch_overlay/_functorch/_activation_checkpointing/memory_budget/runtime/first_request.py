"""The request for a graph's first compile, before any step has been measured."""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

import torch

from ..graph.sizes import tensors_in
from ..heads.ops import value_of
from ..plan.request import Lowest, MANY_CALLS, PlanRequest


if TYPE_CHECKING:
    from torch import fx

    from .recorder import StepRecorder
    from .snapshot import MemorySnapshot


# What a parameter may yet bring: two moments, and an accumulated gradient.
_STATE_PER_PARAMETER = 3
# A first block runs once, but what it saves is in the way of all the others. So it is
# planned as if for this many calls.
_FIRST_BLOCKS_WEIGHT = 4
# Figures are rounded down to this part of the budget, so that they are the same in the
# next run, which then finds its graphs in the cache.
_GRID = 64


class FirstRequest(NamedTuple):
    """What is known or guessed of a step when one of its graphs is first compiled."""

    # How many of the graph's calls will be alive together.
    calls: int
    # What is in memory now, and what will be beside the graphs once training is going.
    in_use: int
    fixed: int
    # The activations that one call takes from the one before it.
    passed: int = 0

    @classmethod
    def of(
        cls,
        module: fx.GraphModule,
        inputs: list[torch.Tensor],
        recorder: StepRecorder,
        offloaded: int,
    ) -> FirstRequest:
        """Guess the calls from the graph's share of the model's parameters.

        A block with 1/32 of them runs 32 times. But a graph cannot follow itself if it
        starts from the data, or if it turns its input into a loss.
        """
        parameters = [x for x in inputs if isinstance(x, torch.nn.Parameter)]
        size = sum(x.numel() * x.element_size() for x in parameters)
        if size > recorder.snapshot.model:
            # The model is newer than the snapshot.
            recorder.has_news = True
            recorder.update_snapshot()
        snapshot = recorder.snapshot
        calls = max(round(snapshot.model / size), 1) if size else MANY_CALLS
        given, results = (
            [x for x in tensors_in(value_of(nodes)) if x.requires_grad]
            for nodes in (
                module.graph.find_nodes(op="placeholder"),
                module.graph.output_node().all_input_nodes,
            )
        )
        shapes = {str(x.shape) for x in given if not isinstance(x, torch.nn.Parameter)}
        has_loss = any(not x.dim() for x in results)
        is_last = has_loss and shapes.isdisjoint(str(x.shape) for x in results)
        if is_last or (size and not shapes):
            calls = min(calls, 2 if is_last else _FIRST_BLOCKS_WEIGHT)
        # A model may call one block many times, so what that saves must count.
        calls = max(calls, 1 if is_last else 2)
        held = max(recorder.held_since_snapshot() - offloaded, 0)
        made = [x for x in inputs if x.grad_fn is not None and type(x) is torch.Tensor]
        passed = sum(x.numel() * x.element_size() for x in made if not x.is_nested)
        return cls(calls, snapshot.total + held, fixed_bytes(snapshot) + held, passed)

    def goal_at(self, budget: int) -> Lowest:
        """Leave half of the room to the graphs and eager code that are yet to come.

        A whole model needs that too. Its first plan is not checked, and takes up to
        twice its simulated peak if the backend does not overwrite the logits.
        """
        # If their inputs alone are far over the budget, few calls can be on the device.
        calls = 2 if self.calls * self.passed > 2 * budget else self.calls
        return Lowest(_rounded((budget - self.fixed) // 2, budget), calls)

    def at(self, budget: int, setting: str) -> PlanRequest:
        room = _rounded(budget - self.in_use, budget)
        return PlanRequest(self.goal_at(budget), setting, room=room)


def fixed_bytes(snapshot: MemorySnapshot) -> int:
    """Return what will be in memory beside the graphs, once training is going."""
    state = _STATE_PER_PARAMETER * snapshot.trainable - snapshot.optimizer_state
    return snapshot.total + state


def _rounded(size: int, budget: int) -> int:
    step = max(budget // _GRID, 1)
    return max(size, 0) // step * step
