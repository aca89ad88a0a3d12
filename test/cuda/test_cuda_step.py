"""A budget for the whole step bounds what the allocator reserves."""

import re
from pathlib import Path
from unittest import mock

import pytest
from cuda_utils import (
    blocks,
    compiled_blocks,
    in_new_process,
    language_model,
    limit_card,
    MB,
    Training,
)

import null_gpu
import torch
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory_budget.runtime.graph import (
    CompiledPlan,
)
from torch._functorch._activation_checkpointing.memory_budget.runtime.limit import Limit
from torch._functorch._activation_checkpointing.memory_budget.runtime.sharing import (
    BudgetSharing,
)
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.utils import fresh_cache


def assert_fits_and_predicts(run, budget):
    assert run.warnings == []
    assert torch.cuda.max_memory_reserved(run.x.device) <= budget
    report, peak = torch.compiler.memory_report(), run.peak()
    assert report.is_final
    assert report.predicted_peak == pytest.approx(peak, rel=0.02)
    assert report.measured_peak == pytest.approx(peak, rel=0.02)
    assert peak <= report.reserved_peak <= budget
    return peak


@pytest.mark.parametrize("is_card_that_size", [False, True])
def test_no_step_reserves_more_than_the_budget(is_card_that_size):
    if is_card_that_size:
        limit_card(2000 * MB)
    run = Training(*compiled_blocks(12), 2000 * MB).steps()
    assert assert_fits_and_predicts(run, 2000 * MB) >= 0.88 * 2000 * MB
    text = str(torch.compiler.memory_report())
    assert re.search(r"reserved peak +[\d.]+ GB", text)
    assert "gave the allocator expandable_segments:True" in text


@pytest.mark.parametrize("budget", ["auto", "80GiB", "100%"])
def test_a_process_that_may_use_only_part_of_the_card(budget):
    limit_card(1300 * MB)
    run = Training(*compiled_blocks(8), budget).steps()
    assert 0.93 * 1300 * MB <= torch.compiler.memory_report().limit <= 1300 * MB
    assert_fits_and_predicts(run, 1300 * MB)


def test_auto_takes_nearly_all_that_is_free():
    model, x = compiled_blocks(1)
    most = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    Training(model, x, "auto").steps(1)
    assert 0.93 * most <= torch.compiler.memory_report().budget < most


@torch._functorch.config.patch(activation_memory_lazy_outputs=False)
def test_an_earlier_peak_hides_no_step_and_stays_in_the_statistics():
    model, x = compiled_blocks(2)
    torch.empty(4000 * MB, dtype=torch.uint8, device="cuda")
    model.append(nn.Linear(256, 2048, device="cuda", dtype=torch.bfloat16))
    run = Training(model, x, 1000 * MB).steps(3)
    assert torch.cuda.max_memory_allocated() >= 4000 * MB
    peak = run.peak()
    assert 1000 * MB < peak < 2000 * MB
    assert peak <= torch.compiler.memory_report().measured_peak <= 1.05 * peak
    (warning,) = run.warnings
    assert peak <= int(re.search(r"\((\d+) bytes\)", warning)[1]) <= 1.2 * peak


def test_growth_after_the_plans_are_final_is_noticed():
    run = Training(*compiled_blocks(8), 1300 * MB).steps()
    _kept = torch.empty(300 * MB, dtype=torch.uint8, device="cuda")
    assert "more than was predicted" in run.steps(4).warnings[0]
    assert run.peak() <= 1300 * MB


def test_a_faster_plan_that_fails_its_check_is_not_run():
    run = Training(*compiled_blocks(8), 1300 * MB).steps(2)
    first = torch.cuda.max_memory_allocated()
    cost = CompiledPlan._cost

    def too_high(*args):
        return cost(*args).higher_by(0, 10**12)

    with mock.patch.object(CompiledPlan, "_cost", too_high):
        assert run.steps(2).peak() <= first


def test_first_plans_that_only_just_fit_are_not_replaced():
    with (
        mock.patch.object(Limit, "margin", return_value=800 * MB),
        mock.patch.object(BudgetSharing, "assign") as spy,
    ):
        run = Training(*compiled_blocks(8), 1300 * MB).steps(3)
    assert (run.warnings, spy.call_count) == ([], 0)
    assert torch.compiler.memory_report().is_final


def test_a_second_plan_finds_kernels_in_tritons_cache():
    with fresh_cache():
        Training(*compiled_blocks(12), 2000 * MB).steps()
        folder = Path(cache_dir())
        texts = [file.read_text() for file in folder.glob("*/*.py")]
        built = {file.read_text() for file in folder.rglob("*.ttir")}
    # Inductor writes a file for each use of a kernel, which Triton's output names.
    kernels = [x for x in texts if "@triton.jit" in x and "def call(" not in x]
    sources = {re.search(r'loc\("(.*?\.py)"', text)[1] for text in built}
    assert 0 < len(sources) < 0.8 * len(kernels)


def test_cuda_graphs():
    model, x = blocks(4)
    run = Training(torch.compile(model, mode="reduce-overhead"), x, 700 * MB).steps(9)
    assert run.warnings == []
    assert torch.cuda.max_memory_reserved() <= 700 * MB
    assert any(any(s["segment_pool_id"]) for s in torch.cuda.memory_snapshot())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_second_card():
    others = torch.cuda.memory_allocated(0)
    model, x = blocks(2, dtype=torch.float32, device="cuda:1")
    run = Training(torch.compile(model), x, 700 * MB).steps(4)
    assert run.warnings == []
    assert run.peak() <= 700 * MB
    assert torch.cuda.max_memory_allocated(0) < others + MB
    assert torch.compiler.memory_report().device == "cuda:1"


@pytest.mark.parametrize(
    "shape,is_padded", [((16, 512), False), ((16, 512), True), ((15, 511), True)]
)
def test_an_odd_vocabulary(shape, is_padded):
    model, x = language_model(50257, shape)
    with torch._inductor.config.patch(force_shape_pad=is_padded):
        run = Training(torch.compile(model), x, 700 * MB).steps(2)
    assert run.warnings == []
    assert torch.cuda.max_memory_reserved() <= 700 * MB


def test_the_first_plan_fits_when_there_is_room_for_the_logits_only_once():
    limit_card(1550 * MB)
    model, x = language_model(50304)
    forward = torch.autocast("cuda", torch.bfloat16)(model.float().forward)
    model.forward = torch.compile(forward)
    assert Training(model, x, 1550 * MB).steps(2).warnings == []


def test_what_cudnn_tries_out_is_not_the_peak_of_a_step():
    class Tuned(nn.Conv1d):
        """The null GPU has no cuDNN, so this allocates for each new shape."""

        shapes = set()

        @torch.compiler.disable
        def tune(self, shape):
            if shape not in self.shapes:
                self.shapes.add(shape)
                torch.empty(900 * MB, dtype=torch.uint8, device="cuda")

    model = Tuned(8, 8, 3, device="cuda")
    model.compile(backend="aot_eager", dynamic=True)
    outer = nn.Sequential(model)
    outer.register_forward_pre_hook(lambda _, args: model.tune(args[0].shape))
    run = Training(outer, None, 500 * MB)
    with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, benchmark=True):
        for length in (64, 64, 64, 64, 48, 48):
            run.x = torch.randn(4, 8, length, device="cuda")
            run.steps(1)
    assert run.warnings == []
    assert 0 < torch.compiler.memory_report().reserved_peak < 500 * MB


def train_with_the_other_allocator():
    run = Training(*compiled_blocks(8), 1200 * MB).steps()
    assert assert_fits_and_predicts(run, 1200 * MB) >= 0.88 * 1200 * MB
    assert torch.compiler.memory_report().allocator_settings == ""


def test_cuda_malloc_async():
    settings = "backend:cudaMallocAsync"
    in_new_process(train_with_the_other_allocator, PYTORCH_CUDA_ALLOC_CONF=settings)


def train_on_a_small_card():
    for budget in ("1900MB", "auto"):
        run = Training(*compiled_blocks(8), budget).steps()
        report = torch.compiler.memory_report()
        assert 0.93 * 1300 * MB <= report.limit < 1300 * MB
        assert ("this process can get" in str(report)) == (budget != "auto")
        # To fill the card to the brim is no overrun.
        torch.cuda.empty_cache()
        torch.empty(
            torch.cuda.mem_get_info()[0] - 21 * MB, dtype=torch.uint8, device="cuda"
        )
        assert torch.cuda.max_memory_reserved() > report.limit
        assert run.steps(2).warnings == []
        del run


@pytest.mark.skipif(not null_gpu.is_active(), reason="sets the size of the card")
def test_the_budget_may_be_the_size_of_the_card_with_its_context():
    in_new_process(train_on_a_small_card, NULL_GPU_BYTES=str(1900 * MB))


def train_with_no_statistics():
    (warning,) = (
        Training(*compiled_blocks(2, backend="aot_eager"), "9GB").steps().warnings
    )
    assert "keeps no statistics" in warning


def test_an_allocator_that_counts_nothing():
    in_new_process(train_with_no_statistics, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def test_an_allocator_that_refuses_to_count():
    refusal = RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")
    with mock.patch.object(
        torch._C, "_accelerator_getDeviceStats", side_effect=refusal
    ):
        train_with_no_statistics()


def test_our_own_compile_leaves_off_a_reduction_that_can_be_wrong():
    settings = torch._inductor.config.triton
    seen, compile_fx = [], torch._inductor.compile_fx._compile_fx_inner

    def note(*args, **kwargs):
        seen.append(getattr(settings, "mix_order_reduction", False))
        return compile_fx(*args, **kwargs)

    with (
        config.patch(activation_memory_auto_compile=True, enable_autograd_cache=False),
        mock.patch("torch._inductor.compile_fx._compile_fx_inner", note),
    ):
        Training(*blocks(2), 10_000 * MB).steps(1)
    assert seen and not any(seen)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_data_parallel_is_told_that_it_saves_nothing():
    model, x = blocks(2)
    # The null GPU has no NCCL to make a replica with, and one sample needs none.
    with mock.patch.object(nn.DataParallel, "replicate", lambda *_: [model]):
        Training(nn.DataParallel(model), x[:1], 10_000 * MB).steps(2)
    assert "nn.DataParallel" in str(torch.compiler.memory_report())
