"""Shares the budget out: from a timeline to each graph's grant, and to a prediction."""

from __future__ import annotations

import math
from operator import sub
from typing import TYPE_CHECKING

from ..joint_graph import Caller
from ..options import Allowance
from .allocation import Allocation, Choice, Demand
from .graphs import Grant


if TYPE_CHECKING:
    from ..peak.menu import Menu, Offer
    from .census import Census
    from .graphs import Graph
    from .timeline import Timeline


# Bases are rounded up to this part of the budget, so that a run which measures a few
# bytes more than the last still finds its plans in the cache.
_GRID = 512
# For what differs between one step and the next.
_MARGIN = 0.01


def share_out(
    timeline: Timeline, census: Census, setting: str, budget: int, unused: int
) -> dict[Graph, Grant | None]:
    """unused is what new plans must leave, for fragmentation and for past errors."""
    step = max(budget // _GRID, 1)
    bases = {m: -(-base // step) * step for m, base in timeline.moments(census).items()}
    demands = {g: _demand(g, g.menu, timeline) for g in timeline.calls if g.menu}
    allocation = Allocation(bases, demands)  # type: ignore[arg-type]
    allocation.lower(budget)
    # If the budget cannot be met, plans may as well use what is taken anyway.
    ceiling = max(budget, min(allocation.peak, timeline.peak), timeline.idle)
    limit = int(ceiling * (1 - _MARGIN)) - unused
    allocation.fill(limit)

    # A check takes time. It is not needed if all could take twice as much, and a copy
    # of the weights, under the plans that no budget gives.
    defaults = {
        g: Choice(d.others[-1], range(len(d.calls))) for g, d in demands.items()
    }
    twice = allocation.peak + census.parameters
    twice += sum(len(d.calls) * d.others[-1].backward for d in demands.values())
    is_roomy = allocation.choices == defaults and twice <= limit

    grants: dict[Graph, Grant | None] = dict.fromkeys(demands)
    rooms = allocation.rooms(limit)
    for graph in filter(rooms.__contains__, demands):
        (forward, backward, held), values = rooms[graph], timeline.values[graph]
        forward, backward = map(sub, (forward, backward), _unexplained(graph, timeline))
        allowance = Allowance(
            setting,
            peak=backward,
            held=held,
            caller=(graph.caller or Caller())._replace(
                forward_extra=backward - forward
            ),
            room=forward,
            widths=allocation.choices[graph].offer.widths,
            sizes=tuple(zip(map(str, graph.symbols), values)),
        )
        if graph.start is not None:
            allowance = allowance._replace(first=(graph.start.peak, graph.start.calls))
        depths = allocation.choices[graph].depths
        grants[graph] = Grant(None if is_roomy else allowance, depths)
    return grants


def predict(timeline: Timeline, census: Census, with_grants: bool = True) -> Allocation:
    """Return the step under the present grants, or else under the first plans."""
    demands = {
        graph: Demand(
            _figures(graph, graph.start, timeline), [], _calls(graph, timeline)
        )
        for graph in timeline.calls
        if graph.menu
    }
    allocation = Allocation(timeline.moments(census), demands)  # type: ignore[arg-type]
    for graph in demands:
        if with_grants and graph.grant and graph.largest <= graph.reach:
            offer = _figures(graph, graph.grant.allowance, timeline)
            allocation.take(graph, Choice(offer, graph.grant.depths))
    return allocation


def growth_allowed(peak: int, census: Census, budget: int) -> float:
    """Take all but the parameters and the optimizers' state to grow with the batch."""
    fixed = census.parameters + census.optimizer_state
    room = budget * (1 - _MARGIN) - fixed
    return max(room / (peak - fixed), 1) if peak > fixed else math.inf


def _demand(graph: Graph, menu: Menu, timeline: Timeline) -> Demand:
    """The last of the others is the plan that no budget gives."""
    sizes, caller = graph.sizes(timeline.values[graph]), graph.caller or Caller()
    start = _figures(graph, graph.start, timeline)
    others = [offer for sheet in menu.sheets for offer in sheet.offers(sizes, caller)]
    # It is the fastest whatever the estimates say, since its compiler has a free hand.
    least = min(offer.cost for offer in (start, *others))
    default = graph.offer(None, timeline.values[graph])
    others.append(default._replace(cost=least - menu.work / _GRID))
    forward, backward = _unexplained(graph, timeline)
    others = [
        offer._replace(
            forward=offer.forward + forward, backward=offer.backward + backward
        )
        for offer in others
    ]
    return Demand(start, others, _calls(graph, timeline), not graph.is_under_hooks)


def _unexplained(graph: Graph, timeline: Timeline) -> tuple[int, int]:
    """Return what the first plan took in each pass beyond its simulation.

    If a kernel could not be measured, any other plan may take as much unseen.
    """
    if graph.menu is None or not graph.menu.is_estimate:
        return 0, 0
    seen = _figures(graph, graph.start, timeline)
    expected = graph.offer(graph.start, timeline.values[graph])
    return (
        max(seen.forward - expected.forward, 0),
        max(seen.backward - expected.backward, 0),
    )


def _calls(graph: Graph, timeline: Timeline) -> list[int]:
    return [timeline.calls[graph][depth] for depth in range(graph.deepest)]


def _figures(graph: Graph, allowance: Allowance | None, timeline: Timeline) -> Offer:
    """Prefer the backend's check, then what was measured, to the simulation."""
    values, menu = timeline.values[graph], graph.menus.get(allowance)
    if menu is None:
        # It is yet to be compiled.
        offer = graph.offer(graph.start, values)
        if allowance is None or allowance.caller is None:
            return offer
        return offer._replace(
            forward=allowance.room, backward=allowance.peak, held=allowance.held
        )
    if menu.checked and allowance and values == tuple(n for _, n in allowance.sizes):
        return menu.checked
    offer = graph.offer(allowance, values)
    return offer._replace(
        forward=timeline.taken.get((graph, allowance, values, False), offer.forward),
        backward=timeline.taken.get((graph, allowance, values, True), offer.backward),
    )
