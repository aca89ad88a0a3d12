"""What a budget reads from the allocator, does to it, and says when it fails."""

import functools
import gc
import re

import pytest
from cuda_utils import (
    blocks,
    compiled_blocks,
    in_new_process,
    limit_card,
    MB,
    Training,
)

import torch
from torch._functorch._activation_checkpointing.memory_budget.device.peaks import (
    PeakFollower,
)


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def settings():
    return torch.cuda.memory._snapshot()["allocator_settings"]


def note_of(action):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        action()
    return "".join(getattr(caught.value, "__notes__", [str(caught.value)]))


@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator])
def test_the_user_and_a_follower_each_have_their_own_peak(module):
    kept = allocate(2 << 20)
    start, follower = module.memory_allocated(), PeakFollower(kept.device)
    allocate(64 << 20)
    assert follower.take()[1].allocated == start + (64 << 20)
    allocate(32 << 20)
    assert module.max_memory_allocated() == start + (64 << 20)
    module.reset_peak_memory_stats()
    assert module.max_memory_allocated() == start
    assert follower.take()[1].allocated == start + (32 << 20)
    assert module.max_memory_allocated() == start


def train_with_a_split_size():
    Training(*compiled_blocks(1, backend="aot_eager"), "9GB").steps(1)
    assert settings()["expandable_segments"]
    assert settings()["max_split_size"] == 128 << 20
    torch.compiler.set_memory_budget(None)
    assert not settings()["expandable_segments"]
    assert settings()["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:128"


def test_the_users_settings_stay():
    given = "max_split_size_mb:128"
    in_new_process(train_with_a_split_size, PYTORCH_CUDA_ALLOC_CONF=given)


def train_without_expandable_segments():
    limit_card(1500 * MB)
    run = Training(*compiled_blocks(8), 1500 * MB).steps()
    assert not settings()["expandable_segments"]
    assert (run.warnings, torch.compiler.memory_report().allocator_settings) == ([], "")


def test_the_user_may_refuse_expandable_segments():
    given = "expandable_segments:False"
    in_new_process(train_without_expandable_segments, PYTORCH_ALLOC_CONF=given)


def test_running_out_before_any_batch():
    limit_card(300 * MB)
    assert "budget" not in note_of(lambda: allocate(400 * MB))
    torch.compiler.set_memory_budget("300MB")
    assert "load it sharded" in note_of(lambda: allocate(400 * MB))
    _weight = torch.nn.Parameter(torch.empty(40 * MB, device="cuda"))
    note = note_of(lambda: allocate(400 * MB))
    assert "parameters: 160.00 MB" in note
    assert "take 320.00 MB whatever the batch" in note


def test_running_out_under_the_lowest_plans():
    limit_card(700 * MB)
    model, x = compiled_blocks(4)
    model.append(torch.nn.Upsample(scale_factor=32))
    note = note_of(Training(model, x, 700 * MB).steps)
    assert "had its lowest plans" in note


def test_a_step_that_runs_out_under_faster_plans_can_be_tried_again():
    limit_card(1300 * MB)
    run = Training(*compiled_blocks(8), 1300 * MB).steps()
    _kept = allocate(400 * MB)
    assert re.search("saved by Block.forward.*can be tried again", note_of(run.steps))
    # The error's traceback has held on to the failed step.
    gc.collect()
    assert run.steps().peak() > 1100 * MB


def test_a_cache_that_passes_the_budget_is_emptied_and_nothing_moves():
    model, x = torch.nn.Embedding(8, 256).cuda(), torch.zeros(8).long().cuda()
    run = Training(model, x, 300 * MB).steps()
    # The allocator keeps a cache for each stream.
    for stream in [torch.cuda.Stream() for _ in range(6)]:
        with torch.cuda.stream(stream):
            allocate(100 * MB)
        run.steps(1)
    assert (run.warnings, torch.compiler.memory_report().pinned_bytes) == ([], 0)
    assert torch.cuda.memory_reserved() < 100 * MB


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("steps", [2, 4])
def test_a_model_that_the_script_deletes_leaves_the_card(is_compiled, steps):
    make = functools.partial(compiled_blocks, backend="aot_eager")
    before = torch.cuda.memory_allocated()
    Training(*(make if is_compiled else blocks)(4), 700 * MB).steps(steps)
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() == before
