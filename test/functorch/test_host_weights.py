# Owner(s): ["module: functorch"]
"""Weights on the host change no value. The CPU plays both the device and the host."""

import contextlib
import ctypes
import unittest
import warnings
from unittest import mock

from host_programs import Net, one_rank, OPTIMIZERS, train, weights_after_ddp, WIDTH
from memory_budget_utils import BudgetTestCase

import torch
from torch import nn
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.device import (
        cpu,
    )
    from torch._functorch._activation_checkpointing.memory_budget.hooks import (
        process,
    )
    from torch._functorch._activation_checkpointing.memory_budget.offload import (
        mapped,
    )


LIMIT, CPU = 1 << 20, torch.device("cpu")


@contextlib.contextmanager
def budget_with_a_host(size=4 * LIMIT):
    """Chunks would change a rounding, so there are none."""
    with (
        mock.patch.object(cpu.Cpu, "host_bytes_per_second", 1e10),
        config.patch(activation_memory_lazy_outputs=False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The memory budget")
        torch.compiler.set_memory_budget(size)
        try:
            yield process._place_on(process.device_for(CPU))
        finally:
            torch.compiler.set_memory_budget(None)


@instantiate_parametrized_tests
class TestWeightsOnTheHost(BudgetTestCase):
    def check(self, name, **options):
        want, _, _ = train("cpu", OPTIMIZERS[name], **options)
        # No step fits beside a reserve this large, so nothing comes back.
        with budget_with_a_host() as places:
            places.reserve = 4 * LIMIT - 1
            got, net, optimizer = train("cpu", OPTIMIZERS[name], **options)
            self.assertTrue(all(map(mapped.is_on_host, net.parameters())))
            self.assertGreater(places.streamer.fetcher.late_bytes, 0)
            state = optimizer.state[net.table.weight].values()
            # Before 2.13, a tensor that has a view stays where it is.
            if mapped.CAN_SWAP or name != "own":
                large = [x for x in state if x.numel() == WIDTH**2]
                self.assertTrue(all(map(mapped.is_on_host, large)))
        self.assertEqual(got, want, atol=0, rtol=0)

    @parametrize("name", list(OPTIMIZERS))
    def test_the_script_cannot_tell(self, name):
        self.check(name)

    def test_the_script_cannot_tell_under_its_checkpoints(self):
        self.check("sgd", has_checkpoints=True)

    @unittest.skipUnless(torch.distributed.is_available(), "needs distributed")
    @parametrize("has_views", [False, True])
    def test_under_ddp(self, has_views):
        with one_rank("gloo"):
            want = weights_after_ddp("cpu", has_views)
            with budget_with_a_host() as places:
                places.reserve = 4 * LIMIT - 1
                got = weights_after_ddp("cpu", has_views)
                self.assertTrue(all(map(mapped.is_on_host, got)))
        self.assertEqual(got, want, atol=0, rtol=0)

    def test_a_closure_and_hooks_run_once_for_all_parts(self):
        with budget_with_a_host() as places:
            _, net, optimizer = train(
                "cpu", OPTIMIZERS["sgd"], after_loading=lambda _: places.move_weights()
            )
            closure, hook = mock.Mock(return_value=3), mock.Mock(return_value=None)
            optimizer.register_step_post_hook(hook)
            net(torch.ones(4).long()).backward()
            self.assertEqual(optimizer.step(closure), 3)
        self.assertEqual((closure.call_count, hook.call_count), (1, 1))

    def test_weights_come_back_when_a_step_has_room_for_them(self):
        want, _, _ = train("cpu", OPTIMIZERS["sgd"])
        with budget_with_a_host(1 << 40) as places:
            got, net, optimizer = train(
                "cpu", OPTIMIZERS["sgd"], after_loading=lambda _: places.move_weights()
            )
            for _ in range(4):
                net(torch.ones(4).long()).backward()
                optimizer.step()
            self.assertGreater(places.streamer.fetcher.late_bytes, 0)
            self.assertEqual((places.weight_bytes, places.state_bytes), (0, 0))
        self.assertEqual(got, want, atol=0, rtol=0)

    def test_a_move_in_the_middle_of_a_forward_pass(self):
        def train_with(move):
            def hook(*_):
                move()

            def after_loading(net):
                net.layers[1].register_forward_hook(hook)

            return train("cpu", OPTIMIZERS["sgd"], after_loading=after_loading)[0]

        want = train_with(bool)
        with budget_with_a_host() as places:
            got = train_with(places.move_weights)
            self.assertGreater(places.streamer.fetcher.late_bytes, 0)
        self.assertEqual(got, want, atol=0, rtol=0)

    @parametrize("writer", ["op", "kernel", "optimizer"])
    def test_a_write_between_two_calls_of_one_batch(self, writer):
        def script(after_loading):
            torch.manual_seed(0)
            net, seen = Net(has_checkpoints=False), []
            weight, tokens = net.layers[0].weight, torch.arange(4)
            after_loading()

            def write_to(address):
                values = torch.randn(WIDTH, WIDTH) / WIDTH
                ctypes.memmove(address, values.data_ptr(), values.nbytes)

            class Extension(torch.optim.Optimizer):
                def step(self):
                    # C++ code does not ask Python for the address.
                    write_to(torch._C.TensorBase.data_ptr(weight))

            write = {
                "op": lambda: weight.data.mul_(0.5),
                "kernel": lambda: write_to(weight.data_ptr()),
                "optimizer": Extension([weight], {}).step,
            }[writer]
            for _ in range(3):
                first, _, loss = net(tokens), write(), net(tokens)
                gradients = torch.autograd.grad(first + loss, net.table.weight)
                seen += [loss.detach(), *gradients]
            return seen

        want = script(bool)
        with budget_with_a_host() as places:
            places.reserve = 4 * LIMIT - 1
            got = script(places.move_weights)
            self.assertGreater(places.streamer.fetcher.late_bytes, 0)
        self.assertEqual(got, want, atol=0, rtol=0)
        self.assertIs(torch.Tensor.data_ptr, torch._C.TensorBase.data_ptr)

    def test_memory_that_its_owner_resizes_stays(self):
        with budget_with_a_host() as places:
            layer = nn.Linear(WIDTH, WIDTH)
            layer.weight.untyped_storage().resize_(layer.weight.nbytes)
            self.assertFalse(places.move_weights())

    def test_the_end_of_a_budget_brings_all_back_and_unpins(self):
        with budget_with_a_host() as places:
            layer = nn.Linear(WIDTH, WIDTH)
            want = layer.weight.detach().clone()
            self.assertTrue(places.move_weights())
            self.assertEqual(places.host.size, want.nbytes)
        self.assertEqual((places.host.size, layer.weight), (0, want))


if __name__ == "__main__":
    run_tests()
