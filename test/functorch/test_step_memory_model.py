# Owner(s): ["module: functorch"]
import contextlib
import itertools
import random

from peak_memory_utils import PeakTestCase

import torch
from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.peak.menu import Offer
    from torch._functorch._activation_checkpointing.memory_budget.step.allocation import (
        Allocation,
        Choice,
        Demand,
        Moment,
    )
    from torch._functorch._activation_checkpointing.memory_budget.step.budget import (
        parse_step_budget,
    )
    from torch._functorch._activation_checkpointing.memory_budget.step.census import (
        take_census,
    )
    from torch._functorch._activation_checkpointing.memory_budget.step.meters import (
        meter_for,
    )


DEVICE = torch.device("cpu")
MB = 1 << 20


def megabytes(count):
    return torch.empty(count * MB, dtype=torch.uint8, device=DEVICE)


def chain(slots, head):
    """The moments of calls that run in order, an eager head, and their backward."""
    bases = {Moment(tuple(slots)): head}
    for (k, slot), is_backward in itertools.product(enumerate(slots), (False, True)):
        bases[Moment(tuple(slots[:k]), slot, is_backward)] = 0
    return bases


class TestAllocation(PeakTestCase):
    def test_equal_blocks_share_two_plans(self):
        demand = Demand(Offer(10, 12, 0, 5), [Offer(10, 12, 10, 0)], [1] * 12)
        allocation = Allocation(
            chain([("block", k) for k in range(12)], 30), {"block": demand}
        )
        allocation.fill(105)
        self.assertTrue(
            allocation.choices["block"] == Choice(demand.others[0], range(5, 12))
        )
        self.assertEqual(allocation.peak, 100)

    def test_a_plan_that_only_peaks_higher_goes_to_the_first_calls(self):
        demand = Demand(Offer(10, 12, 5, 9), [Offer(10, 30, 5, 4)], [1] * 12)
        allocation = Allocation(
            chain([("block", k) for k in range(12)], 10), {"block": demand}
        )
        allocation.fill(75)
        self.assertEqual(allocation.choices["block"].depths, range(7))
        self.assertLessEqual(allocation.peak, 75)

    def test_the_most_time_for_a_byte_comes_first(self):
        demands = {
            name: Demand(Offer(1, 1, 0, cost), [Offer(9, 9, 9, 0)], [1])
            for name, cost in (("a", 1), ("b", 7), ("c", 3))
        }
        allocation = Allocation(chain([(name, 0) for name in demands], 1), demands)
        allocation.fill(20)
        self.assertEqual([allocation.cost(name) for name in demands], [1, 0, 0])

    def test_no_plan_within_its_room_can_pass_the_limit(self):
        for seed in range(200):
            draw = random.Random(seed)

            def offer(held, draw=draw):
                return Offer(
                    held + draw.randrange(40),
                    held + draw.randrange(60),
                    held,
                    100 - held,
                )

            calls = {object(): draw.randint(1, 5) for _ in range(draw.randint(1, 4))}
            demands = {
                graph: Demand(
                    offer(0), [*map(offer, draw.sample(range(1, 99), 5))], [1] * count
                )
                for graph, count in calls.items()
            }
            slots = [(graph, k) for graph in calls for k in range(calls[graph])]
            allocation = Allocation(chain(slots, draw.randrange(99)), demands)
            limit = allocation.peak + draw.randrange(500)
            allocation.fill(limit)
            for graph, room in allocation.rooms(limit).items():
                allocation.take(
                    graph, Choice(Offer(*room, 0), allocation.choices[graph].depths)
                )
            self.assertLessEqual(allocation.peak, limit)


class TestMeasuring(PeakTestCase):
    def test_a_meter_sees_old_and_new_tensors_come_and_go(self):
        old, meter = megabytes(3), meter_for(DEVICE)
        census, storages = take_census(DEVICE)
        start = meter.level(census.total)
        meter.start(census.total, storages)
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

    def test_a_census_counts_each_storage_once(self):
        before, _ = take_census(DEVICE)
        layer = torch.nn.Linear(512, 512, bias=False, device=DEVICE)
        frozen = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
        optimizer = torch.optim.SGD(layer.parameters(), momentum=0.9)
        layer(frozen[:1]).sum().backward()
        optimizer.step()
        _ = layer.weight.T, torch.empty(MB, device="meta"), torch.nn.LazyLinear(1)
        after, _ = take_census(DEVICE)
        self.assertEqual(
            [b - a for a, b in zip(before[:5], after)], [4 * MB, 2 * MB, MB, MB, MB]
        )

    def test_the_forms_of_a_budget(self):
        def size(setting):
            return parse_step_budget(setting, "It").in_bytes(DEVICE, 0)

        self.assertEqual(
            [*map(size, ["24GiB", 24e9, "2e9", "1.5 kB"])], [24 << 30, 24e9, 2e9, 1500]
        )
        self.assertEqual(size("50%"), size("100 %") // 2)
        self.assertTrue(0 < size("Auto") < size("90%"))
        for setting in (None, "", "None"):
            self.assertIsNone(parse_step_budget(setting, "It"))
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
