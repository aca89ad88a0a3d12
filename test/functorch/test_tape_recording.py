# Owner(s): ["module: functorch"]
"""What the tape records, what it leaves out, and how it holds a value."""

import contextlib
import weakref

from memory_budget_utils import BudgetTestCase

import torch
import torch.nn.functional as F
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget import storages
    from torch._functorch._activation_checkpointing.memory_budget.tape import (
        cuts,
        kernel_settings,
        recorder,
        retry,
        values,
    )


def recorded(function, *args):
    """Return the result, and the stretch that holds the function's ops."""
    cutter = cuts.Cutter(close=lambda stretch: None, release=lambda activation: None)
    with recorder.Recorder(torch.device("cpu"), cutter, lambda: True):
        return function(*args), cutter.open


def names(stretch):
    return [op.op.overloadpacket.__name__ for op in stretch.ops]


def run_again(stretch):
    """Return the first result of the last op."""
    made = {value: source.get() for value, source in stretch.sources.items()}

    def tensor_for(view):
        return storages.view_of(made[view.value].untyped_storage(), view.layout)

    for op in stretch.ops:
        results = op.run(tensor_for, "cpu")
        made |= {view.value: results[place] for place, view in op.results}
    return results[0]


EDITS = {
    "in_place": lambda x: x.add_(1),
    "data": lambda x: x.data.add_(1),
    "view": lambda x: x[1:].zero_(),
    "numpy": lambda x: x.numpy().fill(0),
    "resize": lambda x: x.resize_(64).zero_(),
    "free": lambda x: x.untyped_storage().resize_(0),
}


@instantiate_parametrized_tests
class TestRecording(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.guards = contextlib.ExitStack()
        self.guards.enter_context(values.guarding_marks())
        self.addCleanup(self.guards.close)

    def test_no_mark_outlasts_the_guards(self):
        result, _ = recorded(torch.sin, torch.randn(8))
        self.assertTrue(storages.is_marked(result))
        self.guards.close()
        self.assertFalse(storages.is_marked(result))

    def test_views_are_not_recorded_and_no_result_is_held(self):
        x = torch.randn(4, 4)
        result, stretch = recorded(lambda: (x.T[1:].sin() @ x).cos())
        self.assertEqual(names(stretch), ["sin", "mm", "cos"])
        alive = [op.made[0].storage() is not None for op in stretch.ops]
        self.assertEqual(alive, [False, False, True])
        self.assertEqual(run_again(stretch), result, atol=0, rtol=0)

    def test_a_choice_among_floats_is_not_recorded(self):
        x = torch.randn(4, 4)
        _, stretch = recorded(lambda: (x.topk(2), x.argmax(), x.sort(), x.amax()))
        self.assertEqual(names(stretch), ["amax"])

    def test_sparse_tensors_and_other_libraries_ops_are_not_recorded(self):
        sparse, x = torch.eye(4).to_sparse(), torch.randn(4, 4)
        with torch.library._scoped_library("tape_test", "DEF") as library:
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: 2 * x, "CPU")
            _, stretch = recorded(lambda: torch.ops.tape_test.twice(sparse @ x).sin())
        self.assertEqual(names(stretch), ["sin"])

    @parametrize("has_own_generator", [False, True])
    def test_a_draw_repeats_and_leaves_its_generator_alone(self, has_own_generator):
        own = torch.Generator() if has_own_generator else None
        result, stretch = recorded(lambda: torch.rand(8, generator=own))
        generator = own or torch.default_generator
        state = generator.manual_seed(5).get_state()
        self.assertEqual(run_again(stretch), result, atol=0, rtol=0)
        self.assertEqual(generator.get_state(), state)

    def test_a_kernel_is_chosen_by_the_flags_of_its_first_run(self):
        x, weight = torch.randn(4, 16, 16, 16), torch.randn(16, 16, 3, 3)
        before = kernel_settings.read("cpu")
        with torch.backends.mkldnn.flags(enabled=False):
            result, stretch = recorded(F.conv2d, x, weight)
        self.assertTrue(torch.equal(run_again(stretch), result))
        self.assertEqual(kernel_settings.read("cpu"), before)
        if torch.backends.mkldnn.is_available():
            self.assertFalse(torch.equal(F.conv2d(x, weight), result))

    @parametrize("edit", [*EDITS])
    def test_a_source_keeps_its_value_through_an_edit(self, edit):
        x = torch.randn(8)
        result, stretch = recorded(torch.sin, x)
        EDITS[edit](x)
        self.assertEqual(run_again(stretch), result, atol=0, rtol=0)

    def test_a_source_keeps_its_value_through_an_older_array(self):
        x = torch.randn(8)
        array = x.numpy()
        result, stretch = recorded(torch.sin, x)
        array.fill(0)
        self.assertEqual(x, torch.zeros(8))
        self.assertEqual(run_again(stretch), result, atol=0, rtol=0)

    def test_a_source_is_not_copied_and_is_left_as_it_was_found(self):
        x = torch.randn(8)
        address = x.data_ptr()
        _, stretch = recorded(torch.sin, x)
        found = [torch._C._data_address(y.get()) for y in stretch.sources.values()]
        self.assertEqual(found, [address])
        stretch.forget()
        self.assertFalse(storages.is_marked(x))
        self.assertEqual(x.data_ptr(), address)

    def test_a_write_through_a_raw_pointer_ends_a_value(self):
        result, stretch = recorded(torch.sin, torch.randn(8))
        (value,) = stretch.ops[0].made
        self.assertIs(values.value_of(result), value)
        result.data_ptr()
        self.assertIsNot(values.value_of(result), value)

    def test_an_edited_weight_in_shared_memory_is_an_error(self):
        weight = torch.nn.Parameter(torch.randn(8)).share_memory_()
        _, stretch = recorded(torch.sin, weight)
        weight.data.add_(1)
        with self.assertRaisesRegex(RuntimeError, "shared or mapped memory"):
            run_again(stretch)

    def test_a_call_that_runs_out_of_memory_draws_the_same_numbers_again(self):
        def call():
            draws.append(torch.rand(()))
            if len(draws) < 3:
                raise torch.OutOfMemoryError
            return draws[-1]

        draws, draw = [], (torch.default_generator, torch.get_rng_state())
        result = retry.retrying(call, lambda: True, draw)
        self.assertEqual(draws, [result] * 3, atol=0, rtol=0)

    @parametrize("has_room, tries", [(False, 1), (True, 16)])
    def test_a_call_that_can_never_fit_ends_in_its_error(self, has_room, tries):
        def call():
            made.append(weakref.ref(x := torch.ones(8)))
            raise torch.OutOfMemoryError(len(x))

        def make_room():
            self.assertIsNone(made[-1]())
            return has_room

        made = []
        self.assertRaises(torch.OutOfMemoryError, retry.retrying, call, make_room)
        self.assertEqual(len(made), tries)


if __name__ == "__main__":
    run_tests()
