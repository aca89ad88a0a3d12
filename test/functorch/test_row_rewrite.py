# Owner(s): ["module: functorch"]
import contextlib
from unittest import mock

from memory_budget_utils import BudgetTestCase
from row_programs import HEAD, MLP, plainest, Program, TRAPS

import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config, partitioners
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.chunking.regions import (
        is_widening,
    )
    from torch._functorch._activation_checkpointing.memory_budget.chunking.rewrite import (
        ChunkedGraph,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.joint import (
        JointGraph,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import (
        Sizes,
    )
    from torch._functorch._activation_checkpointing.memory_budget.rules.recompute import (
        RecomputeRules,
    )


# The second has Inductor's decompositions, but compiles no kernel.
BACKENDS = ["aot_eager", "aot_eager_decomp_partition"]
HEADS = [
    {name: value}
    for name, values in HEAD.items()
    for value in dict.fromkeys(values)
    if name != "trap" and value not in (values[0], "used")
] + [{}]
MLPS = [
    {"gate": "apart", "norm": "rms"},
    {"gate": "fused", "bias": True},
    {"lora": True, "norm": "layer"},
]


class ParallelBlock(nn.Module):
    """One layer projects the results of attention and the MLP, as in Flux."""

    def __init__(self, width):
        super().__init__()
        self.up, self.out = nn.Linear(width, 4 * width), nn.Linear(5 * width, width)

    def forward(self, x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return x + self.out(torch.cat([mixed.flatten(2), F.gelu(self.up(x))], -1))


def name_of(changes):
    return (
        "_".join(f"{name}_{value}" for name, value in changes.items()).replace(".", "")
        or "plain"
    )


@instantiate_parametrized_tests
class TestRowRewrite(BudgetTestCase):
    def loops_of(self, program, backend):
        """Split every region, and compare the results of both passes with the original's."""
        found, choose = [], partitioners.choose_saved_values_set

        def spy(graph, node_info, memory_budget):
            joint = JointGraph(graph, node_info, partitioners._size_of)
            joint.default_plan = choose(graph, node_info, memory_budget)
            rules = RecomputeRules(joint, False)
            whole, split = (
                ChunkedGraph(rules, 1 + bool(program.head["returns"])) for _ in "ab"
            )
            for seed in filter(is_widening, node_info.required_fw_nodes):
                if split.copy_of(seed).users:
                    if (region := split.region(seed)).is_worth_chunking():
                        split.chunk(region, Sizes(), 16)
            found.extend([whole, split])
            return joint.default_plan

        torch._dynamo.reset()
        with (
            mock.patch.object(partitioners, "choose_saved_values_set", spy),
            config.patch(enable_autograd_cache=False),
        ):
            torch.compile(program.double(), backend=backend, fullgraph=True)(
                *program.arguments(3, 37)
            )
        whole, split = found
        values = [n.meta["val"] for n in whole.graph.find_nodes(op="placeholder")]
        inputs = [
            torch.rand(x.shape, dtype=x.dtype)
            if x.is_floating_point()
            else torch.randint(96, x.shape)
            for x in values
        ]
        results = []
        for rewrite in found:
            rewrite.module.recompile()
            torch.manual_seed(0)
            results.append(rewrite.module(*inputs))
        self.assertEqual(*results, atol=1e-9, rtol=1e-9)
        return split.loops

    @parametrize("backend", BACKENDS)
    @parametrize("changes", HEADS, name_fn=name_of)
    def test_a_head(self, changes, backend):
        loops = self.loops_of(Program(plainest(HEAD, **changes)), backend)
        # Gradients come with the loss, unless the logits may have one of their own.
        self.assertEqual(len(loops), 2 if changes.get("returns") else 1)

    @parametrize("backend", BACKENDS)
    @parametrize("changes", MLPS, name_fn=name_of)
    def test_an_mlp_has_a_loop_in_each_pass(self, changes, backend):
        program = Program(plainest(HEAD), [plainest(MLP, **changes)])
        self.assertEqual(len(self.loops_of(program, backend)), 1 + 2)

    @parametrize("backend", BACKENDS)
    def test_an_mlp_whose_activations_are_joined_to_attention(self, backend):
        program = Program(plainest(HEAD))
        program.mlps.append(ParallelBlock(8))
        self.assertEqual(len(self.loops_of(program, backend)), 1 + 2)

    def test_an_eager_batch_norm_spoils_only_its_own_region(self):
        head = Program.generate(236)[0].head
        self.assertEqual(head["trap"], "batch norm")
        program = Program(head, [plainest(MLP)])
        self.assertEqual(len(self.loops_of(program, "aot_eager")), 2)

    @parametrize("trap", TRAPS, name_fn=lambda trap: trap.replace(" ", "_"))
    def test_a_trap(self, trap):
        loops = self.loops_of(Program(plainest(HEAD, trap=trap)), BACKENDS[1])
        # A sum over all rows ends a loop, and a gradient that is clipped must wait.
        expected = {"centre": 4, "clip": 2, "dropout": 1}
        self.assertEqual(len(loops), expected.get(trap, 0))


if __name__ == "__main__":
    run_tests()
