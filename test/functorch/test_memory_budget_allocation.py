# Owner(s): ["module: functorch"]
import contextlib
import itertools
import random

from memory_budget_utils import BudgetTestCase

from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.plan.plan import (
        PlanCost,
    )
    from torch._functorch._activation_checkpointing.memory_budget.runtime.allocation import (
        Allocation,
        Demand,
        Phase,
    )


def chain(slots, head):
    """The phases of calls that run in order, an eager head, and their backward."""
    phases = {Phase(tuple(slots)): head}
    for (k, slot), is_backward in itertools.product(enumerate(slots), (False, True)):
        phases[Phase(tuple(slots[:k]), slot, is_backward)] = 0
    return phases


def blocks(base, other, head, limit, **options):
    demand = Demand(PlanCost(*base), {"other": PlanCost(*other)}, [1] * 12, **options)
    phases = chain([("block", k) for k in range(12)], head)
    allocation = Allocation(phases, {"block": demand})
    allocation.fill(limit, ["block"])
    assignment = allocation.assignments["block"]
    return assignment and assignment.depths, allocation.peak


class TestAllocation(BudgetTestCase):
    def test_equal_blocks_share_two_plans(self):
        found = blocks((10, 12, 0, 5), (10, 12, 10, 0), 30, 105)
        self.assertTrue(found == (range(5, 12), 100))

    def test_a_plan_that_only_peaks_higher_goes_to_the_first_calls(self):
        found = blocks((10, 12, 5, 9), (10, 30, 5, 4), 10, 75)
        self.assertTrue(found == (range(10), 75))

    def test_a_small_gain_is_taken_only_if_it_needs_no_compile(self):
        plans = (10, 12, 0, 5), (10, 12, 10, 0), 30, 105
        self.assertIsNone(blocks(*plans, least_gain=36)[0])
        self.assertIsNotNone(blocks(*plans, least_gain=36, compiled=["other"])[0])

    def test_the_most_time_for_a_byte_comes_first(self):
        demands = {
            name: Demand(PlanCost(1, 1, 0, time), {name: PlanCost(9, 9, 9, 0)}, [1])
            for name, time in (("a", 1), ("b", 7), ("c", 3))
        }
        allocation = Allocation(chain([(name, 0) for name in demands], 1), demands)
        allocation.fill(20, demands)
        self.assertEqual([*map(bool, allocation.assignments.values())], [0, 1, 1])

    def test_a_head_gives_up_large_chunks_if_the_blocks_gain_more(self):
        chunks = {"large": PlanCost(60, 5, 1, 1), "small": PlanCost(20, 5, 1, 2)}
        fast = {"fast": PlanCost(10, 10, 10, 0)}
        demands = {
            "block": Demand(PlanCost(10, 10, 0, 5), fast, [1] * 4),
            "head": Demand(PlanCost(10, 5, 1, 30), chunks, [1]),
        }
        slots = [*(("block", k) for k in range(4)), ("head", 0)]
        allocation = Allocation(chain(slots, 0), demands)
        allocation.fill(60, demands)
        block, head = allocation.assignments.values()
        self.assertTrue((block.depths, head.plan) == (range(4), "small"))

    def test_no_assignment_passes_the_limit(self):
        for seed in range(200):
            draw = random.Random(seed)

            def cost(saved, draw=draw):
                peaks = saved + draw.randrange(40), saved + draw.randrange(60)
                return PlanCost(*peaks, saved, 100 - saved)

            calls = {object(): draw.randint(1, 5) for _ in range(draw.randint(1, 4))}
            demands = {
                graph: Demand(
                    cost(0),
                    {n: cost(n) for n in draw.sample(range(1, 99), 5)},
                    [1] * count,
                )
                for graph, count in calls.items()
            }
            slots = [(graph, k) for graph in calls for k in range(calls[graph])]
            allocation = Allocation(chain(slots, draw.randrange(99)), demands)
            limit = allocation.peak + draw.randrange(500)
            allocation.fill(limit, demands)
            self.assertLessEqual(allocation.peak, limit)


if __name__ == "__main__":
    run_tests()
