# Owner(s): ["module: functorch"]
import contextlib
import gc

from peak_memory_utils import PeakTestCase

import torch
from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.device.lookup import (
        device_for,
    )
    from torch._functorch._activation_checkpointing.memory_budget.runtime.limit import (
        Limit,
    )
    from torch._functorch._activation_checkpointing.memory_budget.runtime.snapshot import (
        take_snapshot,
    )
    from torch._functorch._activation_checkpointing.memory_budget.settings import (
        parse_run_budget,
    )


DEVICE = torch.device("cpu")
MB = 1 << 20


def megabytes(count):
    return torch.empty(count * MB, dtype=torch.uint8, device=DEVICE)


class TestMeasuring(PeakTestCase):
    def test_a_meter_sees_old_and_new_tensors_come_and_go(self):
        old, meter = megabytes(3), device_for(DEVICE).new_meter()
        snapshot, storages, _ = take_snapshot(DEVICE)
        start = snapshot.total
        meter.start(start, storages)
        self.addCleanup(meter.stop)
        del storages
        kept = megabytes(1)
        megabytes(5)
        meter.mark()
        del old
        meter.mark()
        self.assertEqual(
            [(r.level - start, r.high - start) for r in meter.read()],
            [(kept.nbytes, 6 * MB), (-2 * MB, MB)],
        )

    def setUp(self):
        super().setUp()
        # Hide the optimizers that other tests left behind.
        gc.collect()
        gc.freeze()
        self.addCleanup(gc.unfreeze)

    def test_a_snapshot_counts_each_storage_once(self):
        before = take_snapshot(DEVICE)[0]
        layer = torch.nn.Linear(512, 512, bias=False, device=DEVICE)
        frozen = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
        optimizer = torch.optim.SGD(layer.parameters(), momentum=0.9)
        layer(frozen[:1]).sum().backward()
        optimizer.step()
        _ = layer.weight.T, torch.empty(MB, device="meta"), torch.nn.LazyLinear(1)
        after = take_snapshot(DEVICE)[0]
        self.assertEqual([b - a for a, b in zip(before[:2], after)], [4 * MB, 2 * MB])
        self.assertEqual(after[2:5], (MB, MB, MB))

    def test_the_forms_of_a_budget(self):
        def size(setting):
            return Limit(parse_run_budget(setting, "It"), device_for(DEVICE), 0).asked

        self.assertEqual(
            [*map(size, ["24GiB", 24e9, "2e9", "1.5 kB"])], [24 << 30, 24e9, 2e9, 1500]
        )
        self.assertEqual(size("50%"), size("100 %") // 2)
        self.assertTrue(0 < size("Auto") < size("90%"))
        for setting in (None, "", "None"):
            self.assertIsNone(parse_run_budget(setting, "It"))
        for setting in (
            24,
            "24",
            0.9,
            "0GB",
            "0%",
            "101%",
            "-1GB",
            "lots",
            True,
            [1e9],
            10**400,
        ):
            with self.assertRaisesRegex(
                ValueError, "It is .*'24GiB'.*'90%'.*'auto' or None"
            ):
                size(setting)


if __name__ == "__main__":
    run_tests()
