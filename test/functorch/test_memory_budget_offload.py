# Owner(s): ["module: functorch"]
"""Offloading changes no value. Here the CPU plays both the device and the host."""

import contextlib
import copy
import sys
from types import SimpleNamespace
from unittest import mock

from memory_budget_utils import BudgetTestCase
from peak_memory_utils import Blocks

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.hooks import compiler
    from torch._functorch._activation_checkpointing.memory_budget.plan import request
    from torch._functorch._activation_checkpointing.memory_budget.runtime import (
        offloading,
        tracker,
    )


ROWS, LIMIT = 2048, 1 << 20
OPTIMIZERS = {
    "adamw": lambda ps: torch.optim.AdamW(ps, amsgrad=True),
    "fused": lambda ps: torch.optim.Adam(ps, fused=True),
    "foreach": lambda ps: torch.optim.NAdam(ps, foreach=True),
    "sgd": lambda ps: torch.optim.SGD(ps, 0.1, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
    "rmsprop": lambda ps: torch.optim.RMSprop(ps, centered=True),
}


@contextlib.contextmanager
def full_device(host_limit=1 << 30):
    """Yield an offloader whose device is always over its limit."""
    device = SimpleNamespace(
        where=torch.device("cpu"), in_use=lambda: SimpleNamespace(level=100 * LIMIT)
    )
    calls = tracker.CallTracker()
    offloader = offloading.Offloader(device, calls, host_limit, lambda: LIMIT)
    offloader.reserve = 1

    def follow(graph, backend, module, tensors):
        graph.observers.append(offloader)
        graph.choose_plan = lambda graph: graph.base
        return backend, request.PlanRequest(request.Lowest(10**9, 1), "test")

    torch._dynamo.reset()
    with (
        mock.patch.multiple(compiler, follow=follow, tracker=calls),
        mock.patch.multiple(
            sys.modules["torch.optim.optimizer"],
            _run_step=lambda o, step, a, k: offloader.step(o, step, *a, **k),
            _place_loaded_state=offloader.place_loaded,
        ),
    ):
        yield offloader


def compiled_blocks():
    torch.manual_seed(0)
    net = Blocks(4)
    for block in net.blocks:
        block.compile(backend="aot_eager")
    return net


def twice(net, x):
    loss = net(x)
    loss.backward(retain_graph=True)
    loss.backward()


def accumulating(net, x):
    (net(x) + net(2 * x)).backward()
    net(3 * x).backward()


def skipping(net, x):
    skipped = net(2 * x)
    net(x).backward()
    del skipped


def failing(net, x):
    middle = net.blocks[:2](x)
    middle.register_hook(lambda gradient: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        net.blocks[2:](middle).sum().backward()
    net(x).backward()


@instantiate_parametrized_tests
class TestOffloading(BudgetTestCase):
    @parametrize("step", [twice, accumulating, skipping, failing], lambda f: f.__name__)
    def test_saved_tensors_come_back(self, step):
        x, results = torch.randn(ROWS, 32), []
        for host_limit in (0, 1 << 30):
            with full_device(host_limit) as offloader:
                net, pinned = compiled_blocks(), []
                for _ in range(3):
                    step(net, x)
                    offloader.end_step()
                    pinned.append(offloader.host.size)
                results.append([p.grad for p in net.parameters()])
        self.assertEqual(*results, atol=0, rtol=0)
        self.assertGreater(offloader.waited_for, 3 * 2 * ROWS * 128 * 4 - 1)
        self.assertEqual(pinned, pinned[:1] * 3)

    def test_an_edit_of_a_saved_tensor_is_still_an_error(self):
        with full_device():
            net, x = compiled_blocks(), torch.randn(ROWS, 32)
            loss = net(x)
            x.add_(1)
            with self.assertRaisesRegex(
                RuntimeError, "modified by an inplace.*of shape"
            ):
                loss.backward()

    def test_the_host_has_a_limit(self):
        with full_device(3 * LIMIT) as offloader:
            compiled_blocks()(torch.randn(ROWS, 32)).backward()
        self.assertTrue(2 * LIMIT < offloader.host.size <= 3 * LIMIT)
        self.assertIn("TORCH_MEMORY_HOST_BUDGET is 3.15 MB", *offloader.left_alone)

    def train(self, make):
        """Return all that a script with clipping, a scaler and a resume can see."""
        torch.manual_seed(0)
        net, seen = Blocks(2), []
        scaler = torch.amp.GradScaler("cpu")
        state = None
        for _ in range(2):
            groups = [{"params": block.parameters()} for block in net.blocks]
            optimizer = make([groups[0], groups[1] | {"lr": 0.02}])
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            optimizer.register_step_post_hook(lambda *args: seen.append("stepped"))
            if state:
                optimizer.load_state_dict(state)
            for k in range(4):
                optimizer.zero_grad()
                scale = float("inf") if k == 2 else 1
                scaler.scale(scale * net(torch.randn(8, 32))).backward()
                if k == 1:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(net.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
            seen.append(optimizer.step(lambda: net(torch.ones(8, 32))))
            state = copy.deepcopy(optimizer.state_dict())
        return seen, state, net.state_dict()

    @parametrize("name", list(OPTIMIZERS))
    def test_optimizer_state_comes_back(self, name):
        want = self.train(OPTIMIZERS[name])
        with full_device() as offloader:
            got = self.train(OPTIMIZERS[name])
            offloader.end_step()
        self.assertEqual(got, want, atol=0, rtol=0)
        self.assertGreater(offloader.moved, sum(x.nbytes for x in want[2].values()))

    def test_other_optimizers_are_left_alone_and_named(self):
        with full_device() as offloader:
            self.train(torch.optim.Adafactor)
        self.assertEqual(offloader.host.size, 0)
        self.assertIn(
            "the state of Adafactor stays on the device", *offloader.left_alone
        )


if __name__ == "__main__":
    run_tests()
