"""Architectures at their real sizes, with random weights, as people train them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TYPE_CHECKING

import null_gpu
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint


if TYPE_CHECKING:
    from collections.abc import Callable


@dataclass
class Job:
    model: str
    # The card, in GB.
    limit: float
    batch: int = 4
    length: int = 2048
    # 0 stands for all.
    layers: int = 0
    lora: bool = False
    autocast: str = ""
    # Whether a budget is asked to compile the blocks.
    auto_compile: bool = False
    # What the script compiles: "none", "model" or "blocks".
    compile: str = "model"
    # "ddp" or "fsdp".
    wrap: str = ""
    accumulate: int = 1
    varies: bool = False
    steps: int = 6
    # For TRL: "sft", "dpo" or "grpo", and whether weights take 4 bits and state 8.
    trainer: str = ""
    is_quantized: bool = False
    # Whether a recipe's model is cut small, so that the null GPU can compute it.
    is_small: bool = False
    # In GB, if it is not the card.
    budget: float = 0
    # The peers: a checkpoint around each block, which may keep its input on the host;
    # Liger's kernels; and an MLP that runs on a part of the sequence at a time.
    checkpoints: bool = False
    offload: bool = False
    liger: bool = False
    tiles: bool = False
    # Whether to try other lengths too, which is only quick if nothing is compiled.
    finds_longest: bool = False
    # Whether to run under PyTorch's CUDA sanitizer.
    sanitize: bool = False


class Model(NamedTuple):
    module: Any
    blocks: list[Any]
    # Makes a batch of sequences of the given length, and returns its loss.
    loss: Callable[[Any, int], torch.Tensor]


# The kind, layers, width, MLP's width, heads, key heads, words, and whether it is tied.
_CAUSAL = {
    "qwen0.5b": ("Qwen2", 24, 896, 4864, 14, 2, 151936, True),
    "llama1b": ("Llama", 16, 2048, 8192, 32, 8, 128256, True),
    "llama8b": ("Llama", 32, 4096, 14336, 32, 8, 128256, False),
    "llama70b": ("Llama", 80, 8192, 28672, 64, 8, 128256, False),
}
SMALL_DECODER = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 4096,
}


class Block(nn.Module):
    def __init__(self, width: int, attend: Callable[..., Any]) -> None:
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x: torch.Tensor) -> Any:
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        heads = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts)
        x = x + self.out(self.attend(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """GPT-2 as small training scripts write it: it returns only its loss."""

    def __init__(
        self, layers: int, attend: Callable[..., Any], width: int, words: int
    ) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(Block(width, attend) for _ in range(layers)))
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = F.linear(self.norm(self.blocks(self.embed(tokens))), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def build(job: Job) -> Model:
    if job.model in ("vit", "dit"):
        return _vit(job) if job.model == "vit" else _dit(job)
    return _gpt(job) if job.model in ("gpt", "flex") else _hugging_face(job)


def _tokens(job: Job, length: int) -> torch.Tensor:
    """Few distinct words, so that the loss falls and a wrong gradient shows."""
    return torch.randint(500, (job.batch, length), device="cuda")


def _vit(job: Job) -> Model:
    import timm

    def loss(module: Any, length: int) -> torch.Tensor:
        images = torch.randn(job.batch, 3, 224, 224, device="cuda")
        return F.cross_entropy(module(images), _tokens(job, 1)[:, 0])

    vit = timm.create_model("vit_base_patch16_224")
    vit.set_grad_checkpointing(job.checkpoints)
    return Model(vit, list(vit.blocks), loss)


def _dit(job: Job) -> Model:
    """DiT-XL/2 on the latents of images of 512 x 512."""
    import diffusers

    def loss(module: Any, length: int) -> torch.Tensor:
        latents = torch.randn(job.batch, 4, 64, 64, device="cuda")
        times, classes = _tokens(job, 2).unbind(1)
        return F.mse_loss(module(latents, times, classes).sample.float(), latents)

    dit = diffusers.DiTTransformer2DModel(sample_size=64)
    if job.checkpoints:
        dit.enable_gradient_checkpointing()
    return Model(dit, list(dit.transformer_blocks), loss)


def _gpt(job: Job) -> Model:
    attend: Any = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    if job.model == "flex":

        def window(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return (query >= key) & (query - key < 256)

        mask = create_block_mask(window, None, None, job.length, job.length)
        attend = functools.partial(flex_attention, block_mask=mask)
    gpt = Gpt(job.layers or 12, attend, 768, 50304)
    return Model(gpt, list(gpt.blocks), lambda module, n: module(_tokens(job, n)))


def transformers() -> Any:
    """Eager code asks the card whether sequences are packed.

    The null GPU's zeros would say that they are, and bring a dense mask.
    """
    import transformers as hf
    from transformers import masking_utils

    if null_gpu.is_active():
        find = masking_utils.find_packed_sequence_indices
        masking_utils.find_packed_sequence_indices = lambda ids: (
            find(ids) if torch.compiler.is_compiling() else None
        )
    return hf


def _hugging_face(job: Job) -> Model:
    hf = transformers()
    if job.model == "bert":
        module = hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=job.layers or 12))
        blocks = module.bert.encoder.layer
    else:
        dtype = torch.float32 if job.autocast else torch.bfloat16
        module = hf.AutoModelForCausalLM.from_config(_config(job), dtype=dtype)
        blocks = module.model.layers
    if job.liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(module)
    for mlp in (block.mlp for block in blocks) if job.tiles else ():
        mlp.forward = functools.partial(_in_tiles, mlp.forward)
    if job.offload:
        for block in blocks:
            block.forward = functools.partial(_with_input_on_host, block.forward)
    elif job.checkpoints:
        module.activation_checkpointing_enable({"use_reentrant": False})
    if job.lora:
        from peft import get_peft_model, LoraConfig

        adapters = LoraConfig(r=16, target_modules="all-linear")
        module = get_peft_model(module, adapters, autocast_adapter_dtype=False)

    def loss(module: Any, length: int) -> Any:
        tokens = _tokens(job, length)
        return module(input_ids=tokens, labels=tokens).loss

    return Model(module, list(blocks), loss)


def _with_input_on_host(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _in_tiles(mlp: Callable[..., Any], x: torch.Tensor) -> torch.Tensor:
    tiles = x.split(2048, 1)
    return torch.cat([checkpoint(mlp, tile, use_reentrant=False) for tile in tiles], 1)


def causal_config(name: str, is_small: bool = False) -> Any:
    """Return the config of Qwen3-30B-A3B, of Qwen3.5-9B, or of one in _CAUSAL."""
    import transformers as hf

    sizes = SMALL_DECODER if is_small else {}
    if name == "qwen30b":
        real = {"num_hidden_layers": 48, "head_dim": 128}
        cut = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        return hf.Qwen3MoeConfig(**real | (sizes | cut if is_small else {}))
    if name == "qwen9b":
        cut = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        return hf.Qwen3_5TextConfig(**sizes | cut if is_small else {})
    config = _config(Job(name, 0))
    return type(config)(**sizes) if is_small else config


def _config(job: Job) -> Any:
    import transformers as hf

    if job.model == "moe":
        return hf.Qwen3MoeConfig(
            num_hidden_layers=job.layers or 8,
            hidden_size=1024,
            moe_intermediate_size=512,
            num_experts=16,
            num_experts_per_tok=4,
            num_attention_heads=16,
            num_key_value_heads=4,
            vocab_size=32000,
            use_cache=False,
        )
    kind, layers, width, mlp, heads, key_heads, words, is_tied = _CAUSAL[job.model]
    return getattr(hf, f"{kind}Config")(
        num_hidden_layers=job.layers or layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=words,
        tie_word_embeddings=is_tied,
        max_position_embeddings=1 << 20,
        use_cache=False,
    )
