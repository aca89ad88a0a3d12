"""The request for a graph's first compile, before any step has been measured."""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

import torch

from ..plan.request import Lowest, PlanRequest
from .graph import MANY_CALLS


if TYPE_CHECKING:
    from .recorder import StepRecorder


# What a parameter may yet bring: two moments, and an accumulated gradient.
_STATE_PER_PARAMETER = 3
# Figures are rounded down to this part of the budget, so that they are the same in the
# next run, which then finds its graphs in the cache.
_GRID = 16


class FirstRequest(NamedTuple):
    """What is known or guessed of a step when one of its graphs is first compiled."""

    # How many of the graph's calls will be alive together.
    calls: int
    # What is in memory now, and what will be beside the graphs once training is going.
    in_use: int
    fixed: int

    @classmethod
    def of(cls, inputs: list[torch.Tensor], recorder: StepRecorder) -> FirstRequest:
        """Guess the calls from the graph's share of the model's parameters.

        A block with 1/32 of them runs 32 times. But a graph that needs gradients only
        for its parameters starts from the data, and cannot follow itself.
        """
        parameters = [x for x in inputs if isinstance(x, torch.nn.Parameter)]
        size = sum(x.numel() * x.element_size() for x in parameters)
        if size > recorder.snapshot.model:
            # The model is newer than the snapshot.
            recorder.has_news = True
            recorder.update_snapshot()
        snapshot = recorder.snapshot
        calls = max(round(snapshot.model / size), 1) if size else MANY_CALLS
        trained = [sum(x.requires_grad for x in each) for each in (inputs, parameters)]
        if size and trained[0] == trained[1]:
            calls = min(calls, 2)
        state = _STATE_PER_PARAMETER * snapshot.trainable - snapshot.optimizer_state
        in_use = snapshot.total + recorder.held_since_snapshot()
        return cls(calls, in_use, in_use + state)

    def goal_at(self, budget: int) -> Lowest:
        """Leave half of the room to the graphs and eager code that are yet to come."""
        return Lowest(_rounded((budget - self.fixed) // 2, budget), self.calls)

    def at(self, budget: int, setting: str) -> PlanRequest:
        room = _rounded(budget - self.in_use, budget)
        return PlanRequest(self.goal_at(budget), setting, room=room)


def _rounded(size: int, budget: int) -> int:
    step = max(budget // _GRID, 1)
    return max(size, 0) // step * step
