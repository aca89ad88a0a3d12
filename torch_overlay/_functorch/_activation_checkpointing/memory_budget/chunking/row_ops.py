"""The ops that may run on a chunk of rows, by overload. No other op is ever split.

One name can stand for very different overloads: view.dtype is a bit cast, and
max.other is pointwise. A test checks each entry against the op itself.
"""

import torch

from ..rules.known_ops import CASTS


aten = torch.ops.aten

MATMULS = (aten.mm.default, aten.addmm.default)
RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    aten.unsqueeze.default,
)
PERMUTES = (aten.permute.default, aten.t.default, aten.transpose.int)
MEANS = (aten.mean.default, aten.mean.dim)
# They may also run over the rows, since the chunks' results add up.
TOTALS = (aten.sum.default, aten.sum.dim_IntList, *MEANS)
COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)
# Beside those that PyTorch tags as pointwise.
ELEMENTWISE = (
    *(*CASTS, *COPIES, aten.expand.default, aten.full.default, aten.full_like.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.rsub.Scalar),
    *(aten.rsub.Tensor, aten.fill.Scalar, aten.fill.Tensor, aten.hardswish.default),
    *(aten.softplus_backward.default, aten.leaky_relu_backward.default),
    *(aten.elu_backward.default, aten.hardtanh_backward.default),
    *(aten.mish_backward.default, aten.hardswish_backward.default),
)
# They work along the axis given as dim, and keep the rank.
ALONG_AN_AXIS = (
    *(aten._softmax.default, aten._softmax_backward_data.default),
    *(aten._log_softmax.default, aten._log_softmax_backward_data.default),
    *(aten.gather.default, aten.scatter.src, aten.scatter.value),
    *(aten.scatter_add.default, aten.slice.Tensor, aten.slice_scatter.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.cat.default),
    aten.cumsum.default,
)
# They drop the axis given as dim.
SELECTS = (aten.select.int,)
# They drop the axes given as dim, unless keepdim is set.
REDUCTIONS = (
    *(*TOTALS, aten.amax.default, aten.amin.default, aten.argmax.default),
    *(aten.argmin.default, aten.max.dim, aten.min.dim, aten.any.dim, aten.any.dims),
    *(aten.logsumexp.default, aten.var.correction, aten.var_mean.correction),
    aten.linalg_vector_norm.default,
)
