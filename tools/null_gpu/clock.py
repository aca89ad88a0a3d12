"""Adds to the null GPU's clock what the driver cannot see in a kernel's launch."""

from __future__ import annotations

from ctypes import c_double
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .streams import address_of, driver, stream_of


ATTENTION = tuple(
    f"aten::_scaled_dot_product_{kind}_attention{suffix}"
    for kind in ("flash", "efficient")
    for suffix in ("", "_backward")
)
_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "addmm_", "_addmm_activation")
# These read only as much of their first argument as they return.
_LOOKUPS = ("index_select", "gather", "index")
# A matmul reads each operand again for every so many rows or columns of its result.
_TILE = 256


def time_attention(op: Any, given: dict[str, Any]) -> None:
    """The forward pass has two matmuls, and the backward pass five."""
    query, key = given["query"], given["key"]
    matmuls = 5 if op.name().endswith("_backward") else 2
    flops = 2 * matmuls * query.numel() * key.shape[-2] / (1 + given["is_causal"])
    stream = stream_of(query.device.index)
    driver.null_gpu_time_attention(*stream, c_double(flops), query.element_size() < 4)


def time_bytes(op: Any, card: int, given: dict[str, Any], results: Any) -> None:
    """Copies, and a matmul's own use of the card's memory, are timed by the driver."""
    name, written = op.overloadpacket.__name__, _on_a_card(results)
    is_matmul, read = name in _MATMULS, _on_a_card(given)
    sizes = [float(min(x.nbytes, x.untyped_storage().nbytes())) for x in read]
    if name in _LOOKUPS:
        sizes[0] = written[0].nbytes
    elif is_matmul:
        rows, columns = written[0].shape[-2:]
        sizes[-2] *= -(-columns // _TILE)
        sizes[-1] *= -(-rows // _TILE)
    elif name == "copy_" and given["self"].dtype == given["src"].dtype:
        return
    own, mapped = 0.0, [0.0, 0.0]
    for k, pairs in enumerate((zip(read, sizes), ((x, x.nbytes) for x in written))):
        for x, size in pairs:
            if driver.null_gpu_is_mapped(address_of(x)):
                mapped[k] += size
            elif not is_matmul:
                own += size
    driver.null_gpu_time_bytes(
        *stream_of(card), *map(c_double, (own, *mapped)), is_matmul
    )


def _on_a_card(tree: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_cuda]
