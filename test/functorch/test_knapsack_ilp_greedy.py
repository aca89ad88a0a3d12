# Owner(s): ["module: functorch"]
import random
import unittest

from memory_budget_utils import BudgetTestCase, mlp, mlp_args, train_step

from torch._functorch._activation_checkpointing.knapsack import (
    dp_knapsack,
    greedy_knapsack,
    ilp_knapsack,
)
from torch.testing._internal.common_utils import run_tests, TEST_SCIPY


@unittest.skipUnless(TEST_SCIPY, "needs SciPy")
class TestIlp(BudgetTestCase):
    def test_returned_set_is_optimal(self):
        rng = random.Random(0)
        for trial in range(60):
            units = [rng.randint(500, 2000) for _ in range(10)]
            # Nearly equal ratios put many sets within SciPy's default gap.
            runtimes = [u * (trial % 2) * 100 + rng.randint(1, 999) for u in units]
            problem = [u / 1e4 for u in units], runtimes, rng.randint(3000, 9000) / 1e4
            total, saved, _ = ilp_knapsack(*problem)
            self.assertTrue(total == sum(runtimes[i] for i in saved))
            self.assertTrue(total == dp_knapsack(*problem)[0])

    def test_never_over_capacity(self):
        self.assertEqual(ilp_knapsack([0.5, 0.5 + 1e-8], [1, 2], 1.0)[1], [1])
        self.assertEqual(ilp_knapsack([1e-10, 0], [1, 2], 0.0)[1], [1])

    def test_empty_input(self):
        self.assertEqual(ilp_knapsack([], [], 0.5), (0.0, [], []))


class TestGreedy(BudgetTestCase):
    def test_weightless_item_is_saved(self):
        self.assertEqual(greedy_knapsack([0.6, 0.0], [5, 1], 0.5), (1.0, [1], [0]))

    def test_empty_activation(self):
        def net(x, weights):
            return mlp(x, weights) + mlp(x[:0], weights)

        step = train_step(net, mlp_args(), 0.3, "greedy")
        self.assertEqual(step.grads, train_step(net, mlp_args()).grads)


if __name__ == "__main__":
    run_tests()
