# Owner(s): ["module: functorch"]
import contextlib
import warnings
from unittest import mock

from peak_memory_utils import Blocks, PeakTestCase

import torch
from torch._functorch import partitioners
from torch.testing._internal.common_utils import run_tests


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.backends.eager import (
        Check,
        Eager,
    )
    from torch._functorch._activation_checkpointing.memory_budget.costs.scratch import (
        Scratch,
    )
    from torch._functorch._activation_checkpointing.memory_budget.options import (
        Options,
        Partitioner,
    )
    from torch._functorch._activation_checkpointing.memory_budget.peak.frontier import (
        Limits,
    )
    from torch._functorch._activation_checkpointing.memory_budget.peak.model import (
        GraphModel,
    )
    from torch._functorch._activation_checkpointing.memory_budget.peak.planner import (
        Planner,
    )
    from torch._functorch._activation_checkpointing.memory_budget.peak.splitting import (
        Splitter,
    )
    from torch._functorch._activation_checkpointing.memory_budget.report.modules import (
        ModulePaths,
    )
    from torch._functorch._activation_checkpointing.memory_budget.shapes.bounds import (
        find_shapes,
    )


TOOLS = (
    *(partitioners.estimate_runtime, partitioners.choose_saved_values_set),
    *(partitioners.solve_min_cut, partitioners.MinCutOptions),
    *(partitioners._extract_fwd_bwd_modules, partitioners.has_recomputable_rng_ops),
    *(
        partitioners.functionalize_rng_ops,
        partitioners.reordering_to_mimic_autograd_engine,
    ),
    partitioners.raise_getitems,
)


def with_planner(examine, dynamic=False):
    """Call examine with a planner for a graph, while that is being partitioned."""

    def choose(graph, node_info, memory_budget):
        tools, shapes = Partitioner(*TOOLS), find_shapes(graph)
        stock = tools.choose(graph, node_info, 1)
        rules = partitioners._recompute_rules(graph, node_info)
        rules.joint.default_plan = stock
        model = GraphModel(rules, Eager(shapes.sizes, Scratch(True), 1, True), None)
        options = Options(None, 1, "flops", True, True, ())
        examine(Planner(model, Splitter(rules, 1, 1, tools), stock, options, tools))
        return stock

    torch._dynamo.reset()
    with mock.patch.object(
        partitioners, "choose_saved_values_set", side_effect=choose
    ) as spy:
        torch.compile(Blocks(4), backend="aot_eager", dynamic=dynamic)(
            torch.randn(512, 32)
        )
    spy.assert_called_once()


class TestPlanner(PeakTestCase):
    def test_decides_without_a_word_or_a_change(self):
        def examine(planner):
            before = str(planner.model.joint.graph)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                lowest = planner.decide(Limits(0))
            self.assertFalse(lowest.fits)
            self.assertTrue(planner.decide(Limits(lowest.verdict.peak)).fits)
            self.assertLess(lowest.verdict.peak, planner.default.peak / 2)
            self.assertEqual(str(planner.model.joint.graph), before)

        with_planner(examine)

    def test_the_backend_has_the_last_word(self):
        def examine(planner):
            def check(split, is_binding, enough):
                saved = split()[0].graph.output_node().args[0]
                nodes = {n.name: n for n in planner.model.joint.graph.nodes}
                plan = planner.model.plan_of(nodes[n.name] for n in saved[1:])
                return Check([plan.peak + 300_000], None)

            planner.model.backend.check = check
            limit = planner.default.plan.peak
            decision = planner.decide(Limits(limit))
            self.assertTrue(decision.fits)
            self.assertLessEqual(decision.verdict.plan.peak, limit - 300_000)

        with_planner(examine)

    def test_the_formula_of_a_peak_holds_at_other_sizes(self):
        def examine(planner):
            model = planner.model
            for plan in planner.frontier[::40]:
                for sizes in map(model.sizes.scaled, (1 / 8, 1, 8)):
                    self.assertEqual(
                        max(map(sizes.value, model.moments(plan))),
                        model.resized(sizes).run(plan.saved).plan.peak,
                        atol=1,
                        rtol=0,
                    )

        with_planner(examine, dynamic=True)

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


if __name__ == "__main__":
    run_tests()
