# Owner(s): ["module: functorch"]
import contextlib
from unittest import mock

from knapsack_utils import best_by_weight, FAMILIES, instance, solve, SolverTestCase

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.solver import (
        hirschberg,
        reductions,
        tensor_rows,
    )


@contextlib.contextmanager
def rows_as(form):
    """Push even tiny problems through the code for long rows."""
    with contextlib.ExitStack() as stack:

        def set_to(module, name, value):
            stack.enter_context(mock.patch.object(module, name, value))

        set_to(tensor_rows, "_LONGEST_LIST", 2)
        set_to(tensor_rows, "_CHUNK", 37)
        set_to(hirschberg, "_FIRST_CORE", 3)
        set_to(reductions, "_MANY_KINDS", 0)
        if form == "sparse":
            set_to(tensor_rows, "MAX_CELLS", 0)
        if form == "mixed":
            set_to(tensor_rows, "_SPARSE_POINT_WORK", 8)
        yield


@instantiate_parametrized_tests
class TestAccelerations(SolverTestCase):
    @parametrize("family", FAMILIES)
    @parametrize("form", ["sparse", "dense", "mixed"])
    def test_matches_independent_dp(self, family, form):
        with rows_as(form):
            for seed in range(25):
                problem = instance(family, seed)
                self.assertOptimal(*problem, best_by_weight(*problem))

    @parametrize("form", ["sparse", "dense"])
    def test_ignores_ambient_modes_and_threads(self, form):
        problem = instance("correlated", 3)
        self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        with rows_as(form):
            expected = solve(*problem, scale=1)
            torch.set_default_dtype(torch.bfloat16)
            for threads, mode in [(1, FakeTensorMode()), (3, torch.device("meta"))]:
                torch.set_num_threads(threads)
                with mode:
                    result = solve(*problem, scale=1)
                self.assertEqual(result, expected)

    def test_items_that_round_alike_are_merged_and_the_first_is_saved(self):
        self.assertEqual(solve([0.10001, 0.1], [7, 7], 0.1)[1], [0])

    def test_memory_does_not_grow_with_the_items(self):
        def buffer_bytes(n):
            # Even weights cannot fill an odd capacity, and the odd item never helps.
            weights = [*range(200, 200 + 2 * n, 2), 4001]
            with mock.patch.object(torch, "empty", wraps=torch.empty) as empty:
                solve(weights, [*weights[:-1], 4000], 4001, scale=1)
            return sum(call.args[0] for call in empty.call_args_list)

        with mock.patch.object(hirschberg, "_FIRST_CORE", 10**6):
            self.assertGreater(buffer_bytes(100), 0)
            self.assertLess(buffer_bytes(800), 2 * buffer_bytes(100))


if __name__ == "__main__":
    run_tests()
