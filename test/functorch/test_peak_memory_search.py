# Owner(s): ["module: functorch"]
import contextlib
import itertools

from memory_budget_utils import BudgetTestCase

from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.peak.frontier import (
        choose,
        find_frontier,
        Limits,
    )
    from torch._functorch._activation_checkpointing.memory_budget.peak.simulation import (
        Op,
        Simulation,
    )


def chain(sizes):
    """Each layer's result is read by the next layer and by its own gradient."""
    n = len(sizes)
    ops = [
        Op((k - 1,) if k else (), (k,), cost=1 + k % 3, is_cheap=False, in_forward=True)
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
                Op((), (a,), cost=7, in_forward=True),
                Op((a,), (b,), cost=3, in_forward=True),
                Op((b,), (loss,), in_forward=True),
                Op((b,), (da,), scratch=50, in_backward=True),
                Op((da, a), (dx,), in_backward=True),
            ],
            sizes=[100, 200, 1, 100, 10],
            backward_start=3,
            outputs=frozenset([loss]),
            gradients=frozenset([dx]),
        )
        for plan, usage, runtime in [
            ([a, b], [451, 211], 0),
            ([b], [351, 201, 211], 7),
            ([], [101, 301, 451, 211], 10),
        ]:
            trace = simulation.run(frozenset(plan))
            self.assertEqual(trace.usage, usage)
            self.assertEqual((trace.plan.peak, trace.plan.cost), (max(usage), runtime))


class TestFrontier(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.simulation = chain([100, 300, 100, 200, 100, 300, 100, 200])
        self.frontier = find_frontier(self.simulation, seeds=[])

    def test_no_plan_beats_another(self):
        self.assertGreater(len(self.frontier), 3)
        for a, b in itertools.combinations(self.frontier, 2):
            self.assertLessEqual(a.peak, b.peak)
            self.assertTrue(b.held < a.held or b[2:4] < a[2:4])

    def test_is_the_same_every_time(self):
        self.assertTrue(find_frontier(self.simulation, seeds=[]) == self.frontier)

    def test_finds_the_cheapest_plan_for_every_peak(self):
        every = [
            self.simulation.run(frozenset(saved)).plan
            for count in range(9)
            for saved in itertools.combinations(range(8), count)
        ]
        for peak in sorted({plan.peak for plan in every}):
            choice = choose(self.frontier, Limits(peak))
            self.assertTrue(choice.fits)
            self.assertEqual(
                choice.plan.cost, min(p.cost for p in every if p.peak <= peak)
            )

    def test_nothing_fits_is_a_result(self):
        lowest = self.frontier[0]
        choice = choose(self.frontier, Limits(lowest.peak - 1))
        self.assertFalse(choice.fits)
        self.assertTrue(choice.plan == lowest)

    def test_the_peak_wins_over_the_bytes_held(self):
        choice = choose(self.frontier, Limits(self.frontier[0].peak, held=0))
        self.assertEqual((choice.fits, choice.meets_held), (True, False))
        self.assertEqual(choose(self.frontier, Limits(10**6, held=0)).plan.held, 0)


if __name__ == "__main__":
    run_tests()
