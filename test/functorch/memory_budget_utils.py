# Owner(s): ["module: functorch"]
"""Compiles one training step and reports how the partitioner split it."""

import itertools
import os
import re
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch.testing._internal import common_utils
from torch.utils import _pytree as pytree, flop_counter


EXACT = "dp_knapsack_sliding_hirschberg"
BACKENDS = ["aot_eager", "inductor"]

os.environ["TORCH_MEMORY_BUDGET_STRICT"] = "1"


def lenient():
    """For the tests of what a user gets when planning fails."""
    return mock.patch.dict(os.environ, TORCH_MEMORY_BUDGET_STRICT="0")


def is_trial_partition():
    """For a spy: whether it was called to check a plan, and not to compile one."""
    return sys._getframe(2).f_globals["__name__"].endswith(".trial")


class BudgetTestCase(common_utils.TestCase):
    if hasattr(common_utils, "HardwareClassification"):
        hw_classification = common_utils.HardwareClassification.GENERIC


def slow(value):
    """A parameter whose test runs only with PYTORCH_TEST_WITH_SLOW=1."""
    return common_utils.subtest(value, decorators=[common_utils.slowTest])


def mlp(x, weights):
    for weight in weights:
        x = torch.tanh(x @ weight)
    return x.sum()


def mlp_args(widths=(16, 32, 32, 32, 32), rows=128):
    generator = torch.Generator().manual_seed(0)
    weights = [
        (torch.randn(a, b, generator=generator) / a**0.5).requires_grad_()
        for a, b in itertools.pairwise(widths)
    ]
    return torch.randn(rows, widths[0], generator=generator), weights


def train_step(
    fn,
    args,
    budget=1.0,
    solver="dp",
    backend="aot_eager",
    dynamic=False,
    between=None,
    **settings,
):
    """Run fn, which returns a loss, on copies of args. backend=None runs it eagerly.

    between is called between the passes. size is what is saved beyond the inputs,
    in the partitioner's measure.
    """
    step = SimpleNamespace(backward_ops=[], saved=[], size=0, held=0, graphs=0)
    choose, seen = partitioners.choose_saved_values_set, []
    extract = partitioners._extract_fwd_bwd_modules
    reorder = partitioners.reordering_to_mimic_autograd_engine

    def spy_choose(graph, node_info, *args, **kwargs):
        if graph not in seen:
            seen.append(graph)
            step.size -= sum(map(partitioners._size_of, node_info.inputs))
        return choose(graph, node_info, *args, **kwargs)

    def spy_extract(joint, saved, *args, **kwargs):
        modules = extract(joint, saved, *args, **kwargs)
        if is_trial_partition():
            return modules
        step.graphs += 1
        step.saved += [node.name for node in saved]
        step.size += sum(map(partitioners._size_of, saved))
        return modules

    def spy_reorder(module):
        module = reorder(module)
        if is_trial_partition():
            return module
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        step.backward_ops += [str(node.target) for node in calls]
        return module

    @torch.compiler.disable
    def pack(tensor):
        if tensor.untyped_storage().data_ptr() not in input_memory:
            step.held += tensor.nbytes
        return tensor

    def copy(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    step.args = pytree.tree_map_only(torch.Tensor, copy, args)
    tensors = [t for t in pytree.tree_leaves(step.args) if isinstance(t, torch.Tensor)]
    input_memory = {t.untyped_storage().data_ptr() for t in tensors}
    settings = {
        "activation_memory_budget": budget,
        "activation_memory_budget_solver": solver,
        "enable_autograd_cache": False,
        **settings,
    }
    # Its ops would hide in loops. The tests of splitting ask for it.
    if hasattr(config, "activation_peak_memory_split_rows"):
        settings.setdefault("activation_peak_memory_split_rows", False)
    torch._dynamo.reset()
    if backend is not None:
        fn = torch.compile(fn, backend=backend, dynamic=dynamic)
    with (
        config.patch(settings),
        mock.patch.multiple(
            partitioners,
            choose_saved_values_set=spy_choose,
            _extract_fwd_bwd_modules=spy_extract,
            reordering_to_mimic_autograd_engine=spy_reorder,
        ),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            step.loss = fn(*step.args)
        if between:
            between()
        step.loss.backward()

    def rerun():
        for tensor in tensors:
            tensor.grad = None
        fn(*step.args).backward()

    step.rerun = rerun
    step.next_draw = torch.rand(())
    step.grads = [t.grad for t in tensors if t.requires_grad]
    step.warnings = our_warnings(caught)
    return step


def our_warnings(caught):
    return [
        str(w.message) for w in caught if re.search("budget|memory", str(w.message))
    ]


def failing_flop_formula(op):
    return mock.patch.dict(flop_counter.flop_registry, {op: lambda *_, **__: 1 / 0})


def count(step, name):
    return sum(name in op for op in step.backward_ops)
