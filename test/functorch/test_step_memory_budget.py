# Owner(s): ["module: functorch"]
import contextlib
import os
import re
import subprocess
import sys
import unittest
import warnings
from unittest import mock

from memory_budget_utils import lenient, our_warnings, slow
from peak_memory_utils import Blocks, LanguageModel, PeakTestCase, Run
from training_utils import by_block, DEVICE, ROWS, Training, TrainingTestCase

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.utils import fresh_cache
from torch.optim import optimizer as optimizers
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils.checkpoint import checkpoint


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.hooks import process
    from torch._functorch._activation_checkpointing.memory_budget.partition import (
        planner,
    )
    from torch._functorch._activation_checkpointing.memory_budget.runtime import (
        graph_planner,
    )
    from torch._functorch._activation_checkpointing.memory_budget.runtime.sharing import (
        BudgetSharing,
    )


@instantiate_parametrized_tests
class TestStepBudget(TrainingTestCase):
    @parametrize("backend", ["aot_eager", slow("inductor")])
    @parametrize("graphs", ["one", "blocks"])
    def test_fits_and_keeps_the_losses(self, graphs, backend):
        torch.manual_seed(0)
        want = Training(Blocks(6), None).steps()
        torch.manual_seed(0)
        net = Blocks(6)
        net = (
            by_block(net, backend)
            if graphs == "blocks"
            else torch.compile(net, backend=backend)
        )
        run = Training(net)
        with self.assertLogs(graph_planner.log) as logs:
            self.assertEqual(run.steps(), want)
        self.assertRegex(*logs.output, "measured at .* Compiling again")
        self.assertUsesTheBudget(run)

        report = torch.compiler.memory_report()
        self.assertTrue(report.is_final)
        self.assertEqual(report.predicted_peak, report.measured_peak, atol=0, rtol=0.03)
        size = sum(parameter.nbytes for parameter in net.parameters())
        self.assertEqual(report.gradients, size)
        self.assertGreaterEqual(report.optimizer_state, 2 * size)
        self.assertEqual(
            sum(g.calls for g in report.graphs), 6 if graphs == "blocks" else 1
        )
        self.assertTrue(0 < report.recompute_share < 1 / 3)
        self.assertRegex(str(report), r"measured peak +\d+\.\d\d MB")

    def test_a_roomy_budget_ends_with_the_plans_of_no_budget(self):
        peaks = []
        for budget in (None, 10**9):
            run = Training(by_block(Blocks(6)), budget)
            run.steps()
            peaks.append(run.peak())
        self.assertEqual(*peaks)
        self.assertEqual(torch.compiler.memory_report().recompute_share, 0)
        self.assertEqual(sum(run.compiles[1:]), 0)

    def test_a_faster_plan_is_neither_traced_nor_searched_for_again(self):
        run = Training(by_block(Blocks(6)))
        run.step()
        traced = counters["stats"]["unique_graphs"]
        with mock.patch.object(planner, "find_frontier", side_effect=AssertionError):
            run.steps()
        self.assertGreater(sum(run.compiles[1:]), 0)
        self.assertEqual(counters["stats"]["unique_graphs"], traced)
        self.assertUsesTheBudget(run)

    def test_splits_rows_to_get_below_the_logits(self):
        net = torch.compile(LanguageModel(), backend="aot_eager")
        run = Training(
            net, make=lambda rows: torch.randint(2048, (rows,), device=DEVICE)
        )
        run.steps()
        self.assertEqual(run.warnings, [])
        self.assertLessEqual(torch.compiler.memory_report().measured_peak, run.budget)
        self.assertLessEqual(run.peak(), run.budget)

    def test_a_large_gradient_crosses_a_graph_break(self):
        class Net(Blocks):
            def forward(self, x):
                wide = self.blocks(x).repeat(1, 8)
                torch._dynamo.graph_break()
                return wide.square().mean()

        run = Training(torch.compile(Net(6), backend="aot_eager"), 30_000_000)
        run.steps()
        self.assertFalse(run.warnings)
        self.assertLessEqual(run.peak(), run.budget)

    def test_a_batch_that_outgrows_the_plans_fits_at_once(self):
        run = Training(by_block(Blocks(6)))
        for rows in (500, 700, 600, 650, 600):
            run.step(rows)
        self.assertTrue(torch.compiler.memory_report().is_final)
        run.steps(3)
        self.assertUsesTheBudget(run)

    def test_a_batch_that_outgrows_the_first_plan_fits_at_once(self):
        net = torch.compile(LanguageModel(), backend="aot_eager", dynamic=True)
        run = Training(net, make=lambda rows: torch.randint(2048, (rows,)))
        run.step(96)
        run.steps(2)
        self.assertEqual(run.warnings, [])
        self.assertLessEqual(torch.compiler.memory_report().measured_peak, run.budget)

    def test_logits_that_the_script_drops_are_counted_once(self):
        class Net(LanguageModel):
            def forward(self, tokens):
                return compiled(self, tokens)[0]

        compiled = torch.compile(LanguageModel.forward)
        net = Net(0, returns_logits=True)
        run = Training(net, 46_000_000, lambda rows: torch.randint(2048, (rows,)))
        run.steps()
        report = torch.compiler.memory_report()
        self.assertEqual(run.warnings, [])
        self.assertEqual(report.predicted_peak, report.measured_peak, atol=0, rtol=0.03)

    def test_a_second_optimizer_is_allowed_for(self):
        run = Training(by_block(Blocks(6)))
        run.steps()
        weight = nn.Parameter(torch.zeros(60_000, 4, device=DEVICE))
        weight.grad, other = torch.zeros_like(weight), torch.optim.AdamW([weight])
        for _ in range(4):
            other.step()
            run.step()
        self.assertUsesTheBudget(run)

    def test_a_larger_model_beside_it_does_not_spoil_the_first_plan(self):
        _teacher = nn.Linear(4096, 2048, device=DEVICE).requires_grad_(False)
        with config.patch(activation_peak_memory_split_rows=False):
            run = Training(torch.compile(Blocks(6), backend="aot_eager"))
            run.steps()
        self.assertUsesTheBudget(run)

    def test_one_block_that_is_called_many_times(self):
        net = Blocks(1)
        net.blocks = nn.Sequential(*[by_block(net).blocks[0]] * 8)
        run = Training(net)
        run.steps()
        self.assertUsesTheBudget(run)

    def test_a_checkpoint_around_a_compiled_block(self):
        class Net(Blocks):
            def forward(self, x):
                for block in self.blocks:
                    x = checkpoint(block, x, use_reentrant=False)
                return x.square().mean()

        run = Training(by_block(Net(6)))
        run.steps()
        self.assertEqual(run.warnings, [])
        self.assertLessEqual(run.peak(), run.budget)

    def test_a_loop_with_no_optimizer(self):
        run = Training(by_block(Blocks(6)))
        run.optimizer = None
        run.steps(8)
        self.assertUsesTheBudget(run)

    def test_says_once_what_budget_would_do(self):
        def train(budget):
            run = Training(by_block(Blocks(6)), budget)
            run.steps(6)
            return run.warnings, run.budget - budget

        (message,), others = train(2 << 20)
        self.assertRegex(
            message, "cannot be met.*parameters.*optimizer state.*Block.forward"
        )
        lowest = int(re.search(r"\((\d+) bytes\)", message)[1])
        self.assertEqual(train(lowest - others)[0], [])

    def test_a_prediction_that_was_too_low_is_mended(self):
        assign = BudgetSharing.assign

        def too_much(sharing, snapshot, limit, *rest):
            return assign(sharing, snapshot, limit + 4_000_000, *rest)

        run = Training(by_block(Blocks(6)))
        with mock.patch.object(BudgetSharing, "assign", too_much):
            run.steps(6)
        self.assertIn("more than was predicted", *run.warnings)
        self.assertLessEqual(run.peak(), run.budget)

    @lenient()
    def test_a_failure_to_plan_costs_only_time(self):
        run = Training(by_block(Blocks(6)))
        with mock.patch.object(BudgetSharing, "assign", side_effect=KeyError("oh")):
            run.steps()
        self.assertRegex(*run.warnings, "KeyError.*lowest plans are kept")
        self.assertLessEqual(run.peak(), run.budget)

    def test_does_not_compile_again_where_that_is_an_error(self):
        run = Training(by_block(Blocks(6)))
        run.step()
        with torch.compiler.set_stance("fail_on_recompile"):
            run.steps()
        self.assertLessEqual(run.peak(), run.budget)

    def test_the_users_profiler_comes_first(self):
        run = Training(by_block(Blocks(6)))
        run.step()
        with torch.profiler.profile(profile_memory=True) as profiler:
            run.steps(2)
        names = [event.name for event in profiler.events()]
        self.assertEqual(names.count("Optimizer.step#AdamW.step"), 2)
        self.assertFalse([name for name in names if "memory_budget::mark" in name])
        run.steps()
        self.assertUsesTheBudget(run)

    def test_with_no_budget_it_measures_only_when_asked(self):
        hooks = len(optimizers._global_optimizer_post_hooks)
        run = Training(by_block(Blocks(6)), None)
        run.steps(2)
        self.assertEqual(len(optimizers._global_optimizer_post_hooks), hooks)
        self.assertFalse(torch.autograd._profiler_enabled())
        self.assertGreater(torch.compiler.memory_report().optimizer_state, 0)
        run.steps(3)
        report = torch.compiler.memory_report()
        self.assertEqual(
            (report.budget, run.warnings, sum(run.compiles[2:])), (None, [], 0)
        )
        self.assertEqual(report.measured_peak, run.peak(), atol=0, rtol=0.001)

    @slowTest
    def test_a_second_run_finds_every_plan_in_the_cache(self):
        with fresh_cache():
            for _ in range(2):
                counters.clear()
                Training(by_block(Blocks(6), "inductor")).steps()
        self.assertEqual(counters["aot_autograd"]["autograd_cache_miss"], 0)
        self.assertGreaterEqual(counters["aot_autograd"]["autograd_cache_hit"], 2)
        graphs = process.controller.graphs.graphs
        plans = [plan for graph in graphs for plan in graph.faster_plans.values()]
        self.assertTrue(plans and all(plan.record.check for plan in plans))

    def test_the_variable(self):
        def run(value):
            code = "import torch; torch.ones(1, requires_grad=True).sum().backward()"
            variables = os.environ | {"TORCH_MEMORY_BUDGET": value}
            return subprocess.run(
                [sys.executable, "-c", code],
                env=variables,
                capture_output=True,
                text=True,
            ).stderr

        self.assertIn("TORCH_MEMORY_BUDGET is '24', but must be", run("24"))
        self.assertEqual(run("24GiB"), "")


class TestBudgetForOneGraph(PeakTestCase):
    def test_warns_once_if_graphs_exceed_it_together(self):
        for count, expected in ((2, 0), (8, 1)):
            torch._dynamo.reset()
            net, x = by_block(Blocks(count)), torch.randn(ROWS, 32)
            with (
                config.patch(activation_peak_memory_budget="20000kB"),
                warnings.catch_warnings(record=True) as caught,
            ):
                warnings.simplefilter("always")
                for _ in range(3):
                    net(x).backward()
            said = [m for m in our_warnings(caught) if "set_memory_budget" in m]
            self.assertEqual(len(said), expected)

    @unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
    def test_the_pieces_that_ddp_cuts_share_it(self):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback):
            dist.init_process_group(
                "gloo", rank=0, world_size=1, store=dist.HashStore()
            )
        self.addCleanup(dist.destroy_process_group)
        run = Run(Blocks(8, 128), "25MB")
        run.forward = nn.parallel.DistributedDataParallel(run.forward, bucket_cap_mb=1)
        counters.clear()
        # In its second step DDP makes its buckets anew.
        peaks = [run.peak(torch.randn(1024, 128)) for _ in range(2)]
        self.assertLessEqual(peaks[1], 25e6)
        self.assertEqual(run.warnings, [])
        self.assertGreater(counters["aot_autograd"]["ok"], 2)


if __name__ == "__main__":
    run_tests()
