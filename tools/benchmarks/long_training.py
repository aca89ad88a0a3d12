"""A training loop whose lengths are random, with evaluations between its steps."""

from __future__ import annotations

import random
import resource
import statistics
import time

import torch

from .cuda_models import build, Job
from .cuda_training import Outcome, serve


QUARTERS, _STEPS_PER_EVALUATION = 4, 50


def _lengths(job: Job) -> list[int]:
    draw, late = random.Random(0), job.steps // QUARTERS
    most = [job.length // 2] * late + [job.length] * (job.steps - late)
    lengths = [min(k, 16 + int(draw.lognormvariate(0, 0.7) * k / 3)) for k in most]
    lengths[late] = job.length
    return lengths


def train(job: Job, outcome: Outcome) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        module, _, loss_of = build(job)
    trained = [p for p in module.parameters() if p.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trained, 1e-4, fused=True), []
    for number, length in enumerate(_lengths(job), 1):
        start = time.process_time()
        loss_of(module.train(), length).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.process_time() - start)
        if number % _STEPS_PER_EVALUATION == 0:
            with torch.no_grad():
                loss_of(module.eval(), length).item()
        if number % (job.steps // QUARTERS) == 0:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            figures = {
                "host_bytes": usage.ru_maxrss * 1024,
                "pinned_bytes": torch.compiler.memory_report().pinned_bytes,
                "step_seconds": statistics.median(seconds),
            }
            outcome.quarters.append(figures)
            seconds.clear()
    outcome.reserved = torch.cuda.max_memory_reserved()


if __name__ == "__main__":
    serve(train)
