# Owner(s): ["module: functorch"]
"""Small networks, and a measure of the peak memory of their training steps."""

import contextlib
import itertools
import re
import warnings

from memory_budget_utils import BudgetTestCase, our_warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config
from torch.profiler import profile, ProfilerActivity


class Block(nn.Sequential):
    def __init__(self, width=32):
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        super().__init__(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x):
        return x + super().forward(x)


class Blocks(nn.Module):
    def __init__(self, count, width=32):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(count)))

    def forward(self, x):
        return self.blocks(x).square().mean()


class LanguageModel(nn.Module):
    def __init__(self, count=2, words=2048, returns_logits=False):
        super().__init__()
        self.embed, self.body = nn.Embedding(words, 32), Blocks(count).blocks
        self.returns_logits = returns_logits

    def forward(self, tokens):
        logits = F.linear(self.body(self.embed(tokens)), self.embed.weight)
        loss = F.cross_entropy(logits, tokens)
        return (loss, logits) if self.returns_logits else loss


class PeakTestCase(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)


def peak_of(run):
    """Return the most bytes that run has allocated at a time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = profiler.profiler.kineto_results.events()
    events = sorted(
        (e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate(event.nbytes() for event in events))


class Run:
    """A training run of one compiled function, which notes what it is told."""

    def __init__(self, net, budget, backend="aot_eager", dynamic=None, **settings):
        torch._dynamo.reset()
        self.net, self.warnings = net, []
        self.forward = torch.compile(
            net, backend=backend, dynamic=dynamic, fullgraph=True
        )
        self.settings = {
            "activation_peak_memory_budget": budget,
            "activation_peak_memory_split_rows": False,
            "enable_autograd_cache": False,
            **settings,
        }
        self._compiles_before = torch._dynamo.utils.counters["aot_autograd"]["ok"]

    @property
    def compiles(self):
        now = torch._dynamo.utils.counters["aot_autograd"]["ok"]
        return now - self._compiles_before

    @property
    def quoted(self):
        """The lowest peak, from the warning that nothing fits."""
        (message,) = self.warnings
        return int(re.search(r"\((\d+) bytes\)", message)[1])

    @contextlib.contextmanager
    def listening(self):
        with (
            config.patch(self.settings),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            try:
                yield
            finally:
                self.warnings += our_warnings(caught)

    def peak(self, *args, **backward):
        """Take a step, which may compile, and return the peak of another."""

        def step():
            results = self.forward(*args)
            (results[0] if isinstance(results, tuple) else results).backward(**backward)

        with self.listening():
            step()
            self._clear_gradients(args)
            peak = peak_of(step)
        self.gradients = [x.grad for x in self._leaves(args)]
        self._clear_gradients(args)
        return peak

    def _leaves(self, args):
        parameters = self.net.parameters() if isinstance(self.net, nn.Module) else ()
        return [x for x in (*parameters, *args) if getattr(x, "requires_grad", False)]

    def _clear_gradients(self, args):
        for x in self._leaves(args):
            x.grad = None
