"""A graph and the ways to split it by rows, for a budget to choose from.

The widest regions are split first, and then the next widest too. Each way is searched
once, with its smallest blocks. Larger ones cost less, and only add to a loop's scratch.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import NamedTuple, TYPE_CHECKING

from ..costs.call import Call
from ..joint_graph import JointGraph
from ..peak.frontier import choose
from ..peak.menu import Sheet, thin_out
from ..peak.planner import Decision
from ..strict import is_strict
from .loop import ALIGNMENT, by_rows
from .prices import cost_of_blocks, LoopScratch
from .regions import is_widening
from .rewrite import Rewrite
from .stages import Unsplittable


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    from ..gradients import Gradients
    from ..peak.frontier import Limits
    from ..peak.planner import Planner
    from ..peak.simulation import Buffers, Plan
    from ..sizes import Sizes
    from .regions import Region
    from .rewrite import Loop


log = logging.getLogger(__name__)

# With fewer rows than this, a matmul spends its time reading the weights.
_LEAST_ROWS = 2 * ALIGNMENT
# A region whose widest tensor is under this share of the lowest peak is left whole.
_WORTH_SPLITTING = 0.05
# Sizes of block to choose from. They halve, or fall faster to span the range.
_BLOCK_SIZES = 6
# Where nothing fits, this much of the peak is not worth smaller blocks or more loops.
_NEARLY_LOWEST = 1.03
# Ways to try before giving up, each with its checks.
_MAX_TRIES = 3
# Each takes a search. A head, then the MLPs; or three stages of a vision model.
_MAX_WIDTHS = 3


class Way(NamedTuple):
    sheet: Sheet
    # The matmuls whose regions are split, and the bytes of a block's widest tensor.
    seeds: tuple[fx.Node, ...] = ()
    block_bytes: int = 0


class Member(NamedTuple):
    """A way to split, ready to plan."""

    planner: Planner
    rewrite: Rewrite | None = None
    overhead: float = 0

    @property
    def gradients(self) -> Gradients | None:
        return self.rewrite.gradients if self.rewrite else None


class Family:
    """make_planner is given a rewritten graph, and the plans that are known for it."""

    def __init__(
        self,
        whole: Planner,
        make_planner: Callable[[JointGraph, list[Buffers]], Planner],
        may_split: bool,
    ) -> None:
        self.whole, self._make_planner, self._may_split = whole, make_planner, may_split
        self._sizes = whole.model.sizes
        self._ways: list[Way] = []
        self._members: dict[tuple[tuple[fx.Node, ...], int], Member]
        self._members = {((), 0): Member(whole)}
        backend = whole.model.backend
        backend.scratch.declared[by_rows] = self._loop_scratch = LoopScratch(backend)

    def ways(self, widths: int = _MAX_WIDTHS) -> list[Way]:
        """Return those that split regions of at most so many widths, fewest first."""
        if not self._ways:
            whole = self.whole
            self._ways = [Way(Sheet(whole.model.scalable, thin_out(whole.frontier)))]
        while self._may_split and self._ways[-1].sheet.widths < widths:
            self._may_split, seeds = False, self._ways[-1].seeds
            try:
                floor = self._members[seeds, 0].planner.frontier[0].peak
                if more := self._widest(seeds, floor):
                    self._ways += self._ways_to_split(seeds + more)
                    self._may_split = True
            except Unsplittable as obstacle:
                log.debug("The regions stay whole: %s", obstacle)
            except Exception:
                if is_strict():
                    raise
                # The ways found so far will still do.
                log.warning("Could not split by rows", exc_info=True)
        return [way for way in self._ways if way.sheet.widths <= widths]

    @property
    def spares_gradients(self) -> bool:
        return any(member.gradients for member in self._members.values())

    def best(
        self, limits: Limits, sizes: Sizes | None = None, widths: int = _MAX_WIDTHS
    ) -> Member:
        """Return the cheapest within limits, or else the lowest. Nothing is checked."""
        whole, caller = self.whole, self.whole.model.backend.caller
        if sizes is None:
            limits = limits._replace(
                peak=int(limits.peak * whole.model.backend.first_aim)
            )
            choice = choose(whole.frontier, limits, whole.stock_plan)
            if (
                choice.fits
                and choice.meets_held
                and choice.plan.cost <= whole.default_plan.cost
            ):
                return Member(whole)
        if len(self.ways(widths)) == 1:
            return Member(whole)
        found: list[tuple[Way, Plan, bool, bool]] = []
        for way in self.ways(widths):
            sim = way.sheet.scalable.at(sizes or self._sizes, caller)
            plans = [sim.run(saved).plan for saved in way.sheet.plans]
            if sizes is None and not way.seeds:
                plans = whole.frontier
            found.append((way, *choose(plans, limits)))
        lowest = min(plan.peak for _, plan, _, _ in found)
        level = limits.peak if lowest <= limits.peak else lowest * _NEARLY_LOWEST
        way, *_ = min(
            (entry for entry in found if entry[1].peak <= level),
            key=lambda e: (not e[3], e[1].cost + e[0].sheet.overhead),
        )
        return self.member(way)

    def decide(
        self, limits: Limits, widths: int = _MAX_WIDTHS
    ) -> tuple[Member, Decision]:
        """widths is what is expected to do. More are tried only if it does not."""
        if default := self.whole.default_if_within(limits):
            return Member(self.whole), Decision(default, fits=True)
        tried: list[tuple[Member, Decision]] = []
        # If a check finds it too high, aim lower by as much, then at the lowest.
        aim = limits.peak
        for _ in range(_MAX_TRIES):
            member = self.best(limits._replace(peak=aim), widths=widths)
            if all(member.planner is not other.planner for other, _ in tried):
                tried.append((member, member.planner.decide(limits)))
            verdict = tried[-1][1].verdict
            if tried[-1][1].fits:
                return tried[-1]
            widths, is_first = _MAX_WIDTHS, aim == limits.peak
            aim = is_first * (
                limits.peak * verdict.plan.peak // max(verdict.peak, 1) - 1
            )
        return min(tried, key=lambda pair: pair[1].verdict.peak)

    def member(self, way: Way) -> Member:
        key = way.seeds, way.block_bytes
        if key not in self._members:
            known = self._members[way.seeds, 0].planner.frontier
            member = self._build(way.seeds, way.block_bytes, [p.saved for p in known])
            self._members[key] = member._replace(overhead=way.sheet.overhead)
        return self._members[key]

    def _widest(self, done: tuple[fx.Node, ...], floor: int) -> tuple[fx.Node, ...]:
        """Return the seeds of the widest regions left. floor is the lowest peak yet."""
        joint, least = self.whole.model.joint, _WORTH_SPLITTING * floor
        seeds = filter(is_widening, joint.node_info.required_fw_nodes)
        size = {seed: self._sizes.nbytes(seed.meta["val"]) for seed in seeds}
        # A loss may widen its logits to float32.
        rest = [seed for seed in size if 2 * size[seed] >= least and seed not in done]
        if not rest:
            return ()
        trial, found, taken = self._fresh, {}, set[object]()
        for seed in [*done, *sorted(rest, key=lambda seed: -size[seed])]:
            if trial.copy_of(seed) in taken:
                continue
            region = trial.region(seed)
            is_short = isinstance(region.count, int) and region.count < 2 * _LEAST_ROWS
            is_new = seed not in done and taken.isdisjoint(region.ops) and not is_short
            if is_new and self._bytes(region) >= least and region.is_worth_splitting():
                found[seed] = self._bytes(region)
            taken.update(region.ops)
        return tuple(seed for seed in found if 2 * found[seed] > max(found.values()))

    def _ways_to_split(self, seeds: tuple[fx.Node, ...]) -> list[Way]:
        planner, rewrite, _ = self._members[seeds, 0] = self._build(seeds, 0, [])
        loops, model = rewrite.loops if rewrite else [], planner.model
        regions = dict.fromkeys(loop.region for loop in loops)
        repeated = rewrite.repeated if rewrite else 0
        # From the unit of the prices that we declare to the estimator's.
        first = next(loop.node for loop in loops if loop.node in model.prices)
        rate = model.prices[first].cost / first.meta["price"].cost

        high = max(map(self._bytes, regions)) // 2
        low = _LEAST_ROWS * max(region.row_bytes for region in regions)
        ratio = max((high / low) ** (1 / (_BLOCK_SIZES - 1)), 2)
        levels = [int(high / ratio**k) for k in range(_BLOCK_SIZES - 1)]
        widths = self._ways[-1].sheet.widths + 1
        plans, ways = thin_out(planner.frontier), []
        for level in [*(level for level in levels if level > low), 0]:
            blocks = {loop.node: self._block(loop, level) for loop in loops}
            scratch = [
                self._scratch_at(node, blocks[node]) if node in blocks else old
                for node, old in zip(model.op_nodes, model.scalable.scratch)
            ]
            cost = sum(cost_of_blocks(x, blocks[x.node], self._sizes) for x in loops)
            scalable = dataclasses.replace(model.scalable, scratch=scratch)
            sheet = Sheet(scalable, plans, rate * (max(repeated, 0) + cost), widths)
            ways.append(Way(sheet, seeds, level))
        self._members[seeds, 0] = Member(planner, rewrite, ways[-1].sheet.overhead)
        return ways

    def _scratch_at(self, node: fx.Node, block: int) -> int:
        """Draw a line through two small blocks, since asking the backend takes time."""
        call = Call.of_node(node, self._sizes)
        one, two = (
            self._loop_scratch(call._replace(args=(*call.args[:3], rows)))
            for rows in (_LEAST_ROWS, 2 * _LEAST_ROWS)
        )
        return one + max(two - one, 0) * (block - _LEAST_ROWS) // _LEAST_ROWS

    def _build(
        self, seeds: tuple[fx.Node, ...], block_bytes: int, known: list[Buffers]
    ) -> Member:
        rewrite, joint = self._rewrite(self._fresh), self.whole.model.joint
        for seed in seeds:
            if not (region := rewrite.region(seed)).is_worth_splitting():
                raise Unsplittable(f"{seed} is in the way of another region")
            rewrite.split(region, self._sizes)
        for loop in rewrite.loops:
            block = self._block(loop, block_bytes)
            loop.node.update_arg(3, block)
            cost = loop.price.cost + cost_of_blocks(loop, block, self._sizes)
            loop.node.meta["price"] = loop.price._replace(cost=cost)
        split = JointGraph.of(rewrite.graph, rewrite.node_info(), joint.measure)
        return Member(self._make_planner(split, known), rewrite)

    def _rewrite(self, fresh: Rewrite | None = None) -> Rewrite:
        whole = self.whole
        return Rewrite(whole.splitter.rules, whole.model.backend.num_fwd_outputs, fresh)

    @functools.cached_property
    def _fresh(self) -> Rewrite:
        return self._rewrite()

    def _bytes(self, region: Region) -> int:
        return self._sizes.evaluate(region.count) * region.row_bytes

    def _block(self, loop: Loop, block_bytes: int) -> int:
        region = loop.region
        count = -(-self._sizes.evaluate(region.count) // ALIGNMENT)
        units = max(-(-block_bytes // (region.row_bytes * ALIGNMENT)), 1)
        # The loop makes its blocks about equal.
        units = -(-count // max(-(-count // units), 2))
        return max(units * ALIGNMENT, _LEAST_ROWS)
