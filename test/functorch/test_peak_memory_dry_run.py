# Owner(s): ["module: functorch"]
import contextlib
import copy
from unittest import mock

from peak_memory_utils import Blocks, LanguageModel, peak_of, PeakTestCase

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor import compile_fx, metrics
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.backends.inductor.backend import (
        InductorBackend,
    )
    from torch._functorch._activation_checkpointing.memory_budget.costs.workspace import (
        WorkspaceEstimator,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import (
        Sizes,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan.plan import Plan


class Convolutions(nn.Sequential):
    def __init__(self):
        layers = (
            m for _ in range(2) for m in (nn.Conv2d(96, 96, 3), nn.BatchNorm2d(96))
        )
        super().__init__(*layers)

    def forward(self, x):
        return super().forward(x).square().mean()


NETS = {
    "blocks": lambda: (Blocks(1), torch.randn(512, 32)),
    "logits": lambda: (LanguageModel(0, returns_logits=True), torch.arange(256)),
    "convolutions": lambda: (Convolutions(), torch.randn(2, 96, 12, 12)),
}


@instantiate_parametrized_tests
class TestDryRun(PeakTestCase):
    @parametrize("name", list(NETS))
    def test_is_the_peak_of_the_real_code_and_leaves_no_trace(self, name):
        net, x = NETS[name]()
        partition, peaks = compile_fx.min_cut_rematerialization_partition, []

        def traces():
            return copy.deepcopy(counters["inductor"]), metrics.generated_kernel_count

        def checking(*args, num_fwd_outputs, **kwargs):
            passes = partition(*args, num_fwd_outputs=num_fwd_outputs, **kwargs)
            before = traces(), [str(module.graph) for module in passes]
            backend = InductorBackend(
                Sizes(), WorkspaceEstimator(True), num_fwd_outputs, may_donate=True
            )
            plan = Plan(frozenset(), is_binding=False)
            peaks.append(backend.check(plan, lambda: passes).cost(Sizes()).peak)
            self.assertEqual((traces(), [str(m.graph) for m in passes]), before)
            return passes

        def step():
            net.zero_grad()
            results = forward(x)
            (results[0] if isinstance(results, tuple) else results).backward()

        torch._dynamo.reset()
        forward = torch.compile(net)
        with (
            config.patch(enable_autograd_cache=False),
            mock.patch.object(
                compile_fx, "min_cut_rematerialization_partition", checking
            ),
        ):
            step()
        net.zero_grad()
        (predicted,), measured = peaks, peak_of(step)
        self.assertGreaterEqual(predicted, measured)
        self.assertLess(predicted, 1.01 * measured)


if __name__ == "__main__":
    run_tests()
