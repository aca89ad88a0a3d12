"""One of Dynamo's graphs under a budget: its compiled plans, and which one is safe.

A graph always has a base plan, which its first request gave. That plan serves a call
for as long as it meets the request at the call's sizes. When a batch outgrows it, the
graph is compiled for sizes beyond that batch, and in the end with its lowest plan.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, NamedTuple, Protocol, TYPE_CHECKING

import torch

from ..context import is_compiling
from ..graph.joint import OutputUse
from ..graph.sizes import Sizes
from ..plan.plan import PlanCost
from ..plan.request import Compilation, Fastest, Given, Lowest, MANY_CALLS
from ..strict import may_fail
from .recompile import compiling, copy_of, guards_hold, Recompiler, uses_cuda_graphs


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from torch._guards import CompileId

    from ..plan.plan import Plan
    from ..plan.request import PlanRecord, PlanRequest
    from ..plan.table import PlanTable
    from .recompile import Backend


# The values of a graph's sizes that vary, in the order of its symbols.
Values = tuple[int, ...]

# Working out a peak takes about a millisecond, and lengths come in thousands at most.
SIZES_REMEMBERED = 4096
# Each is a compile that the user waits for. The last is the lowest plan.
_MAX_REPLANS = 3
# A new plan is for sizes that are larger by this factor, and the next by its square.
_GROWTH = 1.4

# By Dynamo's number for a frame. To the user, its graphs are the same code.
_warned: dict[int | None, set[str]] = {}


class CompiledPlan:
    """The code of one plan. table is None if the graph could not be planned."""

    function: Callable[..., Any]

    def __init__(self, graph: CompiledGraph, request: PlanRequest | None) -> None:
        self._graph, self.request = graph, request
        self.record: PlanRecord | None = None
        self.table: PlanTable | None = None
        # Conditions on the sizes that its compile added, beyond Dynamo's own guards.
        self.guards: list[Any] = []
        self.simulated = functools.lru_cache(SIZES_REMEMBERED)(self._simulated)
        self.cost = functools.lru_cache(SIZES_REMEMBERED)(self._cost)
        self.kept_outputs = functools.lru_cache(SIZES_REMEMBERED)(self._kept_outputs)
        self.is_valid = functools.lru_cache(SIZES_REMEMBERED)(self._is_valid)

    @property
    def plan(self) -> Plan | None:
        return self.record.plan if self.record else None

    def _simulated(self, values: Values, use: OutputUse) -> PlanCost:
        if self.table is None or self.plan is None:
            return PlanCost(0, 0, 0, 0)
        return self.table.cost(self.plan, self._graph.sizes(values), use)

    def _cost(self, values: Values, use: OutputUse) -> PlanCost:
        """Return the checked figures if there are any, and else the simulated ones."""
        if self.record is None or self.record.check is None:
            return self.simulated(values, use)
        seconds = self.simulated(self._graph.traced_values, use).seconds
        return self.record.check.cost(self._graph.sizes(values), seconds)

    def _kept_outputs(self, values: Values, use: OutputUse) -> int:
        """Return the bytes of the outputs that are there when backward begins."""
        if self.table is None or self.plan is None:
            return 0
        symbolic, sizes = (
            self.table.entry(self.plan).simulation,
            self._graph.sizes(values),
        )
        return sizes.value(symbolic.bytes_of(symbolic.at(sizes, use).kept_anyway))

    def _is_valid(self, values: Values) -> bool:
        return guards_hold(self.guards, dict(zip(self._graph.symbols, values)))


class Assignment(NamedTuple):
    """Gives a faster plan to a graph's calls at some depths."""

    plan: Plan
    cost: PlanCost
    depths: range


class Tracker(Protocol):
    """What a graph needs of the tracker of its calls."""

    alive: dict[Any, None]

    def track(
        self, graph: CompiledGraph, compiled: CompiledPlan, apply: Any
    ) -> Callable[..., Any]: ...


class CompiledGraph:
    """What Dynamo calls in place of the backend's function."""

    def __init__(
        self,
        module: fx.GraphModule,
        compile_id: CompileId,
        tracker: Tracker,
        backend: object,
    ) -> None:
        self.name, self.compile_id = _name(compile_id), compile_id
        self.tracker, self.backend = tracker, backend
        # If not, its calls are not followed, and it has only base plans.
        self.has_backward = True
        if not compile_id.frame_compile_id:
            _warned.pop(compile_id.frame_id, None)
        self.warned = _warned.setdefault(compile_id.frame_id, set())
        # Set by the budget: who picks a call's plan, who is told of the call, and a
        # context for each compile.
        self.choose_plan: Callable[[CompiledGraph], CompiledPlan]
        # The tracker tells each of these of the graph's calls.
        self.observers: list[Any] = []
        self.before_call: Callable[[CompiledGraph], None] = lambda graph: None
        self.around_compile: Callable[..., Any] = contextlib.nullcontext

        # Whether it shares the budget of a whole run, and whether that has found
        # stock's plan too high after all.
        self.is_shared = self.wants_lower_plan = False

        # In the order of their compiles. The first is valid at any sizes.
        self.base_plans: list[CompiledPlan] = []
        self.faster_plans: dict[Plan, CompiledPlan] = {}
        self.assignment: Assignment | None = None
        self.latest: CompiledPlan
        self.symbols: list[Any] = []
        self.traced_values: Values = ()
        # The sizes of the present call, and the number of calls that are alive.
        self.values: Values = ()
        self.depth = 0

        # What to say if the script, which did not ask for it to be compiled, tries one.
        self.second_derivative_warning = ""

        # What its calls have shown of the script.
        self.output_use: OutputUse | None = None
        self.retains_graph = False
        # A checkpoint around it runs it again, and must find the same plan.
        self.is_under_hooks = False
        ops = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
        self.has_convolutions = any(op.startswith("conv") for op in ops)
        self.has_cuda_graphs = False
        self.varying_bytes = functools.lru_cache(SIZES_REMEMBERED)(self._varying_bytes)

    def compile_first(
        self,
        backend: Backend,
        module: fx.GraphModule,
        inputs: list[Any],
        request: PlanRequest | None,
    ) -> Any:
        """Return this graph, or the backend's function if there is nothing to plan."""
        untouched = copy_of(module) if request else None
        first = self.latest = CompiledPlan(self, request)
        compilation = self._compilation(first)
        with self.around_compile(True), compiling(compilation):
            first.function = backend(module, inputs)
        if not compilation.functions or not (self.has_backward or first.table):
            return first.function
        self.base_plans.append(first)
        self._positions: list[int] = []
        if untouched and first.record and first.table:
            self._recompiler = Recompiler(backend, untouched, inputs)
            traced, positions = first.record.sizes.values, self._recompiler.positions
            self.symbols, self._positions = [*positions], [*positions.values()]
            self.traced_values = tuple(traced.get(s, 1) for s in self.symbols)
        return self

    def __call__(self, *args: Any) -> Any:
        if not is_compiling():
            self.values = tuple([args[k] for k in self._positions])
            self.before_call(self)
            if self.table is not None:
                self.latest = self.choose_plan(self)
        return self.latest.function(*args)

    @property
    def base(self) -> CompiledPlan:
        return self.base_plans[-1]

    @property
    def table(self) -> PlanTable | None:
        return self.base.table

    @property
    def use(self) -> OutputUse:
        return self.output_use or OutputUse()

    @property
    def has_stock_plan(self) -> bool:
        """Whether its base plan is stock's, so that no lower one is known yet."""
        plan = self.base.plan
        may_replan = self.is_shared and len(self.base_plans) <= _MAX_REPLANS
        return may_replan and plan is not None and not plan.is_binding

    def give_up_stock_plan(self) -> None:
        self.wants_lower_plan = self.has_stock_plan

    def sizes(self, values: Values) -> Sizes:
        record = self.base_plans[0].record
        traced = record.sizes.values if record else {}
        return Sizes(traced | dict(zip(self.symbols, values)))

    def named(self, values: Values) -> tuple[tuple[str, int], ...]:
        return tuple(zip(map(str, self.symbols), values))

    def compile(
        self, request: PlanRequest, may_use_cache: bool = True
    ) -> CompiledPlan | None:
        """Compile the graph again. Return None, after a warning, if that fails."""
        compiled = CompiledPlan(self, request)
        compilation = self._compilation(compiled)
        compilation.may_use_cache = may_use_cache

        def on_failure(why: str) -> None:
            message = f"{request.setting} may be exceeded: {self.name} could not be "
            compilation.warn("failed", f"{message}compiled again ({why}).")

        with may_fail(on_failure), self.around_compile(False):
            compiled.function, compiled.guards = self._recompiler.compile(compilation)
            is_unchecked = compiled.record is not None and compiled.record.check is None
            if is_unchecked and isinstance(request.goal, Given) and may_use_cache:
                # The cache's entry was stored before its check had been completed.
                return self.compile(request, may_use_cache=False)
            return compiled if compiled.table else None
        return None

    def safe_plan(self, candidates: list[CompiledPlan]) -> CompiledPlan:
        """Return the first candidate that serves this call, or a new base plan."""
        for compiled in candidates:
            if compiled.is_valid(self.values) and self._serves(compiled):
                return compiled
        if (request := self._next_request()) is not None:
            self.replan(request)
        valid = [each for each in self.base_plans if each.is_valid(self.values)]
        return valid[-1]

    def replan(self, request: PlanRequest) -> None:
        """Compile a new base plan. After a failure the old one stays for good."""
        self.wants_lower_plan = False
        if compiled := self.compile(request):
            self.base_plans.append(compiled)
            # Its outputs may be others.
            self.output_use = None
        else:
            self.base_plans += [self.base] * _MAX_REPLANS

    def _serves(self, compiled: CompiledPlan) -> bool:
        goal = compiled.request and compiled.request.goal
        cost = compiled.cost(self.values, OutputUse())
        if isinstance(goal, Fastest):
            fits = cost.peak <= goal.peak and cost.saved_bytes <= goal.saved_bytes
            return goal.is_share or fits
        if not isinstance(goal, Lowest) or compiled.plan is None:
            return True
        if self.wants_lower_plan:
            return False
        if not compiled.plan.is_binding:
            # It may take twice what it was chosen for, or each new size would compile.
            calls = max(goal.calls, self.depth + 1)
            return goal._replace(peak=2 * goal.peak, calls=calls).allows_stock(cost)
        saves_too_much = self._is_deeper(goal) and cost.saved_bytes > 0
        return not saves_too_much and cost.peak_of(goal.calls) <= goal.peak

    def _is_deeper(self, goal: object) -> bool:
        """Whether far more calls are alive than a first plan was made for."""
        return isinstance(goal, Lowest) and 2 * goal.calls < self.depth < MANY_CALLS

    def _next_request(self) -> PlanRequest | None:
        """Return what to ask for when no plan serves, unless that cannot help."""
        request, record = self.base.request, self.base.record
        count = len(self.base_plans)
        if request is None or record is None or count > _MAX_REPLANS:
            return None
        goal: Any = request.goal
        if isinstance(goal, Lowest):
            goal = goal._replace(may_use_stock=False)
        if self._is_deeper(goal):
            goal = goal._replace(calls=MANY_CALLS)
        elif record.is_lowest and self.base.is_valid(self.values):
            return None
        if count == _MAX_REPLANS:
            goal = goal._replace(peak=0)
        values = tuple(math.ceil(n * _GROWTH**count) for n in self.values)
        return request._replace(goal=goal, sizes=self.named(values))

    def _varying_bytes(self, values: Values) -> int:
        """Return the bytes of all of a call's tensors that vary: its batch's size."""
        table = self.base_plans[0].table
        if table is None or not values:
            return 0
        formulas, sizes = table.unchunked.sizes, self.sizes(values)
        return sum(sizes.value(f) for f in formulas if not isinstance(f, int))

    def _compilation(self, compiled: CompiledPlan) -> Compilation:
        def on_gradient(size: int) -> None:
            for observer in self.observers:
                observer.on_optional_gradient(size)

        def wrap(apply: Any, record: PlanRecord | None, has_backward: bool) -> Any:
            self.has_backward = has_backward
            self.has_cuda_graphs = uses_cuda_graphs()
            compilation.functions += 1
            compiled.record, compiled.table = record, None
            if record is not None:
                for cause, message in record.warnings.items():
                    compilation.warn(cause, message)
                if compilation.finish_check is not None:
                    compilation.finish_check()
                # If a backend makes several functions of it, a graph has one plan.
                if record.plan is not None and compilation.functions == 1:
                    compiled.table = record.table or self.table
                if record.optional_gradients is not None:
                    apply = record.optional_gradients.spare(apply, on_gradient)
            return self.tracker.track(self, compiled, apply) if has_backward else apply

        compilation = Compilation(compiled.request, self.warned, wrap, self.backend)
        return compilation


def _name(compile_id: CompileId) -> str:
    """Name the graph that is being compiled after the module that it came from."""
    codes = torch._guards.TracingContext.get().traced_code
    names = [getattr(code, "co_qualname", code.co_name) for code in codes]
    # A decorator's wrapper would say nothing of the model.
    plain = [name for name in names[:1] if "<locals>" not in name and name[0] != "_"]
    # What is inlined is listed as it returns, so the outermost comes last.
    forwards = [name for name in reversed(names) if name.endswith(".forward")]
    return f"{(*plain, *forwards, *names, 'graph')[0]} [{compile_id}]"
