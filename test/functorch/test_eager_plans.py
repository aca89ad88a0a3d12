# Owner(s): ["module: functorch"]
"""How the measurements of uncompiled code become a plan, and when that plan ends."""

import contextlib
import math

from memory_budget_utils import BudgetTestCase

import torch
from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.runtime import (
        call_sizes,
        eager_profile,
        script_checkpoints,
    )
    from torch._functorch._activation_checkpointing.memory_budget.tape import schedule


def profile_of(elements=0):
    """A step with 100 bytes of weights, which held 20 of its 200 of activations."""
    profile = eager_profile.EagerProfile()
    peaks = [
        (schedule.Sample(0, 0, 0), 110),
        (schedule.Sample(9, 20, 200), 130),
        (schedule.Sample(5, 10, 100, own=100), 210),
    ]
    profile.add_step(peaks, eager_profile.Logits(elements, 4 * elements))
    return profile


class TestEagerProfile(BudgetTestCase):
    def test_with_room_there_is_no_tape(self):
        plan = profile_of().plan(520, fixed=100)
        self.assertIsNone(plan.allowance)
        self.assertEqual(plan.reach, 2)

    def test_without_it_the_tape_gets_what_the_highest_peak_leaves(self):
        plan = profile_of().plan(250, fixed=100)
        self.assertEqual((plan.is_faster, plan.reach), (True, 1))
        self.assertEqual(plan.allowance.room_at(5), 50)
        self.assertEqual(plan.allowance.passing_at(9, 0), 140)

    def test_heads_are_chunked_until_an_eager_loss_fits(self):
        plans = [profile_of(elements=10).plan(limit, 100) for limit in (469, 470)]
        self.assertEqual([plan.chunks_heads for plan in plans], [True, False])


class TestCallSizes(BudgetTestCase):
    def test_a_longer_sequence_counts_by_its_square(self):
        sizes = call_sizes.CallSizes()
        self.assertEqual(sizes.growth("model", [torch.empty(4, 100)]), math.inf)
        sizes.end_step(is_measured=True)
        shapes = (2, 100), (8, 100), (2, 200), (4, 200)
        growths = [sizes.growth("model", [torch.empty(shape)]) for shape in shapes]
        self.assertEqual(growths, [0.5, 2, 2, 4])
        self.assertEqual(sizes.growth("other", [torch.empty(1, 1)]), math.inf)

    def test_only_a_measured_step_makes_a_size_known(self):
        sizes = call_sizes.CallSizes()
        for rows, is_measured in ((1, True), (3, False)):
            sizes.growth("model", [torch.empty(rows, 100)])
            sizes.end_step(is_measured)
        self.assertEqual(sizes.growth("model", [torch.empty(3, 100)]), 3)

    def test_more_calls_before_a_backward_pass(self):
        sizes = call_sizes.CallSizes()
        sizes.repeats("model")
        sizes.end_batch()
        sizes.end_step(is_measured=True)
        self.assertEqual([sizes.repeats("model") for _ in range(3)], [1, 2, 3])


class TestScriptCheckpoints(BudgetTestCase):
    def test_only_redundant_ones_are_skipped_and_only_with_room(self):
        checkpoints = script_checkpoints.ScriptCheckpoints()
        for key, function in (("pure", torch.sin), ("norm", torch.nn.BatchNorm1d(4))):
            watched = checkpoints.watched(key, lambda x, f=function: f(2 * x))
            x = torch.randn(4, 4, requires_grad=True)
            y = torch.utils.checkpoint.checkpoint(watched, x, use_reentrant=False)
            y.sum().backward()
        self.assertFalse(checkpoints.start_skipping(room=-1))
        self.assertTrue(checkpoints.start_skipping(room=1000))
        skipped = [checkpoints.may_skip(key) for key in ("pure", "norm", "new")]
        self.assertEqual(skipped, [True, False, False])
        self.assertTrue(checkpoints.stop_skipping())
        self.assertFalse(checkpoints.start_skipping(room=1000))


if __name__ == "__main__":
    run_tests()
