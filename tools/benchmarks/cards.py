"""Trains Llamas on 8,192 tokens, on cards of the sizes that people own.

Work is given against checkpoints with Liger's kernels. Exits with 1 if a run does not
fit.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys

import null_gpu

from .cuda_models import Job
from .cuda_training import launch, where


CARDS = 8, 12, 24, 80
_ROOMY = 1000
MODELS = {
    "llama1b": Job("llama1b", _ROOMY, 1, 8192, compile="none"),
    "llama8b-lora": Job("llama8b", _ROOMY, 1, 8192, lora=True, compile="none"),
    "llama8b": Job("llama8b", _ROOMY, 1, 8192, compile="none"),
    "llama70b-lora": Job("llama70b", _ROOMY, 1, 8192, lora=True, compile="none"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=MODELS, default=list(MODELS))
    names, has_missed = parser.parse_args().runs, False
    if not null_gpu.is_active():
        sys.exit("This counts FLOPs on cards of any size, so it needs the null GPU.")
    # The budget turns the first on, so the peer has it too.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ["NULL_GPU_BYTES"] = "200e9"
    print(f"On {where()}. Sizes are in GB.\n")
    print("| Model | Card | Reserved | Pinned | Fetched | Matmul FLOPs | Ratio |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in names:
        job = MODELS[name]
        peer = launch(dataclasses.replace(job, checkpoints=True, liger=True), False)
        runs = {"Checkpoints and Liger": peer}
        stack = dataclasses.replace(job, liger=True, offload=True, tiles=True)
        runs["With offloading and tiling too"] = launch(stack, False)
        for card in CARDS:
            runs[str(card)] = launch(dataclasses.replace(job, limit=card), True)
        for card_name, run in runs.items():
            sizes = run.reserved, run.pinned_bytes, run.fetched_bytes
            cells = [f"{size / 1e9:.1f}" for size in sizes]
            ratio = run.matmul_flops / peer.matmul_flops
            cells += f"{run.matmul_flops:.3e}", f"{ratio:.2f}"
            if run.error or run.warnings:
                cells, has_missed = ["Does not fit", *[""] * 4], True
            print(f"| {' | '.join([name, card_name, *cells])} |", flush=True)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
