"""Checks on the memory budget settings, and the "profile" estimator's timer."""

from __future__ import annotations

from typing import Any, cast, TYPE_CHECKING

import torch
from torch.utils import _pytree as pytree


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx


def is_valid_budget(budget: Any) -> bool:
    try:
        return bool(0 <= budget <= 1)
    except (TypeError, ValueError, RuntimeError):
        return False


def is_on_cpu(node: fx.Node) -> bool:
    values = pytree.tree_leaves(
        [n.meta.get("val") for n in (node, *node.all_input_nodes)]
    )
    return all(x.device.type == "cpu" for x in values if isinstance(x, torch.Tensor))


def time_on_cpu(node: fx.Node, materialize: Callable[[Any], Any]) -> float:
    """Return milliseconds. materialize gives each argument its concrete shape."""
    from torch._inductor.runtime.benchmarking import benchmarker

    op = cast("Callable[..., Any]", node.target)
    arguments = pytree.tree_map(materialize, (node.args, node.kwargs))
    # Leftover memory holds indices that are out of range and denormals that are slow.
    args, kwargs = pytree.tree_map_only(torch.Tensor, _filled_like, arguments)
    with torch.random.fork_rng(devices=[]):
        return benchmarker.benchmark_cpu(lambda: op(*args, **kwargs), warmup=2, rep=10)


def _filled_like(x: torch.Tensor) -> torch.Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    value = 0.5 if x.is_floating_point() else 0
    flat = torch.full((span if x.numel() else 0,), value, dtype=x.dtype, device="cpu")
    return flat.as_strided(x.shape, x.stride())
