# Owner(s): ["module: functorch"]
"""Whatever a script does that is right with no budget must stay right with one.

MEMORY_BUDGET_SCRIPTS sets how many are generated. One in 200 uses Inductor.
"""

import contextlib
import functools
import gc
import math
import os
import warnings
from unittest import mock

from memory_budget_utils import EXACT
from peak_memory_utils import PeakTestCase
from script_programs import Script

import torch
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch this is missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.plan import search


STEPS = [
    {},
    {"batch": "empty", "scale": "count"},
    {"batch": "empty"},
    {"batch": "nonfinite"},
    {"batch": "nonfinite", "scale": 0.0},
    {"scale": 0.0},
    {"scale": 65536.0},
    {"scale": math.inf},
    {"scale": [1.0, -3.0]},
]


def saved_budget(share):
    solver = EXACT if share else "dp"
    return config.patch(
        activation_memory_budget=share, activation_memory_budget_solver=solver
    )


def peak_budget(size):
    return config.patch(activation_peak_memory_budget=size)


@contextlib.contextmanager
def step_budget(size):
    torch.compiler.set_memory_budget(size)
    try:
        yield
    finally:
        torch.compiler.set_memory_budget(None)


# Each kind of budget, with a tight setting and a roomy one.
BUDGETS = [
    (saved_budget, (0.0, 0.8)),
    (peak_budget, (0, 0.9)),
    (step_budget, ("1kB", "1GB")),
]


@instantiate_parametrized_tests
class TestGeneratedScripts(PeakTestCase):
    def setUp(self):
        super().setUp()
        # A budget for the step walks all objects that the collector knows.
        gc.freeze()
        self.addCleanup(gc.unfreeze)
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(config.patch(enable_autograd_cache=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # Which plan is best does not matter here, and the search takes much time.
        stack.enter_context(mock.patch.object(search, "_MAX_SIMULATIONS", 0))

    def assertAgree(self, got, want, message):
        """Infinities and NaNs spread differently, but must spoil the same steps."""
        self.assertEqual(got[1], want[1], message)
        got, want = got[0], want[0]
        self.assertEqual(got.isfinite().all(), want.isfinite().all(), message)
        both = got.isfinite() & want.isfinite()
        self.assertLessEqual(
            (got - want)[both].norm(), 1e-9 * want[both].norm(), message
        )

    @parametrize("seed", range(int(os.environ.get("MEMORY_BUDGET_SCRIPTS", 18))))
    def test_the_gradients_are_those_of_no_budget(self, seed):
        script = Script(seed)
        backend = ["aot_eager", "aot_eager_decomp_partition"][seed % 2]
        backend = "inductor" if seed % 200 == 199 else backend

        def compiled():
            torch._dynamo.reset()
            forward = torch.compile(script, backend=backend, dynamic=seed % 11 == 5)
            return functools.partial(script.step, forward)

        stock = compiled()
        right, edits, wanted = stock(), [], []
        for name in script.editable():
            with contextlib.suppress(RuntimeError):
                if torch.equal(stock([name])[0], right[0]):
                    edits.append(name)
        for options in STEPS:
            # Inductor cannot take a batch of gradients, with or without a budget.
            with contextlib.suppress(RuntimeError):
                wanted.append((options, stock(edits, **options)))
        self.assertGreaterEqual(len(wanted), len(STEPS) - 1)

        budget, settings = BUDGETS[seed % 3]
        for setting in settings:
            with budget(setting):
                step = compiled()
                for options, want in wanted:
                    message = f"At {setting}, with {options}, editing {edits}"
                    self.assertAgree(step(edits, **options), want, message)


if __name__ == "__main__":
    run_tests()
