"""CPU versions of the CUDA ops that the CPU lacks, or has in fewer dtypes.

Each returns the op's results in order, with None for one whose value nothing reads. A
result is cast to the dtype that the CUDA kernel gave it.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch


aten = torch.ops.aten


class _Attention(NamedTuple):
    """In float32, with a key and a value for each head of the query."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    weights: torch.Tensor
    # What dropout multiplies the weights by.
    mask: torch.Tensor


def _attention(given: dict[str, Any], seed: int) -> _Attention:
    query = given["query"].float()
    key, value = (
        given[name].float().repeat_interleave(query.size(1) // given[name].size(1), 1)
        for name in ("key", "value")
    )
    scale = given["scale"] or query.size(-1) ** -0.5
    scores = scale * query @ key.mT
    if (bias := given.get("attn_bias")) is not None:
        scores += bias
    if given["is_causal"]:
        scores += torch.full_like(scores, -torch.inf).triu(1)
    keep, generator = 1 - given["dropout_p"], torch.Generator().manual_seed(seed)
    mask = torch.empty_like(scores).bernoulli_(keep, generator=generator) / keep
    return _Attention(query, key, value, scale, aten._safe_softmax(scores, -1), mask)


def _attention_forward(seed_place: int, given: dict[str, Any]) -> list[Any]:
    seed = torch.randint(2**62, ())
    parts = _attention(given, int(seed))
    return [
        (parts.weights * parts.mask) @ parts.value,
        *[None] * (seed_place - 1),
        seed,
    ]


def _attention_backward(given: dict[str, Any]) -> list[Any]:
    seed = int(given["philox_seed"].flatten()[0].item()) if given["dropout_p"] else 0
    query, key, value, scale, weights, mask = _attention(given, seed)
    gradient = given["grad_out" if "grad_out" in given else "grad_out_"].float()
    of_weights = gradient @ value.mT * mask
    # The real kernels read the output too, so a wrong one must show.
    rows = (gradient * given["out"]).sum(-1, keepdim=True)
    of_scores = weights * (of_weights - rows)
    of_key, of_value = scale * of_scores.mT @ query, (weights * mask).mT @ gradient
    groups = given["key"].size(1), -1
    shared = [x.unflatten(1, groups).sum(2) for x in (of_key, of_value)]
    return [scale * of_scores @ key, *shared, of_scores]


def _in_float32(op: Any, given: dict[str, Any], **changes: Any) -> Any:
    def widen(x: Any) -> Any:
        is_narrow = isinstance(x, torch.Tensor) and x.element_size() == 2
        return x.float() if is_narrow else x

    names = [argument.name for argument in op._schema.arguments]
    return op(**{name: widen((given | changes)[name]) for name in names})


def _softmax_backward(op: Any, given: dict[str, Any]) -> Any:
    wide = torch.promote_types(given["output"].dtype, torch.float32)
    return _in_float32(op, given, input_dtype=wide)


def _rms_norm(given: dict[str, Any]) -> list[Any]:
    x, weight = given["input"].float(), given["weight"]
    axes = tuple(range(-len(given["normalized_shape"]), 0))
    eps = torch.finfo(x.dtype).eps if given["eps"] is None else given["eps"]
    scale = (x.square().mean(axes, keepdim=True) + eps).rsqrt()
    return [x * scale * (1 if weight is None else weight), scale]


def _rms_norm_backward(given: dict[str, Any]) -> list[Any]:
    gradient, scale, weight = given["grad_out"].float(), given["rstd"], given["weight"]
    shape, normed = given["normalized_shape"], given["input"] * scale
    inner = gradient * (1 if weight is None else weight)
    along = (inner * normed).mean(tuple(range(-len(shape), 0)), keepdim=True)
    return [(inner - normed * along) * scale, (gradient * normed).sum_to_size(shape)]


def _histc(given: dict[str, Any]) -> Any:
    return given["self"].double().histc(given["bins"], given["min"], given["max"])


def _depthwise(given: dict[str, Any]) -> Any:
    names = "self", "weight", "bias", "stride", "padding", "dilation"
    return aten.conv2d(*(given[name] for name in names), given["self"].size(1))


_partial = functools.partial
# By an op's name. Each takes the op's arguments by their names.
KERNELS: dict[str, Any] = {
    "_scaled_dot_product_flash_attention": _partial(_attention_forward, 6),
    "_scaled_dot_product_efficient_attention": _partial(_attention_forward, 2),
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "histc": _histc,
    "_conv_depthwise2d": _depthwise,
    "mm.dtype": _partial(_in_float32, aten.mm.default),
    "addmm.dtype": _partial(_in_float32, aten.addmm.default),
    "addmm.dtype_out": _partial(_in_float32, aten.addmm.default),
    **{
        name: _partial(_in_float32, getattr(aten, name).default, half_to_float=False)
        for name in ("_softmax", "_log_softmax")
    },
    **{
        name: _partial(_softmax_backward, getattr(aten, name).default)
        for name in ("_softmax_backward_data", "_log_softmax_backward_data")
    },
    **{
        name: _partial(_in_float32, getattr(aten, name).default)
        for name in ("native_layer_norm", "native_layer_norm_backward")
    },
}
