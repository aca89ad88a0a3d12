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

    def __str__(self) -> str:
        unit = "ms on a modelled clock" if null_gpu.is_active() else "ms"
        return f"{self.reserved / 1e9:.2f} GB, {self.seconds * 1e3:.0f} {unit}"


def now() -> float:
    torch.cuda.synchronize()
    return null_gpu.counts().seconds if null_gpu.is_active() else time.perf_counter()


def measure(budget: int | None = None, **options: Any) -> Cost:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.compiler.set_memory_budget(budget)
    # With room to spare, the allocator would cache more than on a card of that size.
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((budget or total) / total)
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
        torch.cuda.set_per_process_memory_fraction(1.0)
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
    has_failed = False
    for name, options in peers.items():
        try:
            theirs = measure(**options)
        except torch.OutOfMemoryError:
            print(f"| {name} | out of memory | |", flush=True)
            continue
        print(f"| {name} | {theirs} | |", flush=True)
        try:
            ours = measure(theirs.reserved)
            cells = f"{ours} | {ours.seconds / theirs.seconds:.2f} times the time"
        except torch.OutOfMemoryError:
            has_failed, cells = True, "out of memory | FAILED"
        print(f"| A budget and a card of that size | {cells} |", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
