"""What a run does when an op cannot allocate, on a card of the budget's size."""

import re

import pytest
import torchvision
from cuda_utils import blocks, limit_card, MB, Training

import torch
from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import (
    format_bytes,
)
from torch._functorch._activation_checkpointing.memory_budget.offload import (
    fetching,
    host,
    mapped,
)


class Segmenter(torch.nn.Module):
    """Its stretches differ much in size, and their inputs are wide."""

    def __init__(self):
        super().__init__()
        models = torchvision.models.segmentation
        self.net = models.deeplabv3_resnet50(weights_backbone=None)

    def forward(self, x):
        return self.net(x)["out"]


def segment(budget):
    torch.compiler.set_memory_budget(budget)
    with torch.device("cuda"):
        model, x = Segmenter().bfloat16(), torch.randn(16, 3, 520, 520).bfloat16()
    return Training(model, x, budget).steps(8).warnings


def leave_free(card, size):
    """Return a tensor that takes all of the card but about size bytes."""
    torch.cuda.empty_cache()
    size = card - torch.cuda.memory_reserved() - size
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_the_budget_that_a_warning_names_works_on_a_card_of_that_size():
    (warning,) = segment(500 * MB)
    lowest = int(re.search(r"\((\d+) bytes\)", warning)[1])
    torch.compiler.set_memory_budget(None)
    torch.cuda.empty_cache()
    limit_card(lowest)
    assert segment(lowest) == []


def test_each_node_of_a_backward_pass_may_have_what_was_fetched_ahead():
    def fill_the_card(module, gradients):
        ballast = leave_free(4000 * MB, 21 * MB)
        torch.empty(100 * MB, dtype=torch.uint8, device="cuda")
        filled.append(ballast.nbytes)

    limit_card(4000 * MB)
    (model, x), filled = blocks(16), []
    run = Training(model, x.repeat(8, 1, 1), 4000 * MB).steps()
    assert torch.compiler.memory_report().host_bytes > 0
    for k in (5, 3):
        run.model[k].register_full_backward_pre_hook(fill_the_card)
    errors = torch.cuda.memory_stats()["num_ooms"]
    run.steps(1)
    assert len(filled) == 2 and torch.cuda.memory_stats()["num_ooms"] >= errors + 2


def test_to_drop_the_copy_that_an_op_needs_makes_no_room():
    where = torch.device("cuda", 0)
    weight, fetcher = torch.zeros(MB, device=where), fetching.Fetcher(where)
    assert mapped.move(weight, host.Host(where, lambda _: 100 * MB))
    fetcher.limit, answers = 100 * MB, []
    for _ in range(8):
        fetcher.operands(torch.ops.aten.sin.default, [weight])
        answers.append(fetcher.shrink())
    assert answers == [True] * 4 + [False] * 4


def test_the_error_says_what_the_op_needs():
    class Greedy(torch.nn.Linear):
        def forward(self, x):
            in_use.append(torch.cuda.memory_allocated())
            return x.new_empty(2**30, dtype=torch.uint8)

    limit_card(500 * MB)
    model, x, in_use = Greedy(8, 8).cuda(), torch.ones(8, device="cuda"), []
    with pytest.raises(torch.OutOfMemoryError) as caught:
        Training(model, x, 500 * MB).steps()
    assert f"needs {format_bytes(in_use[0] + 2**30)}" in caught.value.__notes__[0]
