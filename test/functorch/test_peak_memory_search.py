# Owner(s): ["module: functorch"]
import contextlib
import itertools

from memory_budget_utils import BudgetTestCase

from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.plan.plan import (
        Plan,
        PlanCost,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan.search import (
        find_frontier,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan.select import (
        Doubt,
        fastest,
        select,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan.simulation import (
        Op,
        Simulation,
    )


def chain(sizes):
    """Each layer's result is read by the next layer and by its own gradient."""
    n = len(sizes)
    ops = [
        Op(
            (k - 1,) if k else (),
            (k,),
            seconds=1 + k % 3,
            is_cheap=False,
            in_forward=True,
        )
        for k in range(n)
    ]
    ops += [Op((n - 1 - k, n + k - 1), (n + k,), in_backward=True) for k in range(n)]
    return Simulation(
        ops,
        [*sizes, *[10] * n],
        backward_start=n,
        gradients=frozenset([2 * n - 1]),
        saveable=frozenset(range(n)),
    )


class TestSimulation(BudgetTestCase):
    def test_worked_example(self):
        # a = f(); b = g(a); loss = h(b); then da = g'(b) and dx = f'(da, a).
        a, b, loss, da, dx = range(5)
        simulation = Simulation(
            ops=[
                Op((), (a,), seconds=7, in_forward=True),
                Op((a,), (b,), seconds=3, in_forward=True),
                Op((b,), (loss,), in_forward=True),
                Op((b,), (da,), workspace=50, in_backward=True),
                Op((da, a), (dx,), in_backward=True),
            ],
            sizes=[100, 200, 1, 100, 10],
            backward_start=3,
            outputs=frozenset([loss]),
            gradients=frozenset([dx]),
        )
        for plan, live_bytes, runtime in [
            ([a, b], [451, 211], 0),
            ([b], [351, 201, 211], 7),
            ([], [101, 301, 451, 211], 10),
        ]:
            result = simulation.run(frozenset(plan))
            self.assertEqual([*result.backward.values()], live_bytes)
            self.assertEqual(
                (result.candidate.peak, result.candidate.seconds),
                (max(live_bytes), runtime),
            )

    def test_only_a_donated_buffer_is_overwritten(self):
        ops = [
            Op((), (0,), in_forward=True),
            Op((0,), (1,), in_backward=True, overwrites=True),
        ]
        for may_donate, peak in ((True, 100), (False, 200)):
            simulation = Simulation(ops, [100, 100], 1, may_donate=may_donate)
            self.assertEqual(simulation.run(frozenset([0])).candidate.peak, peak)


class TestFrontier(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.simulation = chain([100, 300, 100, 200, 100, 300, 100, 200])
        self.frontier = find_frontier(self.simulation, seeds=[])

    def test_no_plan_beats_another(self):
        self.assertGreater(len(self.frontier), 3)
        for a, b in itertools.combinations(self.frontier, 2):
            self.assertLessEqual(a.peak, b.peak)
            self.assertTrue(b.saved_bytes < a.saved_bytes or b[2:4] < a[2:4])

    def test_is_the_same_every_time(self):
        self.assertTrue(find_frontier(self.simulation, seeds=[]) == self.frontier)

    def test_finds_the_cheapest_plan_for_every_peak(self):
        every = [
            self.simulation.run(frozenset(saved)).candidate
            for count in range(9)
            for saved in itertools.combinations(range(8), count)
        ]
        for peak in sorted({plan.peak for plan in every}):
            ours, best = (
                min(c.seconds for c in each if c.peak <= peak)
                for each in (self.frontier, every)
            )
            self.assertEqual(ours, best)


class TestSelect(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.plans = [Plan(frozenset([str(k)])) for k in range(10)]
        self.costs = {
            plan: PlanCost(100 * k, 100 * k + 50, 10 * k, 10 - k)
            for k, plan in enumerate(self.plans)
        }

    def select(self, limit, error):
        checked = {}
        plan = select(
            self.costs,
            checked,
            lambda costs: fastest(costs, limit, 1000),
            lambda plan: self.costs[plan].higher_by(error, error),
            Doubt(),
        )
        return plan and self.plans.index(plan), len(checked)

    def test_a_failed_check_corrects_the_other_estimates(self):
        self.assertEqual(self.select(750, 300), (4, 2))

    def test_a_check_with_room_to_spare_leads_to_a_faster_plan(self):
        self.assertEqual(self.select(750, -100), (8, 2))

    def test_nothing_fits_is_a_result(self):
        self.assertEqual(self.select(750, 1000), (None, 1))

    def test_the_peak_wins_over_the_bytes_saved(self):
        self.assertIs(fastest(self.costs, 750, 30), self.plans[3])
        self.assertIs(fastest(self.costs, 750, -1), self.plans[0])


if __name__ == "__main__":
    run_tests()
