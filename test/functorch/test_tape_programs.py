# Owner(s): ["module: functorch"]
"""Generated scripts give eager's results bit for bit, under any budget.

TAPE_PROGRAMS=2000 runs that many in place of the usual sample.
"""

import os
import warnings

from generated_programs import run_program
from training_utils import TrainingTestCase

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory_budget.hooks import process
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


PROGRAMS, SHARDS = int(os.environ.get("TAPE_PROGRAMS", 60)), 4


def under(budget, seed):
    """Return the results, the peak, and the bytes that the last step dropped."""
    torch.compiler.set_memory_budget(f"{budget} bytes")
    results = run_program(seed)
    report = torch.compiler.memory_report()
    replays = process.controller.eager.tape.replays
    torch.compiler.set_memory_budget(None)
    return results, report.measured_peak or 0, report.dropped_bytes, replays


@instantiate_parametrized_tests
class TestGeneratedPrograms(TrainingTestCase):
    @parametrize("shard", range(SHARDS))
    @config.patch(activation_peak_memory_split_rows=False)
    def test_results_are_eagers(self, shard):
        seeds = range(shard, PROGRAMS, SHARDS)
        replayed = untouched = partly_dropped = failed = 0
        for seed in seeds:
            with self.subTest(seed=seed), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                expected = run_program(seed)
                lowest, peak, most, replays = under(1, seed)
                middle, _, some, _ = under(peak + most // 2 + 1, seed)
                highest, _, none, _ = under(10**10, seed)
                for results in (lowest, middle, highest):
                    # Where eager code fails, the error may be worded otherwise.
                    self.assertEqual(bool(results[1]), bool(expected[1]))
                    self.assertTrue(results[0] == expected[0])
                untouched += none == 0
                replayed += replays > 0
                partly_dropped += 0 < some < most
                failed += bool(expected[1])
        # Otherwise the comparison would show little.
        self.assertGreater(replayed, 0.7 * len(seeds))
        self.assertGreater(partly_dropped, 0.3 * len(seeds))
        self.assertGreater(untouched, 0.7 * len(seeds))
        self.assertLess(failed, 0.4 * len(seeds))


if __name__ == "__main__":
    run_tests()
