# Owner(s): ["module: functorch"]
"""A tape holds what it is allowed to, and its gradients are eager's, bit for bit."""

import contextlib
import gc
import itertools
import random
import weakref

from peak_memory_utils import Blocks, peak_of, PeakTestCase

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.common_utils import run_tests
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.device.lookup import (
        device_for,
    )
    from torch._functorch._activation_checkpointing.memory_budget.tape import (
        schedule,
        tape,
        values,
        witness,
    )


def allowing(size):
    samples = schedule.Sample(0, 0, 0), schedule.Sample(0, 0, 0, own=10**9)
    return schedule.Allowance(size, [(sample, 0) for sample in samples])


class Taped:
    """Calls a network on a tape of its own."""

    def __init__(self, net, size=None):
        self.net, self.tape = net, tape.Tape(device_for(torch.device("cpu")))
        if size is not None:
            self.tape.holdings.allowance = allowing(size)

    def __call__(self, *args):
        self.tape.begin_batch()
        loss = self.tape.run(self.net, *args)
        self.tape.before_backward()
        return loss

    def parameters(self):
        return self.net.parameters()


def gradients(net, *args):
    return torch.autograd.grad(net(*args), [*net.parameters()])


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(32, 32)

    def forward(self, x, length):
        state = x
        for _ in range(length):
            state = self.cell(x, state)
        return state.square().mean()


class TestTape(PeakTestCase):
    def assertSameGradients(self, taped, *args):
        want = gradients(taped.net, *args)
        self.assertEqual(gradients(taped, *args), want, atol=0, rtol=0)
        self.assertGreater(taped.tape.replays, 0)

    def test_takes_no_more_memory_than_checkpoints(self):
        net, x = Blocks(8), torch.randn(2048, 32)

        def checkpointed(x):
            for block in net.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x.square().mean()

        ours = peak_of(lambda: Taped(net)(x).backward())
        net.zero_grad()
        self.assertLessEqual(ours, peak_of(lambda: checkpointed(x).backward()))
        self.assertSameGradients(Taped(net), x)

    def test_more_room_means_fewer_replayed_bytes(self):
        net, x = Blocks(8), torch.randn(2048, 32)
        dropped = []
        for size in range(4_000_000, 28_000_000, 4_000_000):
            taped = Taped(net, size)
            loss = taped(x)
            self.assertLessEqual(taped.tape.holdings.held_bytes, size)
            dropped.append(taped.tape.holdings.dropped_bytes)
            loss.backward()
        self.assertEqual(dropped[:-1], sorted(set(dropped[:-1]), reverse=True))
        self.assertEqual(dropped[-1], 0)

    def test_cheap_results_are_dropped_before_those_of_matmuls(self):
        def made_again(size):
            loss = Taped(net, size)(x)
            with torch.profiler.profile() as profiler:
                loss.backward()
            return {event.name.removeprefix("aten::") for event in profiler.events()}

        net, x = Blocks(8, 256), torch.randn(256, 256)
        self.assertNotIn("addmm", made_again(14_000_000))
        self.assertIn("gelu", made_again(14_000_000))
        self.assertIn("addmm", made_again(6_000_000))

    def test_an_unrolled_cell_takes_about_the_root_of_its_length(self):
        net, x = Unrolled(), torch.randn(256, 32)
        short = peak_of(lambda: Taped(net)(x, 32).backward())
        long = peak_of(lambda: Taped(net)(x, 512).backward())
        self.assertLess(long, 6 * short)
        self.assertSameGradients(Taped(net), x, 64)

    def test_large_results_that_the_script_keeps_do_not_lengthen_a_replay(self):
        def forward(x, keeps):
            for block in net.blocks:
                x = block(x)
                _kept = x.detach().repeat(1, 16) if keeps else None
            return x.square().mean()

        net, x, peaks = Blocks(12), torch.randn(1024, 32), []
        for keeps in (False, True):
            net.zero_grad()
            peaks.append(peak_of(Taped(forward)(x, keeps).backward))
        self.assertLess(peaks[1], 1.5 * peaks[0])

    def test_a_value_that_passes_between_parts_and_on_to_later_stretches(self):
        net, x = Blocks(32), torch.randn(256, 32)
        want, taped = gradients(net, x), Taped(net)
        loss = taped(x)
        joined = next(each for each in taped.tape.holdings.stretches if each.joints)
        # So it is with a mask that this stretch has made, and that every block reads.
        joined.joined[next(iter(joined.sources))] = joined.start
        got = torch.autograd.grad(loss, [*net.parameters()])
        self.assertEqual(got, want, atol=0, rtol=0)

    def test_a_graph_that_the_script_lets_go_of_is_freed_at_once(self):
        taped, x = Taped(Blocks(4)), torch.randn(64, 32)
        self.addCleanup(gc.enable)
        gc.disable()
        loss = taped(x)
        stretches = [*map(weakref.ref, taped.tape.holdings.stretches)]
        self.assertTrue(stretches)
        del loss
        self.assertEqual([ref() for ref in stretches], [None] * len(stretches))

    def test_an_edit_of_a_saved_tensor_is_still_an_error(self):
        def forward(x):
            y = x.exp()
            return y.add_(1).sum()

        loss = Taped(forward)(torch.randn(8, requires_grad=True))
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            loss.backward()

    def test_a_value_holds_the_storage_that_it_returns_and_no_other(self):
        x = torch.ones(8)
        # Any code may have such a reference, which keeps the storage's object alive.
        other, value = StorageWeakRef(x.untyped_storage()), values.value_of(x)
        storage = value.storage()
        del x
        self.assertFalse(other.expired())
        x = torch.empty(0).set_(storage)
        del storage
        del x
        self.assertTrue(other.expired())
        self.assertTrue(value.storage() is None)

    def test_an_exception_leaves_no_mode_and_no_hooks(self):
        taped = Taped(lambda x: x.sin()[100])
        with self.assertRaises(IndexError):
            taped(torch.randn(8, requires_grad=True))
        self.assertEqual(torch._C._len_torch_dispatch_stack(), 0)
        self.assertTrue(taped.tape.may_start())

    def test_the_scripts_own_mode_sees_no_replay(self):
        net, x, counts = Blocks(4), torch.randn(64, 32), []
        for forward in (net, Taped(net)):
            with FlopCounterMode(display=False) as counter:
                forward(x).backward()
            counts.append(counter.get_total_flops())
        self.assertEqual(*counts)
        self.assertGreater(forward.tape.replays, 0)


class TestSchedule(PeakTestCase):
    def test_drops_free_enough_in_the_least_time(self):
        draws = random.Random(0)
        for _ in range(200):
            items = [
                schedule.Item(draws.randint(1, 50), draws.randint(1, 30))
                for _ in range(draws.randint(1, 7))
            ]
            items.sort(key=lambda x: x.density)
            excess = draws.randint(1, sum(x.size for x in items))
            chosen = [items[k] for k in schedule.choose_drops(items, excess)]
            best = min(
                sum(x.seconds for x in each)
                for count in range(len(items) + 1)
                for each in itertools.combinations(items, count)
                if sum(x.size for x in each) >= excess
            )
            self.assertGreaterEqual(sum(x.size for x in chosen), excess)
            self.assertEqual(sum(x.seconds for x in chosen), best)

    def test_each_pass_has_the_room_that_its_peaks_leave(self):
        peaks = {0: 30, 2: 30, 4: 30, 6: 80}
        forward = [(schedule.Sample(k, 10, 10), peak) for k, peak in peaks.items()]
        backward = [(schedule.Sample(5, 10, 10, own=20), 60)]
        allowance = schedule.Allowance(100, forward + backward)
        # The high interval may come a little sooner in the next step.
        self.assertEqual([allowance.passing_at(k, 0) for k in (3, 4, 9)], [80, 30, 30])
        self.assertEqual((allowance.room_at(5), allowance.spare_at(5, 0)), (50, 70))

    def test_as_many_parts_are_replayed_at_once_as_fit(self):
        def first_part(room):
            return schedule.choose_first_part([schedule.Part(10, 1, room)] * 4)

        self.assertEqual([*map(first_part, (0, 21, 22, 31, 40))], [3, 3, 2, 1, 0])


class TestWitness(PeakTestCase):
    def is_redundant(self, function):
        reports, x = [], torch.randn(8, 8, requires_grad=True)
        watched = witness.Witness(function, lambda is_same, _: reports.append(is_same))
        checkpoint(watched, x, use_reentrant=False).sum().backward()
        (report,) = reports
        return report

    def test_a_second_run_that_changes_nothing(self):
        layer = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh())
        self.assertTrue(self.is_redundant(layer))

    def test_second_runs_that_a_script_could_notice(self):
        generator, scales = torch.Generator(), itertools.count(1)
        for function in (
            nn.BatchNorm1d(8),
            lambda x: (x * random.random()).sin(),
            lambda x: (x * next(scales)).sin(),
            lambda x: (x * torch.rand(8, generator=generator)).sin(),
        ):
            self.assertFalse(self.is_redundant(function))


if __name__ == "__main__":
    run_tests()
