"""Makes a copy of a joint graph in which loops take the place of some regions."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ...._aot_autograd import descriptors
from ..costs.op_costs import DECLARED_COST
from ..graph.joint import base_of, descendants, outputs_of, tangents_of, viewed_node
from ..graph.sizes import tensors_in
from ..rules.editable import EditableTensors
from ..rules.known_ops import may_draw
from .axes import shape_of
from .hoisting import hoist
from .inlining import ORIGIN
from .loop import by_rows
from .loop_costs import cost_of_ops, Loop
from .optional_gradients import OptionalGradients
from .regions import Region
from .scaling import scaled
from .simplify import simplify, size_node
from .stages import CannotChunk, is_contiguous, stages_of


if TYPE_CHECKING:
    from collections.abc import Iterable

    from ....partitioners import NodeInfo
    from ..graph.sizes import Sizes
    from ..rules.recompute import RecomputeRules
    from .scaling import GradientScale
    from .stages import Stage


aten = torch.ops.aten


class ChunkedGraph:
    """A copy of a joint graph in which regions can be replaced by loops.

    rules are those of the original. simplified is another copy, in which nothing is
    chunked yet, and saves simplifying this one.
    """

    def __init__(
        self,
        rules: RecomputeRules,
        num_fwd_outputs: int,
        simplified: ChunkedGraph | None = None,
    ) -> None:
        self._original = joint = rules.joint
        self._num_outputs = num_fwd_outputs
        self._overwritten = {node.name for node in rules.overwritten}
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in (simplified or joint).graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if simplified is not None:
            copies = {n: copies[c] for n, c in simplified._copy.items() if c in copies}
        self._copy: dict[fx.Node, fx.Node] = copies
        owner: Any = joint.graph.owning_module
        self.module = fx.GraphModule(owner, graph)
        self.module.meta.update(owner.meta)
        self.graph: fx.Graph = graph
        self.loops: list[Loop] = []
        self._hoisted_totals = OrderedSet[fx.Node]()
        # The cost of what the loops compute more than once.
        self.repeated_seconds = 0.0
        self.optional_gradients: OptionalGradients | None = None
        if simplified is None:
            simplify(graph)

    def copy_of(self, node: fx.Node) -> fx.Node:
        return self._copy[node]

    def region(self, seed: fx.Node) -> Region:
        """Return the region that grows from seed, a matmul of the original graph."""
        return Region(self._copy[seed])

    def chunk(self, region: Region, sizes: Sizes, rows: int) -> None:
        """Replace region by loops. After CannotChunk, this copy is of no use."""
        factors, replaced = hoist(region), dict[fx.Node, fx.Node]()
        stages = stages_of(
            region, self._original.analysis(EditableTensors).outputs(self.graph)
        )
        optional = self._optional_gradients(stages)
        is_compiled = self._original.backend == "inductor"
        bodies = [stage.body(is_compiled, optional).text() for stage in stages]
        costs = [cost_of_ops(stage.ops, sizes, is_compiled) for stage in stages]
        self.repeated_seconds += sum(cost.seconds for cost in costs)
        self.repeated_seconds -= cost_of_ops(region.ops, sizes, is_compiled).seconds
        for stage, body, cost in zip(stages, bodies, costs):
            inputs = [replaced.get(node, node) for node, _ in stage.inputs]
            scalars: list[Any] = list(stage.scalars)
            if region.cut:
                with self.graph.inserting_before(stage.sinks[0]):
                    scalars.insert(0, size_node(self.graph, region.cut.length))
            self._bring_forward([*inputs, *scalars], stage)
            with self.graph.inserting_before(stage.sinks[0]):
                inputs = [
                    self._flattenable(node) if held and len(held.axes) > 1 else node
                    for node, (_, held) in zip(inputs, stage.inputs)
                ]
                loop = self._call(region.seed, by_rows, inputs, scalars, body, rows)
                parts = [
                    self._call(sink, operator.getitem, loop, k)
                    for k, sink in enumerate(stage.sinks)
                ]
            loop.meta[DECLARED_COST] = cost
            self.loops.append(Loop(loop, region))
            for sink, part in zip(stage.sinks, parts):
                with self.graph.inserting_before(sink):
                    result = replaced[sink] = self._like(sink, part, None)
                    if sink in factors:
                        result = self._like(sink, part, factors[sink])
                sink.replace_all_uses_with(result)
        self.graph.eliminate_dead_code()
        for tangent in optional:
            if any(user.target is not by_rows for user in tangent.users):
                raise CannotChunk(f"{tangent} is needed whole")
            with tangent.meta["val"].fake_mode:
                tangent.meta["val"] = tangent.meta["val"].new_zeros(())
            tangent.meta.pop("tensor_meta", None)

    def node_info(self) -> NodeInfo:
        """Sort the nodes into passes, as the partitioner did the original's."""
        old, nodes = self._original.node_info, OrderedSet(self.graph.nodes)

        def copies(of: Iterable[fx.Node]) -> OrderedSet[fx.Node]:
            return OrderedSet(self._copy[n] for n in of if self._copy.get(n) in nodes)

        outputs = outputs_of(self.graph)
        effects = copies(n for n in old.required_fw_nodes if n.is_impure())
        forward = effects | OrderedSet(nodes & OrderedSet(outputs[: self._num_outputs]))
        forward |= nodes & self._hoisted_totals
        for node in reversed(self.graph.nodes):
            if node in forward:
                forward.update(node.all_input_nodes)
        late = copies(n for n in old.required_bw_nodes if n.is_impure())
        closure = descendants(late)
        backward = closure | (nodes & OrderedSet(outputs[self._num_outputs :]))
        in_order = [node for node in nodes if node in forward]
        for node in reversed(self.graph.nodes):
            steps = [
                user.dist_from_bw + 1 for user in node.users if user.op != "output"
            ]
            is_far = node in forward or node.op == "output"
            node.dist_from_bw = min(steps, default=10**9) if is_far else 0
        fields: dict[str, Any] = {
            "inputs": [*copies(old.inputs)],
            "_required_fw_nodes": OrderedSet(in_order),
            "required_bw_nodes": backward,
            "tangents_closure": closure,
            "unclaimed_nodes": nodes - forward - backward,
            "fw_order": {node: k for k, node in enumerate(in_order)},
            "static_lifetime_input_nodes": copies(old.static_lifetime_input_nodes),
        }
        self.module.recompile()
        return dataclasses.replace(
            old, **{name: x for name, x in fields.items() if hasattr(old, name)}
        )

    def _call(self, origin: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(op, args, kwargs)
        with tensors_in(origin.meta["val"])[0].fake_mode:  # type: ignore[attr-defined]
            node.meta["val"] = op(*fx.map_arg(args, lambda n: n.meta["val"]), **kwargs)
        node.meta.update({k: origin.meta[k] for k in ORIGIN if k in origin.meta})
        return node

    def _like(
        self, sink: fx.Node, part: fx.Node, factor: GradientScale | None
    ) -> fx.Node:
        """Give a loop's result the scale, type and shape of what it replaces."""
        value, shape = sink.meta["val"], shape_of(sink)
        # The cast comes first, so that what is saved is no wider than the gradient.
        if part.meta["val"].dtype != value.dtype:
            cast = torch.ops.prims.convert_element_type.default
            part = self._call(sink, cast, part, value.dtype)
        if factor is not None:
            if factor.is_total:
                # Having it again would take the whole loop, with all of its matmuls.
                part.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                self._hoisted_totals.add(part)
            part = scaled(part, factor, functools.partial(self._call, sink))
        if shape_of(part) != shape:
            varying = [k for k, n in enumerate(shape) if not isinstance(n, int)]
            sizes = [
                -1 if k in varying[-1:] else size_node(self.graph, n)
                for k, n in enumerate(shape)
            ]
            part = self._call(sink, aten.view.default, part, sizes)
        if sink.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
            (viewed_node(part) or part).meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return part

    def _flattenable(self, node: fx.Node) -> fx.Node:
        if is_contiguous(node.meta["val"]):
            return node
        contiguous = torch.contiguous_format
        return self._call(node, aten.clone.default, node, memory_format=contiguous)

    def _bring_forward(self, needed: list[Any], stage: Stage) -> None:
        """Move a loop's inputs up to where it will run: at its first result."""
        anchor = stage.sinks[0]
        inputs = [node for node in needed if isinstance(node, fx.Node)]
        late, pending = OrderedSet[fx.Node](), list(inputs)
        for node in pending:
            if node > anchor and node not in late:
                late.add(node)
                pending += node.all_input_nodes
        if any(node.is_impure() or may_draw(node) for node in late):
            raise CannotChunk("an op that must keep its place is in the way")
        for node in pending if late or stage.is_backward else ():
            if base_of(node).name in self._overwritten:
                raise CannotChunk(f"the forward pass overwrites {node}")
        for node in sorted(late):
            anchor.prepend(node)

    def _optional_gradients(self, stages: list[Stage]) -> list[fx.Node]:
        """Return the gradients of wide outputs beside a loss that only loops read."""
        tangents, region = tangents_of(self.graph), stages[0].region
        outputs = self.graph.output_node().meta.get("desc", [])[: self._num_outputs]
        plain = (descriptors.PlainAOTOutput, descriptors.IntermediateBaseAOTOutput)
        places = {
            node: outputs.index(node.meta["desc"].output)
            for node in tangents
            if getattr(node.meta.get("desc"), "output", None) in outputs
        }
        if (
            len(places) < len(tangents)
            or not all(isinstance(desc, plain) for desc in outputs)
            or all(node.meta["val"].dim() for node in tangents)
        ):
            return []
        optional = [
            node
            for node in tangents
            if any(
                n is node and region.is_wide(n, rows)
                for s in stages
                for n, rows in s.inputs
            )
            and all(user in region.ops for user in node.users)
            and is_contiguous(node.meta["val"])
        ]
        if optional:
            earlier = (
                self.optional_gradients.optional if self.optional_gradients else ()
            )
            spared = (*earlier, *(places[node] for node in optional))
            self.optional_gradients = OptionalGradients(tuple(places.values()), spared)
        return optional
