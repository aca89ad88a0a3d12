# Owner(s): ["module: functorch"]
import math

from memory_budget_utils import (
    BudgetTestCase,
    failing_flop_formula,
    mlp,
    mlp_args,
    train_step,
)

import torch
import torch.nn.functional as F
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


@instantiate_parametrized_tests
class TestSettings(BudgetTestCase):
    @parametrize("budget", [math.nan, -0.1, 1.5, "0.5", None])
    def test_bad_budget(self, budget):
        with self.assertRaisesRegex(RuntimeError, f"memory budget.*is {budget!r}"):
            train_step(mlp, mlp_args(), budget, "greedy")

    def test_unknown_solver(self):
        with self.assertRaisesRegex(RuntimeError, "pd. Choose from dp, .*greedy"):
            train_step(mlp, mlp_args(), 0.3, "pd")

    def test_unknown_estimator(self):
        estimator = {"activation_memory_budget_runtime_estimator": "flop"}
        with self.assertRaisesRegex(RuntimeError, "flop. Choose from flops, profile"):
            train_step(mlp, mlp_args(), 0.3, **estimator)

    def test_a_flop_formula_that_raises(self):
        with failing_flop_formula(torch.ops.aten.mm):
            step = train_step(mlp, mlp_args(), 0.4)
        self.assertEqual(step.grads, train_step(mlp, mlp_args()).grads)

    @parametrize("dynamic", [False, True])
    def test_profile_estimator_on_cpu(self, dynamic):
        def net(x, weights, labels):
            for weight in weights:
                x = torch.tanh(x @ weight)
            return F.cross_entropy(x, labels) + x.gather(1, labels[:, None]).sin().sum()

        args = (*mlp_args(), torch.arange(128) % 32)
        estimator = {"activation_memory_budget_runtime_estimator": "profile"}
        full = train_step(net, args, dynamic=dynamic)
        step = train_step(net, args, 0.4, dynamic=dynamic, **estimator)
        self.assertEqual(step.grads, full.grads)
        self.assertLess(step.held, full.held)


if __name__ == "__main__":
    run_tests()
