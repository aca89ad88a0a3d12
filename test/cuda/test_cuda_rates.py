"""The null GPU's clock, and the rates that a budget takes from a card's properties."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import null_gpu
import torch
import torch.nn.functional as F
from torch._functorch._activation_checkpointing.memory_budget.device import (
    expandable_segments,
    lookup,
)


needs_the_null_gpu = pytest.mark.skipif(not null_gpu.is_active(), reason="its clock")


def added_by(function):
    torch.cuda.synchronize()
    before = null_gpu.counts()
    function()
    torch.cuda.synchronize()
    after = null_gpu.counts()
    return {k: getattr(after, k) - getattr(before, k) for k, _ in after._fields_}


def compare_rates(flops, link):
    """Published: the peak of the tensor cores in float16, and the speed of the link."""
    device = lookup.device_for(torch.device("cuda", 0))
    assert 0.55 * flops < device.flops_per_second(torch.float16) < 0.7 * flops
    assert device.host_bytes_per_second == link
    is_t4 = torch.cuda.get_device_capability() < (8, 0)
    assert device.has_mixed_precision_matmul(torch.bfloat16) != is_t4

    x = torch.empty(8192, 8192, dtype=torch.float16, device="cuda")
    assert added_by(lambda: x @ x)["seconds"] == pytest.approx(2 * 8192**3 / flops)
    heads = x.view(1, 128, 8192, 64)
    attention = added_by(lambda: F.scaled_dot_product_attention(heads, heads, heads))
    assert attention["attention_flops"] == 4 * 8192**3
    assert attention["seconds"] == pytest.approx(4 * 8192**3 / flops, rel=0.01)

    pinned = torch.empty(x.nbytes, dtype=torch.uint8, pin_memory=True)
    storage = torch._C._construct_storage_from_data_pointer(
        pinned.data_ptr(), x.device, x.nbytes
    )
    mapped = x.new_empty(0).set_(storage, 0, x.shape, x.stride())
    once, product = added_by(mapped.neg), added_by(lambda: x @ mapped)
    assert (once["mapped_bytes"], once["mapped_matmuls"]) == (x.nbytes, 0)
    assert once["seconds"] == pytest.approx(x.nbytes / link, rel=0.1)
    assert product["mapped_bytes"] > 10 * x.nbytes and product["mapped_matmuls"] == 1


@needs_the_null_gpu
@pytest.mark.parametrize(
    "card,flops,link",
    [("t4", 65e12, 12e9), ("rtx4090", 165e12, 25e9), ("h100", 989e12, 50e9)],
)
def test_each_card_has_its_published_rates(card, flops, link):
    code = f"import {__name__}; {__name__}.compare_rates({flops}, {link})"
    command = [sys.executable, "-m", "null_gpu", "--card", card, "--count-bytes"]
    command += [sys.executable, "-c", code]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)


@pytest.mark.parametrize("kernel", ["6.8.0-generic", "5.15.1-microsoft-standard-WSL2"])
def test_expandable_segments_are_not_turned_on_under_wsl(kernel):
    torch.empty(1, device="cuda")
    with mock.patch("platform.release", return_value=kernel):
        segments = expandable_segments.ExpandableSegments(torch.device("cuda", 0))
    is_on = segments.is_on
    segments.restore()
    assert is_on == ("WSL" not in kernel)
