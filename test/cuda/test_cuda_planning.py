"""The branches of planning one graph that only an accelerator takes."""

import contextlib
from unittest import mock

import pytest
import triton
import triton.language as tl
from cuda_utils import (
    blocks,
    language_model,
    limit_card,
    listening,
    MB,
)

import null_gpu
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch import config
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
from torch._functorch._activation_checkpointing.memory_budget.costs import (
    kernels,
    op_costs,
)
from torch._functorch._activation_checkpointing.memory_budget.costs.workspace import (
    WorkspaceEstimator,
)
from torch._functorch._activation_checkpointing.memory_budget.graph.op_call import (
    OpCall,
)
from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import Sizes
from torch._functorch._activation_checkpointing.memory_budget.plan import model
from torch._inductor.utils import fresh_cache
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint


aten = torch.ops.aten


def step(net, x, budget, backend="inductor", forward=None, **settings):
    """Return the gradients, the generator's offset and the peak of a second step."""
    torch._dynamo.reset()
    forward = torch.compile(forward or net, backend=backend)
    settings |= {
        "activation_peak_memory_budget": budget,
        "enable_autograd_cache": False,
    }
    with config.patch(settings), listening() as said:
        for _ in range(2):
            net.zero_grad()
            torch.manual_seed(1)
            torch.cuda.reset_peak_memory_stats(x.device)
            start = torch.cuda.memory_allocated(x.device)
            forward(x).sum().backward()
    peak = torch.cuda.max_memory_allocated(x.device) - start
    assert said == []
    gradients = torch.cat([p.grad.flatten().float() for p in net.parameters()])
    return gradients, torch.cuda.default_generators[x.device.index].get_offset(), peak


@contextlib.contextmanager
def spying_on_costs():
    found = {}

    def spy(*args):
        result = op_costs.op_costs(*args)
        found.update({str(node.target): cost for node, cost in result.items()})
        return result

    with mock.patch.object(model, "op_costs", spy):
        yield found


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_dropout_draws_as_with_no_budget(dtype, backend):
    net, x = blocks(2, 0.1, dtype)
    _, want, free = step(net, x, None, backend)
    _, got, peak = step(net, x, int(0.65 * free), backend)
    assert got == want > 0
    assert peak <= 0.65 * free


def test_the_scripts_own_checkpoints_with_dropout():
    net, x = blocks(2, 0.1)

    def forward(x):
        for block in net:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    assert step(net, x, 500 * MB, forward=forward)[2] <= 500 * MB


@torch.library.custom_op("test_cuda_planning::attention", mutates_args=())
def untagged(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """As flash-attn does, it draws with no tag, and returns what its backward needs."""
    out, sums, *_, seed, offset, _ = aten._scaled_dot_product_flash_attention(
        q, k, v, 0.1
    )
    return [out.contiguous(), sums, seed.long(), offset.long()]


@untagged.register_fake
def _(q, k, v):
    sums = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return [
        q.new_empty(q.shape),
        sums,
        *(q.new_empty(s, dtype=torch.int64) for s in (2, ())),
    ]


def untagged_backward(ctx, gradients):
    q, k, v, out, sums, seed, _ = ctx.saved_tensors
    common = gradients[0] * out * (sums[..., None] + seed[0]).to(out.dtype)
    return common * q, common * k, common * v


untagged.register_autograd(
    untagged_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)


@pytest.mark.parametrize("device", range(min(torch.cuda.device_count(), 2)))
def test_an_untagged_attention_reaches_the_memory_of_checkpoints(device):
    net, x = blocks(4, device=f"cuda:{device}")
    for block in net:
        block.attend = lambda *qkv: untagged(*qkv)[0]

    def checkpointed(x):
        for block in net:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    _, _, by_hand = step(net, x, None, "eager", checkpointed)
    _, want, _ = step(net, x, None, "eager")
    _, got, peak = step(net, x, by_hand, activation_peak_memory_split_rows=False)
    assert got == want > 0
    assert peak <= by_hand


def test_the_profile_estimator_times_kernels_on_the_card():
    timer = mock.Mock(wraps=kernels.measure_seconds)
    with mock.patch.object(kernels, "measure_seconds", timer):
        estimator = {"activation_memory_budget_runtime_estimator": "profile"}
        assert step(*blocks(2), 500 * MB, "aot_eager", **estimator)[2] <= 500 * MB
    (matmul, *_) = [
        c.args[0] for c in timer.call_args_list if c.args[0].packet is aten.addmm
    ]
    assert kernels.measure_seconds(matmul) > 0


def test_a_loop_makes_no_temporary_of_the_weights_size():
    x = torch.randn(256, 4096, device="cuda", dtype=torch.bfloat16)
    steps = [("aten.t.default", [Value(0)], [])]
    total = Output([Value(1), Value(0)], [4096, 4096], torch.float32)
    text = LoopBody(
        [Input([ROWS, 4096], x.dtype, [0, 0])], 0, steps, [total], None, False
    )
    want = x.T.float() @ x.float()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    (got,) = by_rows([x], [], text.text(), 64)
    assert torch.cuda.max_memory_allocated() - start < 1.2 * got.nbytes
    if not null_gpu.is_active():
        torch.testing.assert_close(got, want, atol=1e-2, rtol=1e-3)


def test_flex_attention_costs_what_attention_does():
    net, x = blocks(1)
    net[0].attend = lambda *qkv: flex_attention(*qkv, lambda score, *_: 2 * score)
    with spying_on_costs() as found:
        assert step(net, x, 280 * MB)[2] <= 280 * MB
    assert found["flex_attention"].flops == 4 * 64 * 4 * 512 * 512 * 64


@triton.jit
def double(x, out, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, 2 * tl.load(x + places))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        double[(x.numel() // 1024,)](x, out, BLOCK=1024)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_a_users_triton_kernel_has_a_cost():
    net, x = blocks(1)
    with spying_on_costs() as found:
        peak = step(net, x, 280 * MB, forward=lambda x: net(Double.apply(x)))[2]
    assert peak <= 280 * MB
    cost = found["triton_kernel_wrapper_functional"]
    assert not cost.is_cheap
    assert cost.seconds > 2 * x.nbytes / 1.5e12


def attention_backward():
    q = torch.randn(4, 8, 1024, 64, device="cuda", dtype=torch.bfloat16)
    k = q[:, :2].contiguous()
    out, sums, _, _, *lengths, seed, offset, _ = (
        aten._scaled_dot_product_flash_attention(q, k, k, 0.1)
    )
    args = q, q, k, k, out, sums, None, None, *lengths, 0.1, False, seed, offset
    return aten._scaled_dot_product_flash_attention_backward.default, args


def strided_matmul():
    x = torch.randn(1024, 2048, device="cuda")[:, ::2]
    return aten.mm.default, (x, x.contiguous())


@pytest.mark.parametrize("may_measure", [True, False])
@pytest.mark.parametrize("make", [attention_backward, strided_matmul])
def test_workspace_is_what_the_kernel_takes(make, may_measure):
    op, args = make()
    call = OpCall.of(op, args, {}, op(*args), Sizes())
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    op(*args)
    want = torch.cuda.max_memory_allocated() - start
    results = sum(x.nbytes for x in call.results)
    got = (
        results + WorkspaceEstimator(may_measure).beyond_results(call, results).highest
    )
    assert got == pytest.approx(want, rel=0.2 if not may_measure else 0.01)


def test_no_kernel_is_measured_without_room():
    x = torch.empty(64 * MB, device="cuda")
    call = OpCall.of(aten.sort.default, (x,), {}, (x, x), Sizes())
    limit_card(600 * MB)
    failures = torch.cuda.memory_stats()["num_ooms"]
    assert kernels.measure_memory(call, 1e12) is None
    assert torch.cuda.memory_stats()["num_ooms"] == failures


@pytest.mark.parametrize("budget,is_timed", [(700 * MB, False), (20_000 * MB, True)])
def test_padding_is_timed_only_where_it_fits(budget, is_timed):
    net, x = language_model(50257)
    counters.clear()
    with fresh_cache(), config.patch(activation_peak_memory_budget=budget):
        torch.compile(net)(x)
    assert bool(counters["inductor"]["pad_mm_bench"]) == is_timed


@pytest.mark.parametrize("budget,is_timed", [(1000 * MB, False), (4000 * MB, True)])
def test_matmul_kernels_are_timed_only_where_they_fit(budget, is_timed):
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    x = torch.randn(1 << 14, 64, device="cuda", requires_grad=True)
    weight = torch.randn(8192, 64, device="cuda")
    torch.compiler.set_memory_budget(budget)
    compiled = torch.compile(F.linear, options={"max_autotune_gemm": True})
    with (
        fresh_cache(),
        mock.patch.object(
            AlgorithmSelectorCache, "make_precompile_fn", side_effect=KeyError
        ),
        pytest.raises(Exception, match="KeyError")
        if is_timed
        else contextlib.nullcontext(),
    ):
        compiled(x, weight)
    assert torch.cuda.max_memory_reserved() <= budget


@pytest.mark.parametrize("spare,is_timed", [(60 * MB, False), (200 * MB, True)])
def test_a_triton_kernel_is_tuned_within_the_budget(spare, is_timed):
    """The kernel overwrites its operand, which the tuner would clone."""
    layer = torch.nn.Linear(64, 4096, bias=False, device="cuda")
    x = torch.randn(1 << 15, 64, device="cuda")
    layer(x[:8])
    budget = torch.cuda.memory_reserved() + (1 << 29) + spare
    limit_card(budget)
    torch.compiler.set_memory_budget(budget)
    counters.clear()
    with fresh_cache():
        torch.compile(lambda x: layer(x).relu())(x)
    assert any("benchmark_gpu" in name for name in counters["inductor"]) == is_timed
