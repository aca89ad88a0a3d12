"""Trains a small Hugging Face GPT-2, with dropout, at several memory budgets.

Exits with 1 if a budget is exceeded or a gradient is wrong.
"""

from __future__ import annotations

import argparse
import copy
import math
import sys
from typing import Any

from transformers import GPT2Config, GPT2LMHeadModel, logging

import torch
from benchmarks.memory import EXACT, measure, Measurement
from benchmarks.models import hugging_face


STEPS = 4


def train(
    initial: Any, tokens: torch.Tensor, backend: str, **settings: Any
) -> tuple[Measurement, list[float]]:
    model = copy.deepcopy(initial)
    workload = hugging_face(model, [], input_ids=tokens, labels=tokens)
    result = measure(workload, backend, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    losses = []
    for _ in range(STEPS):
        loss = result.step()
        optimizer.step()
        losses.append(loss.item())
    return result, losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend", choices=["aot_eager", "inductor"], default="aot_eager"
    )
    backend = parser.parse_args().backend
    logging.set_verbosity_error()
    torch.manual_seed(0)
    sizes = {"n_layer": 6, "n_embd": 128, "n_head": 4, "n_positions": 128}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=512, use_cache=False, **sizes))
    # Left unset, it is logged about in the forward pass, which breaks the graph.
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(512, (8, 128))

    plans = [("saved", 1.0), ("saved", 0.5), ("saved", 0.2), ("saved", 0.05)]
    plans += [("peak", 0.5), ("peak", 0.3)]
    rows, is_right, full = [], True, Measurement()
    for number, (kind, share) in enumerate(plans, 1):
        print(
            f"[{number}/{len(plans)}] {kind} budget {share}: compiling ...",
            end="",
            flush=True,
        )
        allowed = math.floor(share * (full.saved if kind == "saved" else full.peak))
        settings: dict[str, Any] = {"activation_memory_budget_solver": EXACT}
        if kind == "saved":
            settings["activation_memory_budget"] = share
        else:
            settings["activation_peak_memory_budget"] = allowed
        result, losses = train(model, tokens, backend, **settings)
        print(" loss", " -> ".join(f"{loss:.3f}" for loss in losses), *result.warnings)
        if number == 1:
            full, allowed = result, result.saved
        error = result.gradient_error(full)
        used = result.peak if kind == "peak" else result.saved
        is_right &= error < 1e-4 and used <= allowed
        rows.append(
            f"{kind:6}{share:<6}{allowed:15,}{result.saved:13,}{result.peak:13,}"
            f"{result.recomputed:18.1%}{error:16.1e}"
        )
    print(
        f"\n{'budget':12}{'bytes allowed':>15}{'bytes saved':>13}{'peak bytes':>13}"
        f"{'FLOPs recomputed':>18}{'gradient error':>16}",
        *rows,
        "\nsaved: activation_memory_budget, which bounds the bytes saved.",
        "peak:  activation_peak_memory_budget, which bounds the peak bytes.",
        "The peak is read from the allocator. The error is against budget 1.",
        sep="\n",
    )
    if not is_right:
        print("A budget was exceeded, or a gradient is wrong.", file=sys.stderr)
    return not is_right


if __name__ == "__main__":
    sys.exit(main())
