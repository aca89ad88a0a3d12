"""TRL's trainers with their defaults, on padded batches whose lengths vary."""

from __future__ import annotations

import functools
import itertools
import random
import tempfile
from typing import Any, TYPE_CHECKING

import null_gpu
import torch

from .cuda_models import causal_config, SMALL_DECODER, transformers
from .cuda_training import serve, timed


if TYPE_CHECKING:
    from .cuda_models import Job
    from .cuda_training import Outcome


# The token that stands for a patch of an image.
_IMAGE = 3


def _in_four_bits(model: Any, where: str) -> Any:
    """Return what from_pretrained makes of a BitsAndBytesConfig, with no checkpoint."""
    import bitsandbytes
    from transformers import BitsAndBytesConfig
    from transformers.quantizers import AutoHfQuantizer

    bnb: Any = bitsandbytes
    how = {"compress_statistics": True, "quant_type": "nf4"}
    for name, old in [*model.named_modules()]:
        if isinstance(old, torch.nn.Linear) and name != "lm_head":
            sizes = old.in_features, old.out_features
            new = bnb.nn.Linear4bit(*sizes, False, torch.bfloat16, device="meta", **how)
            weight = torch.randn_like(old.weight, device=where) / 64
            packed, state = bnb.functional.quantize_4bit(weight, **how)
            new.quant_state, new.weight = (
                state,
                bnb.nn.Params4bit(
                    packed, quant_state=state, bnb_quantized=True, module=new, **how
                ),
            )
            model.set_submodule(name, new)
    for module in model.modules():
        for name, x in [*module._parameters.items(), *module._buffers.items()]:
            if x is not None and x.is_meta:
                made = torch.randn_like(x, device=where) / 64
                is_weight = isinstance(x, torch.nn.Parameter)
                setattr(module, name, torch.nn.Parameter(made) if is_weight else made)
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model.is_loaded_in_4bit = model.is_quantized = True
    model.quantization_method, model.config.quantization_config = "bitsandbytes", config
    model.hf_quantizer = AutoHfQuantizer.from_config(config)
    return model


def _rows(job: Job) -> list[dict[str, str]]:
    draw = random.Random(0)

    def text(most: int) -> str:
        return " a" * min(most, 16 + int(draw.lognormvariate(0, 0.7) * most / 3))

    lengths = {"text": job.length}
    if job.trainer == "dpo":
        lengths = {"prompt": job.length // 4}
        lengths |= {"chosen": job.length, "rejected": job.length}
    elif job.trainer == "grpo":
        lengths = {"prompt": job.length}
    return [{name: text(most) for name, most in lengths.items()} for _ in range(200)]


def _model(job: Job) -> Any:
    hf = transformers()
    if job.model != "llava":
        config = causal_config(job.model, job.is_small)
        config.use_cache = job.trainer == "grpo"
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # The defaults are those of LLaVA 1.5 7B.
    config = hf.LlavaConfig(image_token_index=_IMAGE)
    if job.is_small:
        config.text_config = hf.LlamaConfig(**SMALL_DECODER)
        sizes = {"hidden_size": 256, "intermediate_size": 512, "image_size": 28}
        config.vision_config.update({"num_hidden_layers": 3, **sizes})
    return hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


def _with_images(collate: Any, vision: Any, rows: list[Any]) -> Any:
    side = vision.image_size
    image = [_IMAGE] * (side // vision.patch_size) ** 2
    batch = collate([{"input_ids": image + row["input_ids"]} for row in rows])
    return batch | {"pixel_values": torch.randn(len(rows), 3, side, side)}


def _do_without_values(job: Job) -> None:
    """Stand in for what the libraries would read from the card."""
    from transformers.models.llava import modeling_llava
    from trl.trainer import grpo_trainer

    modeling_llava.torch_compilable_check = lambda *_: None
    turns = itertools.cycle([*[True] * job.length, False])
    generation = transformers().GenerationMixin
    generation._has_unfinished_sequences = lambda *_, **__: next(turns)
    grpo_trainer.nanmin, grpo_trainer.nanmax = torch.min, torch.max
    generate = grpo_trainer.GRPOTrainer._generate_single_turn

    def to_full_length(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        completions, *rest = generate(*args, **kwargs)
        return [[2] * job.length for _ in completions], *rest

    grpo_trainer.GRPOTrainer._generate_single_turn = to_full_length


def train(job: Job, outcome: Outcome) -> None:
    import tokenizers
    import trl.trainer.utils
    from datasets import Dataset, disable_progress_bars
    from peft import LoraConfig

    hf = transformers()
    hf.set_seed(0)
    hf.logging.set_verbosity_error()
    disable_progress_bars()
    if null_gpu.is_active():
        # That path picks rows by a mask, which reads as zeros here.
        trl.trainer.utils._use_triton = lambda device: False
        if not job.is_small:
            _do_without_values(job)
    words = tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1, "a": 2}, "a")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    # The null GPU takes minutes to compute a step of these trainers.
    where = "cpu" if job.is_small and null_gpu.is_active() else "cuda"
    with torch.device("meta" if job.is_quantized else where):
        model = _model(job)
    rows, kind, is_grpo = _rows(job), job.trainer.upper(), job.trainer == "grpo"
    length = {"max_completion_length" if is_grpo else "max_length": job.length}
    rewards = {"reward_funcs": _reward} if is_grpo else {}
    with tempfile.TemporaryDirectory() as folder:
        settings = getattr(trl, f"{kind}Config")(
            folder,
            per_device_train_batch_size=job.batch,
            per_device_eval_batch_size=job.batch,
            max_steps=job.steps,
            use_cpu=where == "cpu",
            optim="adamw_8bit" if job.is_quantized else "adamw_torch_fused",
            eval_strategy="steps",
            eval_steps=job.steps - 2,
            logging_steps=1 if job.is_small else 10,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **length,
        )
        # The null GPU's second card would make it use DataParallel.
        settings._n_gpu = 1
        trainer = getattr(trl, f"{kind}Trainer")(
            _in_four_bits(model, where) if job.is_quantized else model,
            args=settings,
            train_dataset=Dataset.from_list(rows),
            eval_dataset=Dataset.from_list(rows[: 1 if is_grpo else 8]),
            processing_class=hf.PreTrainedTokenizerFast(
                tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>"
            ),
            peft_config=LoraConfig(
                r=16,
                # PEFT has no dropout for the weights of experts.
                lora_dropout=0.05 * (job.model != "qwen30b"),
                target_modules="all-linear",
                task_type="CAUSAL_LM",
            ),
            **rewards,
        )
        if job.model == "llava":
            parts = trainer.data_collator, model.config.vision_config
            trainer.data_collator = functools.partial(_with_images, *parts)
        with timed(outcome):
            trainer.train()
    # GRPO's loss is 0 whatever its gradients are.
    logs = [x for x in trainer.state.log_history if "loss" in x]
    outcome.losses = [x[name] for name in ("grad_norm", "loss") for x in logs]


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


if __name__ == "__main__":
    serve(train)
