"""A model that is larger than the card trains with its weights on the host."""

import concurrent.futures
import copy
import functools
import logging
from unittest import mock

import pytest
from cuda_utils import in_new_process, limit_card, listening, MB, Training
from host_programs import one_rank, OPTIMIZERS, train, weights_after_ddp

import null_gpu
import torch
from check_card.values import largest_error
from null_gpu import streams
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory_budget.hooks import process
from torch._functorch._activation_checkpointing.memory_budget.offload import (
    host,
    mapped,
)
from torch._functorch._activation_checkpointing.memory_budget.storages import unobserved
from torch._functorch._activation_checkpointing.memory_budget.tape import streaming
from torch.utils.checkpoint import checkpoint


# The weights take 1,074 MB.
LAYERS, WIDTH, CARD = 64, 2048, 600 * MB
WEIGHTS = LAYERS * WIDTH**2 * 4
on_the_null_gpu = pytest.mark.skipif(not null_gpu.is_active(), reason="its counts")


class Layer(nn.Linear):
    has_checkpoint = False

    def forward(self, x):
        if self.has_checkpoint:
            return checkpoint(self.block, x, use_reentrant=False)
        return self.block(x)

    def block(self, x):
        return x + super().forward(x.tanh()).sin()


def layers(count=LAYERS):
    return nn.Sequential(*(Layer(WIDTH, WIDTH, False) for _ in range(count)))


def made_on_the_card():
    with torch.device("cuda"):
        return layers()


def moved_to_the_card():
    with torch.device("meta"):
        model = layers()
    return model.to_empty(device="cpu").to("cuda")


def copied_on_the_card():
    with torch.device("cuda"):
        part = layers(LAYERS // 4)
    return nn.Sequential(*(layer for _ in range(4) for layer in copy.deepcopy(part)))


def loaded_by_threads():
    """As Transformers does it: every copy is under way before any weight is set."""
    with torch.device("meta"):
        model = layers()
    stored = torch.empty(WIDTH, WIDTH)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        copies = [*pool.map(lambda _: stored.to("cuda"), model)]
    for layer in model:
        layer.weight = nn.Parameter(copies.pop(0))
    return model


def training(load=made_on_the_card, budget=CARD, rows=512, frozen=0):
    limit_card(budget)
    torch.compiler.set_memory_budget(budget)
    model = load()
    model[:frozen].requires_grad_(False)
    return Training(model, torch.randn(rows, WIDTH, device="cuda"), budget)


@pytest.mark.parametrize(
    "load", [made_on_the_card, moved_to_the_card, copied_on_the_card, loaded_by_threads]
)
def test_it_loads_and_trains_all_of_its_weights(load):
    run = training(load).steps(5)
    report = torch.compiler.memory_report()
    assert run.warnings == []
    assert all(x.is_cuda for x in run.model.parameters())
    assert report.parameters + report.host_weights == WEIGHTS
    assert "live on the host" in str(report)
    # Gradients take as much as the weights, and the optimizer's state twice that.
    assert report.pinned_bytes <= 1.1 * (2 * report.host_weights + 2 * WEIGHTS)


@on_the_null_gpu
def test_as_much_as_fits_stays_and_the_rest_is_fetched_ahead_once_a_pass():
    run = training(frozen=LAYERS - 1, budget=900 * MB)
    run.x.requires_grad_()
    run.steps(6)
    report, before = torch.compiler.memory_report(), null_gpu.counts().bytes_to_device
    assert report.is_final
    assert run.peak() > 0.8 * 900 * MB
    fetched = null_gpu.counts().bytes_to_device - before
    assert report.host_weights < fetched <= 2 * report.host_weights + report.host_bytes
    assert (
        report.host_wait_seconds * process._placement.device.host_bytes_per_second
        < (0.2 * fetched)
    )


def test_weights_that_fit_go_when_their_gradients_would_not():
    run = training(budget=1500 * MB)
    assert not any(map(mapped.is_on_host, run.model.parameters()))
    assert run.steps(4).warnings == []
    assert 0 < torch.compiler.memory_report().host_weights < 0.6 * WEIGHTS


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_larger_batch_takes_the_room_of_the_weights(has_checkpoints):
    with mock.patch.object(Layer, "has_checkpoint", has_checkpoints):
        run = training(frozen=LAYERS - 16, budget=1000 * MB).steps(5)
        before = torch.compiler.memory_report().host_weights
        run.x = torch.randn(8192, WIDTH, device="cuda")
        assert run.steps(5).warnings == []
    assert before < torch.compiler.memory_report().host_weights


def test_a_plan_holds_for_the_largest_batch_though_shorter_ones_follow_it():
    run = training(frozen=LAYERS - 16, budget=1000 * MB).steps(3)
    failures = torch.cuda.memory_stats()["num_ooms"]
    for rows in (8192, *[256] * 6, 8000):
        before = torch.compiler.memory_report().host_weights
        run.x = torch.randn(rows, WIDTH, device="cuda")
        run.steps(1)
    assert (run.warnings, torch.cuda.memory_stats()["num_ooms"]) == ([], failures)
    assert torch.compiler.memory_report().host_weights == before < WEIGHTS


def test_a_compiled_script():
    run = training(frozen=LAYERS - 2)
    for layer in run.model:
        layer.compile(backend="aot_eager")
    assert run.steps(4).warnings == []
    assert process._placement.streamer.fetcher.late_bytes > 0


def test_autocast_keeps_no_narrow_copy_of_the_weights():
    run = training(budget=400 * MB)
    run.model.forward = torch.autocast("cuda", torch.float16)(run.model.forward)
    assert run.steps(3).warnings == []


def test_inference_alone():
    run = training()
    with torch.inference_mode(), listening() as said:
        run.model(torch.randn(8192, WIDTH, device="cuda"))
    assert said == []


def test_a_slow_link_is_told_once(caplog):
    logger = logging.getLogger(process.__package__.removesuffix("hooks") + "runtime")
    with mock.patch.object(logger, "handlers", [caplog.handler]):
        training(rows=8).steps(7)
    assert sum("times as large would hide" in x for x in {*caplog.messages}) == 1


def test_past_the_hosts_limit_the_error_says_what_is_needed():
    with (
        config.patch(activation_memory_host_budget="200MB"),
        pytest.raises(torch.OutOfMemoryError) as raised,
    ):
        training()
    raised.match("TORCH_MEMORY_HOST_BUDGET is 200.00 MB, and the run needs at least")


def test_a_failure_to_pin_is_named():
    runtime = mock.Mock(wraps=torch.cuda.cudart())
    runtime.cudaHostRegister.return_value = 2
    mapped.why_not_mapped(torch.device("cuda", 0))
    with (
        mock.patch.object(host, "_runtime", lambda: runtime),
        pytest.raises(torch.OutOfMemoryError, match="pinning has failed"),
    ):
        training()


def test_a_machine_that_cannot_map_is_refused():
    with (
        mock.patch.object(mapped, "why_not_mapped", mapped.why_not_mapped.__wrapped__),
        mock.patch("platform.release", lambda: "5.15.1-microsoft-standard-WSL2"),
        pytest.raises(torch.OutOfMemoryError, match="a card under Windows"),
    ):
        training()


@on_the_null_gpu
def test_the_end_of_the_budget_gives_the_pinned_memory_back():
    before = null_gpu.counts().pinned_bytes
    run = training().steps(2)
    assert null_gpu.counts().pinned_bytes > before + WEIGHTS
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.compiler.set_memory_budget(None)
    assert null_gpu.counts().pinned_bytes < before + MB
    assert not any(map(mapped.is_on_host, run.model.parameters()))


def error_with_weights_on_the_host(make_optimizer, **options):
    """Chunks would change a rounding, so there are none."""
    run = functools.partial(train, "cuda", make_optimizer, **options)
    want = run()[0]
    with listening(), config.patch(activation_memory_lazy_outputs=False):
        # It leaves room to fetch two weights ahead, but none for cuBLAS's workspace.
        torch.compiler.set_memory_budget(4 * MB)
        got, net, _ = run()
        assert all(map(mapped.is_on_host, net.parameters()))
    # The scaler skips a step whose gradients are not finite, so there is no state.
    return largest_error(got, want) if len(got) == len(want) else torch.inf


@pytest.mark.values
@pytest.mark.parametrize("name", ["fused", "foreach", "adafactor", "muon", "own"])
def test_the_script_cannot_tell(name):
    assert error_with_weights_on_the_host(OPTIMIZERS[name]) == 0


@pytest.mark.values
def test_the_script_cannot_tell_under_its_checkpoints():
    assert error_with_weights_on_the_host(OPTIMIZERS["sgd"], has_checkpoints=True) == 0


@pytest.mark.values
def test_the_script_cannot_tell_with_an_8_bit_optimizer():
    bnb = pytest.importorskip("bitsandbytes")
    op = torch.ops.bitsandbytes.optimizer_update_8bit_blockwise.default
    with torch.library._scoped_library("bitsandbytes", "IMPL") as library:
        if null_gpu.is_active():
            kernel = functools.partial(enqueue_on_the_cpu, op)
            library.impl(op, kernel, "CUDA", allow_override=True)
        assert error_with_weights_on_the_host(bnb.optim.AdamW8bit) == 0


def enqueue_on_the_cpu(op, *args):
    args = [streams.on_cpu(x) if torch.is_tensor(x) else x for x in args]
    streams.enqueue(0, lambda: op(*args))


@pytest.mark.values
def test_the_script_cannot_tell_under_ddp():
    with one_rank("gloo"):
        want = [x.detach() for x in weights_after_ddp("cuda", has_views=False)]
        with listening(), config.patch(activation_memory_lazy_outputs=False):
            torch.compiler.set_memory_budget(4 * MB)
            got = [x.detach() for x in weights_after_ddp("cuda", has_views=False)]
    assert all(map(mapped.is_on_host, got)) and largest_error(got, want) == 0


def races_with_weights():
    """The sanitizer is shown our copies, and each op with the operands that it gets."""
    # The import traces every allocation, so other tests must not have it.
    from torch.cuda import _sanitizer

    see = _sanitizer.CUDASanitizerDispatchMode().__torch_dispatch__

    def run(op, args, kwargs):
        with unobserved():
            return see(op, (), args, kwargs)

    def copy_(target, source, non_blocking=False):
        return run(torch.ops.aten.copy_.default, (target, source, non_blocking), {})

    with (
        mock.patch.object(torch.Tensor, "copy_", copy_),
        mock.patch.object(streaming, "run_as_eager", run),
        # An error on autograd's own thread could outlive Python and abort the process.
        torch.autograd.set_multithreading_enabled(False),
    ):
        torch.compiler.set_memory_budget(CARD)
        x = torch.randn(512, WIDTH, device="cuda")
        training = Training(made_on_the_card(), x, CARD).steps(5)
        assert torch.compiler.memory_report().host_weights > 0
        with (
            mock.patch.object(host.Copy, "finish", lambda _: None),
            pytest.raises(_sanitizer.CUDASanitizerErrors),
        ):
            training.steps(1)


def test_the_sanitizer_finds_a_race_only_when_a_wait_is_removed():
    in_new_process(races_with_weights)


@pytest.mark.values
@on_the_null_gpu
@pytest.mark.parametrize("is_fetch", [False, True])
def test_a_copy_that_is_not_waited_for_gives_wrong_values(is_fetch):
    finish = host.Copy.finish

    def forget_some(moving):
        if moving._tensors and moving._tensors[0][0].is_cuda == is_fetch:
            moving._event = None
        finish(moving)

    with mock.patch.object(host.Copy, "finish", forget_some):
        assert error_with_weights_on_the_host(OPTIMIZERS["sgd"]) > 0


@on_the_null_gpu
@pytest.mark.parametrize(
    "rows, fetches",
    [([8, 8, 9], [1, 0, 0]), ([8, 512, 8], [1, 1, 1]), ([64, 64], [1, 1])],
)
def test_only_steps_of_generation_read_weights_over_the_link(rows, fetches):
    torch.compiler.set_memory_budget(CARD)
    with torch.device("cuda"):
        model, found = layers(), []
    for count in rows:
        before = null_gpu.counts().bytes_to_device
        with torch.no_grad():
            model(torch.zeros(count, WIDTH, device="cuda"))
        found.append(round((null_gpu.counts().bytes_to_device - before) / WEIGHTS))
    assert found == fetches


@pytest.mark.values
def test_generating_and_merging_adapters():
    hf, peft = (pytest.importorskip(name) for name in ("transformers", "peft"))

    def script(budget):
        torch.compiler.set_memory_budget(budget)
        torch.manual_seed(0)
        settings = hf.GPT2Config(vocab_size=512, n_embd=256, n_layer=1, n_head=4)
        adapters = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)
        model = peft.get_peft_model(hf.GPT2LMHeadModel(settings).cuda(), adapters)
        tokens = torch.randint(512, (1, 4), device="cuda")
        written = model.eval().generate(input_ids=tokens, max_new_tokens=3)
        merged = model.merge_and_unload()
        weight = merged.transformer.h[0].attn.c_attn.weight
        assert mapped.is_on_host(weight) == bool(budget)
        return [
            written.float(),
            merged(tokens).logits.detach(),
            weight.detach().clone(),
        ]

    with listening(), config.patch(activation_memory_lazy_outputs=False):
        want, got = script(None), script(4 * MB)
    assert largest_error(got, want) == 0
