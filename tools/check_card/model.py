"""A language model that needs nothing but torch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Size(NamedTuple):
    """Of a model and its batch."""

    layers: int
    width: int
    words: int
    batch: int
    length: int


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.norm = dropout, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x: torch.Tensor) -> Any:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        query, key, value = heads.unbind()
        y = F.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout, is_causal=True
        )
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """It returns its loss. A fused loss takes the head's weight and its input."""

    def __init__(
        self,
        size: Size,
        dropout: float = 0,
        has_checkpoints: bool = False,
        fused_loss: Any = None,
    ) -> None:
        super().__init__()
        self.has_checkpoints, self.fused_loss = has_checkpoints, fused_loss
        self.embed = nn.Embedding(size.words, size.width)
        self.blocks = nn.ModuleList(
            Block(size.width, dropout) for _ in range(size.layers)
        )
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.words, bias=False)
        self.had_lazy_logits = False

    def forward(self, tokens: torch.Tensor) -> Any:
        x, labels = self.embed(tokens), tokens.roll(-1, 1).flatten()
        for block in self.blocks:
            if self.has_checkpoints:
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        x = self.norm(x).flatten(0, 1)
        if self.fused_loss is not None:
            return self.fused_loss(self.head.weight, x, labels)
        logits = self.head(x)
        if not torch.compiler.is_compiling():
            self.had_lazy_logits = type(logits) is not torch.Tensor
        return F.cross_entropy(logits, labels)


def narrow_dtype() -> torch.dtype:
    """Return the one that people train in on this card."""
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16
