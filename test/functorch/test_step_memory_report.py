# Owner(s): ["module: functorch"]
"""A step is tracked whatever the script does, and what is said of it is true."""

import re
import threading
import warnings

from memory_budget_utils import our_warnings
from peak_memory_utils import Blocks
from training_utils import by_block, ROWS, Training, TrainingTestCase

import torch
from torch import nn
from torch.testing._internal.common_utils import run_tests


def lowest_in(message):
    return int(re.search(r"\((\d+) bytes\)", message)[1])


class TestTracking(TrainingTestCase):
    def test_optimizers_that_step_in_the_backward_pass(self):
        run = Training(by_block(Blocks(2)), 2 << 20)
        run.optimizer = None
        optimizers = {p: torch.optim.Adam([p]) for p in run.net.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        run.steps(12)
        self.assertIn("cannot be met", *run.warnings)
        self.assertTrue(torch.compiler.memory_report().is_final)

    def test_training_that_moves_to_another_thread(self):
        run = Training(by_block(Blocks(6)))
        run.step()
        worker = threading.Thread(target=run.steps, args=(6,))
        worker.start()
        worker.join()
        self.assertTrue(torch.compiler.memory_report().is_final)
        self.assertUsesTheBudget(run)

    def test_a_first_block_with_a_graph_of_its_own(self):
        class Slicing(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = Blocks(1).blocks

            def forward(self, text, image):
                x = self.body(torch.cat([text, image], 1))
                return x[:, :16], x[:, 16:]

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList(Slicing() for _ in range(6))

            def forward(self, x):
                x = x.view(16, -1, 32).requires_grad_()
                parts = x[:, :16].clone(), x[:, 16:].clone()
                for block in self.blocks:
                    parts = block(*parts)
                return sum(part.square().mean() for part in parts)

        run = Training(by_block(Net()))
        run.steps(5)
        report = torch.compiler.memory_report()
        self.assertEqual([graph.calls for graph in report.graphs], [1, 5])
        self.assertUsesTheBudget(run)


class TestReport(TrainingTestCase):
    def test_the_parts_add_up_and_a_reference_model_has_no_gradients(self):
        _reference = Blocks(6)
        run = Training(by_block(Blocks(6)))
        run.steps()
        report = torch.compiler.memory_report()
        size = sum(parameter.nbytes for parameter in run.net.parameters())
        self.assertEqual((report.parameters, report.gradients), (2 * size, size))
        parts = sum(n for _, n in report.parts())
        self.assertEqual(parts, run.peak(), atol=0, rtol=0.03)

    def test_names_the_line_of_a_large_eager_allocation(self):
        class Net(Blocks):
            def forward(self, x):
                wide = self.blocks(x).repeat(1, 16)
                return (wide * wide).mean()

        run = Training(by_block(Net(2)), 10**8)
        run.steps(6)
        line = Net.forward.__code__.co_firstlineno + 1
        self.assertEqual(
            dict(torch.compiler.memory_report().eager)[
                f"test_step_memory_report.py:{line}"
            ],
            ROWS * 32 * 16 * 4,
        )

    def test_a_skipped_batch_is_named_and_does_not_raise_the_lowest_budget(self):
        run = Training(by_block(Blocks(6)), 2 << 20)
        run.steps()
        others, lowest = run.budget - (2 << 20), lowest_in(*run.warnings)
        del run
        run = Training(by_block(Blocks(6)), lowest - others)
        run.step()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            skipped = run.net(run.make(ROWS))
        run.step()
        del skipped
        run.steps()
        (message,) = run.warnings + our_warnings(caught)
        self.assertIn("a batch that you skip", message)

    def test_advises_no_smaller_batch_if_none_could_fit(self):
        run = Training(by_block(Blocks(1, 256)), 2 << 20, lambda _: torch.ones(8, 256))
        run.steps()
        self.assertRegex(*run.warnings, "whatever the batch")
        self.assertNotIn("smaller batch", *run.warnings)

    def test_a_run_that_is_over_the_budget_gets_no_higher(self):
        run = Training(by_block(Blocks(6)), 2 << 20)
        run.steps(6)
        self.assertLessEqual(run.peak(), lowest_in(*run.warnings))


if __name__ == "__main__":
    run_tests()
