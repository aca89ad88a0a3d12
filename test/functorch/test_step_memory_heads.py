# Owner(s): ["module: functorch"]
"""Scripts whose peak is their logits, which here take 16.8 MB."""

import contextlib
import functools
import os
import sys
import unittest
from unittest import mock

from memory_budget_utils import slow
from peak_memory_utils import Block
from training_utils import TrainingTestCase, update

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch this is missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.hooks import modules


WORDS, BATCH, BUDGET = 4096, (4, 256), 12_000_000


class Model(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(WORDS, width), Block(width))
        self.head = nn.Linear(width, WORDS, bias=False)

    def forward(self, tokens):
        return self.head(self.body(tokens))


def with_logits(model, tokens):
    logits = model(tokens)
    return F.cross_entropy(logits.float().view(-1, WORDS), tokens.view(-1)), logits


def chosen(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def policy(model, tokens):
    rows = zip(model(tokens)[:, :-1] / 0.7, tokens[:, 1:])
    ratio = (torch.stack([chosen(*row) for row in rows]) + 8.5).exp()
    return torch.min(ratio, ratio.clamp(0.8, 1.2)).mean()


def policy_by_logsumexp(model, tokens):
    logits = model(tokens)
    picked = [logits[k].gather(-1, tokens[k, :, None]) for k in range(len(tokens))]
    totals = [logits[k].logsumexp(-1, keepdim=True) for k in range(len(tokens))]
    return (torch.cat(picked) - torch.cat(totals) + 8.5).exp().clamp(max=1.2).mean()


def preference(model, tokens):
    good, bad = map(chosen, model(tokens).chunk(2), tokens.chunk(2))
    return -F.logsigmoid(0.1 * (good.sum(-1) - bad.sum(-1))).mean()


def distillation(model, tokens, mix=lambda *each: torch.stack(each).logsumexp(0)):
    with torch.no_grad():
        q = (model.teacher(tokens) / 2).log_softmax(-1)
    p = (model(tokens) / 2).log_softmax(-1)
    terms = (F.kl_div(mix(p, q), x, reduction="none", log_target=True) for x in (p, q))
    return sum(terms).sum(-1).mean()


def contrastive(model, tokens, is_spelled_twice=False):
    a, b = (
        F.normalize(model.body(x.repeat(2, 1).flatten())) for x in (tokens, tokens // 2)
    )
    scores, labels = 10 * a @ b.T, torch.arange(len(a))
    other = 10 * b @ a.T if is_spelled_twice else scores.T
    return F.cross_entropy(scores, labels) + F.cross_entropy(other, labels)


LOSSES = {
    "policy": policy,
    "policy_by_logsumexp": policy_by_logsumexp,
    "preference": preference,
    "distillation": distillation,
    "distillation_by_logaddexp": functools.partial(distillation, mix=torch.logaddexp),
    "contrastive": contrastive,
    "contrastive_twice": functools.partial(contrastive, is_spelled_twice=True),
}


def script(loss_of, use=lambda k, when, outputs: [], backend="aot_eager"):
    """use is called with the outputs, which stay until the next are made."""

    def build(has_budget):
        model, state = Model(), {"k": -1}
        if getattr(loss_of, "func", loss_of) is distillation:
            model.teacher = Model(48).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = torch.compile(loss_of, backend=backend) if has_budget else loss_of

        def step():
            k = state["k"] = state["k"] + 1
            outputs = state["outputs"] = run(model, torch.randint(WORDS, BATCH))
            loss = outputs[0] if isinstance(outputs, tuple) else outputs
            sum(use(k, "forward", outputs), loss).backward()
            return update(model, optimizer, loss) + use(k, "optimizer", outputs)

        return step

    return build


@instantiate_parametrized_tests
class TestHeads(TrainingTestCase):
    @parametrize("backend", ["aot_eager", slow("inductor")])
    def test_logits_that_are_kept_but_not_read_take_no_memory(self, backend):
        def use(k, when, outputs):
            self.assertEqual(outputs[1].double().detach()[:, 1:].shape, (4, 255, WORDS))
            return []

        self.assertFits(script(with_logits, use, backend), BUDGET)

    def test_no_part_of_a_compiled_call_is_taken_for_a_call_of_the_scripts(self):
        # Each plan would bring new ones, and so send the run back to its first plan.
        with mock.patch.object(modules.ModuleCalls, "_run_outermost") as outermost:
            torch.compiler.set_memory_budget(BUDGET)
            run = torch.compile(with_logits, backend="aot_eager")
            _, logits = run(Model(), torch.randint(WORDS, BATCH))
        self.assertIsNot(type(logits), torch.Tensor)
        outermost.assert_not_called()

    def test_logits_that_are_read_are_right_and_are_planned_for(self):
        def use(k, when, outputs):
            is_now = (when == "forward") == bool(k % 2)
            return [outputs[1][:, 7].square().mean()] if is_now else []

        self.assertFits(script(with_logits, use), 64_000_000, steps=7)

    def test_a_read_that_breaks_the_budget_is_named(self):
        def use(k, when, outputs):
            return [outputs[1].detach().max()] if (k, when) == (4, "optimizer") else []

        _, (message,) = self.compare(script(with_logits, use), BUDGET, steps=7)
        line = use.__code__.co_firstlineno + 1
        self.assertIn(
            f"test_step_memory_heads.py:{line} reads an output of 16.78 MB", message
        )

    def test_logits_are_plain_with_room_or_with_the_switch_off(self):
        def use(k, when, outputs):
            self.assertIs(type(outputs[1]), torch.Tensor)
            return []

        self.assertFits(script(with_logits, use), 10**9, steps=3)
        with config.patch(activation_memory_lazy_outputs=False):
            self.assertFits(script(with_logits, use), 48_000_000, steps=3)

    @parametrize("backend", ["aot_eager", slow("inductor")])
    def test_an_evaluation_is_chunked_too(self, backend):
        def build(has_budget):
            model = Model()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            run = (
                torch.compile(with_logits, backend=backend)
                if has_budget
                else with_logits
            )

            def step():
                tokens = torch.randint(WORDS, BATCH)
                with torch.no_grad():
                    score, _ = run(model, tokens)
                run(model, tokens)[0].backward()
                return update(model, optimizer, score)

            return step

        self.assertFits(build, BUDGET, steps=3)

    @unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
    def test_a_head_in_one_of_ddps_pieces(self):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback):
            dist.init_process_group(
                "gloo", rank=0, world_size=1, store=dist.HashStore()
            )
        self.addCleanup(dist.destroy_process_group)

        class WithLogits(Model):
            def forward(self, tokens):
                return with_logits(super().forward, tokens)

        def build(has_budget):
            model = WithLogits(80)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            run = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
            run = torch.compile(run, backend="aot_eager") if has_budget else run

            def step():
                loss, _ = run(torch.randint(WORDS, (8, 256)))
                loss.backward()
                return update(model, optimizer, loss)

            return step

        self.assertFits(build, 2 * BUDGET)
        self.assertGreater(len(self.report.graphs), 1)

    @parametrize("name", [*LOSSES])
    def test_a_loss_is_chunked(self, name):
        self.assertFits(script(LOSSES[name]), BUDGET, steps=2)

    @parametrize("name", [slow("distillation")])
    def test_a_loss_is_chunked_under_inductor(self, name):
        self.assertFits(script(LOSSES[name], backend="inductor"), BUDGET, steps=2)


if __name__ == "__main__":
    run_tests()
