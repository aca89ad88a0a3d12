"""The models whose training step the memory benchmarks measure."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch.utils.checkpoint import checkpoint


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable


@dataclass
class Workload:
    model: nn.Module
    # Returns the loss, then whatever else a training loop holds through backward.
    forward: Callable[[], tuple[Tensor, ...]]
    # What a user would wrap in checkpoint.
    blocks: Iterable[nn.Module]

    def checkpoint_blocks(self) -> None:
        for block in self.blocks:
            block.forward = functools.partial(
                checkpoint, block.forward, use_reentrant=False
            )


class Attention(nn.Module):
    def __init__(self, width: int, is_llama: bool) -> None:
        super().__init__()
        sizes = [width] * 3 if is_llama else [3 * width]
        self.qkv = nn.ModuleList(nn.Linear(width, n, not is_llama) for n in sizes)
        self.out = nn.Linear(width, width, not is_llama)

    def forward(self, x: Tensor) -> Tensor:
        parts = [linear(x) for linear in self.qkv]
        parts = parts if len(parts) == 3 else list(parts[0].chunk(3, -1))
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class GatedMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, width * 11 // 4, bias=False)
        self.up = nn.Linear(width, width * 11 // 4, bias=False)
        self.down = nn.Linear(width * 11 // 4, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return result


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.shortcut(x) + self.body(x)
        return result


def _dropout(p: float) -> list[nn.Module]:
    return [nn.Dropout(p)] if p else []


def _transformer_block(width: int, is_llama: bool, p: float) -> nn.Module:
    norm = nn.RMSNorm if is_llama else nn.LayerNorm
    mlp = (
        [GatedMlp(width)]
        if is_llama
        else [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
    )
    return nn.Sequential(
        Residual(norm(width), Attention(width, is_llama), *_dropout(p)),
        Residual(norm(width), *mlp, *_dropout(p)),
    )


def _squared_output(
    model: nn.Module, x: Tensor, blocks: Iterable[nn.Module]
) -> Workload:
    return Workload(model, lambda: (model(x).square().mean(),), blocks)


def transformer(
    is_llama: bool,
    batch: int,
    length: int,
    p: float,
    layers: int = 32,
    width: int = 128,
) -> Workload:
    blocks = [_transformer_block(width, is_llama, p) for _ in range(layers)]
    x = torch.randn(batch, length, width)
    return _squared_output(nn.Sequential(*blocks), x, blocks)


def _conv_norm(a: int, b: int, size: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(a, b, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(b))


def resnet(p: float) -> Workload:
    """ResNet-50's bottleneck blocks, at a quarter of its width."""
    blocks, width = [], 16
    for stage, depth in enumerate([3, 4, 6, 3]):
        for i in range(depth):
            inner, stride = 16 << stage, 2 if stage and not i else 1
            residual = Residual(
                *(_conv_norm(width, inner, 1), nn.ReLU()),
                *(_conv_norm(inner, inner, 3, stride), nn.ReLU(), *_dropout(p)),
                _conv_norm(inner, 4 * inner, 1),
                shortcut=None if i else _conv_norm(width, 4 * inner, 1, stride),
            )
            blocks.append(nn.Sequential(residual, nn.ReLU()))
            width = 4 * inner
    stem = nn.Sequential(_conv_norm(3, 16, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    model = nn.Sequential(stem, *blocks, *head)
    return _squared_output(model, torch.randn(16, 3, 128, 128), [stem, *blocks])


class UNet(nn.Module):
    def __init__(self, p: float, widths: tuple[int, ...]) -> None:
        super().__init__()

        def block(a: int, b: int) -> nn.Module:
            first = nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(4, b), nn.SiLU()
            second = nn.Conv2d(b, b, 3, padding=1), nn.GroupNorm(4, b), nn.SiLU()
            return nn.Sequential(*first, *_dropout(p), *second)

        pairs = list(zip((3, *widths), widths))
        self.down = nn.ModuleList(block(a, b) for a, b in pairs)
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs[:0:-1]
        )
        self.up = nn.ModuleList(block(2 * a, a) for a, _ in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.down:
            x = down(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, up, skip in zip(self.grow, self.up, skips[-2::-1]):
            x = up(torch.cat([grow(x), skip], 1))
        result: Tensor = self.head(x)
        return result


def unet(p: float, batch: int = 8, width: int = 16) -> Workload:
    model = UNet(p, tuple(width << level for level in range(4)))
    images = torch.randn(batch, 3, 96, 96)
    return _squared_output(model, images, [*model.down, *model.up])


def hugging_face(model: Any, blocks: Iterable[nn.Module], **inputs: Tensor) -> Workload:
    model.train()
    return Workload(model, lambda: (model(**inputs).loss,), blocks)


def t5(
    p: float, batch: int = 8, lengths: tuple[int, int] = (128, 64), **sizes: Any
) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        dropout_rate=p, use_cache=False, decoder_start_token_id=0, **sizes
    )
    model = T5ForConditionalGeneration(config)
    return hugging_face(
        model,
        [*model.encoder.block, *model.decoder.block],
        input_ids=torch.randint(config.vocab_size, (batch, lengths[0])),
        labels=torch.randint(config.vocab_size, (batch, lengths[1])),
    )


def swin_tiny(batch: int = 64) -> Workload:
    from transformers import SwinConfig, SwinForImageClassification

    model = SwinForImageClassification(SwinConfig(num_labels=1000))
    return hugging_face(
        model,
        model.swin.encoder.layers,
        pixel_values=torch.randn(batch, 3, 224, 224),
        labels=torch.randint(2, (batch,)),
    )


# Narrow and deep, with no real vocabulary. Each takes the dropout probability.
SMALL_MODELS: dict[str, Callable[[float], Workload]] = {
    "llama-long": lambda p: transformer(True, 2, 512, p),
    "llama": lambda p: transformer(True, 8, 128, p),
    "gpt2": lambda p: transformer(False, 8, 128, p),
    "resnet": resnet,
    "unet": unet,
    "t5": lambda p: t5(p, vocab_size=1024, d_model=128, d_kv=32, num_heads=4, d_ff=512),
}
