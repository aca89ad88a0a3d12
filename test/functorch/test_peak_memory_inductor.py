# Owner(s): ["module: functorch"]
import contextlib
import csv
import functools
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from memory_budget_utils import lenient
from peak_memory_utils import Block, Blocks, LanguageModel, PeakTestCase, Run

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils.checkpoint import checkpoint


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.backends.eager import (
        EagerBackend,
    )
    from torch._functorch._activation_checkpointing.memory_budget.backends.inductor import (
        backend,
        constraints,
        passes,
    )


class Net(nn.Module):
    def __init__(self, loss, *parts):
        super().__init__()
        self.loss, self.parts = loss, nn.ModuleList(parts)

    def forward(self, *args):
        return self.loss(*self.parts, *args)


def chunked_loss():
    def loss(head, h, y):
        def part(h, y):
            return F.cross_entropy(head(h), y, reduction="sum")

        return sum(
            checkpoint(part, *pair, use_reentrant=False)
            for pair in zip(h.chunk(4), y.chunk(4))
        )

    h = torch.randn(512, 32, requires_grad=True)
    return Net(loss, nn.Linear(32, 2048, bias=False)), h, torch.arange(512)


def frozen_convolutions():
    layers = (m for _ in range(4) for m in (nn.Conv2d(128, 128, 3, 1, 1), nn.ReLU()))
    body = nn.Sequential(*layers)
    body[1:].requires_grad_(False)
    return Net(lambda body, x: body(x).square().mean(), body), torch.randn(2, 128, 8, 8)


def volumes():
    body = nn.Sequential(
        *(m for _ in range(3) for m in (nn.Conv3d(4, 4, 3, 1, 1), nn.SiLU()))
    )
    return Net(lambda body, x: body(x).square().mean(), body), torch.randn(
        1, 4, 12, 12, 12
    )


def autocast():
    def loss(body, x):
        with torch.autocast("cpu", torch.bfloat16):
            return body(x)

    return Net(loss, Blocks(2)), torch.randn(512, 32)


def branches():
    def loss(a, b, x):
        def wide(h):
            return (h @ b.weight.t()).tanh() @ b.weight

        h = a(x)
        return torch.cond(x.sum() > 0, torch.sin, wide, (h,)).square().mean()

    return Net(loss, nn.Linear(32, 32), nn.Linear(32, 512, False)), -torch.rand(256, 32)


def nested_regions():
    region = torch.compiler.nested_compile_region(lambda block, x: block(x))

    def loss(a, b, c, x):
        return region(c, region(b, region(a, x))).square().mean()

    x = torch.randn(512, 32, requires_grad=True)
    return Net(loss, Block(), Block(), Block()), x


def long_sum():
    def loss(*layers):
        *layers, x = layers
        return sum(layer(x).sin() for layer in layers).square().mean()

    return Net(loss, *(nn.Linear(8, 256) for _ in range(6))), torch.randn(512, 8)


@torch.library.custom_op("test_peak_memory_inductor::wasteful", mutates_args=())
def wasteful(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1, 2048).amax(1, keepdim=True)


wasteful.register_fake(torch.empty_like)


def workspace_between_equal_buffers():
    def loss(a, b, x):
        scale = wasteful(a(x).detach().amax(1, keepdim=True))
        return (b(x * scale) * b(x + scale) * b(x - scale)).sum()

    return Net(loss, nn.Linear(8, 256), nn.Linear(8, 256)), torch.randn(512, 8)


def language_model(**options):
    return LanguageModel(**options), torch.arange(512)


class Stop(BaseException):
    pass


def plan_only(net, *args, budget=0, **settings):
    """Plan for Inductor, but compile no kernel."""
    stopping = functools.partial(compile_fx, inner_compile=mock.Mock(side_effect=Stop))
    run = Run(net, budget, stopping, **settings)
    with run.listening(), contextlib.suppress(Stop):
        run.forward(*args)
    return run


@instantiate_parametrized_tests
class TestInductor(PeakTestCase):
    def check_lowest(self, net, *args):
        run = Run(net, 0, "inductor")
        peak = run.peak(*args)
        self.assertNotIn("estimate", run.warnings[0])
        self.assertLessEqual(peak, run.quoted)
        self.assertLessEqual(run.quoted, 1.05 * peak)
        eager = Run(net, None, "aot_eager")
        eager.peak(*args)
        for got, want in zip(run.gradients, eager.gradients):
            self.assertLessEqual((got - want).norm(), 0.02 * want.norm())
        return peak

    @parametrize(
        "make",
        [
            frozen_convolutions,
            volumes,
            autocast,
            branches,
            nested_regions,
        ],
        name_fn=lambda make: make.__name__,
    )
    @slowTest
    def test_the_quoted_peak_is_the_measured_one(self, make):
        self.check_lowest(*make())

    @slowTest
    def test_the_users_checkpointed_chunks_run_one_at_a_time(self):
        self.assertLess(self.check_lowest(*chunked_loss()), 0.75 * 512 * 2048 * 4)

    @unittest.skipUnless(hasattr(inductor_config, "auto_chunker"), "new in 2.11")
    @slowTest
    def test_auto_chunker(self):
        head, y = nn.Linear(32, 4096, bias=False), torch.arange(1024)
        net = Net(lambda a, b, x: F.cross_entropy(b(a(x)), y), Block(), head)
        with inductor_config.patch({"auto_chunker.enable": True}):
            peak = self.check_lowest(net, torch.randn(1024, 32))
        self.assertLess(peak, 1024 * 4096 * 4)

    @slowTest
    def test_the_lowest_peak_of_a_language_model_is_below_checkpoints(self):
        net, tokens = language_model()
        lowest = self.check_lowest(net, tokens)
        for block in net.body:
            block.forward = functools.partial(
                checkpoint, block.forward, use_reentrant=False
            )
        self.assertLessEqual(lowest, Run(net, None, "inductor").peak(tokens))

    @slowTest
    def test_dropout_draws_the_same_under_a_plan(self):
        def loss(a, b, x):
            return b(F.dropout(a(x), 0.2)).square().mean()

        net, x, runs = Net(loss, Block(), Block()), torch.randn(512, 32), []
        for budget in (None, 0):
            torch.manual_seed(0)
            runs.append(Run(net, budget, "inductor"))
            peak = runs[-1].peak(x)
        self.assertLessEqual(peak, runs[1].quoted)
        self.assertEqual(runs[1].gradients, runs[0].gradients)

    def test_a_budget_that_is_not_needed_changes_nothing(self):
        net, tokens = language_model(count=1, returns_logits=True)
        peak, code = run_and_get_code(Run(net, None, "inductor").peak, tokens)
        run = Run(net, 1.05 * peak, "inductor")
        same_peak, same_code = run_and_get_code(run.peak, tokens)
        self.assertEqual((same_peak, run.warnings), (peak, []))
        outline = passes.wrapper.outline
        self.assertEqual([*map(outline, same_code)], [*map(outline, code)])

    @inductor_config.patch(fx_graph_cache=True, fx_graph_remote_cache=False)
    @slowTest
    def test_holds_where_only_the_schedule_differs_from_a_cached_graph(self):
        net, x = frozen_convolutions()
        limit = 0.9 * Run(net, "1GB", "inductor").peak(x)
        run = Run(net, limit, "inductor")
        self.assertLessEqual(run.peak(x), limit)
        self.assertEqual(run.warnings, [])

    @slowTest
    def test_every_row_of_the_tradeoff_is_tight_and_holds(self):
        net, x = Blocks(3), torch.randn(512, 32)
        with tempfile.TemporaryDirectory() as folder:
            plan_only(net, x, budget=None, activation_peak_memory_tradeoff_dir=folder)
            (table,) = Path(folder).glob("*.csv")
            rows = list(csv.DictReader(table.read_text().splitlines()))
        self.assertGreater(len(rows), 2)
        for limit in (int(rows[k]["peak_bytes"]) for k in (0, -1)):
            run = Run(net, limit, "inductor")
            self.assertTrue(limit / 1.05 <= run.peak(x) <= limit)
            self.assertEqual(run.warnings, [])

    @slowTest
    def test_code_that_differs_from_what_was_checked_is_checked_again(self):
        net, x = Blocks(2), torch.randn(512, 32)
        run = Run(net, plan_only(net, x).quoted, "inductor")
        with run.listening():
            loss = run.forward(x)
        # The backward pass is compiled only now.
        with (
            run.listening(),
            inductor_config.patch(inplace_buffers=False, fx_graph_cache=False),
        ):
            loss.backward()
        self.assertRegex(*run.warnings, "not the code that was checked")

    def test_the_scripts_own_checkpoints_around_attention(self):
        weight = torch.randn(32, 32, requires_grad=True)

        def attend(x):
            q = (x @ weight).view(4, 1, -1, 32)
            return F.scaled_dot_product_attention(q, q, q).view_as(x) + F.dropout(x)

        def net(x):
            return checkpoint(attend, x, use_reentrant=False).square().mean()

        run = Run(net, 0, "inductor")
        with torch._inductor.config.patch(fallback_random=True):
            peak = run.peak(torch.randn(1024, 32))
        self.assertNotIn("estimate", *run.warnings)
        self.assertLessEqual(peak, run.quoted)

    @lenient()
    def test_a_lowering_that_fails_leaves_an_estimate(self):
        net, x = Blocks(1), torch.randn(64, 32)
        run = Run(net, "1GB", "inductor")
        with mock.patch.object(passes, "generate_code", side_effect=KeyError("hook")):
            run.peak(x)
        self.assertRegex(*run.warnings, "is an estimate.*KeyError: 'hook'")


@instantiate_parametrized_tests
class TestEachMechanismLowersThePeak(PeakTestCase):
    def check(self, make, switched_off):
        with_it = plan_only(*make()).quoted
        with switched_off:
            self.assertGreater(plan_only(*make()).quoted, 1.02 * with_it)

    @parametrize(
        "method,make",
        [
            ("forbids_fusion", long_sum),
            ("forbids_addmm", functools.partial(language_model, count=1, words=8192)),
            ("stores", long_sum),
            ("saves_as_it_is", frozen_convolutions),
            ("frees_at_once", workspace_between_equal_buffers),
        ],
        name_fn=lambda method, _: method,
    )
    def test_schedule(self, method, make):
        if method == "frees_at_once" and torch.__version__ < "2.13":
            self.skipTest("this release does not keep the buffer anyway")
        self.check(
            make, mock.patch.object(constraints.Constraints, method, return_value=False)
        )

    def test_the_search_knows_of_fusion(self):
        self.check(
            language_model,
            mock.patch.object(backend.InductorBackend, "fusion", EagerBackend.fusion),
        )


if __name__ == "__main__":
    run_tests()
