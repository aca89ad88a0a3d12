"""An ordinary training loop, in its own process, on a card of a given size.

The loop knows nothing of the budget, which comes from TORCH_MEMORY_BUDGET.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import json
import math
import os
import subprocess
import sys
import time
import traceback
import warnings
from typing import Any, TYPE_CHECKING

import null_gpu
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from .cuda_models import build, Job


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


# The shares of the longest length that successive batches have, if lengths vary.
_SHARES = (0.5, 0.25, 0.75, 0.375, 1, 0.625, 0.875, 1, 1, 1)
# A run goes on until its plans are final, but no longer than this.
_MOST_STEPS = 16
# As a rule, a recipe's plans are final after so many steps.
_STEPS_TO_START = 4
_PAGE = 20 << 20


@dataclasses.dataclass
class Outcome:
    losses: list[float] = dataclasses.field(default_factory=list)
    # The most over all steps, and what the last step allocated.
    reserved: int = 0
    last_peak: int = 0
    warnings: list[str] = dataclasses.field(default_factory=list)
    # Until the last step has ended, with that of the compilers' processes.
    cpu_seconds: float = 0
    # The CPU time from the start of the first step until the plans and the code stay.
    start_seconds: float = 0
    cache_misses: int = 0
    longest: int = 0
    # Of the last step. Only the null GPU counts them.
    matmul_flops: float = 0
    fetched_bytes: float = 0
    # Of the last step. It means nothing on the null GPU.
    seconds: float = 0
    # The least CPU time that the process took for a step.
    host_seconds: float = math.inf
    # From the report.
    report: str = ""
    predicted_peak: int = 0
    measured_peak: int = 0
    recompute_share: float = 0
    pinned_bytes: int = 0
    # Of a long run: some figures at the end of each quarter, by name.
    quarters: list[dict[str, float]] = dataclasses.field(default_factory=list)
    # The error with its notes, if the run ran out of memory.
    error: str = ""


def largest(fits: Callable[[int], bool], guess: int, share: float = 0.03) -> int:
    """Return the longest sequence that fits, to that share of it, trying near guess."""
    low, high, length, step = 0, 0, guess, guess // 32
    while not high or high - low > max(share * low, 256):
        low, high = (length, high) if fits(length) else (low, length)
        down = max(high - step, high // 2)
        length = (low + high) // 2 if low and high else low + step if low else down
        step *= 2
    return low


def where() -> str:
    if null_gpu.is_active():
        return "the null GPU, which counts bytes but computes no values"
    return f"a real card, {torch.cuda.get_device_name()}"


def launch(
    job: Job, has_budget: bool, cache: str | None = None, module: str = __spec__.name
) -> Outcome:
    """cache is a folder for the compile caches. module is one that calls serve."""
    budget = f"{job.budget or job.limit}GB"
    variables = os.environ | {"TORCH_MEMORY_BUDGET": budget * has_budget}
    variables["TORCH_MEMORY_AUTO_COMPILE"] = str(job.auto_compile)
    if null_gpu.is_active():
        # Its pinned memory costs the host nothing.
        variables.setdefault("TORCH_MEMORY_HOST_BUDGET", "1000GB")
    if cache is not None:
        variables["TORCHINDUCTOR_CACHE_DIR"] = variables["TRITON_CACHE_DIR"] = cache
        variables["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    command = [sys.executable, "-m", module, json.dumps(dataclasses.asdict(job))]
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True)
    return Outcome(**json.loads(done.stdout.splitlines()[-1]))


def _wrap(module: Any, blocks: list[Any], how: str) -> Any:
    if null_gpu.is_active():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        # Rank 0 of 8, whose peers are imaginary.
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    else:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    if how == "ddp":
        ddp = torch.nn.parallel.DistributedDataParallel(module, init_sync=False)
        if null_gpu.is_active():
            _do_without_values(ddp)
        return ddp
    from torch.distributed.fsdp import fully_shard

    for part in (*blocks, module):
        fully_shard(part)
    return module


def _do_without_values(ddp: Any) -> None:
    """DDP would read its new buckets' order from the card, and sums from its peers."""
    ddp.register_comm_hook(None, noop_hook)
    type(ddp.reducer)._rebuild_buckets = lambda reducer: False


def train(job: Job, outcome: Outcome) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        module, blocks, loss_of = build(job)
    module.train()
    for block in blocks if job.compile == "blocks" else ():
        block.compile()
    if job.wrap:
        module = _wrap(module, blocks, job.wrap)
    trained = [p for p in module.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    if job.compile == "model":
        module = torch.compile(module)
    scaler = torch.amp.GradScaler(enabled=job.autocast == "float16")
    dtype = getattr(torch, job.autocast or "bfloat16")

    def step(length: int) -> float:
        for _ in range(job.accumulate):
            with torch.autocast("cuda", dtype, enabled=bool(job.autocast)):
                loss = loss_of(module, length)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    def fits(length: int) -> bool:
        optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        with contextlib.suppress(torch.OutOfMemoryError):
            return bool([step(length) for _ in range(job.steps)])
        return False

    if job.finds_longest:
        outcome.longest = largest(fits, job.length, share=0)
        return
    begun, compiles = _cpu_seconds(), -1
    is_planning = bool(os.environ.get("TORCH_MEMORY_BUDGET"))
    for number in range(_MOST_STEPS):
        if number >= job.steps and not is_planning:
            break
        torch.cuda.reset_peak_memory_stats()
        before, start = counts(), time.perf_counter()
        host = time.process_time()
        share = _SHARES[number % len(_SHARES)] if job.varies else 1
        outcome.losses.append(step(int(share * job.length)))
        outcome.seconds = time.perf_counter() - start
        outcome.host_seconds = min(outcome.host_seconds, time.process_time() - host)
        outcome.last_peak = torch.cuda.max_memory_allocated()
        outcome.reserved = max(outcome.reserved, torch.cuda.max_memory_reserved())
        outcome.matmul_flops = counts().matmul_flops - before.matmul_flops
        outcome.fetched_bytes = counts().bytes_to_device - before.bytes_to_device
        has_compiled = compiles != (compiles := counters["aot_autograd"]["total"])
        if has_compiled or is_planning:
            outcome.start_seconds = _cpu_seconds() - begun
        is_planning = is_planning and not torch.compiler.memory_report().is_final
    outcome.cpu_seconds = _cpu_seconds()
    if os.environ.get("TORCH_MEMORY_BUDGET"):
        # It counts the weights on the host only while the model is alive.
        outcome.report = str(torch.compiler.memory_report())
    outcome.cache_misses = counters["aot_autograd"]["autograd_cache_miss"]


@contextlib.contextmanager
def timed(outcome: Outcome) -> Iterator[None]:
    """Fill in the figures of a whole run of a recipe."""
    start, ends = time.process_time(), []
    with register_optimizer_step_post_hook(lambda *_: ends.append(time.process_time())):
        yield
    outcome.start_seconds = ends[:_STEPS_TO_START][-1] - start
    outcome.cpu_seconds = time.process_time() - start
    outcome.reserved = torch.cuda.max_memory_reserved()
    outcome.matmul_flops = counts().matmul_flops


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def counts() -> Any:
    return null_gpu.counts() if null_gpu.is_active() else null_gpu.Counts()


def limit_card(gigabytes: float) -> None:
    """The allocator may pass its limit by a page, which a card would not allow."""
    size = gigabytes * 1e9 - _PAGE
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0))


def serve(train: Callable[[Job, Outcome], None]) -> None:
    """Run the job that launch has given this process, and print its outcome."""
    job, outcome = Job(**json.loads(sys.argv[1])), Outcome()
    limit_card(job.limit)
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as own:
        if job.sanitize:
            from .sanitizer import Sanitizer

            own.enter_context(Sanitizer())
        try:
            train(job, outcome)
        except torch.OutOfMemoryError as error:
            outcome.error = "".join(traceback.format_exception_only(error))
    outcome.warnings = [str(w.message) for w in caught if "budget" in str(w.message)]
    if os.environ.get("TORCH_MEMORY_BUDGET"):
        report = torch.compiler.memory_report()
        outcome.predicted_peak = report.predicted_peak or 0
        outcome.measured_peak = report.measured_peak or 0
        outcome.recompute_share = report.recompute_share
        outcome.pinned_bytes = report.pinned_bytes
    print(json.dumps(dataclasses.asdict(outcome)), flush=True)
    # After an error in a backward pass, autograd's thread may abort Python's shutdown.
    os._exit(0)


if __name__ == "__main__":
    serve(train)
