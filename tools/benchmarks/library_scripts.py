"""Training scripts for the real libraries, with small models and no torch.compile.

With job.checkpoints, each turns on its library's own checkpointing.
"""

from __future__ import annotations

import functools
import tempfile
from typing import Any, TYPE_CHECKING

import torch
import torch.nn.functional as F

from .scripts import lightning


if TYPE_CHECKING:
    from collections.abc import Callable

    from .scripts import Job


def _llama(job: Job) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=16 * job.words,
        hidden_size=job.width,
        intermediate_size=3 * job.width,
        num_hidden_layers=job.layers,
        num_attention_heads=4,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config)


def _tokenizer(job: Job) -> Any:
    import tokenizers
    import transformers

    words = {f"w{k}": k for k in range(job.words)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w1"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", eos_token="w2"
    )


def _texts(job: Job, length: int) -> list[str]:
    rows = torch.cat([*job.batches(3 * job.steps, (length,))]).clamp(min=3)
    return [" ".join(f"w{k}" for k in row) + " " for row in rows.tolist()]


def _run(
    job: Job, make: Callable[..., Any], settings: Any, **options: Any
) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = settings(
            folder,
            use_cpu=job.device == "cpu",
            per_device_train_batch_size=job.batch,
            max_steps=job.steps,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        trainer = make(args=arguments)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def sft(job: Job) -> list[float]:
    """TRL's defaults include checkpointing and bfloat16."""
    import datasets
    import trl

    data = datasets.Dataset.from_dict({"text": _texts(job, 127)})
    make = functools.partial(
        trl.SFTTrainer,
        _llama(job),
        train_dataset=data,
        processing_class=_tokenizer(job),
    )
    return _run(job, make, trl.SFTConfig)


def dpo(job: Job) -> list[float]:
    import datasets
    import trl

    texts = _texts(job, 40)
    names = ("prompt", "chosen", "rejected")
    data = datasets.Dataset.from_dict({n: texts[k::3] for k, n in enumerate(names)})
    make = functools.partial(
        trl.DPOTrainer,
        _llama(job),
        _llama(job),
        train_dataset=data,
        processing_class=_tokenizer(job),
    )
    return _run(job, make, trl.DPOConfig)


def trainer(job: Job, has_adapters: bool) -> list[float]:
    import peft
    import transformers

    model = _llama(job)
    if has_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    data = [{"input_ids": x, "labels": x} for x in torch.cat([*job.batches(job.steps)])]
    return _run(
        job,
        functools.partial(transformers.Trainer, model, train_dataset=data),
        transformers.TrainingArguments,
        gradient_checkpointing=job.checkpoints,
        bf16=not has_adapters,
    )


def _loop(job: Job, model: Any, loss_of: Callable[[torch.Tensor], Any]) -> list[float]:
    """It keeps each step's outputs until the next are made, as plain loops do."""
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), 1e-4), []
    for tokens in job.batches(job.steps):
        outputs = loss_of(tokens)
        loss = getattr(outputs, "loss", outputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _causal(job: Job, model: Any, wrap: Any = lambda model: model) -> list[float]:
    if job.checkpoints:
        model.gradient_checkpointing_enable()
    model = wrap(model)
    return _loop(job, model, lambda x: model(input_ids=x, labels=x))


def experts(job: Job) -> list[float]:
    import transformers

    config = transformers.Qwen3MoeConfig(
        vocab_size=job.words,
        hidden_size=job.width,
        moe_intermediate_size=2 * job.width,
        num_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=job.layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return _causal(job, transformers.AutoModelForCausalLM.from_config(config))


def distributed(job: Job, shards: bool) -> list[float]:
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    def wrap(model: Any) -> Any:
        if not shards:
            return torch.nn.parallel.DistributedDataParallel(model)
        mesh = dist.init_device_mesh(job.device, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    dist.init_process_group("gloo")
    losses = _causal(job, _llama(job), wrap)
    dist.destroy_process_group()
    return losses


def whisper(job: Job) -> list[float]:
    import transformers

    each = {"layers": job.layers, "attention_heads": 4, "ffn_dim": 4 * job.width}
    config = transformers.WhisperConfig(
        vocab_size=job.words,
        d_model=job.width,
        max_source_positions=200,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
        use_cache=False,
        **{
            f"{side}_{k}": x for side in ("encoder", "decoder") for k, x in each.items()
        },
    )
    model = transformers.WhisperForConditionalGeneration(config)
    if job.checkpoints:
        model.gradient_checkpointing_enable()
    return _loop(job, model, lambda x: model(torch.randn(len(x), 80, 400), labels=x))


def unet(job: Job) -> list[float]:
    import diffusers

    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(job.width, job.width),
        layers_per_block=1,
        cross_attention_dim=job.width,
    )
    if job.checkpoints:
        model.enable_gradient_checkpointing()

    def loss_of(tokens: torch.Tensor) -> Any:
        x, text = (
            torch.randn(len(tokens), 4, 32, 32),
            torch.randn(len(tokens), 8, job.width),
        )
        return F.mse_loss(model(x, tokens[:, 0], text).sample, x)

    return _loop(job, model, loss_of)


def flux(job: Job) -> list[float]:
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=job.layers // 2,
        num_single_layers=job.layers,
        attention_head_dim=16,
        num_attention_heads=job.width // 16,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    if job.checkpoints:
        model.enable_gradient_checkpointing()

    def loss_of(tokens: torch.Tensor) -> Any:
        count = len(tokens)
        x, text = torch.randn(count, 256, 16), torch.randn(count, 16, 32)
        places = torch.rand(256, 3), torch.rand(16, 3)
        return F.mse_loss(
            model(x, text, text[:, 0], torch.rand(count), *places).sample, x
        )

    return _loop(job, model, loss_of)


def convnext(job: Job) -> list[float]:
    import timm

    model = timm.create_model(
        "convnext_atto", depths=(2, 2, 2, 2), dims=(32, 32, 32, 32), drop_path_rate=0.1
    )
    model.set_grad_checkpointing(job.checkpoints)
    return _loop(
        job,
        model,
        lambda x: F.cross_entropy(model(torch.randn(len(x), 3, 128, 128)), x[:, 0]),
    )


LIBRARY_SCRIPTS: dict[str, Callable[[Job], list[float]]] = {
    "trl-sft": sft,
    "trl-dpo": dpo,
    "trainer-bf16": functools.partial(trainer, has_adapters=False),
    "trainer-peft": functools.partial(trainer, has_adapters=True),
    "keeps-outputs": lambda job: _causal(job, _llama(job)),
    "experts": experts,
    "whisper": whisper,
    "unet": unet,
    "flux": flux,
    "timm": convnext,
    "eager-lightning": functools.partial(lightning, is_compiled=False),
    "eager-ddp": functools.partial(distributed, shards=False),
    "eager-fsdp2": functools.partial(distributed, shards=True),
}
