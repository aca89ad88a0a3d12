# Owner(s): ["module: functorch"]
import copy
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from memory_budget_utils import BudgetTestCase, count, EXACT, mlp, mlp_args, train_step

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


LOG = "torch._functorch._activation_checkpointing.memory_budget.stock.saved_budget"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def widening(x, weights):
    """Min-cut would rather save the wider tensor, which is nearer the backward."""
    total = 0
    for weight in weights:
        h = x @ weight
        for _ in range(12):
            h = h + 1
        total = total + F.pad(h, (0, 4)).flip(1).sin().sum()
    return total


def widening_args():
    weights = [torch.randn(8, 32, requires_grad=True) for _ in range(4)]
    return torch.randn(64, 8, requires_grad=True), weights


def with_dropout(x, weights):
    for weight in weights:
        x = F.dropout(torch.tanh(x @ weight), 0.2)
    return x.square().sum()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(mlp_args((32,) * 5)[1])

    def forward(self, x):
        return with_dropout(x, self.weights)


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Net()
    torch.manual_seed(rank)
    x = torch.randn(512, 32)
    results = []
    for budget in (1.0, 0.3):
        ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        step = train_step(ddp, (x,), budget, EXACT)
        results.append((step.saved, step.held, [p.grad for p in ddp.parameters()]))
    torch.save(results, Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()


@instantiate_parametrized_tests
class TestSavedBudget(BudgetTestCase):
    @parametrize("budget,products_kept", [(0.23, 1), (0.45, 2), (0.67, 3), (0.89, 4)])
    def test_fits_without_giving_up_a_product(self, budget, products_kept):
        args = widening_args()
        full = train_step(widening, args)
        step = train_step(widening, args, budget, EXACT)
        self.assertLessEqual(step.size, budget * full.size)
        self.assertEqual(count(step, "mm") - count(full, "mm"), 4 - products_kept)
        self.assertEqual(step.grads, full.grads)
        self.assertEqual(step.warnings, [])

    def test_keeps_an_item_that_has_several_results(self):
        def net(x, weights):
            return widening(x, weights) + (x @ weights[0]).max(0).values.sin().sum()

        args = widening_args()
        full = train_step(net, args)
        step = train_step(net, args, 0.7, EXACT)
        self.assertLessEqual(step.size, 0.7 * full.size)
        self.assertEqual(count(step, "max.dim"), 0)
        self.assertEqual(step.grads, full.grads)

    def test_other_solvers_keep_their_plan_and_log_the_overrun(self):
        full = train_step(widening, widening_args())
        with self.assertLogs(LOG) as logs:
            step = train_step(widening, widening_args(), 0.45, "dp")
        self.assertGreater(step.size, 0.45 * full.size)
        self.assertIn(EXACT, logs.output[0])

    @parametrize("budget", [0.25, 0.4, 0.55, 0.7])
    def test_generator_states_count(self, budget):
        full = train_step(with_dropout, mlp_args())
        step = train_step(with_dropout, mlp_args(), budget, EXACT)
        states = count(step, "run_with_rng_state") * torch.get_rng_state().nbytes
        self.assertLessEqual(step.size + states, budget * full.size)

    @parametrize("budget", [0.0, 0.01])
    def test_warns_once_with_the_lowest_reachable_budget(self, budget):
        (message,) = train_step(with_dropout, mlp_args(), budget, EXACT).warnings
        self.assertIn(
            f"{4 * torch.get_rng_state().nbytes} bytes must be saved", message
        )
        lowest = float(re.search(r"reachable budget is ([\d.]+)\.$", message)[1])
        for nearby, warnings in [(lowest, 0), (lowest * 0.99, 1)]:
            step = train_step(with_dropout, mlp_args(), nearby, EXACT)
            self.assertEqual(len(step.warnings), warnings)

    def test_no_warning_when_budget_0_is_reachable(self):
        self.assertEqual(train_step(mlp, mlp_args(), 0.0, EXACT).warnings, [])

    @unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
    def test_ddp_ranks_agree(self):
        with tempfile.TemporaryDirectory() as folder:
            with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=LOOPBACK):
                torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
            ranks = [torch.load(Path(folder, f"{rank}.pt")) for rank in range(2)]
        self.assertEqual(ranks[0], ranks[1])
        (_, full_held, full_grads), (_, held, grads) = ranks[0]
        self.assertLess(held, full_held / 2)
        self.assertEqual(grads, full_grads)


if __name__ == "__main__":
    run_tests()
