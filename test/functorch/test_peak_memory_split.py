# Owner(s): ["module: functorch"]
import contextlib
import copy
import os
import unittest
from unittest import mock

from memory_budget_utils import BACKENDS, slow
from peak_memory_utils import Blocks, LanguageModel, PeakTestCase, Run
from row_programs import HEAD, MLP, plainest, Program

import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.chunking import (
        embeddings,
        loop,
    )
    from torch._functorch._activation_checkpointing.memory_budget.partition.planner import (
        Planner,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan import search
    from torch._functorch._activation_checkpointing.memory_budget.report import plan_log


PROGRAMS = int(os.environ.get("MEMORY_BUDGET_ROW_PROGRAMS", 12))
LOGITS = 1024 * 2048 * 4


def split_run(*args, **settings):
    return Run(*args, activation_peak_memory_split_rows=True, **settings)


@contextlib.contextmanager
def counting_loops():
    """Yield the list that gets the bounds of each loop's blocks."""
    calls, blocks = [], loop._chunks
    with mock.patch.object(
        loop, "_chunks", lambda *a: calls.append(blocks(*a)) or [*calls[-1]]
    ):
        yield calls


@contextlib.contextmanager
def splitting_everything():
    def lowest(planner, enough):
        costs = {p: cost for p, cost in planner.estimates.items() if p.is_binding}
        plans = [plan for plan in costs if plan.chunking == [*costs][-1].chunking]
        return min(plans, key=lambda plan: costs[plan].seconds)

    # Which plan is best does not matter here, and the search takes most of the time.
    with (
        mock.patch.object(Planner, "lowest", lowest),
        mock.patch.object(search, "_MAX_SIMULATIONS", 0),
    ):
        yield


@instantiate_parametrized_tests
class TestSplitting(PeakTestCase):
    def assertRightGradients(self, run, *args):
        results = run.net(*args)
        loss = results[0] if isinstance(results, tuple) else results
        want = torch.autograd.grad(loss, run.net.parameters())
        self.assertEqual(run.gradients, want, atol=1e-6, rtol=1e-4)

    @parametrize("seed", range(PROGRAMS))
    def test_a_generated_program(self, seed):
        program, args = Program.generate(seed)
        backend = ["aot_eager", "aot_eager_decomp_partition"][seed % 2]
        backend = "inductor" if seed % 100 == 11 else backend
        # A compiler may draw other masks than eager does.
        reference = (
            torch.compile(program, backend=backend) if program.is_random else program
        )
        want = program.gradients(reference, args)
        run = split_run(program, 0, backend, dynamic=seed % 5 == 3)
        with (
            run.listening(),
            splitting_everything(),
            self.assertNoLogs(Planner.__module__, "WARNING"),
        ):
            got = program.gradients(run.forward, args)
        self.assertNotIn("may be exceeded", str(run.warnings))
        self.assertEqual(got, want, atol=1e-9, rtol=1e-9)

    @parametrize("backend", ["aot_eager", slow("inductor")])
    def test_bfloat16_is_about_as_exact_as_unsplit(self, backend):
        torch.manual_seed(0)
        mlps = [plainest(MLP, gate="apart", norm="rms", bias=True)]
        program = Program(plainest(HEAD, bias=True), mlps, 16, 256).bfloat16()
        args, exact = program.arguments(8, 128), copy.deepcopy(program).double()
        want, errors = exact.gradients(exact, args)[1:], []
        for budget in (None, 0):
            run = split_run(program, budget, backend)
            with run.listening(), splitting_everything(), counting_loops() as loops:
                got = program.gradients(run.forward, args)[1:]
            # The error of one short vector is too much a matter of luck.
            each = [a - b for a, b in zip(got, want)]
            vectors = torch.cat([x for x in each if x.dim() == 1])
            errors.append([x.norm() for x in (vectors, *each) if x.numel() > 256])
        self.assertEqual([*map(len, loops)], [32] * 3)
        for unsplit, split in zip(*errors):
            self.assertLessEqual(split, 1.5 * unsplit)

    @parametrize("backend", BACKENDS)
    def test_goes_below_the_logits(self, backend):
        tokens = torch.randint(2048, (1021,))
        run = split_run(LanguageModel(), 0.7 * LOGITS, backend)
        with counting_loops() as loops:
            peak = run.peak(tokens)
        self.assertEqual(run.warnings, [])
        self.assertLessEqual(peak, 0.7 * LOGITS)
        self.assertRightGradients(run, tokens)
        # One loop a step, and blocks that make use of the budget.
        self.assertEqual(len(loops), 2)
        self.assertLess(len(loops[0]), 16)

    @parametrize("backend", ["aot_eager", slow("inductor")])
    def test_an_mlp_goes_below_recomputation(self, backend):
        net, x = Blocks(2), torch.randn(4096, 32)
        whole, run = Run(net, 0, backend).peak(x), split_run(net, 0, backend)
        peak = run.peak(x)
        self.assertLess(peak, 0.7 * whole)
        self.assertTrue(peak <= run.quoted <= 1.05 * peak, (peak, run.quoted))
        self.assertRightGradients(run, x)

    @parametrize("backend", BACKENDS)
    def test_returned_logits_are_the_only_tensor_of_their_size(self, backend):
        net, tokens = LanguageModel(returns_logits=True), torch.randint(2048, (1024,))
        run = split_run(net, 1.4 * LOGITS, backend)
        with (
            mock.patch.object(plan_log, "is_logged", return_value=True),
            mock.patch.object(plan_log.log, "info") as log,
        ):
            self.assertLessEqual(run.peak(tokens), 1.4 * LOGITS)
        self.assertEqual(run.warnings, [])
        self.assertRightGradients(run, tokens)
        self.assertRegex(
            log.call_args.args[1], r"split by rows: .* 1024 rows, \d+ at a time"
        )
        self.assertIn(
            "returning only the loss would save 8.39 MB", log.call_args.args[1]
        )

        # If they do get a gradient, it is right, and the user is told.
        with run.listening():
            got, want = (
                torch.autograd.grad(f(tokens)[1].square().mean(), net.parameters())
                for f in (run.forward, net)
            )
        self.assertEqual(got, want, atol=1e-5, rtol=1e-4)
        self.assertIn("planned to be unused has a gradient", *run.warnings)

    @parametrize("backend", ["aot_eager", slow("inductor")])
    def test_the_number_of_rows_may_vary(self, backend):
        program = Program(plainest(HEAD, shift="logits"), words=2048)
        run = split_run(program, 4e6, backend)
        for shape in [(4, 130), (3, 200), (7, 301), (2, 9), (5, 129)]:
            args = program.arguments(*shape)
            self.assertLessEqual(run.peak(*args), 4e6)
            got = [g for g in run.gradients if g is not None]
            with run.listening():
                want = program.gradients(program, args)[1:]
            self.assertEqual(got, [g / 0.3 for g in want], atol=1e-6, rtol=1e-4)
        self.assertEqual(run.warnings, [])

    @slowTest
    def test_tied_weights_have_one_gradient_at_a_time(self):
        net, tokens = LanguageModel(0), torch.randint(8192, (512,))
        net.embed = torch.nn.Embedding(8192, 256)
        run = split_run(net, 1.8 * net.embed.weight.nbytes, "inductor")
        self.assertLessEqual(run.peak(tokens), 1.8 * net.embed.weight.nbytes)
        want = torch.autograd.grad(net(tokens), net.parameters())
        self.assertEqual(run.gradients, want, atol=1e-4, rtol=1e-3)

    @parametrize("backend", ["aot_eager_decomp_partition", slow("inductor")])
    def test_tied_weights_in_bfloat16_need_no_float32_gradient(self, backend):
        net, tokens = LanguageModel(0), torch.randint(40, (512,))
        net.embed = torch.nn.Embedding(8192, 64, padding_idx=3)
        torch.nn.init.normal_(net.embed.weight, std=0.1)
        run = split_run(net.bfloat16(), 0, backend)
        with mock.patch.object(
            embeddings, "_add_rows", wraps=embeddings._add_rows
        ) as add:
            run.peak(tokens)
        add.assert_called()
        (want,) = torch.autograd.grad(net.float()(tokens), net.parameters())
        self.assertLess((run.gradients[0] - want).norm(), 0.01 * want.norm())

    @unittest.skipIf(torch.__version__ < "2.10", "cannot trace a loss over such rows")
    def test_rows_that_a_mask_selects(self):
        class Masked(LanguageModel):
            def forward(self, tokens):
                keep = tokens % 3 == 0
                logits = self.embed(tokens)[keep] @ self.embed.weight.T
                return torch.nn.functional.cross_entropy(
                    logits, tokens[keep], reduction="sum"
                )

        run = split_run(Masked(0), 0.5 * LOGITS, "aot_eager_decomp_partition")
        for tokens in (
            torch.arange(1024),
            torch.full((1024,), 3),
            torch.full((1024,), 1),
        ):
            with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
                self.assertLessEqual(run.peak(tokens), 0.5 * LOGITS)
            want = torch.autograd.grad(run.net(tokens), run.net.parameters())
            self.assertEqual(run.gradients, want, atol=1e-2, rtol=1e-4)
        self.assertEqual(run.warnings, [])

    @parametrize("rows", [slow(1024), 1021])
    def test_a_matmul_that_inductor_has_padded(self, rows):
        """Inductor pads only on a GPU, so it is told that this is one."""
        from torch._inductor.fx_passes import pad_mm

        tokens = torch.randint(2047, (rows,))
        run = split_run(LanguageModel(0, 2047), 0.5 * LOGITS, "inductor")
        # What it asks differs between releases.
        names = "check_device has_triton has_triton_for_device _pad_pass_measured"
        answers = dict.fromkeys(names.split(), lambda *_: True)
        with (
            mock.patch.multiple(pad_mm, create=True, **answers),
            torch._inductor.config.patch(force_shape_pad=True),
            mock.patch.object(loop, "_compiled", wraps=loop._compiled) as body,
        ):
            self.assertLessEqual(run.peak(tokens), 0.5 * LOGITS)
        self.assertEqual(run.warnings, [])
        self.assertIn("constant_pad_nd", body.call_args.args[0])
        self.assertRightGradients(run, tokens)

    def test_a_bit_cast_is_not_taken_for_a_reshape(self):
        class Rounding(LanguageModel):
            def forward(self, tokens):
                h = self.embed(tokens) @ self.embed.weight.T
                bits = h.detach().view(torch.int32)
                return (h * (bits - bits % (1 << 20)).view(h.dtype).tanh()).mean()

        run, tokens = split_run(Rounding(0), 0), torch.randint(2048, (256,))
        run.peak(tokens)
        self.assertRightGradients(run, tokens)

    @parametrize("backend", ["aot_eager", slow("inductor")])
    def test_a_batch_with_no_labels_gives_gradients_of_zero(self, backend):
        program = Program(plainest(HEAD, reduction="sum", bias=True))
        tokens, labels = program.arguments(3, 37)
        run = split_run(program, 0, backend)
        with run.listening(), splitting_everything(), counting_loops() as loops:
            (run.forward(tokens, labels.fill_(-100))[0] / 0).backward()
        self.assertEqual(len(loops), 1)
        for layer in (program.embed, program.out):
            self.assertEqual(layer.weight.grad, torch.zeros_like(layer.weight))

    def test_a_batch_of_gradients(self):
        program = Program(plainest(HEAD, returns="used"), [plainest(MLP)]).double()
        args, run = program.arguments(3, 37), split_run(program, 0)
        incoming = torch.randn(2, 3, 37, 96, dtype=torch.float64)

        def gradients(logits):
            weight = program.embed.weight
            return torch.autograd.grad(logits, weight, incoming, is_grads_batched=True)

        with run.listening(), splitting_everything(), counting_loops() as loops:
            got = gradients(run.forward(*args)[1])
        self.assertEqual(len(loops), 2 + 2 * 2)
        self.assertEqual(got, gradients(program(*args)[1]))

    def test_is_only_for_a_peak_budget_that_needs_it(self):
        net, tokens = LanguageModel(), torch.randint(2048, (1024,))
        for make in (
            lambda: split_run(net, "1GB"),
            lambda: split_run(net, None, activation_memory_budget=0.0),
            lambda: Run(net, 0, activation_peak_memory_split_rows=False),
        ):
            with counting_loops() as loops:
                make().peak(tokens)
            self.assertEqual(loops, [])

    def test_a_loss_scale_reaches_float16_gradients(self):
        program = Program(plainest(HEAD), words=4096).half()
        args = program.arguments(8, 512)
        run = split_run(program, 0)
        with run.listening(), counting_loops() as loops:
            got, want = (
                torch.autograd.grad(f(*args)[0] * 2**15, program.out.weight)[0].float()
                for f in (run.forward, program)
            )
        self.assertEqual(len(loops), 2)
        self.assertLess((got - want).norm(), 2e-3 * want.norm())

    def test_a_buffer_may_change_between_the_passes(self):
        class Shifted(LanguageModel):
            def forward(self, tokens):
                logits = self.embed(tokens) @ self.embed.weight.T + self.bias
                return torch.nn.functional.cross_entropy(
                    logits, tokens, reduction="none"
                )

        net, tokens = Shifted(0), torch.randint(2048, (512,))
        net.register_buffer("bias", torch.zeros(2048))
        run, gradients = split_run(net, 0), []
        for forward in (run.forward, net):
            net.bias.zero_()
            with run.listening():
                loss = forward(tokens).sum()
            net.bias.normal_(std=20)
            gradients += torch.autograd.grad(loss, net.parameters())
        self.assertEqual(*gradients, atol=1e-4, rtol=1e-4)

    def test_comes_back_from_the_cache(self):
        net, tokens = (
            LanguageModel(0, returns_logits=True),
            torch.randint(2048, (1024,)),
        )
        counters.clear()
        with fresh_cache():
            for _ in range(2):
                run = split_run(
                    net, 1.4 * LOGITS, "inductor", enable_autograd_cache=True
                )
                self.assertLessEqual(run.peak(tokens), 1.4 * LOGITS)
                self.assertRightGradients(run, tokens)
        stats = counters["aot_autograd"]
        self.assertEqual(stats["autograd_cache_hit"], stats["autograd_cache_miss"])


if __name__ == "__main__":
    run_tests()
