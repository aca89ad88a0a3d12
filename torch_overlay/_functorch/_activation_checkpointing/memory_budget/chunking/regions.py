"""Finds the chains of row-wise ops that hold a graph's wide tensors.

A region grows from a matmul that widens its rows, such as a head or the first layer of
an MLP, to every op in either pass that makes or reads a tensor about that wide. It is
worth chunking only if none of those tensors is needed whole by anything else.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import torch
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.joint import viewed_node
from ..graph.sizes import tensors_in
from ..rules.known_ops import is_random
from .axes import operands_of, product, row_mappings, RowAxes, shape_of
from .row_ops import MATMULS


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import fx

    from ..graph.sizes import Formula
    from .axes import RowMapping, RowSlice


log = logging.getLogger(__name__)
aten = torch.ops.aten


def is_widening(node: fx.Node) -> bool:
    """Whether it is a matmul that at least doubles the width of its rows."""
    if node.target not in MATMULS:
        return False
    depth, width = shape_of(node.all_input_nodes[-1])[0], shape_of(node)[1]
    return isinstance(depth, int) and isinstance(width, int) and width >= 2 * depth


class Region:
    """The row-wise ops, in both passes, around the wide result of one matmul: the seed.

    Its sinks are the results that ops outside it need.
    """

    def __init__(self, seed: fx.Node) -> None:
        self.seed = seed
        self.count, width = shape_of(seed)
        # A gated MLP may make both of its halves in one matmul.
        self._wide = max(width // 2, shape_of(seed.all_input_nodes[-1])[0] + 1)
        self.cut: RowSlice | None = None
        self._cut_count: Formula = None
        self.ops: dict[fx.Node, RowMapping] = {}
        self._grow()
        self._join_through_scalars()
        # Of the widest tensor.
        self.row_bytes = max(
            (
                (width_of(node, mapping.result) or 0) * x.dtype.itemsize
                for node, mapping in self.ops.items()
                if mapping.result is not None
                for x in tensors_in(node.meta["val"])[:1]
            ),
            default=0,
        )

    def is_wide(self, node: fx.Node, rows: RowAxes | None) -> bool:
        return rows is not None and (width_of(node, rows) or 0) >= self._wide

    @property
    def sinks(self) -> list[fx.Node]:
        """The results that something outside needs. A view stays outside with it."""
        needed: dict[fx.Node, None] = {}
        for node in sorted(self.ops, reverse=True):
            is_total = self.ops[node].result is None
            if is_total or any(
                user not in self.ops
                or (user in needed and viewed_node(user) is not None)
                for user in node.users
            ):
                needed[node] = None
        return [node for node in reversed(needed) if viewed_node(node) is None]

    def is_worth_chunking(self) -> bool:
        sinks = self.sinks
        if obstacle := next(self._obstacles(sinks), None):
            log.debug(
                "The region of %s stays whole, for %s",
                self.seed,
                obstacle.format_node(),
            )
        return obstacle is None and any(
            self.is_wide(node, mapping.result)
            and node not in sinks
            and viewed_node(node) is None
            for node, mapping in self.ops.items()
        )

    def _obstacles(self, sinks: list[fx.Node]) -> Iterator[fx.Node]:
        """Yield each wide tensor that is needed whole, and any read in two ways."""
        for node, mapping in self.ops.items():
            is_kept = node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE
            if self.is_wide(node, mapping.result) and (
                is_kept or (node in sinks and not self._is_returned(node))
            ):
                yield node
            for operand in operands_of(node):
                rows = mapping.operands.get(operand)
                if operand in self.ops:
                    if self.ops[operand].result != rows:
                        yield operand
                elif self.is_wide(operand, rows) and not _is_given(operand):
                    yield operand

    def mapping(self, node: fx.Node, of: fx.Node, rows: RowAxes) -> RowMapping | None:
        """Return how node is row-wise, given that it, or an operand, has these rows."""
        spaces = [(self.count, False)] + [(self._cut_count, True)] * bool(self.cut)
        for mapping in (r for space in spaces for r in row_mappings(node, *space)):
            found = mapping.result if of is node else mapping.operands.get(of)
            labels = {node: mapping.result or RowAxes(()), **mapping.operands}
            if (
                found == rows
                and (self.cut is None or mapping.cut in (None, self.cut))
                and all(width_of(n, label) for n, label in labels.items())
            ):
                return mapping
        return None

    def _grow(self) -> None:
        pending = [(self.seed, self.seed, RowAxes((0,)))]
        for node, of, rows in pending:
            # A mask is smaller than the draws that it is made from.
            if node in self.ops or any(map(is_random, node.all_input_nodes)):
                continue
            if (mapping := self.mapping(node, of, rows)) is None:
                continue
            self.ops[node] = mapping
            if mapping.cut and not self.cut:
                labels = {node: mapping.result, **mapping.operands}
                part, kept = next((n, r) for n, r in labels.items() if r and r.is_cut)
                self.cut = mapping.cut
                self._cut_count = product([shape_of(part)[a] for a in kept.axes])
            pending += [
                (n, n, r) for n, r in mapping.operands.items() if self.is_wide(n, r)
            ]
            is_tuple = not isinstance(node.meta["val"], torch.Tensor)
            if mapping.result and (is_tuple or self.is_wide(node, mapping.result)):
                pending += [(user, node, mapping.result) for user in node.users]
            elif mapping.result and node.target is aten.slice.Tensor:
                # A narrow slice holds all of its wide base, unless it is copied.
                copies = [n for n in node.users if n.target is aten.clone.default]
                pending += [(user, node, mapping.result) for user in copies]

    def _join_through_scalars(self) -> None:
        """Add the ops on one number a row, as on a softmax's sum, that lead back in."""
        found: dict[fx.Node, RowMapping] = {}
        pending = list(self.ops.items())
        for node, known in pending:
            if known.result is None or width_of(node, known.result) != 1:
                continue
            for user in node.users:
                if user not in self.ops and user not in found:
                    mapping = self.mapping(user, node, known.result)
                    if mapping and mapping.result and not mapping.cut:
                        if width_of(user, mapping.result) == 1:
                            found[user] = mapping
                            pending.append((user, mapping))
        for node in sorted(found, reverse=True):
            if any(user in self.ops for user in node.users):
                self.ops[node] = found[node]

    def _is_returned(self, node: fx.Node) -> bool:
        return any(
            user.op == "output"
            or (viewed_node(user) is node and self._is_returned(user))
            for user in node.users
        )


def width_of(node: fx.Node, rows: RowAxes) -> int | None:
    """Return the elements in one row, unless that varies."""
    width = product(
        [n for axis, n in enumerate(shape_of(node)) if axis not in rows.axes]
    )
    return width if isinstance(width, int) else None


def _is_given(node: fx.Node) -> bool:
    """Whether it may be needed whole: an input is in memory anyway, a mask is small."""
    dtype = getattr(node.meta["val"], "dtype", None)
    return node.op == "placeholder" or dtype == torch.bool
