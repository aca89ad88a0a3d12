# Owner(s): ["module: functorch"]
"""Offloading changes no value. Here the CPU plays both the device and the host."""

import contextlib
import gc
import os
import tempfile
import unittest
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from host_programs import Net, OPTIMIZERS, train, WIDTH
from memory_budget_utils import BudgetTestCase
from peak_memory_utils import Blocks

import torch
from torch import nn
from torch._functorch import config
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.weak import WeakIdKeyDictionary


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.device import (
        cpu,
        host_memory,
    )
    from torch._functorch._activation_checkpointing.memory_budget.hooks import (
        compiler,
        process,
    )
    from torch._functorch._activation_checkpointing.memory_budget.offload import (
        fetching,
        host,
        mapped,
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
    device = SimpleNamespace(
        where=CPU, in_use=lambda: SimpleNamespace(level=100 * LIMIT)
    )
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
        def weights():
            torch.manual_seed(0)
            net = Net(has_checkpoints=False)
            wrapped = DistributedDataParallel(net, gradient_as_bucket_view=has_views)
            optimizer = OPTIMIZERS["adamw"](net.parameters())
            for _ in range(3):
                with wrapped.no_sync():
                    wrapped(torch.randint(WIDTH, (4,))).backward()
                wrapped(torch.randint(WIDTH, (4,))).backward()
                optimizer.step()
                optimizer.zero_grad()
            return [*net.parameters()]

        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        self.addCleanup(torch.distributed.destroy_process_group)
        want = weights()
        with budget_with_a_host() as places:
            places.reserve = 4 * LIMIT - 1
            got = weights()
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

    def test_a_gradient_that_is_written_as_it_leaves(self):
        x = torch.ones(WIDTH, WIDTH)
        departure = mapped.depart(x, host.Host(CPU, lambda _: LIMIT)).watch()
        x.data.mul_(2)
        self.assertTrue(departure.finish())
        self.assertEqual(x, torch.full_like(x, 2))

    def test_a_storage_keeps_its_memory_when_only_garbage_refers_to_its_object(self):
        x, memory = torch.ones(WIDTH, WIDTH), host.Host(CPU, lambda _: LIMIT)
        mapped.move(x, memory)
        cycle = [x.untyped_storage()]
        cycle.append(cycle)
        del cycle
        gc.collect()
        mapped.move(torch.zeros(WIDTH, WIDTH), memory)
        self.assertEqual(x, torch.ones_like(x))
        self.assertTrue(mapped.is_on_host(x))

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

    def test_the_next_batch_is_fetched_ahead_within_the_window(self):
        memory, fetcher = host.Host(CPU, lambda _: 1 << 30), fetching.Fetcher(CPU)
        weights = [torch.full((WIDTH, WIDTH), float(k)) for k in range(8)]
        size = sum(mapped.move(x, memory) for x in weights) // len(weights)
        fetcher.limit = 2 * size
        for late in (15, 1):
            fetcher.drop()
            fetcher.begin_batch()
            fetcher.late_bytes = 0
            for x in (*weights, *reversed(weights)):
                (copy,) = fetcher.operands(torch.ops.aten.sum.default, [x])
                self.assertFalse(mapped.is_on_host(copy))
                self.assertEqual(copy, x)
                self.assertLessEqual(len(fetcher._fetched), 3)
            self.assertEqual(fetcher.late_bytes, late * size)


@instantiate_parametrized_tests
class TestHostMemory(BudgetTestCase):
    def free_and_total(self, files, **variables):
        files = {"proc/meminfo": "MemAvailable: 1000000 kB\n"} | files
        with tempfile.TemporaryDirectory() as root:
            for name, text in files.items():
                Path(root, name).parent.mkdir(parents=True, exist_ok=True)
                Path(root, name).write_text(text)
            with mock.patch.dict(os.environ, variables, clear=True):
                return host_memory.free_and_total(Path(root))

    def test_a_limit_on_a_cgroup_above_the_process(self):
        job = "sys/fs/cgroup/slurm/job"
        files = {
            "proc/self/cgroup": "0::/slurm/job/task\n",
            f"{job}/task/memory.max": "max\n",
            f"{job}/memory.max": "8000\n",
            f"{job}/memory.current": "5000\n",
            f"{job}/memory.stat": "file 9\nactive_file 400\ninactive_file 600\n",
        }
        self.assertEqual(self.free_and_total(files), (4000, 8000))
        shared = self.free_and_total(files, SLURM_STEP_TASKS_PER_NODE="4(x2),3")
        self.assertEqual(shared, (1000, 2000))

    def test_the_first_version_of_cgroups(self):
        job = "sys/fs/cgroup/memory/job"
        files = {
            "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/job\n",
            f"{job}/memory.limit_in_bytes": "8000\n",
            f"{job}/memory.usage_in_bytes": "5000\n",
            f"{job}/memory.stat": "active_file 1\ntotal_active_file 500\n",
        }
        self.assertEqual(self.free_and_total(files), (3500, 8000))

    def test_ranks_that_no_launcher_has_counted(self):
        ranks = {"is_initialized": lambda: True, "get_world_size": lambda: 16}
        with (
            mock.patch.multiple(torch.distributed, **ranks),
            mock.patch.object(torch.cuda, "device_count", lambda: 4),
        ):
            self.assertEqual(self.free_and_total({})[0], 1024 * 1000000 // 4)


if __name__ == "__main__":
    run_tests()
