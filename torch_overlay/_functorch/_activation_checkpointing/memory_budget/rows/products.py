"""The products of a head's backward pass with the gradient of its logits.

Autograd asks for them one by one. Each would compute that gradient again, so the first
request computes all that the head will need.
"""

from __future__ import annotations

from typing import Any

import torch

from ..device.lookup import device_for
from .nodes import Head, identity_of, Node, Pass


class Products:
    """Takes a gradient chunk by chunk, and adds up those products that are wanted."""

    def __init__(self, node: Node, weight: Any, hidden: Any, has_bias: bool) -> None:
        """Prepare node @ weight, node.T @ hidden and the sum of its rows, as wanted."""
        new, width = node.sample.new_empty, node.sample.shape[1]
        self._weight, self._hidden, self.dtype = weight, hidden, node.sample.dtype
        wide = torch.promote_types(self.dtype, torch.float32)
        self._found: dict[str, torch.Tensor] = {}
        factors = {"hidden": weight, "weight": hidden, "bias": None}
        self._keys = {name: key_of(name, x) for name, x in factors.items()}
        if weight is not None:
            self._found["hidden"] = new(node.count, weight.shape[1])
        if hidden is not None:
            self._found["weight"] = new(width, hidden.shape[1], dtype=wide).zero_()
        if has_bias:
            self._found["bias"] = new(width, dtype=wide).zero_()

    @classmethod
    def for_head(cls, node: Node, head: Head) -> Products:
        weight = head.weight.tensor.T if head.hidden.needs_gradient else None
        hidden = head.hidden.tensor if head.weight.needs_gradient else None
        new = cls(node, weight, hidden, bool(head.bias and head.bias.needs_gradient))
        new._keys |= _keys_of(head)
        return new

    def add(self, rows: torch.Tensor, start: int, stop: int) -> None:
        if self._weight is not None:
            torch.mm(rows, self._weight, out=self._found["hidden"][start:stop])
        if self._hidden is not None:
            _add_product(self._found["weight"], rows.T, self._hidden[start:stop])
        if (total := self._found.get("bias")) is not None:
            total += rows.sum(0, dtype=total.dtype)

    def add_all(self, node: Node) -> Products:
        run = Pass(node)
        for start, stop in run.chunks():
            self.add(run.get(node, start, stop), start, stop)
        return self

    def results(self, scale: Any = None) -> dict[object, torch.Tensor]:
        """Return each product by its key. This can be called only once."""
        results = {}
        while self._found:
            name, x = self._found.popitem()
            x = x if scale is None else x.mul_(scale)
            results[self._keys[name]] = x.to(self.dtype)
        return results


def key_of(name: str, factor: torch.Tensor | None) -> object:
    """Identify a product. name is the head's argument whose gradient it is."""
    return name, factor is None or identity_of(factor)


def head_for(heads: list[Head], node: Node, key: object) -> Head | None:
    """Return the head whose backward pass would ask for that product."""
    for head in heads:
        if head.count == node.count and key in _keys_of(head).values():
            return head
    return None


def _keys_of(head: Head) -> dict[str, object]:
    weight, hidden, keys = head.weight, head.hidden, dict[str, object]()
    if hidden.needs_gradient:
        keys["hidden"] = "hidden", weight.identity(is_transposed=True)
    if weight.needs_gradient:
        keys["weight"] = "weight", hidden.identity()
    return keys


def _add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif device_for(total.device).has_mixed_precision_matmul(a.dtype):
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b
