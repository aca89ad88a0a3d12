"""Times steps under a budget, beside the peers whose memory it is given."""

from __future__ import annotations

import gc
import importlib
import importlib.util
import logging
import statistics
import sys
import time
from typing import Any, NamedTuple

import null_gpu
import torch

from .model import LanguageModel, narrow_dtype, Size


_SIZE = Size(layers=12, width=1024, words=50304, batch=4, length=1024)
_STEPS, _TIMED = 10, 5


class Cost(NamedTuple):
    reserved: int
    seconds: float


def now() -> float:
    torch.cuda.synchronize()
    return null_gpu.counts().seconds if null_gpu.is_active() else time.perf_counter()


def measure(budget: int | None = None, **options: Any) -> Cost:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.compiler.set_memory_budget(budget)
    with torch.device("cuda"):
        model = LanguageModel(_SIZE, **options)
        tokens = torch.randint(_SIZE.words, _SIZE[-2:])
    optimizer, times = torch.optim.AdamW(model.parameters(), fused=True), []
    try:
        for _ in range(_STEPS):
            start = now()
            with torch.autocast("cuda", narrow_dtype()):
                loss = model(tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(now() - start)
        return Cost(
            torch.cuda.max_memory_reserved(), statistics.median(times[-_TIMED:])
        )
    finally:
        del model, optimizer
        torch.compiler.set_memory_budget(None)


def main() -> int:
    logging.getLogger("torch._functorch").setLevel(logging.ERROR)
    peers: dict[str, dict[str, Any]] = {
        "No budget": {},
        "Checkpoints": {"has_checkpoints": True},
    }
    if importlib.util.find_spec("liger_kernel") is not None:
        liger = importlib.import_module("liger_kernel.transformers")
        loss = {"fused_loss": liger.LigerFusedLinearCrossEntropyLoss()}
        peers["Liger's loss"] = loss
        peers["Liger's loss and checkpoints"] = loss | peers["Checkpoints"]
    unit = "ms on a modelled clock" if null_gpu.is_active() else "ms"
    has_failed = False
    for name, options in peers.items():
        try:
            theirs = measure(**options)
        except torch.OutOfMemoryError:
            print(f"| {name} | out of memory | |", flush=True)
            continue
        ours = measure(theirs.reserved)
        verdict = f"{ours.seconds / theirs.seconds:.2f} times the time"
        if ours.reserved > theirs.reserved:
            has_failed, verdict = True, "OVER THE BUDGET"
        for row, cost, last in (name, theirs, ""), ("A budget of that", ours, verdict):
            figures = f"{cost.reserved / 1e9:.2f} GB, {cost.seconds * 1e3:.0f} {unit}"
            print(f"| {row} | {figures} | {last} |", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
