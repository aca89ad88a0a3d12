# Owner(s): ["module: functorch"]
"""Generated programs must get the same gradients at every memory budget.

MEMORY_BUDGET_PROGRAMS sets how many run; one in 64 is compiled with Inductor.
"""

import functools
import os
import random

from memory_budget_utils import BudgetTestCase, count, EXACT, train_step

import torch
import torch.nn.functional as F
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


ROWS, WIDTH = 96, 16


def attention(h, weight, buffer):
    q = h.reshape(1, 2, -1, WIDTH)
    return F.scaled_dot_product_attention(q, q, q, dropout_p=0.2).reshape(-1, WIDTH)


def read_then_update(h, weight, buffer):
    h = (h * buffer[0].cos()) @ weight
    buffer.add_(0.5)
    return h


def update_then_read(h, weight, buffer):
    buffer[1].mul_(0.9).add_(h.detach().mean(0))
    return h + (h * buffer[1].sin()) @ weight


def batch_norm(h, weight, buffer):
    return F.batch_norm(h, buffer[0], buffer[1], weight[0], training=True)


@torch.library.custom_op("test_memory_budget_programs::exchange", mutates_args=())
def exchange(x: torch.Tensor, group_name: str) -> torch.Tensor:
    return x.flip(0)


exchange.register_fake(lambda x, group_name: torch.empty_like(x))


def must_save_pair(h, weight, buffer):
    def region(h):
        return h * h.sin().topk(4).values.sum(1, keepdim=True).cos()

    saved = [torch.ops.aten.topk.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(region, h, use_reentrant=False, context_fn=contexts)


def only_joins(h):
    torch._dynamo.graph_break()
    h = torch.cat([h[:8], h[8:]]) + h
    torch._dynamo.graph_break()
    return h


def grouped_attention(h, weight, buffer):
    q = h.reshape(1, 4, -1, WIDTH)
    mixed = F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], enable_gqa=True)
    return mixed.reshape(-1, WIDTH)


class Centering(torch.nn.Module):
    """Its buffer is updated between the passes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(WIDTH))

    def forward(self, h, weight, buffer):
        return ((h @ weight) - self.center).tanh()


PURE = [
    lambda h, weight, _: (h @ weight).tanh(),
    lambda h, weight, _: h + F.gelu(h @ weight) @ weight.t(),
    lambda h, weight, _: F.layer_norm(h, (WIDTH,), weight[0], weight[1]),
    lambda h, weight, _: h * h.square().mean(1, keepdim=True).add(1).rsqrt(),
    lambda h, weight, _: h.softmax(1) * 4,
    lambda h, weight, _: h - (h @ weight).max(1, keepdim=True).values,
    lambda h, weight, _: h * F.cross_entropy(h, h.argmin(1)).tanh(),
    lambda h, weight, _: h.reshape(-1, 4, 4).transpose(1, 2).reshape(-1, WIDTH).sin(),
    lambda h, weight, _: torch.cat(h.chunk(2, 1)[::-1], 1) * h,
    lambda h, weight, _: F.dropout(h, 0.3),
    lambda h, weight, _: h * torch.rand(WIDTH),
    lambda h, weight, _: h * (1 + torch.randn_like(h) / 4),
    lambda h, weight, _: h * torch.bernoulli(h.detach().sigmoid()),
    attention,
    grouped_attention,
]
UPDATING = [read_then_update, update_then_read, batch_norm]
OTHERS = [
    must_save_pair,
    lambda h, weight, _: h * exchange(h.detach(), "0").cos(),
]


def generate(seed):
    rng = random.Random(seed)
    centering = Centering()
    # A block is (its ops, whether it is a checkpoint region).
    blocks = [([PURE[0]], False)]
    for _ in range(rng.randint(3, 6)):
        if rng.random() < 0.25:
            blocks.append((rng.choices(PURE, k=2), True))
        else:
            blocks.append(
                ([rng.choice(PURE + (UPDATING + OTHERS + [centering]) * 2)], False)
            )
    autocast = seed % 5 == 1

    def run_block(ops, h, weight, buffer):
        for op in ops:
            h = op(h, weight, buffer)
        return h

    def program(h, weights, buffers):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            for (ops, is_region), weight, buffer in zip(blocks, weights, buffers):
                if is_region:
                    h = checkpoint(run_block, ops, h, weight, None, use_reentrant=False)
                else:
                    h = run_block(ops, h, weight, buffer)
        if seed % 6 == 3:
            h = only_joins(h)
        return h.float().sin().mean()

    torch.manual_seed(seed)
    weights = [(torch.randn(WIDTH, WIDTH) / 4).requires_grad_() for _ in blocks]
    buffers = [torch.rand(2, WIDTH) for _ in blocks]
    return (
        program,
        (torch.randn(ROWS, WIDTH), weights, buffers),
        autocast,
        centering.center,
    )


@instantiate_parametrized_tests
class TestGeneratedPrograms(BudgetTestCase):
    @parametrize("seed", range(int(os.environ.get("MEMORY_BUDGET_PROGRAMS", "16"))))
    def test_gradients_and_size(self, seed):
        program, args, autocast, center = generate(seed)
        options = {
            "backend": "inductor" if seed % 64 == 15 else "aot_eager",
            "dynamic": seed % 7 == 2,
        }
        # Inductor rounds to bfloat16 only what it stores, and plans differ in that.
        tolerance = 5e-2 if autocast and options["backend"] == "inductor" else 1e-4
        full = train_step(program, args, **options)
        rng = random.Random(seed)
        for budget, solver, peak in [
            (0.0, rng.choice(["dp", EXACT]), None),
            (rng.uniform(0, 0.4), EXACT, None),
            (rng.uniform(0, 1), rng.choice(["dp", "greedy", EXACT]), None),
            (rng.choice([1.0, 1.0, 0.5]), "dp", rng.choice([0, rng.uniform(0.5, 1)])),
        ]:
            center.zero_()
            step = train_step(
                program,
                args,
                budget,
                solver,
                # The default plan does not allow for that, and a share may keep it.
                between=center.data.cos_ if budget < 1 or peak == 0 else None,
                activation_peak_memory_budget=peak,
                **options,
            )
            self.assertNotIn("could not be planned", str(step.warnings))
            self.assertEqual(count(step, "exchange"), 0)
            self.assertEqual(step.args, full.args, atol=tolerance, rtol=0)
            for got, want in zip(step.grads, full.grads):
                self.assertEqual(got is None, want is None)
                if want is not None:
                    self.assertLessEqual(
                        (got - want).norm(), tolerance * want.norm() + 1e-7
                    )
            if (
                solver == EXACT
                and step.graphs == 1
                and full.size > 0
                and not step.warnings
            ):
                self.assertLessEqual(step.size, budget * full.size)


if __name__ == "__main__":
    run_tests()
