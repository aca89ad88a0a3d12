# Owner(s): ["module: functorch"]
"""A training loop under a budget for the whole run."""

import contextlib
import gc
import warnings

from memory_budget_utils import our_warnings
from peak_memory_utils import peak_of, PeakTestCase

import torch
from torch._dynamo.utils import counters
from torch._functorch import config


with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.runtime import (
        snapshot,
    )


DEVICE = torch.device("cpu")
ROWS = 4096
# Six blocks take about 36 MB with no budget, and 11 MB with checkpoints.
BUDGET = 22_000_000


def by_block(net, backend="aot_eager"):
    for block in net.blocks:
        block.compile(backend=backend)
    return net


def in_use():
    gc.collect()
    return snapshot.take_snapshot(DEVICE)[0].total


class Training:
    def __init__(self, net, budget=BUDGET, make=None):
        torch._dynamo.reset()
        torch.compiler.set_memory_budget(None)
        # Other tests may have left tensors behind.
        self.budget = budget and budget + in_use()
        torch.compiler.set_memory_budget(self.budget)
        self.net, self.warnings, self.compiles = net.to(DEVICE), [], []
        self.optimizer = torch.optim.AdamW(net.parameters())
        self.make = make or (lambda rows: torch.randn(rows, 32, device=DEVICE))

    def step(self, rows=ROWS):
        before = counters["aot_autograd"]["ok"]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loss = self.net(self.make(rows))
            loss.backward()
            if self.optimizer:
                self.optimizer.step()
            self.net.zero_grad()
        self.warnings += our_warnings(caught)
        self.compiles.append(counters["aot_autograd"]["ok"] - before)
        return loss.item()

    def steps(self, count=4):
        torch.manual_seed(0)
        return [self.step() for _ in range(count)]

    def peak(self, rows=ROWS):
        """Measure one more step, as a user would."""
        return in_use() + peak_of(lambda: self.step(rows))


class TrainingTestCase(PeakTestCase):
    def setUp(self):
        super().setUp()
        # Hide what other tests left behind, which a snapshot would count and walk.
        torch._dynamo.reset()
        gc.collect()
        gc.freeze()
        self.addCleanup(gc.unfreeze)
        quickly = config.patch(activation_memory_auto_compile_backend="aot_eager")
        quickly.__enter__()
        self.addCleanup(quickly.__exit__, None, None, None)
        self.addCleanup(torch.compiler.set_memory_budget, None)

    def assertUsesTheBudget(self, run, rows=ROWS, share=0.1):
        self.assertFalse(run.warnings)
        self.assertLessEqual(torch.compiler.memory_report().measured_peak, run.budget)
        unused = run.budget - run.peak(rows)
        self.assertTrue(0 <= unused <= share * BUDGET, unused)
        self.assertEqual(run.compiles[-1], 0)

    def compare(self, build, budget, steps=5):
        """build returns a step, which returns tensors. They must be those of no budget.

        Return the highest peak of a step, less what was there before, and the warnings.
        """
        results = []
        for size in (None, budget):
            gc.collect()
            torch.manual_seed(0)
            others = in_use()
            torch.compiler.set_memory_budget(size and size + others)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                step = build(size is not None)
                results.append([as_array(x) for _ in range(steps) for x in step()])
            if size:
                self.report = torch.compiler.memory_report()
            del step
        self.assertEqual(*results, atol=1e-5, rtol=1e-3)
        return (self.report.measured_peak or 0) - others, our_warnings(caught)

    def assertFits(self, build, budget, steps=5):
        peak, said = self.compare(build, budget, steps)
        self.assertFalse(said)
        self.assertTrue(0 < peak <= budget, peak)


def as_array(x):
    """An array is not counted as a tensor."""
    return x.detach().numpy().copy() if isinstance(x, torch.Tensor) else x


def update(model, optimizer, *results):
    """End a step. Return its results and its gradients, as arrays."""
    found = [*results, *(p.grad for p in model.parameters() if p.grad is not None)]
    arrays = [*map(as_array, found)]
    del found
    optimizer.step()
    optimizer.zero_grad()
    return arrays
