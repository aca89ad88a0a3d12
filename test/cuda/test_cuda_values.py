"""What a budget computes on a card is what no budget does, and a fault would show."""

import copy
import dataclasses
import functools
from unittest import mock

import pytest
import triton
import triton.language as tl
from cuda_utils import listening

import null_gpu
import torch
from check_card.values import CASES, check, largest_error, LOWEST, TOLERANCES
from torch import nn
from torch._functorch._activation_checkpointing.memory_budget.offload import (
    host,
    mapped,
)
from torch._functorch._activation_checkpointing.memory_budget.tape import (
    activations,
    recorder,
    values,
)


pytestmark = pytest.mark.values
# On a real card a race shows only now and then.
needs_late_streams = pytest.mark.skipif(not null_gpu.is_active(), reason="races")


@triton.jit
def _double(source, target, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.store(target + places, 2 * tl.load(source + places))


def doubled(x):
    result = torch.empty_like(x)
    _double[(1,)](x, result, x.numel())
    return result


def case_named(name):
    return next(case for case in CASES if case.name == name)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_means_gives_the_values_of_no_budget(case):
    error, fault = check(case)
    assert not fault
    # Only chunks and compiled code may change a rounding, or a real card's atomics.
    if null_gpu.is_active() and not case.compiles and "head" not in case.name:
        assert error == 0


def test_ligers_kernels_under_the_lowest_plan(caplog):
    transformers = pytest.importorskip("transformers")
    liger = pytest.importorskip("liger_kernel.transformers")
    liger.apply_liger_kernel_to_qwen3()
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    settings = transformers.Qwen3Config(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        **sizes,
    )
    with torch.device("cuda"):
        model = transformers.Qwen3ForCausalLM(settings).train()
        tokens = torch.randint(64, (1, 8))
    assert "Liger" in type(model.model.layers[0].mlp).__name__

    def gradients(budget):
        torch.compiler.set_memory_budget(budget)
        loss = model(tokens, labels=tokens).loss
        return [loss, *torch.autograd.grad(loss, [*model.parameters()])]

    with (
        listening(),
        mock.patch.object(
            activations.Activation,
            "drop",
            autospec=True,
            side_effect=activations.Activation.drop,
        ) as drop,
    ):
        want, got = gradients(None), gradients(LOWEST)
    # Liger logs an ImportError, whose traceback holds the model.
    caplog.clear()
    assert drop.called
    assert largest_error(got, want) <= TOLERANCES[torch.float32]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_an_optimizer_with_parameters_on_two_cards():
    def train(budget):
        first, second = (
            copy.deepcopy(layers[0]).cuda(0),
            copy.deepcopy(layers[1]).cuda(1),
        )
        optimizer = torch.optim.SGD(
            [*first.parameters(), *second.parameters()], 0.1, 0.9
        )
        torch.compiler.set_memory_budget(budget)
        for _ in range(2):
            y = first(x.cuda(0)).cuda(1)
            nn.functional.linear(y, second.weight).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        states = [
            optimizer.state[p]["momentum_buffer"] for p in (first.weight, second.weight)
        ]
        return [each.clone().cpu() for each in states], [
            *map(mapped.is_on_host, states)
        ]

    layers, x = [nn.Linear(256, 256) for _ in range(2)], torch.randn(8, 256)
    with listening():
        (want, _), (got, on_host) = train(None), train(LOWEST)
    assert on_host == [True, False]
    assert largest_error(got, want) <= TOLERANCES[torch.float32]


@needs_late_streams
@pytest.mark.parametrize("waits", [True, False])
def test_a_triton_kernel_that_does_not_wait_for_a_copy_reads_poison(waits):
    source, target = torch.ones(64).pin_memory(), torch.empty(64, device="cuda")
    moving = host.CopyStream(target.device).copy([(target, source)])
    if waits:
        moving.finish()
    result = doubled(target)
    assert (result == 2).all() if waits else result.isnan().all()


@needs_late_streams
def test_a_buffer_that_is_freed_before_its_copy_has_ended_gives_wrong_gradients():
    def forget(moving):
        moving._event = moving._tensors = None

    case = dataclasses.replace(case_named("Activations on the host"), steps=1)
    finish = host.Copy.finish

    def finish_only_fetches(moving):
        is_leaving = moving._tensors and moving._tensors[0][0].is_cpu
        (forget if is_leaving else finish)(moving)

    with mock.patch.object(host.Copy, "finish", finish_only_fetches):
        assert check(case)[1] == "WRONG"


@needs_late_streams
@pytest.mark.parametrize("notices_raw_writes", [True, False])
def test_a_replayed_empty_tensor_that_a_kernel_had_filled(notices_raw_writes):
    class Model(nn.Linear):
        def forward(self, x):
            for _ in range(4):
                x = super().forward(x) * doubled(x.detach())
            return x.sum()

    def gradients(budget):
        torch.compiler.set_memory_budget(budget)
        return torch.autograd.grad(model(x), [*model.parameters()])

    model, x = Model(8, 8, device="cuda"), torch.randn(8, 8, device="cuda")
    is_marked = values.is_marked if notices_raw_writes else lambda x: True
    patch = functools.partial(mock.patch.object, attribute="is_marked", new=is_marked)
    with listening(), patch(values), patch(activations), patch(recorder):
        want, got = gradients(None), gradients(LOWEST)
    assert largest_error(got, want) == (0 if notices_raw_writes else torch.inf)


def test_a_frozen_encoder_under_autocast_runs_by_samples():
    def encoded(budget):
        torch.compiler.set_memory_budget(budget)
        with torch.no_grad(), torch.autocast("cuda", torch.float16):
            return encoder(x)

    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1)
    encoder, x = nn.Sequential(*layers).cuda(), torch.randn(6, 3, 64, 64, device="cuda")
    with listening():
        want, got = encoded(None), encoded(LOWEST)
    assert not got.is_computed
    assert largest_error([got.float()], [want.float()]) <= TOLERANCES[torch.float16]
