# Owner(s): ["module: functorch"]
import contextlib
from unittest import mock

from memory_budget_utils import failing_flop_formula, lenient
from peak_memory_utils import peak_of, PeakTestCase

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import profile
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.costs import (
        kernels,
        op_costs,
    )
    from torch._functorch._activation_checkpointing.memory_budget.costs.workspace import (
        WorkspaceEstimator,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.op_call import (
        OpCall,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import (
        Sizes,
    )


aten = torch.ops.aten


@torch.library.custom_op("test_peak_memory_costs::wasteful", mutates_args=())
def wasteful(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(16, 1)[: len(x)].clone()


wasteful.register_fake(torch.empty_like)


def attention_backward():
    q = torch.randn(2, 2, 256, 16).bfloat16()
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, q, q)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return backward, (out, q, q, q, out, sums, 0.0, False)


KERNELS = {
    "conv3d": lambda: (
        aten.convolution.default,
        (torch.randn(1, 4, 16, 16, 16), torch.randn(4, 4, 3, 3, 3), None)
        + ([1] * 3, [1] * 3, [1] * 3, False, [0] * 3, 1),
    ),
    "bfloat16": lambda: (aten.mm.default, (torch.randn(128, 128).bfloat16(),) * 2),
    "attention_backward": attention_backward,
    "custom": lambda: (
        torch.ops.test_peak_memory_costs.wasteful.default,
        (torch.randn(64, 64),),
    ),
}


def nodes_of(fn, *args):
    graph = make_fx(fn, tracing_mode="fake")(*args).graph
    return [node for node in graph.nodes if node.op == "call_function"]


def workspace_of(node, sizes, workspace, made):
    return workspace.beyond_results(OpCall.of_node(node, sizes), made)


def cost_of(fn, *args, estimator=None):
    (cost,) = op_costs.op_costs(nodes_of(fn, *args)[-1:], Sizes(), estimator).values()
    return cost


@instantiate_parametrized_tests
class TestWorkspace(PeakTestCase):
    @parametrize("name", list(KERNELS))
    def test_is_what_the_kernel_takes(self, name):
        op, args = KERNELS[name]()
        workspace, call = (
            WorkspaceEstimator(may_measure=True),
            OpCall.of(op, args, {}, op(*args), Sizes()),
        )
        self.assertEqual(
            workspace.beyond_results(call, 0).highest, peak_of(lambda: op(*args))
        )
        self.assertEqual(list(workspace.unmeasured), [])

    def test_disturbs_neither_the_profiler_nor_the_generator(self):
        (node,) = nodes_of(torch.rand_like, torch.randn(64))
        state, workspace = torch.get_rng_state(), WorkspaceEstimator(may_measure=True)
        with profile(profile_memory=True) as profiler:
            self.assertEqual(workspace_of(node, Sizes(), workspace, 0).highest, 256)
            torch.ones(1).cos()
        self.assertEqual(torch.get_rng_state(), state)
        self.assertIn("aten::cos", [event.name for event in profiler.events()])

    def test_a_kernel_that_cannot_run_is_estimated(self):
        huge = torch.ones(1).expand(1 << 22, 1 << 22)
        for x in (huge, torch.ones(89)):
            workspace = WorkspaceEstimator(may_measure=True)
            (node,) = nodes_of(torch.sin, x)
            with mock.patch("torch.full", side_effect=MemoryError) as allocate:
                workspace_of(node, Sizes(), workspace, 0)
            self.assertEqual(allocate.called, x is not huge)
            self.assertEqual(list(workspace.unmeasured), [str(node.target)])

    def test_a_kernel_runs_only_on_arguments_known_to_be_valid(self):
        x, index = torch.randn(8, 8), torch.arange(8)
        for fn, args, is_run in [
            (lambda x, index: x.index_select(0, index), (x, index), True),
            (
                lambda x, index: torch.searchsorted(x[0], x, sorter=index),
                (x, index),
                False,
            ),
            (wasteful, (x,), True),
            (wasteful, (x.long(),), False),
        ]:
            workspace = WorkspaceEstimator(may_measure=True)
            workspace_of(nodes_of(fn, *args)[-1], Sizes(), workspace, 0)
            self.assertEqual(not workspace.unmeasured, is_run)


class TestCosts(PeakTestCase):
    def test_moving_memory_is_cheap_but_not_free(self):
        small, large = (cost_of(torch.sin, torch.randn(n)) for n in (100, 1000))
        self.assertTrue(small.is_cheap)
        self.assertGreater(small.seconds, 0)
        self.assertEqual(large.seconds, 10 * small.seconds, atol=0, rtol=1e-4)

    @lenient()
    def test_ops_without_a_formula_are_expensive(self):
        x = torch.randn(32, 32)
        matmul = cost_of(torch.mm, x, x)
        self.assertEqual((matmul.flops, matmul.is_cheap), (2 * 32**3, False))
        others = [cost_of(torch._int_mm, x.char(), x.char()), cost_of(wasteful, x)]
        with failing_flop_formula(aten.mm):
            others.append(cost_of(torch.mm, x, x))
        for cost in others:
            self.assertFalse(cost.is_cheap)
            self.assertGreater(cost.seconds, matmul.flops / 7e10)

    def test_grouped_and_recurrent_flops(self):
        x, weights = torch.empty(64, 16), torch.empty(4, 16, 8)
        grouped = OpCall.of(
            aten._grouped_mm.default, (x, weights), {}, torch.empty(64, 8), Sizes()
        )
        self.assertEqual(op_costs.flops(grouped), 2 * 64 * 16 * 8)
        args = torch.empty(5, 3, 16), [torch.empty(32, 16), torch.empty(32, 8)]
        recurrent = OpCall.of(aten._cudnn_rnn.default, args, {}, None, Sizes())
        self.assertEqual(op_costs.flops(recurrent), 2 * 15 * 32 * 24)

    def test_attention_with_grouped_queries_needs_no_formula(self):
        query, key = torch.empty(2, 8, 32, 16), torch.empty(2, 2, 64, 16)
        matmul = 2 * (2 * 8) * 32 * 64 * 16
        for op, args, matmuls in (
            (aten._scaled_dot_product_flash_attention, (), 2),
            (aten._scaled_dot_product_flash_attention_backward, (query,), 5),
        ):
            call = OpCall.of(op.default, (*args, query, key, key), {}, None, Sizes())
            with failing_flop_formula(op):
                self.assertEqual(op_costs.flops(call), matmuls * matmul)

    def test_only_profile_reads_a_clock_and_it_times_every_op(self):
        nodes = nodes_of(lambda x: (x @ x).sin().sin().sum(0), torch.randn(8, 8))
        timer = mock.Mock(wraps=kernels.measure_seconds)
        with mock.patch.object(kernels, "measure_seconds", timer):
            op_costs.op_costs(nodes, Sizes(), None)
            self.assertEqual(timer.call_count, 0)
            timed = op_costs.op_costs(nodes, Sizes(), op_costs.profiler())
        self.assertEqual(
            [c.args[0].packet for c in timer.call_args_list],
            [aten.mm, aten.sin, aten.sum],
        )
        self.assertTrue(all(cost.seconds > 0 for cost in timed.values()))


if __name__ == "__main__":
    run_tests()
