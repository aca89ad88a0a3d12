"""The one loop that turns estimates into a plan that is known to fit.

Estimates come from the simulation, and a check from the backend's own code. What
"fits" means is up to the caller: a limit on one graph, or on a whole training step.
Nothing here reads config, warns or changes a graph.
"""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

from ..graph.joint import OutputUse
from .plan import PlanCost
from .request import MANY_CALLS


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from ..graph.sizes import Sizes
    from .plan import Plan
    from .request import Lowest
    from .table import PlanTable

    Costs = Mapping[Plan, PlanCost]


# A check lowers both passes, so checks are rationed. The first mostly fits, and the
# next knows by how much the simulation was off.
_MAX_CHECKS = 3
# A smaller factor than this in the peak is not worth another check or a slower plan.
NEARLY_EQUAL = 1.03
# The number of calls is a guess, so a plan must not save much to gain a little.
_EXTRA_CALLS = 0.1
# The share of the room that a plan may fill when it has not been checked or measured.
_FULL = 0.85


class Doubt(NamedTuple):
    """What counts against a plan for as long as it has not been checked."""

    # Its peak is taken to be higher by this share. A near miss costs another check.
    memory: float = 0
    # It has to be this much faster than a checked plan, to be worth the wait.
    seconds: float = 0


def select(
    estimates: Costs,
    checked: dict[Plan, PlanCost],
    choose: Callable[[Costs], Plan | None],
    check: Callable[[Plan], PlanCost],
    doubt: Doubt,
) -> Plan | None:
    """Return the checked plan that choose likes best, or None if it takes none.

    checked holds what is known already, and gains the plans that are checked here.
    """
    for attempt in range(_MAX_CHECKS):
        plan = choose(corrected(estimates, checked, doubt))
        if plan is None:
            break
        if plan in checked:
            return plan
        checked[plan] = check(plan)
        doubt = doubt._replace(memory=doubt.memory * (attempt + 1))
    return choose(checked)


def corrected(estimates: Costs, checked: Costs, doubt: Doubt) -> dict[Plan, PlanCost]:
    """Shift each estimate by the error of the latest check of a plan like it.

    Plans are alike if they chunk the same regions. A plan that is not binding says
    nothing of the others, since the backend may then reorder its ops.
    """
    errors = {
        plan.fingerprint: (
            cost.forward - estimates[plan].forward,
            cost.backward - estimates[plan].backward,
        )
        for plan, cost in checked.items()
        if plan.is_binding and plan in estimates
    }
    costs = {}
    for plan, cost in estimates.items():
        forward, backward = errors.get(plan.fingerprint, (0, 0))
        costs[plan] = PlanCost(
            cost.forward + forward + int(doubt.memory * cost.forward),
            cost.backward + backward + int(doubt.memory * cost.backward),
            cost.saved_bytes,
            cost.seconds + doubt.seconds,
        )
    return costs | dict(checked)


def fastest(costs: Costs, peak: float, saved_bytes: float) -> Plan | None:
    """Return the fastest plan within both limits, or else the nearest within the peak.

    A plan that is not binding is stock PyTorch's answer to the limit on what is saved,
    so it counts as meeting that. It also wins a tie.
    """
    return min(
        (plan for plan, cost in costs.items() if cost.peak <= peak),
        key=lambda plan: (
            plan.is_binding and max(costs[plan].saved_bytes - saved_bytes, 0),
            costs[plan].seconds,
            plan.is_binding,
            costs[plan].peak,
        ),
        default=None,
    )


def lowest_for_calls(
    table: PlanTable, sizes: Sizes, goal: Lowest, keeps: Costs | None = None
) -> Plan:
    """Return the plan that goal asks for. keeps are the table's costs, if at hand.

    The script may keep the outputs through the backward pass or let go of them, which
    moves the peak. The lowest plan is the one that is lowest over both.
    """
    keeps = keeps or table.costs(sizes, OutputUse())
    plans = [plan for plan in keeps if plan.is_binding]
    if not plans or goal.allows_stock(keeps[table.stock]):
        return table.stock
    released = OutputUse(tuple(range(len(table.unchunked.outputs))))
    lets_go = table.costs(sizes, released, plans)
    high = {plan: keeps[plan].peak_of(goal.calls + _EXTRA_CALLS) for plan in plans}
    mean = {p: high[p] - (keeps[p].peak - lets_go[p].peak) / 2 for p in plans}
    level, simulation = NEARLY_EQUAL * min(mean.values()), table.unchunked
    # Each call's outputs are the next one's inputs, and stay. goal has half the room.
    outputs = sizes.value(simulation.bytes_of(simulation.structure.outputs))
    outputs *= goal.calls - 1 if goal.calls < MANY_CALLS else 0
    enough = min(goal.peak, 2 * _FULL * goal.peak - outputs)
    if fitting := [plan for plan in plans if high[plan] <= enough]:
        least = min(table.entry(plan).size.seconds for plan in fitting)
        plans = [plan for plan in fitting if table.entry(plan).size.seconds == least]
        level = NEARLY_EQUAL * min(mean[plan] for plan in plans)
    return min(
        (plan for plan in plans if mean[plan] <= level),
        key=lambda plan: (keeps[plan].seconds, mean[plan]),
    )
