# Owner(s): ["module: functorch"]
import contextlib
import functools

from memory_budget_utils import BudgetTestCase
from peak_memory_utils import Block

import torch
from torch import nn
from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.blocks import (
        checkpoints,
        discovery,
    )


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


def stage(*widths):
    return Holder(blocks=nn.ModuleList(map(Block, widths)))


class TestDiscovery(BudgetTestCase):
    def test_finds_the_blocks_and_the_head(self):
        model = Holder(trunk=stage(8, 8), head=nn.Linear(8, 64), pool=nn.Linear(8, 8))
        blocks, heads = discovery.parts_of(model)
        self.assertEqual([*blocks], ["trunk.blocks.0", "trunk.blocks.1"])
        self.assertEqual([*heads], ["head"])

    def test_equal_blocks_win_over_the_experts_inside_them(self):
        model = nn.Sequential(stage(8, 8), stage(8, 8))
        self.assertEqual([*discovery.parts_of(model).blocks], ["0", "1"])

    def test_stages_that_differ_give_way_to_their_blocks(self):
        model = nn.Sequential(stage(8), stage(16, 32))
        self.assertEqual(
            [*discovery.parts_of(model).blocks],
            ["0.blocks.0", "1.blocks.0", "1.blocks.1"],
        )

    def test_plain_layers_and_lists_are_no_blocks(self):
        lists = [nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]) for _ in range(2)]
        self.assertEqual(discovery.parts_of(nn.ModuleList(lists)).blocks, {})

    def test_sees_what_a_checkpoint_will_call(self):
        blocks = nn.Sequential(Block(), Block())
        first = blocks[0]
        for function, modules, is_method in (
            (first, [first], False),
            (functools.partial(first.__call__, mask=None), [first], False),
            (first.forward, [first], True),
            (functools.partial(Block.forward, first), [first], True),
            (lambda x: blocks(x), [*blocks], False),
            (torch.sin, [], False),
        ):
            found = checkpoints.inspect(function, lambda m: isinstance(m, Block))
            self.assertTrue(found[:2] == (modules, is_method), function)


if __name__ == "__main__":
    run_tests()
