# Owner(s): ["module: functorch"]
import contextlib
import math
import pickle
import warnings

from peak_memory_utils import PeakTestCase
from test_peak_memory_model import with_rules

from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.partition.planner import (
        Planner,
        PlannerOptions,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan.plan import (
        CheckResult,
    )


def with_planner(examine):
    def plan(rules, backend):
        examine(Planner(rules, backend, rules.joint.default_plan, PlannerOptions()))

    with_rules(plan)


class TestPlanner(PeakTestCase):
    def test_decides_without_a_word_or_a_change(self):
        def examine(planner):
            graph = planner.variants.original.joint.graph
            before = str(graph)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                self.assertIsNone(planner.fastest_within(0, math.inf))
                lowest = planner.check(planner.lowest()).peak
            self.assertIsNotNone(planner.fastest_within(lowest, math.inf))
            self.assertLess(lowest, planner.check(planner.default).peak / 2)
            self.assertEqual(str(graph), before)

        with_planner(examine)

    def test_the_backend_has_the_last_word(self):
        def examine(planner):
            def check(plan, partition, enough):
                return CheckResult([0], [planner.estimate(plan).peak + 300_000], 0)

            planner.backend.check = check
            limit = planner.estimate(planner.default).peak
            plan = planner.fastest_within(limit, math.inf)
            self.assertLessEqual(planner.estimate(plan).peak, limit - 300_000)

        with_planner(examine)

    def test_a_table_is_plain_data(self):
        def examine(planner):
            costs, backend = planner.estimates, planner.backend
            table = pickle.loads(pickle.dumps(planner.table))
            self.assertTrue(table.costs(backend.sizes, backend.output_use) == costs)

        with_planner(examine)


if __name__ == "__main__":
    run_tests()
