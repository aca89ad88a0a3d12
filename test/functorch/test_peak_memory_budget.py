# Owner(s): ["module: functorch"]
import contextlib
import functools
import math
import re
import unittest
import warnings
from unittest import mock

from memory_budget_utils import (
    BACKENDS,
    BudgetTestCase,
    count,
    failing_flop_formula,
    lenient,
    mlp,
    mlp_args,
    train_step,
)
from peak_memory_utils import Blocks, LanguageModel, peak_of, PeakTestCase, Run

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.utils import fresh_cache
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils.checkpoint import checkpoint


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.partition import (
        planner,
    )
    from torch._functorch._activation_checkpointing.memory_budget.settings import (
        parse_peak_budget,
    )


def block(x, up, down, p=0.0):
    h = F.gelu(F.layer_norm(x, x.shape[-1:]) @ up) @ down
    return x + (F.dropout(h, p) if p else h)


def stack(x, weights, block=block):
    for up, down in weights:
        x = block(x, up, down)
    return x.square().mean()


def stack_args(layers=6):
    torch.manual_seed(0)
    shapes = [(32, 96), (96, 32)]
    weights = [
        [(torch.randn(s) / 8).requires_grad_() for s in shapes] for _ in range(layers)
    ]
    return torch.randn(1024, 32), weights


def skips(x, weights):
    kept = []
    for weight in weights[:3]:
        x = F.conv2d(x, weight, padding=1).tanh()
        kept.append(x)
    for weight in weights[3:]:
        x = F.silu(F.conv2d(x, weight, padding=1) + kept.pop())
    return x.square().mean()


def skips_args():
    torch.manual_seed(0)
    weights = [(torch.randn(16, 16, 3, 3) / 12).requires_grad_() for _ in range(6)]
    return torch.randn(4, 16, 32, 32), weights


def depthwise(x, weights):
    for weight in weights:
        x = x + F.gelu(F.conv2d(x, weight, padding=3, groups=len(weight)))
    return x.square().mean()


def depthwise_args(channels, dtype=torch.float32, layout=torch.contiguous_format):
    torch.manual_seed(0)
    weights = [torch.randn(channels, 1, 7, 7, dtype=dtype) / 7 for _ in range(8)]
    x = torch.randn(4, channels, 24, 24, dtype=dtype).contiguous(memory_format=layout)
    return x, [weight.requires_grad_() for weight in weights]


def noisy(x, weights):
    for weight in weights:
        x = F.dropout((x @ weight).tanh(), 0.3)
    return x.sum()


NETS = {
    "stack": (stack, stack_args),
    "dropout": (
        functools.partial(stack, block=functools.partial(block, p=0.2)),
        stack_args,
    ),
    "skips": (skips, skips_args),
}


def measured_step(net, args, peak=None, backend="aot_eager", **settings):
    """Like train_step, with the peak of a second step as the allocator saw it."""
    step = train_step(
        net, args, backend=backend, activation_peak_memory_budget=peak, **settings
    )
    step.peak = peak_of(step.rerun)
    return step


@instantiate_parametrized_tests
class TestSetting(BudgetTestCase):
    @parametrize(
        "setting,size",
        [
            (8e9, 8 * 10**9),
            (4096, 4096),
            ("8e9", 8 * 10**9),
            ("8GiB", 8 << 30),
            ("8 GB", 8 * 10**9),
            ("512mib", 512 << 20),
            ("1.5G", 15 * 10**8),
            ("1B", 1),
            (0.25, 250),
            ("0.25", 250),
            (1, 1000),
            (0, 0),
        ],
        name_fn=lambda setting, _: re.sub(r"\W", "_", repr(setting)),
    )
    def test_accepts(self, setting, size):
        budget = parse_peak_budget(setting)
        self.assertTrue(size == (budget.size or 1000 * budget.share))

    def test_rejects(self):
        for setting in (
            -1,
            math.nan,
            math.inf,
            True,
            "",
            "GB",
            "8 gigs",
            "1,5G",
            "-1G",
            [1],
            10**400,
            -(10**5000),
            "1e999",
        ):
            with self.assertRaisesRegex(ValueError, "^activation_peak.*8GiB"):
                parse_peak_budget(setting)

    def test_compile_shows_the_accepted_forms(self):
        with self.assertRaisesRegex(RuntimeError, "'lots', but must be .*8GiB"):
            train_step(mlp, mlp_args(), activation_peak_memory_budget="lots")

    @torch._inductor.config.patch(fx_graph_cache=True, fx_graph_remote_cache=False)
    @slowTest
    def test_is_in_the_cache_key(self):
        def hits(peak):
            counters.clear()
            settings = {
                "activation_peak_memory_budget": peak,
                "enable_autograd_cache": True,
            }
            train_step(
                lambda x, w: (x @ w[0]).sum(),
                mlp_args(),
                backend="inductor",
                **settings,
            )
            return counters["aot_autograd"]["autograd_cache_hit"]

        with fresh_cache():
            self.assertEqual([*map(hits, ["1GB", "2GB", "1GB"])], [0, 0, 1])


@instantiate_parametrized_tests
class TestPeakBudget(PeakTestCase):
    @parametrize("name", list(NETS))
    def test_measured_peak_fits_and_falls(self, name):
        net, args = NETS[name][0], NETS[name][1]()
        full, lowest = measured_step(net, args), measured_step(net, args, 0)
        (message,) = lowest.warnings
        floor = int(re.search(r"\((\d+) bytes\)", message)[1])
        self.assertLess(floor, 0.8 * full.peak)
        peaks = [full.peak]
        for limit in ((floor + full.peak) // 2, floor):
            step = measured_step(net, args, limit)
            self.assertEqual(step.warnings, [])
            self.assertLessEqual(step.peak, limit)
            self.assertEqual(step.grads, full.grads)
            peaks.append(step.peak)
        self.assertEqual(peaks, sorted(peaks, reverse=True))

    def test_kernel_workspaces_count(self):
        for net, args in (
            (depthwise, depthwise_args(4)),
            (depthwise, depthwise_args(32, layout=torch.channels_last)),
            (depthwise, depthwise_args(4, torch.float64)),
            (noisy, mlp_args((16,) * 7, rows=256)),
        ):
            lowest = measured_step(net, args, 0)
            floor = int(re.search(r"\((\d+) bytes\)", lowest.warnings[0])[1])
            self.assertLessEqual(lowest.peak, floor)

    def test_is_as_good_as_checkpoints_and_stock_budgets(self):
        wrapped = functools.partial(checkpoint, block, use_reentrant=False)
        args = stack_args()
        # Or else the default plan would not read it, and ours must copy it.
        args[0].requires_grad_()
        rivals = [measured_step(functools.partial(stack, block=wrapped), args)]
        rivals += [measured_step(stack, args, budget=b) for b in (0.05, 0.3)]
        for rival in rivals:
            step = measured_step(stack, args, rival.peak)
            self.assertEqual(step.warnings, [])
            self.assertLessEqual(count(step, "aten.mm"), count(rival, "aten.mm"))

    @parametrize("peak", [1, "1TB"])
    def test_a_roomy_budget_keeps_the_default_plan(self, peak):
        step = train_step(stack, stack_args(2), activation_peak_memory_budget=peak)
        self.assertEqual(step.saved, train_step(stack, stack_args(2)).saved)

    def test_both_budgets_hold(self):
        full = measured_step(stack, stack_args())
        step = measured_step(stack, stack_args(), 0.7, budget=0.2)
        self.assertEqual(step.warnings, [])
        self.assertLessEqual(step.size, 0.2 * full.size)
        self.assertLessEqual(step.peak, 0.7 * full.peak)

    def test_the_peak_wins_a_conflict(self):
        full = measured_step(stack, stack_args())
        step = measured_step(stack, stack_args(), 0.5, budget=0.0)
        self.assertRegex("".join(step.warnings), "meets both")
        self.assertLessEqual(step.peak, 0.5 * full.peak)

    @parametrize("peak", [0, 0.9, "1TB"])
    def test_keeps_the_rules(self, peak):
        def net(x, weights, buffer):
            h = checkpoint(block, x * buffer.cos(), *weights[0], use_reentrant=False)
            loss = stack(h, weights[1:]) + (weights[0][1][0] * buffer.sin()).sum()
            buffer.add_(1)
            return loss

        args = (*stack_args(3), torch.rand(32))
        step = train_step(net, args, activation_peak_memory_budget=peak)
        self.assertEqual(step.grads, train_step(net, args, backend=None).grads)
        # Two gradients for each of six products, less the input's, and one product
        # that the checkpoint region must run again.
        self.assertGreaterEqual(count(step, "aten.mm"), 12)

    @parametrize("backend", BACKENDS)
    def test_a_backward_that_allocates_nothing(self, backend):
        for net in (torch.add, lambda a, b: torch.cat([a, b]), lambda a, b: a.t()):
            a, b = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
            torch._dynamo.reset()
            with (
                config.patch(activation_peak_memory_budget=0.5),
                warnings.catch_warnings(record=True) as caught,
            ):
                warnings.simplefilter("always")
                torch.compile(net, backend=backend)(a, b).sum().backward()
            self.assertEqual(a.grad, torch.ones(4, 4))
            self.assertNotIn("could not be planned", str([w.message for w in caught]))

    def test_a_failure_to_plan_is_an_error_in_strict_mode(self):
        with (
            mock.patch.object(planner, "find_frontier", side_effect=KeyError("why")),
            self.assertRaisesRegex(Exception, "KeyError: 'why'"),
        ):
            train_step(stack, stack_args(2), activation_peak_memory_budget=0.5)

    @lenient()
    def test_a_flop_formula_that_raises(self):
        with failing_flop_formula(torch.ops.aten.mm):
            step = train_step(stack, stack_args(), activation_peak_memory_budget=0.6)
        self.assertEqual(step.warnings, [])
        self.assertEqual(step.grads, train_step(stack, stack_args()).grads)

    def test_attention_with_grouped_queries(self):
        def net(q, k):
            return F.scaled_dot_product_attention(q.sin(), k, k, enable_gqa=True).sum()

        args = [torch.randn(1, heads, 8, 8, requires_grad=True) for heads in (4, 2)]
        step = train_step(net, args, activation_peak_memory_budget="1GB")
        self.assertEqual(step.warnings, [])
        self.assertEqual(step.grads, train_step(net, args, backend=None).grads)

    def test_the_warning_says_where_the_peak_is_and_what_to_do(self):
        run = Run(LanguageModel(returns_logits=True), "1MB")
        run.peak(torch.arange(512))
        self.assertRegex(
            *run.warnings,
            r"no plan for model__\d+_joint_\d+ fits.* in the backward pass, at aten\..*"
            r"4.20 MB \[512, 2048\].*return less \(4.20 MB is outputs\)",
        )
        run = Run(Blocks(2), 0)
        run.peak(torch.randn(512, 32))
        self.assertRegex(*run.warnings, r"\[512, 128\] in blocks\.\d\.\d")

    @unittest.skipIf(torch.__version__ < "2.11", "cannot compile fake tensors")
    def test_fake_tensors_give_an_estimate(self):
        with FakeTensorMode():
            run = Run(Blocks(2, 1 << 16), 0)
            with run.listening():
                run.forward(torch.empty(1 << 20, 1 << 16))
        self.assertRegex(*run.warnings, "is an estimate, because the tensors are fake")

    @lenient()
    def test_a_failure_to_plan_costs_only_a_warning(self):
        with mock.patch.object(planner, "find_frontier", side_effect=KeyError("why")):
            step = train_step(stack, stack_args(2), activation_peak_memory_budget=0.5)
        (message,) = step.warnings
        self.assertRegex(message, "budget=0.5 may be exceeded.*KeyError: 'why'")
        self.assertEqual(step.grads, train_step(stack, stack_args(2)).grads)

    @torch._inductor.config.patch(fx_graph_cache=True, fx_graph_remote_cache=False)
    @lenient()
    def test_a_cache_hit_repeats_a_failure_to_plan(self):
        def warnings_and_hits():
            counters.clear()
            run = Run(torch.dot, "1kB", "inductor", enable_autograd_cache=True)
            run.peak(torch.ones(4, requires_grad=True), torch.ones(4))
            return len(run.warnings), counters["aot_autograd"]["autograd_cache_hit"]

        with fresh_cache():
            with mock.patch.object(
                planner.Planner, "fastest_within", side_effect=KeyError
            ):
                self.assertEqual(warnings_and_hits(), (1, 0))
            self.assertEqual(warnings_and_hits(), (1, 1))

    def test_dynamic_shapes_and_graph_breaks(self):
        def net(x, weights):
            first = stack(x, weights[:3])
            torch._dynamo.graph_break()
            return first + stack(x[x[:, 0] > 0], weights[3:])

        eager = train_step(net, stack_args(), backend=None)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            step = train_step(
                net, stack_args(), dynamic=True, activation_peak_memory_budget=0
            )
        self.assertEqual(len(step.warnings), 2)
        self.assertEqual(step.grads, eager.grads)


if __name__ == "__main__":
    run_tests()
