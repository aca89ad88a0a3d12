# Owner(s): ["module: functorch"]
"""Scripts whose blocks the budget is asked to compile, and their uncompiled heads."""

import copy
import functools
import pickle
import unittest
from unittest import mock

from memory_budget_utils import lenient, slow
from peak_memory_utils import Block, Blocks, LanguageModel
from training_utils import BUDGET, ROWS, Training, TrainingTestCase, update

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


WORDS = 4096


def script(make_block=Block, call=lambda block, x: block(x), count=6, wrap=None):
    def build(has_budget):
        blocks = nn.ModuleList(make_block() for _ in range(count))
        optimizer = torch.optim.SGD(blocks.parameters(), 0.1)

        def loss_of(x):
            for block in blocks:
                x = call(block, x)
            return x.square().mean()

        run = wrap(loss_of) if wrap and has_budget else loss_of

        def step():
            loss = run(torch.randn(ROWS, 32, requires_grad=True))
            loss.backward()
            return update(blocks, optimizer, loss, torch.rand(()), *blocks.buffers())

        return step

    return build


class Checkpointing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class ConvBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.LayerNorm(8), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.conv(self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)) + x


CHECKPOINTS = {
    "outside": {"call": functools.partial(checkpoint, use_reentrant=False)},
    "reentrant": {"call": functools.partial(checkpoint, use_reentrant=True)},
    "closure": {
        "call": lambda b, x: checkpoint(lambda y: b(y), x, use_reentrant=False)
    },
    "method": {"call": lambda b, x: checkpoint(b.forward, x, use_reentrant=False)},
    "inside": {"make_block": Checkpointing},
    "in_the_scripts_graph": {
        "make_block": Checkpointing,
        "wrap": functools.partial(torch.compile, backend="aot_eager"),
    },
}
LOSSES = {
    "flat": lambda y, t: F.cross_entropy(y.float().view(-1, WORDS), t.view(-1)),
    "shifted": lambda y, t: nn.CrossEntropyLoss(label_smoothing=0.1)(
        y[..., :-1, :].contiguous().flatten(0, 1), t[..., 1:].flatten()
    ),
    "transposed": lambda y, t: F.cross_entropy(
        y.transpose(1, 2), t, reduction="none"
    ).mean(),
    "capped": lambda y, t: F.nll_loss(
        F.log_softmax(torch.tanh(y / 3) * 3, dim=-1).flatten(0, 1), t.flatten()
    ),
    "one_by_one": lambda y, t: sum(
        row.log_softmax(-1).gather(-1, each[:, None]).mean() for row, each in zip(y, t)
    ),
}


def head_script(loss_of):
    def build(has_budget):
        model = nn.Sequential(nn.Embedding(WORDS, 32), nn.Linear(32, WORDS))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            tokens = torch.randint(WORDS, (4, 512))
            loss = loss_of(model(tokens), tokens)
            loss.backward()
            return update(model, optimizer, loss)

        return step

    return build


@instantiate_parametrized_tests
class TestAutoCompile(TrainingTestCase):
    def setUp(self):
        super().setUp()
        counters.clear()
        compiling = config.patch(activation_memory_auto_compile=True)
        compiling.__enter__()
        self.addCleanup(compiling.__exit__, None, None, None)

    @parametrize("backend", ["aot_eager", slow("inductor")])
    def test_blocks_are_compiled_once_and_draw_what_eager_draws(self, backend):
        def make_block():
            block = Block()
            block.insert(3, nn.Dropout(0.3))
            return block

        with (
            config.patch(activation_memory_auto_compile_backend=backend),
            self.assertLogs("torch._functorch") as logs,
        ):
            self.assertFits(script(make_block), BUDGET)
        self.assertEqual(counters["stats"]["unique_graphs"], 1)
        self.assertEqual(sum("x Block" in line for line in logs.output), 1)

    @slowTest
    @config.patch(activation_memory_auto_compile_backend="inductor")
    def test_convolutions_on_images_of_two_sizes(self):
        blocks = nn.Sequential(ConvBlock(), ConvBlock())
        torch.compiler.set_memory_budget(10**9)
        for size in (8, 12):
            x = torch.randn(2, 8, size, size, requires_grad=True)
            (got,) = torch.autograd.grad(blocks(x).square().sum(), x)
        torch.compiler.set_memory_budget(None)
        self.assertEqual(got, *torch.autograd.grad(blocks(x).square().sum(), x))

    def test_leaves_no_trace(self):
        run, seen = Training(Blocks(6)), []
        attributes = [set(vars(module)) for module in run.net.modules()]
        run.steps()
        self.assertUsesTheBudget(run)
        self.assertEqual(
            [set(vars(module)) for module in run.net.modules()], attributes
        )
        x = torch.randn(8, 32)
        for twin in (copy.deepcopy(run.net), pickle.loads(pickle.dumps(run.net))):
            twin.blocks[0][1].weight.data.zero_()
            self.assertNotEqual(twin(x), run.net(x))
        for module in (run.net.blocks[0], run.net.blocks[1][1]):
            module.register_forward_hook(
                lambda *args: seen.append(args[2].grad_fn.name())
            )
        run.step(8)
        self.assertEqual(seen, ["CompiledFunctionBackward", "AddmmBackward0"])
        torch.compiler.set_memory_budget(None)
        run.step(8)
        self.assertEqual(seen[2], "AddBackward0")

    def test_compiles_nothing_without_gradients_or_with_the_switch_off(self):
        run = Training(Blocks(2))
        with torch.no_grad():
            run.net(torch.randn(8, 32))
        with config.patch(activation_memory_auto_compile=False):
            run.steps()
        self.assertEqual(counters["stats"]["unique_graphs"], 0)
        self.assertEqual(run.warnings, [])

    def test_lengths_that_vary_are_traced_twice(self):
        run = Training(Blocks(6))
        for rows in range(ROWS, 100, -250):
            run.step(rows)
        self.assertEqual(run.warnings, [])
        # The first block, whose input needs no gradient, has graphs of its own.
        self.assertEqual(counters["stats"]["unique_graphs"], 2 * 2)
        self.assertLessEqual(torch.compiler.memory_report().measured_peak, run.budget)

    def test_a_block_that_cannot_be_compiled_goes_to_the_tape(self):
        class Branching(Block):
            def __init__(self):
                super().__init__()
                self.append(nn.BatchNorm1d(32))

            def forward(self, x):
                return super().forward(x if x.sum() > 0 else -x)

        peak, (message,) = self.compare(script(Branching), BUDGET)
        self.assertLessEqual(peak, BUDGET)
        self.assertRegex(message, "cannot compile Branching.*runs uncompiled")
        self.assertRegex(*self.report.left_alone, "Branching, not compiled")

    @unittest.skipUnless(torch.distributed.is_available(), "needs a process group")
    def test_a_rank_that_falls_back_repeats_no_collective(self):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist, ops = torch.distributed, torch.ops._c10d_functional
        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        self.addCleanup(dist.destroy_process_group)
        group = dist.group.WORLD.group_name

        class Reducing(Block):
            def forward(self, x):
                scale = ops.wait_tensor(ops.all_reduce(x.new_ones(32), "sum", group))
                if len(x) < 100:
                    torch._dynamo.graph_break()
                return super().forward(x * scale)

        class Net(nn.ModuleList):
            def forward(self, x):
                for block in self:
                    x = checkpoint(block, x, use_reentrant=False)
                return x.square().mean()

        run = Training(Net(Reducing() for _ in range(3)))
        run.steps()
        run.step(64)
        self.assertRegex(*run.warnings, "cannot compile Reducing")
        with torch.profiler.profile() as profile:
            run.step(64)
        names = [event.name for event in profile.events()]
        self.assertEqual(names.count("c10d::allreduce_"), 3)

    @lenient()
    @config.patch(activation_memory_auto_compile_backend="inductor")
    def test_memory_is_saved_without_a_cpp_compiler(self):
        failure = RuntimeError("No working C++ compiler found")
        with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=failure):
            peak, (message,) = self.compare(script(), BUDGET)
        self.assertLessEqual(peak, BUDGET)
        self.assertIn("without Inductor, which failed (No working C++", message)

    @slowTest
    def test_goes_on_if_inductor_fails_on_the_backward_pass(self):
        from torch._inductor import compile_fx

        def fail_on_backward(*args, **kwargs):
            if kwargs.get("is_backward"):
                raise RuntimeError("No kernel")
            return compile_inner(*args, **kwargs)

        compile_inner = compile_fx._compile_fx_inner
        with (
            lenient(),
            config.patch(activation_memory_auto_compile_backend="inductor"),
            torch._inductor.config.patch(force_disable_caches=True),
            mock.patch.object(compile_fx, "_compile_fx_inner", fail_on_backward),
        ):
            _, (message,) = self.compare(script(), BUDGET)
        self.assertIn("without Inductor, which failed", message)

    def test_says_how_to_get_a_second_derivative(self):
        run = Training(Blocks(2))
        with self.assertWarnsRegex(UserWarning, "unset TORCH_MEMORY_AUTO_COMPILE"):
            loss = run.net(torch.randn(8, 32))
            torch.autograd.grad(loss, run.net.parameters(), create_graph=True)

    @parametrize("name", [*CHECKPOINTS])
    def test_with_room_a_checkpoint_recomputes_nothing(self, name):
        peak, said = self.compare(script(**CHECKPOINTS[name]), 10**9, steps=3)
        self.assertEqual((said, self.report.left_alone), ([], ()))
        # Each block saves two tensors of its MLP's width.
        self.assertGreater(peak, 6 * 2 * ROWS * 128 * 4)

    def test_without_room_it_goes_below_the_checkpoints(self):
        build = script(**CHECKPOINTS["outside"])
        with config.patch(activation_memory_auto_compile=False):
            theirs, _ = self.compare(build, 10**9, steps=3)
        self.assertFits(build, int(0.8 * theirs), steps=3)

    def test_a_wide_projection_before_the_blocks_is_no_obstacle(self):
        net = Blocks(6)
        net.blocks.insert(0, nn.Linear(8, 32))
        run = Training(net, 7_000_000, lambda rows: torch.randn(rows, 8))
        run.steps(2)
        self.assertEqual(run.warnings, [])

    def test_a_policy_and_other_checkpoints_stay_and_are_named(self):
        contexts = functools.partial(
            create_selective_checkpoint_contexts,
            lambda *args, **kwargs: CheckpointPolicy.MUST_RECOMPUTE,
        )

        def call(block, x):
            x = checkpoint(torch.sin, x, use_reentrant=True)
            return checkpoint(block, x, use_reentrant=False, context_fn=contexts)

        peak, _ = self.compare(script(call=call), 10**9, steps=3)
        self.assertLess(peak, 6 * 2 * ROWS * 128 * 4)
        self.assertRegex(
            str(self.report), "checkpoint of .*sin.\n.*checkpoint of Block"
        )


@instantiate_parametrized_tests
class TestUncompiledHead(TrainingTestCase):
    @parametrize("name", [*LOSSES])
    def test_it_is_chunked_with_its_loss(self, name):
        counters.clear()
        self.assertFits(head_script(LOSSES[name]), 12_000_000, steps=3)
        self.assertEqual(counters["stats"]["unique_graphs"], 0)

    @parametrize("is_in_the_model", [True, False])
    def test_a_matmul_by_an_embeddings_table_is_a_head(self, is_in_the_model):
        def build(has_budget):
            model = LanguageModel(words=WORDS)
            nn.init.normal_(model.embed.weight, std=0.1)
            optimizer = torch.optim.SGD(model.parameters(), 0.001)

            def step():
                tokens = torch.randint(WORDS, (2048,))
                loss = (model if is_in_the_model else model.forward)(tokens)
                loss.backward()
                self.assertEqual(torch._C._len_torch_dispatch_stack(), 0)
                return update(model, optimizer, loss)

            return step

        self.assertFits(build, 12_000_000, steps=3)

    def test_narrow_logits_count_as_the_loss_widens_them(self):
        # The logits take 1 MB, and an eager loss 6 MB.
        head = nn.Linear(32, WORDS, dtype=torch.bfloat16)
        x = torch.randn(128, 32, dtype=torch.bfloat16)
        for budget, is_lazy in ((50 * 10**6, True), (100 * 10**6, False)):
            torch.compiler.set_memory_budget(budget)
            self.assertEqual(type(head(x)) is not torch.Tensor, is_lazy)

    @parametrize("rows", ["all", "some"])
    @parametrize("has_gradient", [True, False])
    def test_a_kernel_is_never_handed_lazy_logits(self, rows, has_gradient):
        def gradient_or_value(metric):
            with torch.set_grad_enabled(has_gradient):
                logits = head(x)
                kinds.append(type(logits))
                value = metric(logits if rows == "all" else logits[1:])
            return torch.autograd.grad(value, head.weight) if has_gradient else value

        def metric(y):
            return y.sin().mean()

        head, x, kinds = nn.Linear(32, WORDS), torch.randn(128, 32), []
        want = gradient_or_value(metric)
        torch.compiler.set_memory_budget(50 * 10**6)
        # Until something has been trained, a head with no gradient is left alone.
        head(x)
        got = gradient_or_value(torch.compile(metric, fullgraph=True))
        self.assertIsNot(kinds[1], torch.Tensor)
        self.assertEqual(got, want)

    def test_lazy_logits_may_outlive_the_budget(self):
        def metric(y):
            return y.sin().mean()

        head, x = nn.Linear(32, WORDS), torch.randn(128, 32)
        want = torch.autograd.grad(metric(head(x)), head.weight)
        torch.compiler.set_memory_budget(50 * 10**6)
        logits = head(x)
        torch.compiler.set_memory_budget(None)
        self.assertIsNot(type(logits), torch.Tensor)
        value = torch.compile(metric, fullgraph=True)(logits)
        self.assertEqual(torch.autograd.grad(value, head.weight), want)

    def test_an_eager_heads_logits_may_be_used_in_any_other_way(self):
        def watched(y, t):
            y.register_hook(lambda gradient: 2 * gradient)
            return LOSSES["flat"](y, t)

        def edited(y, t):
            flat = y.view(-1, WORDS)
            y[..., 0] = -5
            return F.cross_entropy(flat, t.view(-1))

        def both(y, t):
            return LOSSES["flat"](y, t) + y.logsumexp(-1).square().mean()

        compiled = torch.compile(LOSSES["flat"], backend="aot_eager", fullgraph=True)
        for loss_of in (watched, edited, both, compiled):
            self.compare(head_script(loss_of), 200_000_000, steps=2)


if __name__ == "__main__":
    run_tests()
