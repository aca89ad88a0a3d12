# Owner(s): ["module: functorch"]
from memory_budget_utils import BudgetTestCase, EXACT, mlp_args, train_step

import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import run_tests


def matmuls(x, weights):
    for weight in weights:
        x = x @ weight
    return x.sum()


class TestCacheKey(BudgetTestCase):
    def hits(self, solver, estimator):
        counters.clear()
        train_step(
            matmuls,
            mlp_args(),
            0.5,
            solver,
            "inductor",
            activation_memory_budget_runtime_estimator=estimator,
            enable_autograd_cache=True,
        )
        return counters["aot_autograd"]["autograd_cache_hit"]

    @torch._inductor.config.patch(fx_graph_cache=True, fx_graph_remote_cache=False)
    def test_solver_and_estimator_are_in_the_key(self):
        settings = [("dp", "flops"), (EXACT, "flops"), ("dp", "testing")]
        with fresh_cache():
            self.assertEqual([self.hits(*pair) for pair in settings], [0, 0, 0])
            self.assertEqual([self.hits(*pair) for pair in settings], [1, 1, 1])


if __name__ == "__main__":
    run_tests()
