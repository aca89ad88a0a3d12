"""Unedited training scripts, under TORCH_MEMORY_BUDGET and a hard limit equal to it."""

import dataclasses
import os

import pytest

import tensor_bytes
from benchmarks.launch import launch
from benchmarks.runs import budget_between, misses
from benchmarks.scripts import Job, SCRIPTS


pytestmark = pytest.mark.skipif(not tensor_bytes.is_available(), reason="needs glibc")


@pytest.mark.parametrize("script", SCRIPTS)
def test_trains_within_the_limit(script):
    if script != "each-block" and os.environ.get("PYTORCH_TEST_WITH_SLOW") != "1":
        pytest.skip("slow")
    # DDP cuts no graph whose parameters fit in a megabyte.
    job = Job("aot_eager", width=96 if script == "ddp" else 32, layers=4)
    free, by_hand = (
        launch(script, job),
        launch(script, dataclasses.replace(job, checkpoints=True)),
    )
    assert free.error + by_hand.error == ""
    budget = budget_between(by_hand, free, 0)
    run = launch(script, job, budget, limit=budget)
    assert misses(run, free, budget, job, script) == []
    if script == "each-block":
        assert "can't allocate memory" in launch(script, job, limit=budget).error
