# Owner(s): ["module: functorch"]
"""How much of the host may be used, and tensors that live there."""

import contextlib
import gc
import os
import tempfile
from pathlib import Path
from unittest import mock

from memory_budget_utils import BudgetTestCase

import torch
from torch.testing._internal.common_utils import (
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.device import (
        host_memory,
    )
    from torch._functorch._activation_checkpointing.memory_budget.offload import (
        fetching,
        host,
        mapped,
        optimizers,
    )


WIDTH, LIMIT, CPU = 256, 1 << 20, torch.device("cpu")


class TestMappedMemory(BudgetTestCase):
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

    def test_the_memory_goes_with_the_last_tensor(self):
        x, memory = torch.ones(WIDTH, WIDTH), host.Host(CPU, lambda _: LIMIT)
        mapped.move(x, memory)
        memory.close()
        self.assertEqual(memory.size, x.nbytes)
        del x
        self.assertEqual(memory.size, 0)

    def test_tensors_that_share_memory_see_each_others_updates(self):
        x = torch.ones(WIDTH, WIDTH)
        mapped.move(x, host.Host(CPU, lambda _: LIMIT))
        twin = x.data
        with optimizers.on_device([x, twin]):
            x.add_(1)
            twin.mul_(3)
        self.assertEqual(x, torch.full_like(x, 6))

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
