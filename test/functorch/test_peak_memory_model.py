# Owner(s): ["module: functorch"]
import contextlib
from unittest import mock

from peak_memory_utils import Blocks, peak_of, PeakTestCase

import torch
from torch._functorch import partitioners
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.backends.eager import (
        EagerBackend,
    )
    from torch._functorch._activation_checkpointing.memory_budget.costs.workspace import (
        WorkspaceEstimator,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.joint import (
        OutputUse,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.module_paths import (
        ModulePaths,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.shapes import (
        find_shapes,
    )
    from torch._functorch._activation_checkpointing.memory_budget.graph.sizes import (
        Sizes,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan.model import (
        GraphModel,
        peak_of_forward,
    )
    from torch._functorch._activation_checkpointing.memory_budget.plan.search import (
        find_frontier,
    )


def with_rules(examine, dynamic=False):
    """Call examine with the rules of a graph and a backend, during its partition."""
    stock = partitioners.choose_saved_values_set

    def choose(graph, node_info, memory_budget):
        rules = partitioners._recompute_rules(graph, node_info)
        rules.joint.default_plan = stock(graph, node_info, 1)
        sizes = find_shapes(graph).sizes
        examine(rules, EagerBackend(sizes, WorkspaceEstimator(True), 1, True))
        return rules.joint.default_plan

    torch._dynamo.reset()
    forward = torch.compile(Blocks(4), backend="aot_eager", dynamic=dynamic)
    with mock.patch.object(
        partitioners, "choose_saved_values_set", side_effect=choose
    ) as spy:
        forward(torch.randn(512, 32))
    spy.assert_called_once()


class TestGraphModel(PeakTestCase):
    def test_the_formula_of_a_peak_holds_at_other_sizes(self):
        def examine(rules, backend):
            model, use = GraphModel(rules, backend, None), OutputUse()
            for candidate in find_frontier(model.simulation, [])[::40]:
                formulas = model.symbolic.formulas(candidate.saved, use)
                for rows in (64, 512, 4096):
                    values = {s: n * rows // 512 for s, n in model.sizes.values.items()}
                    result = model.symbolic.at(Sizes(values), use).run(candidate.saved)
                    peak = formulas.cost(Sizes(values)).peak
                    self.assertEqual(peak, result.candidate.peak, atol=1, rtol=0)

        with_rules(examine, dynamic=True)

    def test_the_inside_of_a_branch_counts(self):
        def wide(x):
            return x.repeat(16, 1).sum(0)

        def branch(x):
            return torch.cond(x[0, 0] > 0, lambda x: x.sum(0), wide, (x,))

        x = torch.randn(64, 64)
        graph = make_fx(branch, tracing_mode="fake")(x).graph
        backend = EagerBackend(Sizes(), WorkspaceEstimator(True), 1, True)
        # The condition takes one byte.
        self.assertEqual(peak_of_forward(graph, backend), peak_of(lambda: wide(x)) + 1)

    def test_module_paths(self):
        for paths, expected in [
            (["L['self'].__dict__['_modules']['base']._modules['0'].q"], ["base.0.q"]),
            (
                ["getattr(L['net'].layers, '2')", "L['net']"],
                ["layers.2", "(the model)"],
            ),
            (["L['self'].h[3]", "G['critic'].head"], ["h.3", "critic.head"]),
        ]:
            graph = torch.fx.Graph()
            for path in paths:
                graph.placeholder("x").meta["nn_module_stack"] = {"": (path, None)}
            self.assertEqual([*map(ModulePaths(graph).of, graph.nodes)], expected)

    def test_a_librarys_own_module_counts_as_its_caller(self):
        graph = torch.fx.Graph()
        paths = "L['net'].attention", "G['__import_library_dot_llama'].rotate"
        node = graph.placeholder("x")
        node.meta["nn_module_stack"] = {path: (path, None) for path in paths}
        self.assertEqual(ModulePaths(graph).of(node), "attention")


if __name__ == "__main__":
    run_tests()
