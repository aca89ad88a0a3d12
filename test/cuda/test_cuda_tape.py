"""Uncompiled code on a card: what the tape records there, and what it moves."""

import contextlib
from unittest import mock

import pytest
from cuda_utils import blocks, limit_card, MB, Training

import torch
from torch._dynamo.utils import counters
from torch._functorch._activation_checkpointing.memory_budget.device.lookup import (
    device_for,
)
from torch._functorch._activation_checkpointing.memory_budget.tape import (
    cuts,
    kernel_settings,
    recorder,
    values,
)


def dropped():
    return torch.compiler.memory_report().dropped_bytes


def recorded(function):
    cutter = cuts.Cutter(close=lambda stretch: None, release=lambda activation: None)
    with recorder.Recorder(torch.device("cuda", 0), cutter, lambda: True):
        function()
    return cutter.open.ops


def test_it_fits_the_card_with_no_compile_and_moves_nothing():
    limit_card(1300 * MB)
    counters.clear()
    run = Training(*blocks(12), 1300 * MB).steps()
    report = torch.compiler.memory_report()
    assert (run.warnings, report.pinned_bytes) == ([], 0)
    assert counters["stats"]["unique_graphs"] == 0
    assert 0.8 * 1300 * MB <= run.peak() <= 1300 * MB


def test_only_a_run_that_needs_the_host_copies_in_place_of_a_second_replay():
    def report(budget, link):
        torch.compiler.set_memory_budget(None)
        with mock.patch.object(card, "host_bytes_per_second", link):
            assert Training(*blocks(24), budget * MB).steps(8).warnings == []
            return torch.compiler.memory_report()

    card = device_for(torch.device("cuda", 0))
    assert report(1000, link=1e11).pinned_bytes == 0
    fast, slow = report(900, link=1e11), report(900, link=1e6)
    assert fast.host_bytes > slow.host_bytes > 0
    assert fast.replay_seconds < 0.8 * slow.replay_seconds


def test_the_report_says_what_a_gigabyte_more_would_save():
    reports = []
    for budget in (1300, 2300, 9000):
        Training(*blocks(12), budget * MB).steps()
        reports.append(torch.compiler.memory_report())
    low, high, roomy = reports
    saved = low.replay_seconds - high.replay_seconds
    assert low.seconds_per_gigabyte == pytest.approx(saved, rel=0.4)
    assert 1 > low.replay_share > high.replay_share > roomy.replay_share == 0
    assert "1 GB more" in str(low) and "1 GB more" not in str(roomy)


def test_an_op_that_runs_out_of_memory_is_given_room_and_run_again():
    def fill_the_card(*_):
        torch.cuda.empty_cache()
        size = 1300 * MB - torch.cuda.memory_reserved() - 21 * MB
        ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

    limit_card(1300 * MB)
    run, ballast = Training(*blocks(8), 1300 * MB).steps(), []
    run.model[4].register_forward_pre_hook(fill_the_card)
    run.model[5].register_forward_pre_hook(lambda *_: ballast.clear())
    errors = torch.cuda.memory_stats()["num_ooms"]
    run.steps(1)
    assert torch.cuda.memory_stats()["num_ooms"] > errors


@pytest.mark.parametrize("host", [0, "4GB"])
def test_a_steady_backward_pass_that_runs_out_of_memory_goes_on(host):
    def fill_the_card(gradient):
        torch.cuda.empty_cache()
        size = 1300 * MB - torch.cuda.memory_reserved() - 21 * MB
        ballast = torch.empty(size, dtype=torch.uint8, device="cuda")
        gradient.repeat(8, 1, 1)
        del ballast

    limit_card(1300 * MB)
    with torch._functorch.config.patch(activation_memory_host_budget=host):
        run = Training(*blocks(8), 1300 * MB).steps()
        errors = torch.cuda.memory_stats()["num_ooms"]
        loss = run.model(run.x).mean()
        loss.grad_fn.register_hook(lambda inputs, _: fill_the_card(inputs[0]))
        loss.backward()
        assert torch.cuda.memory_stats()["num_ooms"] > errors
        assert torch.compiler.memory_report().pinned_bytes == 0


def test_the_budget_moves_to_the_device_that_is_trained_on():
    torch.compiler.set_memory_budget(1300 * MB)
    model, x = blocks(8)
    model.cpu()(x[:1, :8].cpu())
    run = Training(model.cuda(), x, 1300 * MB).steps()
    assert (run.warnings, torch.compiler.memory_report().device) == ([], "cuda:0")
    assert torch.cuda.max_memory_allocated() <= 1300 * MB


@pytest.mark.parametrize("accumulates_in_float16", [False, True])
def test_a_head_is_chunked_in_float16(accumulates_in_float16):
    head = torch.nn.Linear(256, 32768, device="cuda")
    x, labels = torch.zeros(8192, 256, device="cuda"), torch.zeros(8192, device="cuda")
    torch.compiler.set_memory_budget(500 * MB)
    torch.backends.cuda.matmul.allow_fp16_accumulation = accumulates_in_float16
    try:
        with torch.autocast("cuda", torch.float16):
            loss = torch.nn.functional.cross_entropy(head(x), labels.long())
        loss.backward()
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert torch.cuda.max_memory_reserved() <= 500 * MB


def test_logits_are_not_lazy_in_a_cuda_graph():
    head, x = torch.nn.Linear(64, 32768).cuda(), torch.zeros(1024, 64, device="cuda")
    torch.compiler.set_memory_budget(500 * MB)
    assert type(head(x)) is not torch.Tensor
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert type(head(x)) is torch.Tensor


def test_caught_errors_between_batches_cost_no_room():
    run = Training(*blocks(8), 1300 * MB).steps()
    before = dropped()
    for _ in range(3):
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(1 << 42, device="cuda")
        run.steps(1)
    assert dropped() == before > 0


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_atomic_additions_are_not_replayed(is_deterministic):
    x, index = torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda").long()
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        ops = recorded(lambda: x.index_add(0, index, x))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(ops) == is_deterministic


def test_a_replay_draws_as_its_op_did_and_under_its_flags():
    x, matmul = torch.zeros(8, 8, device="cuda"), torch.backends.cuda.matmul
    state, flags = torch.cuda.get_rng_state(), kernel_settings.read("cuda")
    draw, product = recorded(lambda: torch.rand_like(x) @ x)
    assert torch.equal(draw.draw[1], state)
    matmul.allow_bf16_reduced_precision_reduction = False
    try:
        with kernel_settings.applied("cuda", product.settings):
            assert kernel_settings.read("cuda") == flags
        assert not matmul.allow_bf16_reduced_precision_reduction
    finally:
        matmul.allow_bf16_reduced_precision_reduction = True


def test_what_runs_on_another_stream_is_kept():
    model, x = blocks(4)
    stream, forward = torch.cuda.Stream(), model.forward

    def on_the_side(x):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            y = forward(x)
        torch.cuda.current_stream().wait_stream(stream)
        return y

    model.forward = on_the_side
    Training(model, x, 700 * MB).steps(3)
    assert dropped() == 0


def test_the_allocator_hears_of_another_stream_that_uses_a_source():
    x = torch.zeros(8, device="cuda")
    with values.guarding_marks():
        mark = values.mark_of(x)
        assert values.is_marked(x)
        x.record_stream(torch.cuda.Stream())
        assert not values.is_marked(x) and values.mark_of(x) is not mark
