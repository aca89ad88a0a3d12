# Owner(s): ["module: functorch"]
import contextlib
import csv
import re
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from memory_budget_utils import BudgetTestCase, count, lenient, train_step

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import (
        format_bytes,
    )


LOG = "torch._functorch._aot_autograd.__memory_plan"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(8))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).sin()
        return x.sum()


def run(**settings):
    return train_step(Net(), (torch.randn(256, 32, requires_grad=True),), **settings)


@instantiate_parametrized_tests
class TestReport(BudgetTestCase):
    def switch_on(self):
        torch._logging.set_logs(memory_plan=True)
        self.addCleanup(torch._logging.set_logs)

    @parametrize("setting", ["budget", "activation_peak_memory_budget"])
    def test_report_matches_the_graphs(self, setting):
        self.switch_on()
        with self.assertLogs(LOG) as logs:
            step = run(**{setting: 0.45})
        (report,) = logs.output
        rerun = count(step, "aten.mm") - 16
        self.assertGreater(rerun, 0)
        self.assertIn(f"FLOPs recomputed:   {rerun / 8:.1%}", report)
        self.assertIn(
            f"saved for backward: {format_bytes((8 - rerun) * 256 * 32 * 4)}", report
        )
        self.assertRegex(report, r"predicted peak: +[\d.]+ kB")
        groups = re.findall(
            r"layers\W+\*\W*: (\d+), the largest \w+ \[256, 32\]", report
        )
        self.assertEqual(groups[-1:], [str(rerun)])

    def test_silent_by_default(self):
        with self.assertNoLogs(LOG):
            run(budget=0.5)

    def test_every_row_of_the_tradeoff_is_a_budget_that_holds(self):
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent, "new")
            self.assertEqual(
                count(run(activation_peak_memory_tradeoff_dir=str(folder)), "aten.mm"),
                16,
            )
            (table,), (plot,) = folder.glob("*.csv"), folder.glob("*.svg")
            rows = list(csv.DictReader(table.read_text().splitlines()))
            self.assertIn(
                "recomputed", "".join(ElementTree.parse(plot).getroot().itertext())
            )
        self.assertGreater(len(rows), 2)
        for row in rows:
            step = run(activation_peak_memory_budget=int(row["peak_bytes"]))
            self.assertEqual(step.warnings, [])
            self.assertEqual(
                (count(step, "aten.mm") - 16) / 8, float(row["recomputed_share"])
            )

    @lenient()
    def test_a_folder_that_cannot_be_made(self):
        with tempfile.NamedTemporaryFile() as file:
            for folder in (file.name, f"{file.name}/below", "nul\0", 7):
                step = run(
                    activation_peak_memory_tradeoff_dir=folder,
                    activation_peak_memory_budget=0.5,
                )
                (message,) = step.warnings
                self.assertIn(
                    f"activation_peak_memory_tradeoff_dir={folder!r}", message
                )
                self.assertGreater(count(step, "aten.mm"), 16)

    @torch._inductor.config.patch(fx_graph_cache=True, fx_graph_remote_cache=False)
    def test_a_warm_cache_does_not_hide_the_report(self):
        def compile_linear():
            args = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
            train_step(
                lambda x, w: (x @ w).sum(),
                args,
                backend="inductor",
                enable_autograd_cache=True,
            )

        counters.clear()
        compile_linear()
        compile_linear()
        self.assertGreater(counters["aot_autograd"]["autograd_cache_hit"], 0)
        self.switch_on()
        with self.assertLogs(LOG):
            compile_linear()


if __name__ == "__main__":
    run_tests()
