"""Counts the FLOPs of a call."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import _disable_current_modes

from ..graph.op_call import build
from ..strict import is_strict


if TYPE_CHECKING:
    from ..graph.op_call import OpCall, Operand


log = logging.getLogger(__name__)

# Ops that multiply matrices, but have no formula in some releases, by their names.
_MATMULS = ("_mm", "_mm_v2", "addbmm", "mv", "dot", "_trilinear", "_cdist_forward")
_RECURRENT = ("_cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer", "_lstm_mps")


def flops(call: OpCall) -> int:
    op, registry = call.packet, flop_counter.flop_registry
    name = getattr(op, "__name__", "")
    if name == "flex_attention" or name.startswith("_scaled_dot_product"):
        return _attention_flops(call, is_backward=name.endswith("backward"))
    if op in registry:
        try:
            with _disable_current_modes():
                args, kwargs = call.arguments(_on_meta)
                result = build(call.result, _on_meta)
                return int(registry[op](*args, **kwargs, out_val=result))
        except Exception:
            if is_strict():
                raise
            log.debug("The FLOP formula of %s failed", call.op, exc_info=True)
            return guess_flops(call)
    if call.is_builtin and name in _RECURRENT:
        # Every weight meets every row of the input once.
        x, weights = call.inputs[0], [w for w in call.inputs[1:] if len(w.shape) == 2]
        return 2 * x.numel // max(x.shape[-1], 1) * sum(w.numel for w in weights)
    if call.is_builtin and (name.endswith(_MATMULS) or "attention" in name):
        return guess_flops(call)
    return 0


def guess_flops(call: OpCall) -> int:
    """Take each result to sum products along the first operand's last axis."""
    depth = next((x.shape[-1] for x in call.inputs if x.shape), 1)
    return 2 * depth * sum(x.numel for x in call.results)


def _attention_flops(call: OpCall, is_backward: bool) -> int:
    """Older releases refuse to count grouped queries. This ignores any mask."""
    query, key, value = (x.shape for x in call.inputs[is_backward:][:3])
    # The backward pass computes the scores again, and then four gradients.
    width = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
    return 2 * math.prod(query[:-1]) * key[-2] * width


def _on_meta(x: Operand) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta")
