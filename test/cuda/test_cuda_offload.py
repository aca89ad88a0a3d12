"""What the lowest plans have no room for goes to the host."""

import contextlib
from unittest import mock

import pytest
from cuda_utils import blocks, in_new_process, limit_card, MB, Training

import torch
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory_budget.offload import (
    host,
    mapped,
)


# The inputs of 40 blocks take 670 MB, and one block's backward pass 200.
DEEP, DEEP_BUDGET = 40, 760 * MB


def heavy():
    """Its weights and gradients take 800 MB, and so does its optimizer's state."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = (nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(24))
        return nn.Sequential(*layers), torch.randn(64, 2048)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_saved_tensors_go_to_the_host(is_compiled):
    limit_card(DEEP_BUDGET)
    with config.patch(activation_memory_auto_compile=is_compiled):
        run = Training(*blocks(DEEP), DEEP_BUDGET).steps(8)
    report = torch.compiler.memory_report()
    assert run.warnings == []
    assert 0 < report.host_bytes <= report.pinned_bytes <= 1.1 * report.host_bytes
    assert "to the host" in str(report)


def test_a_step_that_offloads_does_not_walk_the_allocators_blocks():
    run = Training(*blocks(DEEP), DEEP_BUDGET).steps(6)
    report = torch.compiler.memory_report()
    assert report.is_final and report.host_bytes
    name = "_cuda_memorySnapshot"
    with mock.patch.object(torch._C, name, wraps=getattr(torch._C, name)) as snapshot:
        run.steps(1)
    assert snapshot.call_count == 0


def test_a_run_that_fits_moves_nothing():
    Training(*blocks(DEEP), 1500 * MB).steps(3)
    assert torch.compiler.memory_report().pinned_bytes == 0


@pytest.mark.parametrize("size", ["0", " 100 mb"])
def test_past_the_hosts_limit_comes_a_warning(size):
    with config.patch(activation_memory_host_budget=size):
        run = Training(*blocks(DEEP), DEEP_BUDGET).steps(5)
    (warning,) = run.warnings
    assert "cannot be met" in warning
    assert ("TORCH_MEMORY_HOST_BUDGET is 100.00 MB" in warning) == (size != "0")
    assert torch.compiler.memory_report().pinned_bytes <= 100 * MB * (size != "0")


def test_as_much_state_as_must_goes_to_the_host_and_may_be_resumed():
    limit_card(1300 * MB)
    run = Training(*heavy(), 1300 * MB).steps(4)
    assert 300 * MB < torch.compiler.memory_report().host_bytes < 600 * MB
    state = run.optimizer.state_dict()
    state["state"] = torch.utils._pytree.tree_map(torch.Tensor.cpu, state["state"])
    run.optimizer = torch.optim.AdamW(run.model.parameters(), fused=True)
    run.optimizer.load_state_dict(state)
    assert run.steps(3).warnings == []
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.compiler.set_memory_budget(None)
    assert not any(
        mapped.is_on_host(x["exp_avg"]) for x in run.optimizer.state.values()
    )


def with_a_large_weight():
    """Its state takes 270 MB, so the peak comes when the optimizer fetches that."""
    model, x = heavy()
    return nn.Sequential(model, nn.Linear(2048, 16384, device="cuda")), x


def test_a_peak_in_the_optimizers_step_leaves_room_for_fragmentation():
    limit_card(1600 * MB)
    run = Training(*with_a_large_weight(), 1600 * MB).steps(4)
    assert run.warnings == []
    assert run.peak() < 0.95 * 1600 * MB


def test_a_step_goes_on_if_its_state_cannot_be_fetched():
    def fill_the_card(*_):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(8 * MB, dtype=torch.uint8, device="cuda"))

    limit_card(1300 * MB)
    run, ballast = Training(*heavy(), 1300 * MB).steps(4), []
    run.optimizer.register_step_pre_hook(fill_the_card)
    run.steps(1)
    assert ballast


def test_new_state_goes_to_the_host_if_the_room_for_it_is_lost():
    run = Training(*heavy(), 1300 * MB)
    run.optimizer.register_step_pre_hook(lambda *_: limit_card(1100 * MB))
    run.steps(1)
    assert any(mapped.is_on_host(x["exp_avg"]) for x in run.optimizer.state.values())


def races():
    """The sanitizer cannot see Triton's kernels, so the blocks use aot_eager."""
    # These imports trace every allocation, so other tests must not have them.
    from benchmarks.sanitizer import Sanitizer
    from torch.cuda._sanitizer import CUDASanitizerErrors

    def forget(copy):
        copy._event = copy._tensors = None

    # An error on autograd's own thread could outlive Python and abort the process.
    with Sanitizer(), torch.autograd.set_multithreading_enabled(False):
        run = Training(*blocks(DEEP), DEEP_BUDGET).steps(2)
        assert torch.compiler.memory_report().host_bytes > 0
        with (
            mock.patch.object(host.Copy, "finish", forget),
            pytest.raises(CUDASanitizerErrors),
        ):
            run.steps(1)


def test_the_sanitizer_finds_a_race_only_when_a_wait_is_removed():
    in_new_process(
        races,
        TORCH_MEMORY_AUTO_COMPILE="1",
        TORCH_MEMORY_AUTO_COMPILE_BACKEND="aot_eager",
    )
