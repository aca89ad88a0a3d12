# Owner(s): ["module: functorch"]
"""Offloading changes no value. Here the CPU plays both the device and the host."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from memory_budget_utils import BudgetTestCase
from peak_memory_utils import Blocks

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.weak import WeakIdKeyDictionary


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.hooks import (
        compiler,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan import request
    from torch._functorch._activation_checkpointing.memory_budget.runtime import (
        offloading,
        placement,
        tracker,
    )


ROWS, LIMIT, CPU = 2048, 1 << 20, torch.device("cpu")


@contextlib.contextmanager
def full_device(host_limit=1 << 30):
    """Yield an offloader whose device is always over its limit."""
    full = SimpleNamespace(level=100 * LIMIT)
    device = SimpleNamespace(where=CPU, in_use=lambda: full, has_private_pools=bool)
    calls = tracker.CallTracker()
    places = placement.Placement(
        device, lambda: LIMIT, lambda _: host_limit, WeakIdKeyDictionary()
    )
    offloader, places.reserve = offloading.Offloader(places, calls), 1

    def follow(graph, backend, module, tensors):
        graph.observers.append(offloader)
        graph.choose_plan = lambda graph: graph.base
        return backend, request.PlanRequest(request.Lowest(10**9, 1), "test")

    torch._dynamo.reset()
    with mock.patch.multiple(compiler, follow=follow, tracker=calls):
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
        self.assertRegex(
            offloader.placement.obstacle,
            "TORCH_MEMORY_HOST_BUDGET is 3.15 MB, and the run needs at least",
        )


if __name__ == "__main__":
    run_tests()
