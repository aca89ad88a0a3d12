"""A graph as it is, and copies of it in which some regions run in chunks.

The widest regions are chunked first, and then the next widest too. Each variant is
searched once, with its smallest chunks. Larger ones are faster, and add only to the
workspace of its loops.
"""

from __future__ import annotations

import functools
import hashlib
from typing import TYPE_CHECKING

import torch

from ..chunking.loop import ALIGNMENT, by_rows
from ..chunking.loop_costs import LoopWorkspace, seconds_of_chunks
from ..chunking.regions import is_widening
from ..chunking.rewrite import ChunkedGraph
from ..chunking.stages import CannotChunk
from ..graph.joint import descendants, JointGraph, tangents_of
from ..graph.op_call import OpCall
from ..plan.model import GraphModel
from ..plan.table import ChunkSize
from ..rules.editable import EditableTensors
from ..rules.recompute import RecomputeRules


if TYPE_CHECKING:
    from torch import fx

    from ..backends.eager import EagerBackend
    from ..chunking.regions import Region
    from ..costs.op_costs import Estimator
    from ..plan.plan import Chunking, Plan
    from ..plan.simulation import Buffers


# With fewer rows than this, a matmul spends its time reading the weights.
LEAST_ROWS = 2 * ALIGNMENT
# A region whose widest tensor is under this share of the lowest peak is left whole.
_WORTH_CHUNKING = 0.05
# The number of sizes of chunk to choose from, between the least and half of the rows.
_CHUNK_SIZES = 8
# The factor by which the chunks of narrower regions may have fewer bytes.
_NARROWER_CHUNKS = 8


class GraphVariant:
    """One version of a joint graph. chunked is None for the original."""

    def __init__(
        self,
        rules: RecomputeRules,
        chunked: ChunkedGraph | None,
        backend: EagerBackend,
        estimator: Estimator | None,
    ) -> None:
        self.rules, self.joint, self.chunked = rules, rules.joint, chunked
        self._backend, self._estimator = backend, estimator
        self._nodes = {node.name: node for node in rules.graph.nodes}
        self.fingerprint = hashlib.sha256(" ".join(self._nodes).encode()).hexdigest()

    @functools.cached_property
    def model(self) -> GraphModel:
        return GraphModel(self.rules, self._backend, self._estimator)

    def buffers(self, plan: Plan) -> Buffers:
        return self.model.buffers_of(self._nodes[name] for name in plan.saved)

    def saved_values(self, plan: Plan) -> list[fx.Node]:
        """Return what the partitioner must save for plan, inputs and sizes included."""
        named = [node for name, node in self._nodes.items() if name in plan.saved]
        if not plan.is_binding:
            return named
        info = self.joint.node_info
        late = descendants([*tangents_of(self.joint.graph), *info.required_bw_nodes])
        symints = [
            node
            for node in self._nodes.values()
            if isinstance(node.meta.get("val"), torch.SymInt) and node not in late
        ]
        return self.joint.backward([*info.inputs, *symints, *named]).reads


class GraphVariants:
    """Builds the variants of one graph on demand. The original is never changed."""

    def __init__(
        self, rules: RecomputeRules, backend: EagerBackend, estimator: Estimator | None
    ) -> None:
        self._backend, self._estimator = backend, estimator
        self._sizes = backend.sizes
        self.original = GraphVariant(rules, None, backend, estimator)
        self._built: dict[Chunking, GraphVariant] = {(): self.original}
        self._matmuls = {
            node.name: node
            for node in rules.node_info.required_fw_nodes
            if is_widening(node)
        }
        self._loop_workspace = LoopWorkspace(backend)
        backend.workspace.declared[by_rows] = self._loop_workspace

    def get(self, chunking: Chunking) -> GraphVariant:
        """Raises CannotChunk if the graph does not allow it."""
        if chunking not in self._built:
            chunked, original = self._copy(self._simplified), self.original.joint
            for name, rows in chunking:
                if name not in self._matmuls:
                    raise CannotChunk(f"{name} starts no region")
                region = chunked.region(self._matmuls[name])
                if not region.is_worth_chunking():
                    raise CannotChunk(f"{name} is in the way of another region")
                chunked.chunk(region, self._sizes, rows)
            joint = JointGraph(chunked.graph, chunked.node_info(), original.measure)
            joint.inherit(EditableTensors, original)
            self._built[chunking] = GraphVariant(
                RecomputeRules(joint, False), chunked, self._backend, self._estimator
            )
        return self._built[chunking]

    def widest_regions(self, done: list[str], lowest_peak: int) -> list[str]:
        """Return the first matmuls of the widest regions that are not among done."""
        least, matmuls = _WORTH_CHUNKING * lowest_peak, self._matmuls
        size = {name: self._sizes.nbytes(n.meta["val"]) for name, n in matmuls.items()}
        # A loss may widen its logits to float32.
        rest = [name for name in size if 2 * size[name] >= least and name not in done]
        if not rest:
            return []
        graph, found, taken = self._simplified, {}, set[object]()
        for name in [*done, *sorted(rest, key=lambda name: -size[name])]:
            if graph.copy_of(matmuls[name]) in taken:
                continue
            region = graph.region(matmuls[name])
            is_short = isinstance(region.count, int) and region.count < 2 * LEAST_ROWS
            is_new = name not in done and taken.isdisjoint(region.ops) and not is_short
            if is_new and self._bytes(region) >= least and region.is_worth_chunking():
                found[name] = self._bytes(region)
            taken.update(region.ops)
        return [name for name in found if 2 * found[name] > max(found.values())]

    def chunk_sizes(self, smallest: Chunking) -> list[ChunkSize]:
        """Return the sizes of chunk for a variant.

        Each region gets as many bytes, or else the widest get more: a head runs while
        fewer gradients exist than when the layers do.
        """
        variant = self.get(smallest)
        loops = variant.chunked.loops if variant.chunked else []
        regions = dict.fromkeys(loop.region for loop in loops)
        ops = {node: k for k, node in enumerate(variant.model.op_nodes)}
        high = max(map(self._bytes, regions)) // 2
        low = LEAST_ROWS * max(region.row_bytes for region in regions)
        ratio = max((high / low) ** (1 / (_CHUNK_SIZES - 1)), 1.5)
        levels = [int(high / ratio**k) for k in range(_CHUNK_SIZES - 1)]
        sizes = []
        widest = max(region.row_bytes for region in regions)
        options = [
            {
                r: self._rows(r, level // (1 if 2 * r.row_bytes > widest else less))
                for r in regions
            }
            for level in [*(level for level in levels if level > low), 0]
            for less in (1, _NARROWER_CHUNKS)
        ]
        for rows in {tuple(each.values()): each for each in options}.values():
            costs = [
                (
                    ops[loop.node],
                    self._further_workspace(loop.node, rows[loop.region]),
                    seconds_of_chunks(loop, rows[loop.region], self._sizes),
                )
                for loop in loops
            ]
            repeated = variant.chunked.repeated_seconds if variant.chunked else 0
            seconds = max(repeated, 0) + sum(seconds for *_, seconds in costs)
            chunking = tuple(zip(dict(smallest), rows.values()))
            sizes.append(ChunkSize(chunking, seconds, tuple(costs)))
        return sizes

    def _further_workspace(self, node: fx.Node, rows: int) -> int:
        """Extend the line through two small chunks, since tracing a body takes time."""
        call = OpCall.of_node(node, self._sizes)
        one, two = (
            self._loop_workspace(call._replace(args=(*call.args[:3], count)), False)
            for count in (LEAST_ROWS, 2 * LEAST_ROWS)
        )
        return max(two - one, 0) * (rows - LEAST_ROWS) // LEAST_ROWS

    def _copy(self, of: ChunkedGraph | None = None) -> ChunkedGraph:
        return ChunkedGraph(self.original.rules, self._backend.num_fwd_outputs, of)

    @functools.cached_property
    def _simplified(self) -> ChunkedGraph:
        return self._copy()

    def _bytes(self, region: Region) -> int:
        return self._sizes.evaluate(region.count) * region.row_bytes

    def _rows(self, region: Region, chunk_bytes: int) -> int:
        """Return the rows of chunks that are about equal, and about that large."""
        count = -(-self._sizes.evaluate(region.count) // ALIGNMENT)
        units = max(-(-chunk_bytes // (region.row_bytes * ALIGNMENT)), 1)
        units = -(-count // max(-(-count // units), 2))
        return max(units * ALIGNMENT, LEAST_ROWS)
