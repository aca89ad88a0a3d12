# Owner(s): ["module: functorch"]
import contextlib
from functools import partial
from unittest import mock

from peak_memory_utils import peak_of, PeakTestCase

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.chunking import loop
    from torch._functorch._activation_checkpointing.memory_budget.chunking.loop import (
        by_rows,
    )
    from torch._functorch._activation_checkpointing.memory_budget.chunking.loop_body import (
        Input,
        LoopBody,
        Output,
        ROWS,
        Value,
    )
    from torch._functorch._activation_checkpointing.memory_budget.chunking.regions import (
        Region,
    )


def program(is_compiled=False):
    """For h = tanh(x @ w), it returns the sum of each row, and h.T @ x."""
    inputs = [
        Input([1, ROWS, 4], torch.float32, [0, 1]),
        Input([4, 512], torch.float32),
    ]
    steps = [
        ("aten.reshape.default", [Value(0), [ROWS, 4]], []),
        ("aten.mm.default", [Value(2), Value(1)], []),
        ("aten.tanh.default", [Value(3)], []),
        ("aten.sum.dim_IntList", [Value(4), [1]], [("dtype", torch.float32)]),
        ("aten.t.default", [Value(4)], []),
    ]
    outputs = [
        Output([Value(5)], [ROWS], torch.float32),
        Output([Value(6), Value(2)], [512, 4], torch.float32),
    ]
    return LoopBody(inputs, 0, steps, outputs, None, is_compiled).text()


class TestRowLoops(PeakTestCase):
    def check(self, text, batch, length, chunk=32):
        x, w = torch.randn(batch, length, 4), torch.randn(4, 512)
        h = (x.flatten(0, 1) @ w).tanh()
        want = [h.sum(1), h.T @ x.flatten(0, 1)]
        self.assertEqual(by_rows([x, w], [], text, chunk), want, atol=1e-3, rtol=1e-4)

    def test_any_number_of_rows(self):
        for shape in [(0, 5), (1, 1), (1, 33), (3, 43), (4, 64)]:
            self.check(program(), *shape)

    def test_holds_one_block_at_a_time(self):
        args = [torch.randn(8, 128, 4), torch.randn(4, 512)], [], program(), 32
        self.assertLess(peak_of(lambda: by_rows(*args)), 2.5 * 32 * 512 * 4)

    def test_a_chunk_that_runs_out_of_memory_is_halved(self):
        run, tried = loop._run_chunk, []

        def run_within(most, text, flat, scalars, rows, start, end, is_even):
            tried.append(end - start)
            if start and end - start > most:
                raise torch.OutOfMemoryError
            return run(text, flat, scalars, rows, start, end, is_even)

        def check(most):
            with mock.patch.object(loop, "_run_chunk", partial(run_within, most)):
                self.check(program(), 3, 333, chunk=512)

        self.addCleanup(loop._reduced.clear)
        self.assertRaises(torch.OutOfMemoryError, check, 1)
        check(200)
        # The next call begins with the size that has fitted.
        tried.clear()
        check(200)
        self.assertLessEqual(max(tried), 200)

    def test_the_body_is_compiled_once(self):
        torch._dynamo.reset()
        with mock.patch(
            "torch._inductor.compile_fx.compile_fx", side_effect=lambda gm, *_, **__: gm
        ) as spy:
            for shape in [(3, 43), (1, 33), (50, 20)]:
                self.check(program(is_compiled=True), *shape)
        torch._dynamo.reset()
        spy.assert_called_once()

    def test_a_region_ends_at_an_op_across_rows(self):
        def is_split(dim):
            trace = make_fx(
                lambda x, w: (x @ w).softmax(dim).amax(1), tracing_mode="fake"
            )
            graph = trace(torch.ones(64, 4), torch.ones(4, 64)).graph
            (seed,) = graph.find_nodes(
                op="call_function", target=torch.ops.aten.mm.default
            )
            return Region(seed).is_worth_chunking()

        self.assertEqual([is_split(0), is_split(1)], [False, True])


if __name__ == "__main__":
    run_tests()
