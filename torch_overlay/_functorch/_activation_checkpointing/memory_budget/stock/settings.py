"""Checks activation_memory_budget, and keeps its runtime estimators working."""

from __future__ import annotations

import logging
from typing import Any, cast, TYPE_CHECKING

import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx


log = logging.getLogger(__name__)


def is_valid_budget(budget: Any) -> bool:
    try:
        return bool(0 <= budget <= 1)
    except (TypeError, ValueError, RuntimeError):
        return False


class LenientFlopCounterMode(FlopCounterMode):
    """Counts nothing for an op whose formula raises, as for one that has none."""

    def _count_flops(
        self, func_packet: Any, out: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return super()._count_flops(func_packet, out, *args, **kwargs)
        except Exception as error:
            log.warning("Could not count the FLOPs of %s: %r", func_packet, error)
            return out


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
