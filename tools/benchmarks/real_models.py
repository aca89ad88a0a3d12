"""Models at their real width and vocabulary, cut in layers and tokens to suit a CPU.

The weights are random, since neither memory nor time depends on them.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import transformers

import torch

from .models import hugging_face, t5, unet, Workload


if TYPE_CHECKING:
    from collections.abc import Callable


def causal_lm(
    model: Any, blocks: Any, shape: tuple[int, int], autocast: bool = False
) -> Workload:
    """It returns its logits with the loss, as it does under Trainer."""
    tokens = torch.randint(model.config.vocab_size, shape)
    model.train()

    def forward() -> tuple[torch.Tensor, ...]:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            result = model(input_ids=tokens, labels=tokens)
        return result.loss, result.logits

    return Workload(model, forward, blocks)


def smollm2_model(p: float, layers: int) -> Any:
    """The Llama of SmolLM2-135M, which has 30 layers."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        attention_dropout=p,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def smollm2(p: float, lora: bool = False) -> Workload:
    model = smollm2_model(p, layers=4)
    blocks = model.model.layers
    if lora:
        import peft

        config = peft.LoraConfig(
            r=8, target_modules=["q_proj", "v_proj"], lora_dropout=p
        )
        model = peft.get_peft_model(model, config)
    return causal_lm(model, blocks, (2, 256))


def gpt2_bf16(p: float) -> Workload:
    dropout = {"resid_pdrop": p, "embd_pdrop": p, "attn_pdrop": p}
    config = transformers.GPT2Config(n_layer=2, use_cache=False, **dropout)
    model = transformers.GPT2LMHeadModel(config)
    # Left unset, it is logged about in the forward pass, which breaks the graph.
    model.loss_type = "ForCausalLM"
    # Few tokens: a CPU without bfloat16 units multiplies up to 100 times slower.
    return causal_lm(model, model.transformer.h, (1, 32), autocast=True)


def _classifier(model: Any, block_name: str, batch: int) -> Workload:
    blocks = [m for m in model.modules() if type(m).__name__ == block_name]
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return hugging_face(model, blocks, pixel_values=images, labels=labels)


def vit(p: float) -> Workload:
    """ViT-B/16, which has 12 layers."""
    config = transformers.ViTConfig(
        num_hidden_layers=3, num_labels=1000, hidden_dropout_prob=p
    )
    return _classifier(transformers.ViTForImageClassification(config), "ViTLayer", 4)


def resnet50(p: float) -> Workload:
    config = transformers.ResNetConfig(num_labels=1000)
    model = transformers.ResNetForImageClassification(config)
    return _classifier(model, "ResNetBottleNeckLayer", 4)


# Each takes the dropout probability.
REAL_MODELS: dict[str, Callable[[float], Workload]] = {
    "smollm2": smollm2,
    "smollm2-lora": lambda p: smollm2(p, lora=True),
    "gpt2-bf16": gpt2_bf16,
    "vit-base": vit,
    "resnet50": resnet50,
    "unet-64": lambda p: unet(p, batch=2, width=64),
    "t5-small": lambda p: t5(p, 4, (256, 64), num_layers=2, num_decoder_layers=2),
}
