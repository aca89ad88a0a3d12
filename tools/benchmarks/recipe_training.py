"""The recipes of diffusers, Transformers and Accelerate, as in their examples."""

from __future__ import annotations

import os
import tempfile
from typing import Any, TYPE_CHECKING

import null_gpu
import torch
import torch.distributed as dist
import torch.nn.functional as F

from .cuda_models import causal_config, transformers
from .cuda_training import serve, timed


if TYPE_CHECKING:
    from collections.abc import Callable

    from .cuda_models import Job
    from .cuda_training import Outcome


_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_T5_SMALL = {"d_model": 256, "d_ff": 512, "num_layers": 2, "vocab_size": 512}


def _frozen(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return what from_pretrained in bfloat16 and a move to the card would."""
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = make(*args, **kwargs)
    torch.set_default_dtype(torch.float32)
    return model.requires_grad_(False).eval()


def _tokens(job: Job, length: int) -> torch.Tensor:
    return torch.randint(500, (job.batch, length), device="cuda")


def _match_flow(
    job: Job, outcome: Outcome, model: Any, encode: Any, predict: Any
) -> None:
    """Train LoRA on a diffusion transformer, with checkpoints."""
    from peft import LoraConfig

    names = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=names))
    model.train().enable_gradient_checkpointing()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4)
    with timed(outcome):
        for _ in range(job.steps):
            latents = encode()
            noise, level = torch.randn_like(latents), torch.rand(()).item()
            times = torch.full([job.batch], level, device="cuda")
            found = predict(torch.lerp(latents, noise, level), times)
            loss = F.mse_loss(found.float(), (noise - latents).float())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1)
            optimizer.step()
            optimizer.zero_grad()
            outcome.losses.append(loss.item())


def _flux(job: Job, outcome: Outcome) -> None:
    """FLUX.1 with CLIP, T5-XXL and its VAE. The length is the side of an image."""
    import diffusers

    hf, small = transformers(), job.is_small
    t5 = hf.T5Config(feed_forward_proj="gated-gelu", **_T5_SMALL if small else _T5_XXL)
    clip = hf.CLIPTextConfig(hidden_size=768, num_hidden_layers=1 if small else 12)
    cut = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2}
    encoder, pooler = _frozen(hf.T5EncoderModel, t5), _frozen(hf.CLIPTextModel, clip)
    vae = _frozen(
        diffusers.AutoencoderKL,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32] * 4 if small else [128, 256, 512, 512],
        layers_per_block=2,
        latent_channels=16,
    )
    model = _frozen(
        diffusers.FluxTransformer2DModel,
        joint_attention_dim=t5.d_model,
        **cut if small else {},
    )

    def encode() -> torch.Tensor:
        shape = job.batch, 3, job.length, job.length
        images = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        latents = vae.encode(images).latent_dist.sample()
        return F.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)

    def predict(latents: torch.Tensor, times: torch.Tensor) -> Any:
        with torch.no_grad():
            text = encoder(_tokens(job, job.length // 2)).last_hidden_state
            pooled = pooler(_tokens(job, 77)).pooler_output
        places = [x.new_zeros(x.shape[1], 3) for x in (latents, text)]
        return model(latents, text, pooled, times, *places).sample

    _match_flow(job, outcome, model, encode, predict)


def _wan(job: Job, outcome: Outcome) -> None:
    """Wan 2.1 1.3B with UMT5-XXL and its VAE. The length is a video's frames."""
    import diffusers

    hf, small = transformers(), job.is_small
    t5 = hf.UMT5Config(**_T5_SMALL if small else _T5_XXL | {"vocab_size": 256384})
    encoder = _frozen(hf.UMT5EncoderModel, t5)
    vae = _frozen(diffusers.AutoencoderKLWan, base_dim=8 if small else 96)
    model = _frozen(
        diffusers.WanTransformer3DModel,
        num_attention_heads=2 if small else 12,
        ffn_dim=512 if small else 8960,
        num_layers=3 if small else 30,
        text_dim=t5.d_model,
    )

    def encode() -> Any:
        shape = job.batch, 3, job.length, *((32, 32) if small else (480, 832))
        videos = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        return vae.encode(videos).latent_dist.sample()

    def predict(latents: torch.Tensor, times: torch.Tensor) -> Any:
        with torch.no_grad():
            text = encoder(_tokens(job, 16 if small else 512)).last_hidden_state
        return model(latents, 1000 * times, text).sample

    _match_flow(job, outcome, model, encode, predict)


def _whisper(job: Job, outcome: Outcome) -> None:
    """All of large-v3, with Seq2SeqTrainer, float16 autocast and checkpoints."""
    hf, small = transformers(), job.is_small
    width, layers, frames = (256, 2, 100) if small else (1280, 32, 3000)
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    config = hf.WhisperConfig(
        d_model=width,
        num_mel_bins=128,
        max_source_positions=frames // 2,
        **{f"{x}coder_{name}": n for x in ("en", "de") for name, n in sizes.items()},
    )
    with torch.device("cuda"):
        model = hf.WhisperForConditionalGeneration(config)
    row = {"input_features": torch.randn(128, frames)}
    row["labels"] = torch.randint(500, [job.length])
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.Seq2SeqTrainingArguments(
            folder,
            per_device_train_batch_size=job.batch,
            max_steps=job.steps,
            activation_checkpointing=True,
            fp16=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        settings._n_gpu = 1
        trainer = hf.Seq2SeqTrainer(model, settings, train_dataset=[row] * 200)
        with timed(outcome):
            trainer.train()
    outcome.losses = [x["loss"] for x in trainer.state.log_history if "loss" in x]


def _fsdp2(job: Job, outcome: Outcome) -> None:
    """All of a model under Accelerate. On the null GPU it is the first of 8 ranks."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    from torch.testing._internal.distributed.fake_pg import FakeStore

    ranks = 8 if null_gpu.is_active() and not job.is_small else 1
    backend = "fake" if null_gpu.is_active() else "nccl"
    os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group(backend, store=FakeStore(), rank=0, world_size=ranks)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    accelerator = Accelerator(mixed_precision="bf16", fsdp_plugin=plugin)
    config = causal_config(job.model, job.is_small)
    model = transformers().AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    model, optimizer = accelerator.prepare(model, optimizer)
    with timed(outcome):
        for _ in range(job.steps):
            tokens = _tokens(job, job.length)
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            outcome.losses.append(loss.item())


def train(job: Job, outcome: Outcome) -> None:
    torch.manual_seed(0)
    recipes = {"flux": _flux, "wan": _wan, "whisper": _whisper}
    (_fsdp2 if job.wrap else recipes[job.model])(job, outcome)


if __name__ == "__main__":
    serve(train)
