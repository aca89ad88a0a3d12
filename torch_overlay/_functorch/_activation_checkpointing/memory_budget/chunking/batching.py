"""Lets a loop over rows take a batch of gradients, by running it for each in turn.

That is how autograd.grad(..., is_grads_batched=True) calls it, under the old vmap.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor

from .loop import by_rows


# A compiled backward pass cannot be differentiated, so the vmap is never nested.
_LEVEL = 1


def _for_each(inputs: list[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    batches = {
        k: torch._remove_batch_dim(x, _LEVEL, 0, 0)
        for k, x in enumerate(inputs)
        if is_legacy_batchedtensor(x)
    }
    results = []
    for example in zip(*batches.values()):
        given = dict(zip(batches, example))
        results.append(by_rows([given.get(k, x) for k, x in enumerate(inputs)], *rest))
    return [torch._add_batch_dim(torch.stack(x), 0, _LEVEL) for x in zip(*results)]


_library = torch.library.Library("memory_budget", "FRAGMENT")
_library.impl("by_rows", _for_each, "Batched")
