"""What a compile is asked for, and what it answers.

Dynamo, AOTAutograd and the partitioner lie between the runtime, which asks, and the
planner, which answers. A context variable carries the request past them.
"""

from __future__ import annotations

import contextvars
import hashlib
import math
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TYPE_CHECKING

from ..graph.joint import OutputUse
from ..graph.sizes import Sizes


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..chunking.optional_gradients import OptionalGradients
    from .plan import CheckResult, Plan, PlanCost
    from .table import PlanTable


# The part of a first request's peak that stock's plan may take. With that peak at half
# of the room, a budget of ten times what a run needs is enough.
_SMALL = 1 / 4
# Stands for an unknown number of calls. All that then counts is the bytes saved.
MANY_CALLS = 1 << 10


class Fastest(NamedTuple):
    """Asks for the fastest plan whose checked peak is within a limit."""

    peak: float
    saved_bytes: float = math.inf
    # If so, peak is a share of the peak with no budget.
    is_share: bool = False


class Lowest(NamedTuple):
    """Asks for the plan that is lowest when so many calls are alive together.

    It is for a graph whose surroundings have not been measured yet. Layers are chunked
    only as far as it takes to get under peak. If stock's plan takes only a small part
    of that, it is used and nothing is searched.
    """

    peak: int
    calls: int
    may_use_stock: bool = True

    def allows_stock(self, cost: PlanCost) -> bool:
        return self.may_use_stock and cost.peak_of(self.calls) <= _SMALL * self.peak


class Given(NamedTuple):
    """Hands over a plan that was chosen from the table of an earlier compile."""

    plan: Plan
    # Its estimate, to choose another by if the graph has turned out differently.
    peak: int
    saved_bytes: int


class PlanRequest(NamedTuple):
    """All that the planner is told beyond PyTorch's config."""

    goal: Fastest | Lowest | Given
    # The budget as the user wrote it, for messages.
    setting: str
    # The values of the sizes to plan for, by name, if not those that were traced.
    sizes: tuple[tuple[str, int], ...] = ()
    output_use: OutputUse = OutputUse()
    # The most that a kernel may be given in order to measure it.
    room: float = math.inf
    # Whether backward is called with retain_graph=True, and so frees nothing early.
    retains_graph: bool = False

    def cache_key(self) -> str:
        goal: Any = self.goal
        if isinstance(goal, Given):
            goal = sorted(goal.plan.saved), *goal.plan[1:], *goal[1:]
        return hashlib.sha256(repr((goal, *self[1:])).encode()).hexdigest()


@dataclass(repr=False)
class PlanRecord:
    """The planner's answer. It is stored in the compile cache with the compiled code.

    If planning failed, it has only a warning.
    """

    # The graph's name, for messages.
    graph: str
    # By cause. They are given again whenever the code is loaded from the cache.
    warnings: dict[str, str] = field(default_factory=dict)
    plan: Plan | None = None
    sizes: Sizes = field(default_factory=Sizes)
    # None if the plan was handed over, since the runtime then has the table.
    table: PlanTable | None = None
    check: CheckResult | None = None
    # The peak that was asked for, in bytes.
    limit: int = 0
    # Whether no plan is lower, so that compiling again for larger sizes cannot help.
    is_lowest: bool = False
    optional_gradients: OptionalGradients | None = None


@dataclass
class Compilation:
    """One call of a backend under a budget."""

    # None leaves it to activation_peak_memory_budget.
    request: PlanRequest | None = None
    # The causes that the user has been warned of.
    warned: set[str] = field(default_factory=set)
    # Given the compiled function, its record, and whether it has a backward pass, this
    # returns what to call instead.
    wrap: Callable[[Any, PlanRecord | None, bool], Any] | None = None
    # What the script gave torch.compile as its backend.
    backend: object = None
    may_use_cache: bool = True
    # The planner leaves here what completes its check once the backend has finished.
    finish_check: Callable[[], None] | None = None
    # The number of functions that the backend has made.
    functions: int = 0

    def warn(self, cause: str, message: str) -> None:
        if cause not in self.warned:
            self.warned.add(cause)
            warnings.warn(message, stacklevel=2)


active_compilation: contextvars.ContextVar[Compilation | None]
active_compilation = contextvars.ContextVar("active_compilation", default=None)
