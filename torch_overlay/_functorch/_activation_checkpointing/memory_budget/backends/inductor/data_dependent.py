"""Stands in for the ops whose results' sizes or values depend on data."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch.utils import _pytree as pytree


if TYPE_CHECKING:
    from ...graph.sizes import Sizes


aten = torch.ops.aten


class DataDependentResults:
    """Gives each such call the largest result that its node in the graph allows.

    Any other question about data is the condition of a branch, and gets side.
    """

    def __init__(self, passes: list[fx.GraphModule], sizes: Sizes, side: bool) -> None:
        self._sizes, self._side = sizes, side
        self._results: dict[Any, list[Any]] = {}
        for module in (m for top in passes for m in top.modules()):
            for node in (
                module.graph.nodes if isinstance(module, fx.GraphModule) else ()
            ):
                if node.meta.get("unbacked_bindings"):
                    self._results.setdefault(node.target, []).append(node.meta["val"])

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        results = self._results.get(op, [])
        if op is aten._local_scalar_dense.default:
            counts = [r for r in results if isinstance(r, torch.SymInt)]
            if args[0].dtype == torch.bool or not counts:
                return 1.0 if args[0].is_floating_point() else self._side
            # Inductor may read them in another order, so each gets the largest.
            return self._sizes.symint(max(counts, key=self._sizes.value))
        if not results:
            return None
        like = results.pop(0) if len(results) > 1 else results[0]
        like = pytree.tree_map_only(torch.SymInt, self._sizes.symint, like)
        return pytree.tree_map_only(torch.Tensor, self._sizes.tensor, like)
