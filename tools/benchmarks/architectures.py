"""Trains Hugging Face's architectures, cut small, within the peak of their checkpoints.

The budget is 1.05 times the peak under gradient_checkpointing_enable(). The run under
it has no checkpoints, and keeps the cache that its config asks for. Exits with 1 if it
does not fit, warns, or has a gradient that is not eager's, bit for bit.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import hashlib
import os
import subprocess
import sys
import time
import warnings
from typing import Any, NamedTuple

import transformers

import tensor_bytes
import torch
from torch._functorch import config as settings


_WIDTH, _LAYERS, _VOCABULARY, _BATCH, _LENGTH, _STEPS = 64, 8, 96, 4, 256, 5
# Each config takes those of these that it has.
_SIZES: dict[str, Any] = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size"), _WIDTH),
    **dict.fromkeys(("word_embed_proj_dim", "pooler_hidden_size"), _WIDTH),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "n_inner"), 4 * _WIDTH),
    **dict.fromkeys(
        ("encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"), 4 * _WIDTH
    ),
    **dict.fromkeys(("moe_intermediate_size", "shared_intermediate_size"), _WIDTH),
    **dict.fromkeys(("shared_expert_intermediate_size", "mamba_d_ssm"), 2 * _WIDTH),
    **dict.fromkeys(("num_hidden_layers", "num_decoder_layers"), _LAYERS),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), _LAYERS),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "v_head_dim", "mamba_d_head"), 32),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "mamba_chunk_size"), 32),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("mamba_d_state", "state_size", "mamba_n_heads"), 4),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "first_k_dense_replace"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 0),
    "num_experts_per_tok": 2,
    "eos_token_id": 1,
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": 2 * _LENGTH,
}
_OWN_SIZES: dict[str, dict[str, Any]] = {
    "mamba": {"intermediate_size": 2 * _WIDTH},
    "falcon_mamba": {"intermediate_size": 2 * _WIDTH},
    "mamba2": {"num_heads": 4, "chunk_size": 32},
    "deepseek_v3": {"head_dim": 16},
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "bamba": {"attn_layer_indices": [2, 5]},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "t5": {"decoder_start_token_id": 0},
}
_KINDS = {
    "AutoModelForCausalLM": (
        "llama qwen2 qwen3 mistral gemma2 gemma3_text phi3 gpt2 gpt_neox gptj opt "
        "bloom falcon olmo2 cohere starcoder2 "
        "mixtral qwen3_moe olmoe granitemoe deepseek_v3 gpt_oss "
        "mamba mamba2 jamba bamba qwen3_next lfm2"
    ),
    "AutoModelForMaskedLM": "bert deberta-v2 modernbert",
    "AutoModelForSeq2SeqLM": "t5 bart pegasus",
}
ARCHITECTURES = {name: kind for kind, names in _KINDS.items() for name in names.split()}


class Run(NamedTuple):
    peak: int
    # A hash of every step's loss and gradients.
    digest: str
    seconds: float


def build(name: str) -> Any:
    default = transformers.AutoConfig.for_model(name)
    sizes = {default.attribute_map.get(key, key): n for key, n in _SIZES.items()}
    sizes = {key: n for key, n in sizes.items() if key in vars(default)}
    config = transformers.AutoConfig.for_model(name, **sizes | _OWN_SIZES.get(name, {}))
    return getattr(transformers, ARCHITECTURES[name]).from_config(config).train()


def train(name: str, has_checkpoints: bool) -> Run:
    gc.collect()
    torch.manual_seed(0)
    model, digest = build(name), hashlib.sha256()
    if has_checkpoints:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    tensor_bytes.take_peak()
    start = time.process_time()
    for _ in range(_STEPS):
        tokens = torch.randint(2, _VOCABULARY, (_BATCH, _LENGTH))
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        for x in (loss, *(p.grad for p in model.parameters() if p.grad is not None)):
            digest.update(x.detach().numpy().tobytes())
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.process_time() - start
    return Run(tensor_bytes.take_peak(), digest.hexdigest(), seconds)


def compare(name: str) -> tuple[list[str], list[str]]:
    """Return the cells of a row, and its misses."""
    eager, checkpoints = train(name, False), train(name, True)
    budget = int(1.05 * checkpoints.peak)
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        torch.compiler.set_memory_budget(budget)
        stack.callback(torch.compiler.set_memory_budget, None)
        ours = train(name, False)
    missed = ["over the budget"] * (ours.peak > budget)
    missed += ["other gradients"] * (ours.digest != eager.digest)
    missed += ["a warning"] * any("budget" in str(each.message) for each in caught)
    cells = [f"{run.peak / 1e6:.1f} MB" for run in (eager, checkpoints)]
    ratios = ours.peak / checkpoints.peak, ours.seconds / checkpoints.seconds
    return [*cells, *(f"{ratio:.2f}" for ratio in ratios)], missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(ARCHITECTURES)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    if not tensor_bytes.is_loaded():
        variables = os.environ | tensor_bytes.preloading()
        return subprocess.run(sys.orig_argv, env=variables, check=False).returncode
    has_missed = False
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    # Chunking changes roundings.
    settings.activation_peak_memory_split_rows = False
    print("| Model | Eager | Checkpoints | Our peak, to theirs | Our time | Missed |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in parser.parse_args().models:
        cells, missed = compare(name)
        print(f"| {' | '.join([name, *cells, '; '.join(missed)])} |", flush=True)
        has_missed |= bool(missed)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
