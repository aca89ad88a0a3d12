# Owner(s): ["module: functorch"]
import contextlib
import itertools
import json
import math
import random
from fractions import Fraction
from pathlib import Path
from unittest import mock

from hypothesis import given, settings, strategies as st
from knapsack_utils import (
    best_by_weight,
    FAMILIES,
    hard_instance,
    instance,
    SolverTestCase,
)
from memory_budget_utils import (
    BACKENDS,
    BudgetTestCase,
    EXACT,
    mlp,
    mlp_args,
    train_step,
)

import torch
from torch._functorch._activation_checkpointing.knapsack import (
    dp_knapsack,
    dp_knapsack_sliding_hirschberg as solve,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing import knapsack
    from torch._functorch._activation_checkpointing.solver import (
        limits,
        rows,
    )
    from torch._functorch._activation_checkpointing.solver.shares import bytes_allowed


GRAPHS = json.loads(Path(__file__).with_name("knapsack_graphs.json").read_text())
LIMITS_LOG = "torch._functorch._activation_checkpointing.solver.limits"
NAN, INF = math.nan, math.inf
seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def brute_force(weights, values, capacity):
    return max(
        sum(Fraction(v) for v in itertools.compress(values, picks))
        for picks in itertools.product((0, 1), repeat=len(weights))
        if sum(itertools.compress(weights, picks)) <= capacity
    )


@instantiate_parametrized_tests
class TestSolver(SolverTestCase):
    def test_result_format(self):
        self.assertExpectedInline(
            str(solve([0.4, 0.3, 0.2, 0.3], [5, 4, 1, 4], 0.6)),
            """(8.0, [1, 3], [2, 0])""",
        )
        self.assertExpectedInline(str(solve([], [], 1.0)), """(0.0, [], [])""")

    @parametrize(
        "memory,runtime,capacity,saved",
        [
            subtest(([2] * 5, [7] * 5, 6, [0, 1, 2]), "identical_items"),
            subtest(([1, 1], [0, 4], 9, [1]), "zero_runtime"),
            subtest(([1, 0, 1], [-3, -1, 4], 9, [2]), "negative_runtime"),
            subtest(([0, 1], [2, 9], 0, [0]), "weightless"),
            subtest(([0.5, 1.5, 2.0], [1.0, 2.0, 3.0], 2.0, [0, 1]), "tie"),
            subtest(([6, 5, 5], [7, 5, 5], 10, [1, 2]), "exact_fit"),
            subtest(([4, 5, 5], [20, 9, 9], 8, [0]), "capacity_left_over"),
            subtest(([0.2501, 0.25], [3, 2], 0.5, [0]), "one_unit_over"),
            subtest(([1] * 3, [1.0, 1e12, 1.0], 3, [0, 1, 2]), "one_beside_1e12"),
            subtest(([1, 1], [1e300, 1e-300], 2, [0, 1]), "extreme_floats"),
            subtest(([1e305, 2, 3], [1, 0, 1], INF, [0, 2]), "infinite_capacity"),
            subtest(([1e305, 2], [9, 1], 5, [1]), "weight_overflows_float"),
        ],
    )
    def test_saves(self, memory, runtime, capacity, saved):
        self.assertEqual(solve(memory, runtime, capacity)[1], saved)

    @parametrize(
        "memory,runtime,capacity,message",
        [
            subtest(([1, 2], [1], 1, "memory has 2 .* runtime has 1"), "lengths"),
            subtest(([1, -1], [1, 1], 1, r"memory\[1\]"), "negative_weight"),
            subtest(([1, 1, NAN], [1, 1, 0], 1, r"memory\[2\]"), "nan_weight"),
            subtest(([INF], [1], INF, r"memory\[0\]"), "infinite_weight"),
            subtest(([1, 9], [1, NAN], 1, r"runtime\[1\]"), "nan_runtime"),
            subtest(([1, 1], [-INF, 1], 1, r"runtime\[0\]"), "infinite_runtime"),
            subtest(([1], [1], -1e-9, "max_memory"), "negative_capacity"),
            subtest(([], [], NAN, "max_memory"), "nan_capacity"),
        ],
    )
    def test_rejects(self, memory, runtime, capacity, message):
        with self.assertRaisesRegex(ValueError, message):
            solve(memory, runtime, capacity)

    @parametrize("scale", [0, -1, NAN, INF])
    def test_rejects_scale(self, scale):
        with self.assertRaisesRegex(ValueError, "scale"):
            solve([1], [1], 1, scale=scale)

    @seeded
    @given(
        st.lists(st.tuples(st.integers(0, 12), st.integers(-2, 12)), max_size=8),
        st.integers(0, 50),
    )
    def test_integers_match_brute_force(self, items, capacity):
        weights, values = [w for w, _ in items], [v for _, v in items]
        optimum = brute_force(weights, values, capacity)
        self.assertOptimal(weights, values, capacity, optimum)

    @seeded
    @given(
        st.lists(st.tuples(st.integers(0, 10**12), st.floats(0, 1e30)), max_size=7),
        st.integers(0, 3 * 10**12),
    )
    def test_floats_match_brute_force(self, items, capacity):
        weights, values = [w for w, _ in items], [v for _, v in items]
        optimum = brute_force(weights, values, capacity)
        loss = optimum - self.value_of(weights, values, capacity)
        self.assertLessEqual(loss, optimum / 10**12)

    @parametrize("family", FAMILIES)
    def test_matches_independent_dp(self, family):
        for seed in range(25):
            problem = instance(family, seed)
            self.assertOptimal(*problem, best_by_weight(*problem))

    def test_default_scale_poses_the_problem_of_dp_knapsack(self):
        rng = random.Random(0)
        for _ in range(20):
            memory = [rng.random() / 5 for _ in range(15)]
            problem = memory, [rng.randint(1, 99) for _ in memory], rng.random()
            self.assertEqual(solve(*problem)[0], dp_knapsack(*problem)[0])

    @parametrize("name", list(GRAPHS))
    def test_real_graph(self, name):
        items = [
            (w, v) for w, v, n in GRAPHS[name]["bytes_runtime_count"] for _ in range(n)
        ]
        random.Random(0).shuffle(items)
        weights, values = map(list, zip(*items))
        for _, capacity, optimum in GRAPHS[name]["budget_capacity_optimum"]:
            self.assertOptimal(weights, values, capacity, optimum)

    def test_refuses_a_row_past_the_limit(self):
        with mock.patch.object(rows, "MAX_POINTS", 1000):
            with self.assertRaisesRegex(knapsack.KnapsackTooHardError, "smaller scale"):
                solve(*hard_instance(), scale=1)
        self.assertTrue(issubclass(knapsack.KnapsackTooHardError, RuntimeError))

    def test_bounded_work_still_fits_and_logs_a_true_bound(self):
        problem = hard_instance(24)
        optimum = self.value_of(*problem)
        with self.assertLogs(LIMITS_LOG) as logs:
            value, saved, _ = knapsack.solve_knapsack(
                *problem, cap=limits.WorkCap(10**5)
            )
        self.assertLessEqual(sum(problem[0][i] for i in saved), problem[2])
        self.assertTrue(value == sum(problem[1][i] for i in saved))
        self.assertLess(value, optimum)
        percent = logs.records[0].args[1]
        self.assertLessEqual(100 * (optimum - value) / optimum, percent)
        self.assertLess(percent, 10)


def side_by_side(x, weights):
    return sum((x @ weight).cos().sum() for weight in weights)


def side_by_side_args(widths):
    weights = [torch.randn(4, width, requires_grad=True) for width in widths]
    return torch.randn(8, 4, requires_grad=True), weights


@instantiate_parametrized_tests
class TestPartitioner(BudgetTestCase):
    def test_a_budget_of_k_over_total_admits_exactly_k(self):
        for total in (49, 1000, 3 * 10**11 + 7):
            for k in [*range(50), total // 3, total - 1]:
                self.assertTrue(bytes_allowed(k / total, total) == k)
                below = math.nextafter(k / total, 0)
                self.assertTrue(bytes_allowed(below, total) == max(k - 1, 0))

    @parametrize("columns", [20001, 20002, 20003])
    def test_solves_in_bytes(self, columns):
        # The narrow products weigh nothing on the 1e-4 grid.
        widths = [30011, 20000, 1, 2]
        args = side_by_side_args(widths)
        step = train_step(side_by_side, args, columns / sum(widths), EXACT)
        self.assertEqual(step.held, columns * 8 * 4)

    def test_a_hard_knapsack_does_not_fail_the_compile(self):
        widths = [101, 103, 107, 109, 113]
        with mock.patch.object(rows, "_LIST_POINT_WORK", 1 << 40):
            with self.assertLogs(LIMITS_LOG):
                step = train_step(side_by_side, side_by_side_args(widths), 0.5, EXACT)
        self.assertLessEqual(step.held, 0.5 * sum(widths) * 8 * 4)

    @parametrize("backend", BACKENDS)
    def test_compile(self, backend):
        full = train_step(mlp, mlp_args(), backend=backend)
        step = train_step(mlp, mlp_args(), 0.5, EXACT, backend)
        self.assertEqual(step.grads, full.grads)
        self.assertGreater(step.held, 0)
        self.assertLessEqual(step.held, full.held / 2)


if __name__ == "__main__":
    run_tests()
