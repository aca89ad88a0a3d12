"""Plans of activation_memory_budget, for the search to start from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes

from .... import partitioners
from ...knapsack import dp_knapsack


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import fx

    from ..plan.model import GraphModel


# The budgets that people try, the most often useful first.
_STOCK_BUDGETS = (0.15, 0.3, 0.5, 0.1, 0.2, 0.4, 0.05, 0.7)
# Each takes a min-cut, whose time grows faster than the graph. A large graph gets
# only as many as keep the nodes visited under this, about two seconds' worth.
_NODE_VISITS = 10_000
_NANOSECONDS = 1e9


def stock_plans(
    model: GraphModel, budget_range: int, ban_reductions: bool
) -> Iterator[list[fx.Node]]:
    """Yield min-cut's plans for shares of budget_range bytes, or one if that is 0."""
    joint = model.joint
    graph, info = joint.graph, joint.node_info
    options = partitioners.MinCutOptions(
        ban_if_used_far_apart=False,
        ban_if_long_fusible_chains=False,
        ban_if_materialized_backward=False,
        ban_if_not_in_allowlist=False,
        ban_if_reduction=ban_reductions,
    )
    saved, banned = partitioners.solve_min_cut(graph, info, options)
    yield saved
    if budget_range <= 0:
        return
    ops = dict(zip(model.op_nodes, model.simulation.ops))
    items = [node for node in banned if node in ops and node.op == "call_function"]
    items.sort(key=joint.size_of, reverse=True)
    shares = [joint.size_of(node) / budget_range for node in items]
    costs = [1 if ops[n].is_cheap else ops[n].seconds * _NANOSECONDS for n in items]
    for budget in _STOCK_BUDGETS[: max(1, _NODE_VISITS // len(graph.nodes))]:
        with _disable_current_modes():
            _, _, dropped = dp_knapsack(shares, costs, budget)
        if dropped:
            dont_ban = OrderedSet(items[i] for i in dropped)
            yield partitioners.solve_min_cut(graph, info, options, dont_ban)[0]
