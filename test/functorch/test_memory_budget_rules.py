# Owner(s): ["module: functorch"]
import contextlib
import functools
import unittest
from unittest import mock

from memory_budget_utils import (
    BACKENDS,
    BudgetTestCase,
    count,
    EXACT,
    mlp,
    mlp_args,
    train_step,
)

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config, partitioners
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


# Without the patch this is missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.rules import recompute


PLANS = [(0.0, "dp"), (0.0, EXACT), (0.02, "greedy"), (0.4, "dp"), (0.9, EXACT)]
calls = []


def no_rules(graph, node_info):
    return mock.Mock(
        graph=graph, node_info=node_info, obey=lambda saved, memory_budget: saved
    )


@torch.library.custom_op("test_memory_budget_rules::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.shape)
    return x + 1


logged.register_fake(torch.empty_like)
_register_effectful_op(
    torch.ops.test_memory_budget_rules.logged.default, _EffectType.ORDERED
)


@torch.library.custom_op("test_memory_budget_rules::exchange", mutates_args=())
def exchange(x: torch.Tensor, group_name: str) -> torch.Tensor:
    return x.flip(0)


exchange.register_fake(lambda x, group_name: torch.empty_like(x))


class Centered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 32), torch.nn.Linear(32, 32)
        self.first.bias.requires_grad_(False)
        self.register_buffer("center", torch.zeros(2, 32))
        self.register_buffer("scale", torch.full((32,), 2.0))

    def forward(self, x):
        h = (self.first(x) - self.center[1]).tanh()
        return self.second(h * self.scale).square().mean()


def only_counts(x, weights, buffer):
    buffer.add_(1)
    return mlp(x, weights)


def reads_then_updates(x, weights, buffer):
    loss = mlp(x * buffer.cos(), weights)
    buffer.add_(1)
    return loss


def reads_view_then_updates(x, weights, buffer):
    loss = mlp(x * buffer[3].cos(), weights)
    buffer[2:5].mul_(3)
    return loss


def updates_then_reads(x, weights, buffer):
    buffer.add_(1)
    return mlp(x * buffer.cos(), weights)


def has_no_matmul(x, weights, buffer):
    loss = (weights[0].sum(1) * buffer.cos().cumsum(0)).sin().sum()
    buffer.add_(1)
    return loss


def buffer_args():
    x, weights = mlp_args((16, 32, 32))
    return x, weights, torch.linspace(0, 1, x.numel()).view_as(x)


@instantiate_parametrized_tests
class TestRecomputeRules(BudgetTestCase):
    def check_against_eager(self, net, args, plans, backend):
        eager = train_step(net, args, backend=None)
        for budget, solver in plans:
            step = train_step(net, args, budget, solver, backend)
            self.assertEqual(step.grads, eager.grads, atol=1e-4, rtol=1e-4)
            self.assertEqual(step.args, eager.args)

    @parametrize(
        "net",
        [
            reads_then_updates,
            reads_view_then_updates,
            updates_then_reads,
            has_no_matmul,
        ],
        name_fn=lambda net: net.__name__,
    )
    @parametrize("in_graph", [True, False])
    def test_updated_buffer(self, net, in_graph):
        backend = aot_autograd(
            fw_compiler=torch._dynamo.backends.debugging.boxed_nop,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=in_graph,
        )
        self.check_against_eager(net, buffer_args(), [*PLANS, (1.0, "dp")], backend)

    @parametrize("backend", BACKENDS)
    def test_saves_a_copy_of_the_buffer_when_that_is_least(self, backend):
        def net(x, weights, buffer):
            loss = mlp(x * buffer.cos() + buffer.sin(), weights) + mlp(x, weights)
            buffer.add_(1)
            return loss

        args = (*mlp_args((16, 32)), torch.linspace(0, 1, 16))
        self.check_against_eager(net, args, [(0.0, "dp")], backend)
        self.assertEqual(train_step(net, args, 0.0, backend=backend).held, 16 * 4)

    @parametrize("backend", BACKENDS)
    def test_overwritten_buffer_at_budget_1(self, backend):
        def net(weight, buffer):
            loss = (weight * buffer.cos()).sum()
            buffer.add_(1)
            return loss

        args = torch.randn(16, requires_grad=True), torch.rand(16)
        self.check_against_eager(net, args, [(1.0, "dp")], backend)

    def test_a_right_plan_at_budget_1_stays(self):
        for net, args in [(Centered(), mlp_args()[:1]), (only_counts, buffer_args())]:
            step = train_step(net, args)
            with mock.patch.object(partitioners, "_recompute_rules", no_rules):
                self.assertEqual(step.saved, train_step(net, args).saved)

    @parametrize("backend", BACKENDS)
    @parametrize("through_data", [True, False])
    def test_buffer_changed_between_the_passes(self, backend, through_data):
        net, x = Centered(), mlp_args()[0]

        def gradients(forward):
            net.center.zero_()
            loss = forward(x)
            (net.center.data if through_data else net.center).add_(0.5)
            return torch.autograd.grad(loss, net.first.weight)

        for budget in (0.0, 0.4):
            torch._dynamo.reset()
            with config.patch(activation_memory_budget=budget):
                got = gradients(torch.compile(net, backend=backend))
            self.assertEqual(got, gradients(net))

    def test_only_what_the_default_plan_does_not_read_is_copied(self):
        # The center and the frozen bias, but not the scale or the trained bias.
        step = train_step(Centered(), mlp_args()[:1], 0.0)
        self.assertEqual(sum("clone" in name for name in step.saved), 2)

    @parametrize("backend", BACKENDS)
    @parametrize("edited", ["input", "leaf", "output", "teacher"])
    def test_a_tensor_edited_between_the_passes(self, edited, backend):
        torch.manual_seed(0)
        first, second, teacher = (torch.nn.Linear(16, 16) for _ in range(3))
        teacher.requires_grad_(False)
        data = torch.randn(128, 16)

        def net(x):
            wide = first(x.cumsum(0) / 8).repeat(1, 4)
            with torch.no_grad():
                target = teacher(x)
            h = second(wide.sigmoid()[:, :16].repeat(8, 1).relu())
            return (h * target.repeat(8, 1)).sin().sum(), wide[:, :16] * 2

        def gradients(budget, edit):
            torch._dynamo.reset()
            leaf = data.clone().requires_grad_()
            x = leaf if edited == "leaf" else leaf.clone()
            with config.patch(activation_memory_budget=budget):
                loss, output = torch.compile(net, backend=backend)(x)
            tensor = {"output": output, "teacher": teacher.weight}.get(edited, x)
            tensor.data.mul_(edit)
            found = torch.autograd.grad(loss, [leaf, first.weight, second.weight])
            tensor.data.div_(edit)
            return found

        want = gradients(1.0, 1)
        for budget in (1.0, 0.0, 0.3):
            self.assertEqual(
                gradients(budget, 2), want, f"at {budget}", atol=1e-3, rtol=1e-4
            )

    @parametrize("autocast", [False, True])
    def test_frozen_weights_that_gradients_pass_through_are_not_copied(self, autocast):
        layers = [torch.nn.Linear(16, 16, bias=False) for _ in range(3)]
        model = torch.nn.Sequential(*layers).requires_grad_(False)

        def net(x):
            with torch.autocast("cpu", enabled=autocast):
                return model(x).float().sin().sum()

        x = torch.randn(128, 16, requires_grad=True)
        step = train_step(net, (x,), 0.0)
        # That is the input, which the default plan does not read, or a cast of it.
        self.assertEqual(len([name for name in step.saved if "primals" not in name]), 1)

    def test_the_ops_that_are_said_to_mutate_do(self):
        x, aten = torch.randn(8, 4), torch.ops.aten
        for op, run in {
            aten.native_batch_norm.default: lambda op, stats: op(
                x, None, None, *stats, True, 0.1, 1e-5
            ),
            aten.batch_norm_update_stats.default: lambda op, stats: op(x, *stats, 0.1),
        }.items():
            stats = torch.zeros(4), torch.ones(4)
            run(op, stats)
            self.assertTrue(stats[0].any() and not op._schema.is_mutable)
            node = torch.fx.Graph().call_function(op)
            self.assertTrue(recompute._has_side_effects(node, False))

    @parametrize("budget,solver", PLANS)
    def test_must_save_an_op_with_several_results(self, budget, solver):
        contexts = functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.topk.default]
        )

        def region(x):
            return x.sin().topk(96).values.cos().square()

        def net(x):
            return checkpoint(region, x, use_reentrant=False, context_fn=contexts).sum()

        args = (torch.randn(64, 128, requires_grad=True),)
        step = train_step(net, args, budget, solver)
        self.assertEqual(count(step, "topk"), 0)
        eager = train_step(lambda x: region(x).sum(), args, backend=None)
        self.assertEqual(step.grads, eager.grads)

    @parametrize("budget,solver", PLANS)
    def test_any_op_on_a_process_group_is_a_collective(self, budget, solver):
        def net(x, weights):
            return mlp(exchange(x, "0").tanh(), weights)

        self.assertEqual(
            count(train_step(net, mlp_args(), budget, solver), "exchange"), 0
        )

    @parametrize("budget,solver", PLANS)
    def test_a_choice_of_indices_is_not_made_again(self, budget, solver):
        def net(x, weights):
            scores = x @ weights[0]
            top, order = scores.topk(16).indices, scores.sort().indices[:, :16]
            return mlp(scores.gather(1, top) * scores.gather(1, order), weights)

        step = train_step(net, mlp_args(), budget, solver)
        self.assertEqual((count(step, "topk"), count(step, "sort")), (0, 0))

    def test_saves_no_copy_when_less_will_do(self):
        def net(x, weights, buffer):
            return mlp(x, weights) + reads_view_then_updates(x, weights, buffer)

        step = train_step(net, buffer_args(), 0.0)
        self.assertEqual(step.held, 16 * 4)

    def test_updated_input_that_requires_grad(self):
        @torch.compiler.disable(recursive=False)
        def outer(x, weights):
            return inner(x @ weights[0], weights[1:])

        def inner(h, weights):
            return mlp(h.mul_(2).sin(), weights)

        self.check_against_eager(outer, mlp_args(), PLANS, "aot_eager")

    @parametrize("budget,solver", PLANS)
    def test_must_save(self, budget, solver):
        def policy(ctx, op, *args, **kwargs):
            if op is torch.ops.aten.erfinv.default:
                return CheckpointPolicy.MUST_SAVE
            return CheckpointPolicy.PREFER_RECOMPUTE

        contexts = functools.partial(create_selective_checkpoint_contexts, policy)

        def region(x, weight):
            return (x.sigmoid().erfinv() @ weight).tanh()

        def net(x, weights):
            h = checkpoint(
                region, x, weights[0], use_reentrant=False, context_fn=contexts
            )
            return mlp(h, weights[1:])

        self.assertEqual(
            count(train_step(net, mlp_args(), budget, solver), "erfinv"), 0
        )

    @parametrize("backend", BACKENDS)
    def test_must_save_an_op_with_a_result_that_only_the_backward_reads(self, backend):
        contexts = functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.max.dim]
        )

        def region(x, weight):
            return (x @ weight).max(0, keepdim=True).values.tanh()

        def net(x, weights):
            h = checkpoint(
                region, x, weights[0], use_reentrant=False, context_fn=contexts
            )
            return mlp(h, weights[1:])

        full = train_step(net, mlp_args(), backend=backend)
        step = train_step(net, mlp_args(), 0.0, backend=backend)
        self.assertEqual(count(step, "max.dim"), 0)
        self.assertEqual(step.grads, full.grads)

    @parametrize("budget,solver", PLANS)
    def test_side_effect_happens_once(self, budget, solver):
        calls.clear()
        train_step(
            lambda x, weights: mlp(logged(x), weights), mlp_args(), budget, solver
        )
        self.assertEqual(len(calls), 1)

    @unittest.skipUnless(dist.is_available(), "needs torch.distributed")
    @parametrize("budget,solver", PLANS)
    def test_collective_is_not_replayed(self, budget, solver):
        from torch.distributed._functional_collectives import all_reduce
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        self.addCleanup(dist.destroy_process_group)

        def net(x, weights):
            return mlp(all_reduce(x, "sum", dist.group.WORLD).amax(0, True), weights)

        step = train_step(net, mlp_args(), budget, solver)
        self.assertEqual(count(step, "all_reduce"), 0)
        if budget == 0:
            # The row of maxima, which is less than the collective's own result.
            self.assertEqual(step.held, 16 * 4)

    def test_budget_0_saves_only_inputs_when_no_rule_applies(self):
        self.assertEqual(train_step(mlp, mlp_args(), 0.0).held, 0)


if __name__ == "__main__":
    run_tests()
