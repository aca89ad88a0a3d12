# Owner(s): ["module: functorch"]
"""A lazy output cannot be told from the tensor that it stands for.

MEMORY_BUDGET_READS sets how many generated scripts run.
"""

import contextlib
import copy
import io
import os
import random

from memory_budget_utils import BudgetTestCase

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.heads import (
        borrowed,
        lazy_tensor,
    )
    from torch._functorch._activation_checkpointing.memory_budget.heads.rewrite import (
        HeadRewriter,
    )
    from torch._functorch._activation_checkpointing.memory_budget.runtime import (
        recompile,
    )


SCRIPTS = int(os.environ.get("MEMORY_BUDGET_READS", 150))
WORDS = 48

TAILS = {
    "plain": lambda x: x,
    "widened": lambda x: x.double(),
    "capped": lambda x: (x / 3).tanh() * 3,
    "shifted": lambda x: x[:, 1:],
    "flat": lambda x: x.view(-1, WORDS),
}
# What trainers do to every output.
HANDLING = [
    lambda x: x.double(),
    lambda x: x.float(),
    lambda x: x.detach(),
    lambda x: x[..., :-1, :],
    lambda x: x.contiguous(),
    lambda x: x.clone(),
    lambda x: x.reshape(-1, x.shape[-1]),
    lambda x: x.chunk(2)[0],
    lambda x: x.to(x.device),
    lambda x: (x.requires_grad and x.register_hook(lambda g: 2 * g), x)[1],
]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


READS = [
    lambda x: x.sin().sum(),
    lambda x: x.argmax(-1),
    lambda x: Doubling.apply(x).sum(),
    lambda x: checkpoint(torch.sin, x, use_reentrant=False).sum(),
    lambda x: torch.cat([x, x]).square().mean(),
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.from_numpy(x.detach().numpy().copy()),
    lambda x: saved_and_loaded(x).detach(),
    lambda x: copy.deepcopy(x.detach()),
    lambda x: x.detach().mul_(0.5).sum(),
    lambda x: x.data.add_(1).sum(),
    lambda x: x.detach().unsqueeze_(0).sum(1),
]


class Net(nn.Module):
    def __init__(self, tail="plain"):
        super().__init__()
        self.body, self.head, self.tail = (
            nn.Linear(4, 4),
            nn.Linear(4, WORDS),
            TAILS[tail],
        )

    def forward(self, x):
        logits = self.head(self.body(x))
        return logits.logsumexp(-1).mean(), self.tail(logits)


def rewriting(function, graphs=None, **options):
    def run(module, inputs):
        if graphs is not None:
            graphs.append(module)
        return module.forward

    def backend(module, inputs):
        return HeadRewriter(run, recompile.copy_of, may_defer=True)(module, inputs)

    return torch.compile(function, backend=backend, fullgraph=True, **options)


def is_uncomputed(x):
    return isinstance(x, lazy_tensor.LazyTensor) and not x.is_computed


@instantiate_parametrized_tests
class TestLazyOutputs(BudgetTestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()
        self.addCleanup(borrowed.stop_watching)

    def script(self, net, forward, seed):
        """Handle, read and edit the logits at random points of two steps."""
        rng, seen, held = random.Random(seed), [], []
        optimizer = torch.optim.SGD(net.parameters(), 0.5)
        torch.manual_seed(seed)

        def act(loss=None):
            for _ in range(rng.randrange(3)):
                x = rng.choice(held)
                if rng.random() < 0.6:
                    held.append(rng.choice(HANDLING)(x))
                    self.assertEqual(is_uncomputed(held[-1]), is_uncomputed(x))
                    continue
                read = rng.choice(READS)
                # Autograd would refuse, or be misled by, an edit of what it has saved.
                if loss is None or READS.index(read) < 9:
                    result = read(x)
                    seen.append(result.detach().clone())
                    if loss is not None and result.requires_grad:
                        loss = loss + result if id(x) not in old else loss
            return loss

        for _ in range(2):
            old = {*map(id, held)}
            kept, held = held, []
            loss, logits = forward(torch.randn(3, 8, 4))
            held.append(logits)
            act(loss).backward()
            seen += [p.grad.clone() for p in net.parameters()]
            held += kept
            act()
            optimizer.step()
            optimizer.zero_grad()
            act()
        return [*seen, *(x.detach().clone() + 0 for x in held)]

    @parametrize("tail", list(TAILS))
    def test_generated_scripts(self, tail):
        net = Net(tail)
        state, forward = copy.deepcopy(net.state_dict()), rewriting(net)

        def apart(x):
            """As in any compiled graph, the loss does not pass through the output."""
            return net(x)[0], net(x)[1]

        for seed in range(SCRIPTS // len(TAILS)):
            results = []
            for each in (forward, apart):
                net.load_state_dict(state)
                results.append(self.script(net, each, seed))
            self.assertEqual(*results, f"seed {seed}", atol=1e-3, rtol=1e-4)

    @parametrize("dynamic", [False, True])
    @parametrize("mode", ["grad", "no_grad", "inference_mode", "autocast"])
    def test_has_the_metadata_and_the_values(self, mode, dynamic):
        net, x = Net("shifted"), torch.randn(3, 8, 4)
        context = {
            "grad": contextlib.nullcontext,
            "autocast": lambda: torch.autocast("cpu"),
        }.get(mode) or getattr(torch, mode)
        with context():
            got, want = rewriting(net, dynamic=dynamic)(x)[1], net(x)[1]
        for name in ("shape", "dtype", "device", "requires_grad"):
            self.assertEqual(getattr(got, name), getattr(want, name))
        self.assertEqual(got.stride(), want.stride())
        self.assertEqual(got.new_zeros(2), want.new_zeros(2))
        self.assertTrue(is_uncomputed(got))
        self.assertEqual(got + 0, want)

    def test_a_weight_that_changed_unannounced_is_an_error(self):
        net = Net()
        logits = rewriting(net)(torch.randn(3, 8, 4))[1]
        net.head.weight.data[5, 1] += 1
        with self.assertRaisesRegex(RuntimeError, "test_lazy_tensor.py.*been changed"):
            logits.sum()

    def test_outlives_a_weight_that_fsdp_frees(self):
        net, x = Net(), torch.randn(3, 8, 4)
        want, logits = net(x)[1], rewriting(net)(x)[1]
        net.head.weight.untyped_storage().resize_(0)
        self.assertTrue(is_uncomputed(logits))
        self.assertEqual(logits + 0, want)

    def test_a_frozen_weight_is_not_copied(self):
        net = Net()
        net.head.requires_grad_(False)
        loss, logits = rewriting(net)(torch.randn(3, 8, 4))
        loss.backward()
        torch.optim.SGD(net.body.parameters()).step()
        self.assertEqual([x.is_copy for x in logits._value.borrowed], [False, False])

    def test_a_gradient_may_be_given_outright(self):
        net, x, incoming = Net(), torch.randn(3, 8, 4), torch.randn(3, 8, WORDS)
        got, want = (
            torch.autograd.grad(f(x)[1], net.parameters(), incoming)
            for f in (rewriting(net), net)
        )
        self.assertEqual(got, want)

    def test_may_be_passed_to_another_compiled_function(self):
        net, x = Net(), torch.randn(3, 8, 4)
        metric = torch.compile(
            lambda y: y.sin().sum(), backend="aot_eager", fullgraph=True
        )
        got, want = (
            torch.autograd.grad(metric(f(x)[1]), net.parameters())
            for f in (rewriting(net), net)
        )
        self.assertEqual(got, want)

    def test_two_outputs_still_share_their_memory(self):
        weight = nn.Parameter(torch.randn(WORDS, 4))

        def scores(x):
            y = x @ weight.T
            return y.logsumexp(-1).sum(), y, y.t()

        _, rows, columns = rewriting(scores)(torch.randn(WORDS, 4))
        self.assertTrue(is_uncomputed(columns))
        rows.detach().zero_()
        self.assertEqual(columns.count_nonzero(), 0)

    def test_logits_that_are_edited_or_alone_are_left_as_they_are(self):
        head, x = nn.Linear(4, WORDS), torch.randn(24, 4)

        def edited(x):
            logits = head(x)
            loss = logits.sum()
            return loss, logits.mul_(2)

        for function in (edited, lambda x: (x.sum(), head(x))):
            self.assertIs(type(rewriting(function)(x)[1]), torch.Tensor)


PARTS = {
    "one_by_one": lambda y: [*(y[:, 1:] / 2)],
    "twice_each": lambda y: [y[k] for k in (0, 0, 1, 2, 3)],
    "halves": lambda y: y.float().chunk(2),
    "softmax_first": lambda y: y.view(-1, WORDS).log_softmax(-1).split(16),
}


@instantiate_parametrized_tests
class TestSelections(BudgetTestCase):
    def check(self, function, *args):
        """Return the number of matmuls that are left."""
        torch._dynamo.reset()
        graphs, weight = [], torch.randn(WORDS, 4, requires_grad=True)
        leaves = [weight, *(x.requires_grad_() for x in args)]
        got, want = (
            torch.autograd.grad(f(*leaves), leaves)
            for f in (rewriting(function, graphs), function)
        )
        self.assertEqual(got, want, atol=1e-4, rtol=1e-4)
        graphs[0].graph.eliminate_dead_code()
        names = [getattr(n.target, "__name__", "") for n in graphs[0].graph.nodes]
        return names.count("linear") + names.count("matmul")

    @parametrize("name, count", zip(list(PARTS), (4, 4, 2, 2)))
    def test_each_part_gets_a_matmul(self, name, count):
        def loss(weight, x):
            return sum(y.sin().sum() for y in PARTS[name](F.linear(x, weight)))

        self.assertEqual(self.check(loss, torch.randn(4, 8, 4)), count)

    @parametrize(
        "matmul", [F.linear, lambda x, weight: x @ weight.T], lambda f: f.__name__[1:3]
    )
    def test_a_transpose_swaps_the_factors(self, matmul):
        def loss(weight, x, scale):
            y = matmul(x, weight) * scale.exp()
            return y.logsumexp(-1).sum() + 2 * y.T.logsumexp(-1).sum()

        self.assertEqual(self.check(loss, torch.randn(WORDS, 4), torch.randn(())), 2)

    def test_columns_and_overlapping_rows_are_left_alone(self):
        for parts in (lambda y: y.chunk(2, -1), lambda y: (y[1:], y[:-1])):

            def loss(weight, x, parts=parts):
                return sum(y.sin().sum() for y in parts(F.linear(x, weight)))

            self.assertEqual(self.check(loss, torch.randn(4, 8, 4)), 1)


if __name__ == "__main__":
    run_tests()
