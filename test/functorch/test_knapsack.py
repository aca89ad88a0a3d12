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
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing import hirschberg_tensors, knapsack
    from torch._functorch._activation_checkpointing.solver import (
        hirschberg,
        limits,
        reductions,
        rows,
        tensor_rows,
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


def best_by_weight(weights, values, capacity):
    """An exact DP that shares nothing with the solver: no bounds, no halves."""
    best = {0: 0}
    for weight, value in zip(weights, values):
        for used, total in list(best.items()):
            if used + weight <= capacity:
                best[used + weight] = max(best.get(used + weight, 0), total + value)
    return max(best.values())


def instance(family, seed, n=24, top=60):
    rng = random.Random(seed)
    weights = [rng.randint(1, top) for _ in range(n)]
    if family == "uncorrelated":
        values = [rng.randint(1, top) for _ in weights]
    elif family == "correlated":
        values = [w + top // 10 for w in weights]
    elif family == "subset_sum":
        weights = [3 * w + (i == 0) for i, w in enumerate(weights)]
        values = weights
    elif family == "huge_values":
        values = [(w << 70) + rng.randint(0, 3) for w in weights]
    elif family == "int64_values":
        values = [(w << 48) + rng.randint(0, 3) for w in weights]
    elif family == "layers":
        kinds = [(w, w * rng.choice([10**9, 3 * 10**9])) for w in (8, 16, 40, 44)]
        kinds += [(1, 1), (3, 1), (7, 2)]
        weights, values = map(list, zip(*rng.choices(kinds, k=n)))
    elif family == "two_scales":
        values = [w * 10**6 + rng.randint(0, 2) if w % 3 else w for w in weights]
    return weights, values, rng.randint(0, sum(weights))


FAMILIES = [
    "uncorrelated",
    "correlated",
    "subset_sum",
    "huge_values",
    "int64_values",
    "layers",
    "two_scales",
]


def hard_instance(n=36):
    """Bounds prune nothing here, and almost no two subsets weigh the same."""
    rng = random.Random(0)
    weights = [rng.randint(10**14, 2 * 10**14) for _ in range(n)]
    return weights, weights, sum(weights) // 2


@contextlib.contextmanager
def rows_as(form):
    """Push even tiny problems through the code for long rows."""
    with contextlib.ExitStack() as stack:

        def set_to(module, name, value):
            stack.enter_context(mock.patch.object(module, name, value))

        if form != "lists":
            set_to(rows, "_LONGEST_LIST", 2)
            set_to(tensor_rows, "_CHUNK", 37)
            set_to(hirschberg, "_FIRST_CORE", 3)
            set_to(reductions, "_MANY_KINDS", 0)
        if form == "sparse":
            set_to(tensor_rows, "MAX_CELLS", 0)
        if form == "mixed":
            set_to(tensor_rows, "_SPARSE_POINT_WORK", 8)
        yield


@instantiate_parametrized_tests
class TestSolver(BudgetTestCase):
    def value_of(self, weights, values, capacity):
        """Solve in whole units, check the result's form and return its exact value."""
        total, saved, recomputed = solve(weights, values, capacity, scale=1)
        self.assertIs(type(total), float)
        self.assertTrue(saved == sorted(saved))
        self.assertTrue(recomputed == sorted(recomputed, reverse=True))
        self.assertTrue(sorted(saved + recomputed) == list(range(len(weights))))
        self.assertLessEqual(sum(weights[i] for i in saved), capacity)
        self.assertTrue(all(values[i] > 0 for i in saved))
        value = sum(Fraction(values[i]) for i in saved)
        self.assertTrue(math.isclose(total, value, rel_tol=1e-12))
        return value

    def assertOptimal(self, weights, values, capacity, optimum):
        # assertEqual would compare large numbers with a tolerance.
        value = self.value_of(weights, values, capacity)
        self.assertTrue(value == optimum, f"{value} != {optimum}")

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
            subtest(([0.10001, 0.1], [7, 7], 0.1, [0]), "identical_once_rounded"),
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
    @parametrize("form", ["lists", "sparse", "dense", "mixed"])
    def test_matches_independent_dp(self, family, form):
        with rows_as(form):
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

    def test_refuses_a_row_past_the_limit(self):
        with mock.patch.object(tensor_rows, "MAX_POINTS", 1000):
            with self.assertRaisesRegex(knapsack.KnapsackTooHardError, "smaller scale"):
                solve(*hard_instance(), scale=1)
        self.assertTrue(issubclass(knapsack.KnapsackTooHardError, RuntimeError))
        self.assertIs(
            hirschberg_tensors.KnapsackTooHardError, knapsack.KnapsackTooHardError
        )

    def test_bounded_work_still_fits_and_logs_a_true_bound(self):
        problem = hard_instance(24)
        optimum = self.value_of(*problem)
        with self.assertLogs(LIMITS_LOG) as logs:
            value, saved, _ = limits.solve_knapsack(*problem, cap=limits.WorkCap(10**5))
        self.assertLessEqual(sum(problem[0][i] for i in saved), problem[2])
        self.assertTrue(value == sum(problem[1][i] for i in saved))
        self.assertLess(value, optimum)
        percent = logs.records[0].args[1]
        self.assertLessEqual(100 * (optimum - value) / optimum, percent)
        self.assertLess(percent, 5)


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
