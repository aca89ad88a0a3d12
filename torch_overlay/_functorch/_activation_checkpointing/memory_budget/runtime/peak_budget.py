"""activation_peak_memory_budget while the script runs.

Nothing is measured. Each call gets a plan whose checked peak fits at the call's sizes,
and whatever that figure does not cover gets a warning.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any, TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch

from ..context import keeps_graph, saved_tensors_hooks
from ..graph.joint import OutputUse
from ..graph.sizes import format_bytes, tensors_in
from ..plan.request import Fastest, Lowest
from .allocation import Allocation, Demand, Phase
from .graph import SIZES_REMEMBERED
from .tracker import CallObserver


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..plan.request import PlanRequest
    from .graph import CompiledGraph, CompiledPlan, Values
    from .tracker import GraphCall


# The simulation has not been seen further than this below a backend's own figure.
_WORST_ERROR = 1.5

# The pieces that DDP has cut from the graph of one ShapeEnv, until they first run.
_pieces: WeakKeyDictionary[Any, list[PeakBudget]] = WeakKeyDictionary()
# The settings of which it has been said that several calls exceed them together.
_crowded: set[str] = set()


class PeakBudget(CallObserver):
    """Keeps one graph to its budget."""

    def __init__(self, graph: CompiledGraph, request: PlanRequest) -> None:
        self._graph, self._request, self.first_request = graph, request, request
        self._setting, self._goal = request.setting, Fastest(*request.goal)
        graph.observers.insert(0, self)
        graph.choose_plan = lambda graph: self._plan_at(graph.values)
        self._plan_at = functools.lru_cache(SIZES_REMEMBERED)(self._choose)
        self._has_tried_stock = False
        # The bytes that the latest call leaves unused.
        self._room = 0

        context: Any = torch._guards.TracingContext.get()
        self._siblings: list[PeakBudget] = []
        if context.ddp_optimizer_ctx is not None and not self._goal.is_share:
            # Its part of the budget is known only when all pieces have a table.
            self.first_request = request._replace(goal=Lowest(0, 2))
            self._siblings = _pieces.setdefault(context.fake_mode.shape_env, [])
            self._siblings.append(self)

    def _choose(self, values: Values) -> CompiledPlan:
        graph = self._graph
        if self._siblings:
            _share_among(self._siblings, int(self._goal.peak))
        if (
            graph.base.request is self.first_request
            and self._request.goal != self._goal
        ):
            graph.replan(self._request._replace(sizes=graph.named(values)))
        goal, table = Fastest(*self._request.goal), graph.table
        plans = [p for p in graph.base_plans if p.record and p.record.check]
        if table and not goal.is_share and not self._has_tried_stock:
            # A batch that is much smaller than the first may need no plan at all.
            stock = table.cost(table.stock, graph.sizes(values))
            is_small = _WORST_ERROR * stock.peak <= min(goal.peak, goal.saved_bytes)
            if is_small and all(p.plan and p.plan.is_binding for p in plans):
                self._has_tried_stock = True
                request = self._request._replace(sizes=graph.named(values))
                if (compiled := graph.compile(request)) and compiled.plan:
                    graph.faster_plans[compiled.plan] = compiled
        compiled = graph.safe_plan([*graph.faster_plans.values(), *plans])
        peak = compiled.cost(values, OutputUse()).peak
        if not goal.is_share and peak > goal.peak:
            self._warn(
                "overrun",
                f"{self._setting} allows {format_bytes(int(goal.peak))}, but with its "
                f"varying sizes at {list(values)}, {graph.name} needs "
                f"{format_bytes(peak)} ({peak} bytes) under the lowest plan found. Use "
                f"smaller batches, or raise the budget. This is said only once.",
            )
        return compiled

    def run_forward(
        self, call: GraphCall, forward: Callable[..., Any], *args: Any
    ) -> Any:
        record, goal = call.compiled.record, Fastest(*self._request.goal)
        cost = call.compiled.cost(call.values, OutputUse())
        self._room = int(record.limit if record and goal.is_share else goal.peak)
        self._room -= cost.peak
        if self._room < 0 or call.compiled.table is None:
            return forward(*args)
        if not goal.is_share:
            self._check_others(cost.peak)
        if torch._dynamo.compiled_autograd.compiled_autograd_enabled:
            self._may_exceed(
                "compiled autograd builds a backward graph of its own",
                "Turn it off for this graph",
            )
        if (hooks := saved_tensors_hooks()) is None:
            return forward(*args)
        if isinstance(hooks[0], torch.fx.GraphModule):
            self._hooks_take(cost.saved_bytes)
            return forward(*args)
        counting = self._counting(hooks[0], hooks[1], args)
        with torch.autograd.graph.saved_tensors_hooks(*counting):
            return forward(*args)

    def before_backward(self, call: GraphCall, gradients: Any) -> None:
        saved = call.compiled.cost(call.values, OutputUse()).saved_bytes
        if keeps_graph() and 0 <= self._room < saved:
            self._may_exceed(
                f"retain_graph=True holds the {format_bytes(saved)} that it saved "
                f"throughout the backward pass",
                "Do without it, or lower the budget by as much",
            )

    def on_optional_gradient(self, size: int) -> None:
        if 0 <= self._room < size:
            self._may_exceed(
                f"an output that was planned to be unused has a gradient, of "
                f"{format_bytes(size)}",
                "Lower the budget by as much",
            )

    def _check_others(self, peak: int) -> None:
        if self._setting in _crowded:
            return
        others = sum(
            call.held_bytes
            for call in [*self._graph.tracker.alive]
            if call.compiled.request and call.compiled.request.setting == self._setting
        )
        if others + peak > self._goal.peak:
            _crowded.add(self._setting)
            warnings.warn(
                f"{self._setting} is for each graph alone, and {self._graph.name} runs "
                f"while earlier calls hold {format_bytes(others)}, so together they "
                f"exceed it. For one budget over all graphs, use "
                f"torch.compiler.set_memory_budget or TORCH_MEMORY_BUDGET.",
                stacklevel=2,
            )

    def _counting(
        self,
        pack: Callable[..., Any],
        unpack: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Wrap the user's hooks to see what they allocate that the plan does not."""
        inputs, extra = {_memory(x) for x in tensors_in(args)}, 0

        def take(size: int) -> None:
            nonlocal extra
            extra += size
            self._hooks_take(extra)

        def counting_pack(x: torch.Tensor) -> tuple[int, Any]:
            packed = pack(x)
            copies = [
                y
                for y in tensors_in(packed)
                if y.device == x.device and _memory(y) != _memory(x)
            ]
            take(sum(y.numel() * y.element_size() for y in copies))
            return _memory(x), packed

        def counting_unpack(pair: tuple[int, Any]) -> Any:
            x = unpack(pair[1])
            if pair[0] in inputs and _memory(x) != pair[0]:
                take(x.numel() * x.element_size())
            return x

        return counting_pack, counting_unpack

    def _hooks_take(self, size: int) -> None:
        if size > self._room:
            self._may_exceed(
                "saved-tensor hooks make copies of what it saves",
                "Do without them, or lower the budget by the size of the copies",
            )

    def _may_exceed(self, why: str, remedy: str) -> None:
        message = f"{self._setting} may be exceeded by {self._graph.name}"
        self._warn(remedy, f"{message}: {why}. {remedy}.")

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._graph.warned:
            self._graph.warned.add(cause)
            warnings.warn(message, stacklevel=2)


def _share_among(pieces: list[PeakBudget], limit: int) -> None:
    """Give each of DDP's pieces its part of limit, as if they were a measured step.

    They run in order. A piece's outputs stay until its backward pass, and the
    gradients of its parameters from then on.
    """
    planned = [each for each in pieces if each._graph.base_plans and each._graph.table]
    graphs = [each._graph for each in planned]
    pieces.clear()
    outputs = [g.base.kept_outputs(g.traced_values, OutputUse()) for g in graphs]
    phases, demands, gradients = {}, {}, 0
    for k, graph in reversed(list(enumerate(graphs))):
        table: Any = graph.table
        sizes, alive = (
            graph.sizes(graph.traced_values),
            tuple((g, 0) for g in graphs[:k]),
        )
        phases[Phase(alive, (graph, 0))] = sum(outputs[:k])
        phases[Phase(alive, (graph, 0), True)] = sum(outputs[:k]) + gradients
        # All but the gradient of its input, which the piece before it counts.
        made = sizes.value(
            table.unchunked.bytes_of(table.unchunked.structure.gradients)
        )
        gradients += max(made - sum(outputs[:k][-1:]), 0)
        base = graph.base.simulated(graph.traced_values, OutputUse())
        demands[graph] = Demand(base, table.costs(sizes, OutputUse()), [1])
    allocation = Allocation(phases, demands)
    allocation.fill(limit, graphs)
    for piece, graph in zip(planned, graphs):
        others = max(
            usage - allocation.shares[graph][k]
            for k, (phase, usage) in enumerate(zip(phases, allocation.usage))
            if phase.running == (graph, 0)
        )
        assignment = allocation.assignments[graph]
        saved = (assignment.cost if assignment else demands[graph].base).saved_bytes
        goal = Fastest(max(limit - others, 0), saved)
        piece._request = piece._request._replace(goal=goal)


def _memory(x: torch.Tensor) -> int:
    """Identify a tensor's memory, whichever view of it this is."""
    return int(x.untyped_storage()._cdata) if torch._C._has_storage(x) else id(x)
