# Owner(s): ["module: functorch"]
"""Scripts that compile nothing fit their budget, and cannot tell that they have one."""

import contextlib
import functools
import os
import random
import warnings
from unittest import mock

from memory_budget_utils import lenient, our_warnings
from peak_memory_utils import Block, Blocks
from training_utils import BUDGET, ROWS, Training, TrainingTestCase, update

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget import switches
    from torch._functorch._activation_checkpointing.memory_budget.hooks import process
    from torch._functorch._activation_checkpointing.memory_budget.tape import holdings


class Residual(nn.Sequential):
    def forward(self, x):
        y = F.pad(x + super().forward(x), (0, 1, 0, 1)) / 2
        return y.mul_(torch.arange(16.0).view(16, 1, 1) / 16)


ENCODERS = {
    "vae": lambda: nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        Residual(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 1), nn.Dropout()),
        nn.Conv2d(16, 4, 8, 8),
    ),
    "vgg": lambda: nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Conv2d(16, 2, 1), nn.AvgPool2d(2)),
    ),
}


class Stages(nn.Module):
    """No repeated blocks, and a connection that skips the middle."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Linear(32, 96), nn.SiLU(), nn.Linear(96, 32))
        self.first, self.second, self.third, self.fourth = (Block() for _ in range(4))
        self.up = nn.utils.parametrizations.weight_norm(nn.Linear(64, 32))

    def forward(self, x):
        skip = self.down(x)
        x = self.fourth(self.third(self.second(self.first(skip))))
        return self.up(torch.cat([x, skip], 1)).square().mean()


class Around(Blocks):
    """Its blocks are called by a function, which may keep terms for the loss."""

    def __init__(self, call):
        super().__init__(6)
        self.call, self.terms, self.calls = call, [], 0
        self.norm, self.generator = nn.BatchNorm1d(32), torch.Generator().manual_seed(0)

    def forward(self, x):
        for block in self.blocks:
            self.calls += 1
            x = self.call(self, block, x)
        terms, self.terms = self.terms, []
        return sum(terms, x.square().mean())


def routed(net, block, x):
    scores, places = x.softmax(-1).topk(2)
    net.terms.append(scores.mean())
    return block(x * scores[:, :1] + places[:, :1])


def caught(net, block, x):
    try:
        torch.linalg.cholesky(-torch.eye(2))
    except RuntimeError:
        return block(x)


def with_a_statistic(net, block, x):
    """Its gradient is NaN, but the loss does not use it."""
    net.entropy = torch.special.entr(x[:8].relu()).sum()
    return block(x)


def in_float32(net, block, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = block(x)
        with torch.autocast("cpu", enabled=False):
            return F.linear(y.float(), net.blocks[0][1].weight[:32])


def at_other_weights(net, block, x):
    weights = {name: 1.1 * weight for name, weight in block.named_parameters()}
    return torch.func.functional_call(block, weights, x)


def with_a_penalty(net, block, x):
    y = block(x)
    if x.requires_grad and net.calls % 6 == 2:
        (slope,) = torch.autograd.grad(y[:8].sum(), x, create_graph=True)
        net.terms.append(slope.square().mean())
    return y


CALLS = {
    "state_in_python": lambda net, block, x: block(x / net.calls * random.random()),
    "own_generator": lambda net, block, x: block(
        x + torch.randn(32, generator=net.generator)
    ),
    "in_place": lambda net, block, x: block(x).relu_().clone().add_(x),
    "branch": lambda net, block, x: block(x if x.sum() > 0 else -x),
    "sparse": lambda net, block, x: block((torch.eye(32).to_sparse() @ x.T).T),
    "batch_norm_in_a_checkpoint": lambda net, block, x: checkpoint(
        lambda x: block(net.norm(x)), x, use_reentrant=False
    ),
    "routed": routed,
    "caught": caught,
    "statistic": with_a_statistic,
    "float32": in_float32,
    "other_weights": at_other_weights,
    "penalty": with_a_penalty,
}


def checkpointed(net, block, x):
    return checkpoint(block, x, use_reentrant=False)


def replays():
    return process.controller.eager.tape.replays


@instantiate_parametrized_tests
class TestUncompiledScripts(TrainingTestCase):
    def results(self, make, budget, rows=ROWS, steps=5):
        torch.manual_seed(0)
        random.seed(0)
        self.last = run = Training(make(), budget)
        losses = [run.step(rows) for _ in range(steps)]
        state = [x.numpy().tobytes() for x in run.net.state_dict().values()]
        return losses, state, torch.rand(()).item(), random.random()

    @parametrize("name", [*CALLS])
    def test_results_are_eagers_bit_for_bit(self, name):
        make = functools.partial(Around, CALLS[name])
        want = self.results(make, None, 256)
        for budget in (1 << 20, 10**9):
            self.assertTrue(self.results(make, budget, 256) == want)

    @parametrize("make", [Stages, lambda: Around(routed)], lambda make: make.__name__)
    def test_fits_with_no_compile(self, make):
        counters.clear()
        want = self.results(make, None)
        self.assertGreater(self.last.peak(), 1.1 * BUDGET)
        del self.last
        self.assertTrue(self.results(make, BUDGET) == want)
        # One activation takes a tenth of the budget.
        self.assertUsesTheBudget(self.last, share=0.15)
        self.assertEqual(counters["stats"]["unique_graphs"], 0)
        self.assertIn("recomputes", str(torch.compiler.memory_report()))

    def test_more_room_means_less_work(self):
        dropped = []
        for budget in (13, 18, 23, 28, 40):
            run = Training(Blocks(6), budget * 10**6)
            run.steps()
            self.assertEqual(run.warnings, [])
            dropped.append(torch.compiler.memory_report().dropped_bytes)
            del run
        self.assertEqual(dropped, sorted(set(dropped), reverse=True))
        self.assertEqual(dropped[-1], 0)

    def test_with_room_a_steady_step_is_eagers_own(self):
        def note(net, block, x):
            hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
            seen.append((torch._C._len_torch_dispatch_stack(), hooks is not None))
            return block(x)

        seen = []
        run = Training(Around(note), 10**9)
        run.steps(5)
        self.assertEqual((seen[0], seen[-1]), ((1, True), (0, False)))
        self.assertEqual(run.warnings, [])
        self.assertFalse(torch.autograd._profiler_enabled())

    def test_a_larger_batch_fits_at_once(self):
        run = Training(Blocks(6))
        for _ in range(5):
            run.step(ROWS // 8)
        before = replays()
        run.step(ROWS // 8)
        self.assertEqual(replays(), before)
        run.step(ROWS)
        self.assertEqual(run.warnings, [])
        peak = torch.compiler.memory_report().measured_peak
        self.assertTrue(0.3 * BUDGET < peak <= run.budget)

    def test_with_room_a_checkpoints_second_run_is_skipped(self):
        for budget, runs in ((10**9, 1), (12_000_000, 2)):
            run, calls = Training(Around(checkpointed), budget), []
            run.net.blocks[0].register_forward_pre_hook(lambda *_, c=calls: c.append(0))
            run.steps(6)
            calls.clear()
            run.step()
            self.assertEqual((len(calls), run.warnings), (runs, []))
            del run

    def test_the_scripts_own_hooks_get_what_they_would(self):
        counts = []
        for budget in (None, 1 << 20):
            run, packed = Training(Blocks(3), budget), []
            hooks = (lambda x, p=packed: p.append(x.shape) or x), (lambda x: x)
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                run.step(64)
            counts.append(packed)
        self.assertEqual(*counts)

    def test_the_gradient_of_an_activation_that_a_block_has_stored(self):
        net, x, found = Blocks(3), torch.randn(64, 32), []
        net.blocks[0][2].register_forward_hook(lambda *args: kept.append(args[2]))
        for budget in (None, 1 << 20):
            kept = []
            torch.compiler.set_memory_budget(budget)
            found.append(torch.autograd.grad(net(x), kept))
        self.assertEqual(*found, atol=0, rtol=0)

    @torch._dynamo.config.patch(disable=True)
    def test_a_model_whose_compile_is_turned_off(self):
        run = Training(torch.compile(Blocks(6)))
        run.steps()
        self.assertUsesTheBudget(run)

    def test_ops_after_a_compiled_function_are_recorded_again(self):
        net, scaled = Blocks(6), torch.compile(lambda x: 2 * x, backend="aot_eager")
        net.blocks[0].register_forward_pre_hook(lambda _, args: scaled(*args))
        run = Training(net)
        run.steps(5)
        self.assertEqual(run.warnings, [])
        self.assertGreater(torch.compiler.memory_report().dropped_bytes, BUDGET / 2)

    @parametrize("name", list(ENCODERS))
    def test_a_frozen_encoder_runs_on_a_few_samples_at_a_time(self, name):
        def build(_):
            encoder, net = ENCODERS[name]().eval(), Blocks(1)
            optimizer = torch.optim.SGD(net.parameters(), 0.01)

            def step():
                with torch.no_grad():
                    latents = encoder(torch.randn(32, 3, 64, 64))
                    # What it has read may be edited before its result is.
                    encoder[0].weight.mul_(1.01)
                loss = net(latents.view(-1, 32))
                loss.backward()
                return update(net, optimizer, loss)

            return step

        # Its first layer's result takes 8.4 MB.
        peak, said = self.compare(build, 7 * 10**6, steps=3)
        self.assertEqual(said, [])
        self.assertLess(peak, 7 * 10**6)

    @parametrize("is_spelled_twice", [False, True])
    @parametrize("has_temperature", [False, True])
    def test_a_contrastive_loss_is_chunked(self, is_spelled_twice, has_temperature):
        def build(_):
            towers = nn.ModuleList(nn.Linear(32, 16) for _ in range(2))
            towers.scale = nn.Parameter(torch.tensor(2.0), has_temperature)
            optimizer = torch.optim.SGD(towers.parameters(), 0.01)

            def step():
                a, b = (F.normalize(tower(torch.randn(2048, 32))) for tower in towers)
                scores, labels = towers.scale * (a @ b.T), torch.arange(len(a))
                other = towers.scale * (b @ a.T) if is_spelled_twice else scores.T
                loss = F.cross_entropy(scores, labels) + F.cross_entropy(other, labels)
                loss.backward()
                return update(towers, optimizer, loss)

            return step

        # The scores take 16.8 MB.
        peak, said = self.compare(build, 12 * 10**6, steps=3)
        self.assertEqual(said, [])
        self.assertLess(peak, 12 * 10**6)

    def test_an_adapter_under_autocast_is_not_taken_for_scores(self):
        class Adapter(nn.Sequential):
            def forward(self, x):
                with torch.autocast("cpu"):
                    wide = super().forward(x)
                kinds.add(type(wide))
                return x + wide.sin()[:, :32]

        layers = [(nn.Linear(32, 4), nn.Linear(4, 512, bias=False)) for _ in range(3)]
        kinds = set()
        run = Training(nn.Sequential(*(Adapter(*pair) for pair in layers)))
        run.net(torch.randn(ROWS, 32)).sum().backward()
        self.assertEqual(kinds, {torch.Tensor})

    def test_a_large_pass_with_no_backward_is_told(self):
        for steps in (0, 6):
            run = Training(Blocks(2))
            run.steps(steps)
            with warnings.catch_warnings(record=True) as said, torch.no_grad():
                warnings.simplefilter("always")
                run.net(torch.randn(ROWS, 32))
                self.assertEqual(our_warnings(said), [])
                run.net(torch.randn(8 * ROWS, 32))
            self.assertIn("has no backward pass", *our_warnings(said))
            del run

    def test_room_comes_back_after_a_caught_out_of_memory_error(self):
        def dropped():
            return torch.compiler.memory_report().dropped_bytes

        run = Training(Blocks(6))
        run.steps(5)
        before = dropped()
        loss = run.net(run.make(ROWS))
        process.controller.after_out_of_memory(4_000_000)
        del loss
        run.steps(4)
        self.assertGreater(dropped(), before)
        run.steps(8)
        self.assertLessEqual(dropped(), before)

    @lenient()
    def test_a_failure_to_plan_costs_no_result(self):
        want = self.results(lambda: Blocks(6), None)
        with mock.patch.object(holdings, "choose_drops", side_effect=KeyError("oh")):
            self.assertTrue(self.results(lambda: Blocks(6), BUDGET) == want)
        self.assertRegex(self.last.warnings[0], "may be exceeded.*KeyError")


class TestSwitches(TrainingTestCase):
    def test_the_words_that_they_take(self):
        def read(word):
            with mock.patch.dict(os.environ, TORCH_MEMORY_SPLIT_ROWS=word):
                return switches.read_switch("TORCH_MEMORY_SPLIT_ROWS", "default")

        self.assertEqual({*map(read, ("0", "False", "OFF", " no\n"))}, {False})
        self.assertEqual({*map(read, ("1", "TRUE", "On", "yes"))}, {True})
        self.assertEqual(read(""), "default")
        with self.assertRaisesRegex(ValueError, "SPLIT_ROWS is 'nope', but must be"):
            read("nope")

    def test_zero_and_off_mean_no_budget(self):
        for value in (0, "0", "off", "OFF"):
            torch.compiler.set_memory_budget("1GB")
            torch.compiler.set_memory_budget(value)
            self.assertIsNone(nn.modules.module._wrap_forward)


if __name__ == "__main__":
    run_tests()
