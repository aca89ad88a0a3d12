"""Compares each means of saving memory with no budget, element by element."""

from __future__ import annotations

import dataclasses
import gc
import logging
import sys
import traceback
import warnings
from typing import Any, NamedTuple, TYPE_CHECKING

import null_gpu
import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory_budget.offload import mapped

from .model import LanguageModel, narrow_dtype, Size


if TYPE_CHECKING:
    from collections.abc import Callable


# An element may be off by this share of the largest in its tensor.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# No run can meet it, so each means goes as far as it can.
LOWEST = 2**20
_SMALL, _LONG = Size(3, 64, 96, 16, 64), Size(4, 64, 96, 128, 64)
_WIDE, _WIDE_HEAD = Size(2, 256, 96, 1, 64), Size(1, 64, 2048, 8, 64)


class Run(NamedTuple):
    """What a short training run has left."""

    # Each step's loss and gradients.
    results: list[torch.Tensor]
    peak: int
    report: Any
    model: LanguageModel
    optimizer: torch.optim.Optimizer


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    # Whether a run has really used the means that is to be checked.
    was_used: Callable[[Run], object]
    size: Size = _SMALL
    # The budget, as a share of the peak with none. 0 stands for the lowest.
    share: float = 0
    is_narrow: bool = False
    dropout: float = 0.1
    steps: int = 4
    offloads: bool = False
    has_checkpoints: bool = False
    # "", or "blocks" for the budget's own compile, or a mode of torch.compile.
    compiles: str = ""

    @property
    def dtype(self) -> torch.dtype:
        return narrow_dtype() if self.is_narrow else torch.float32


def _drops(run: Run) -> object:
    return run.report.dropped_bytes


def _moves_state(run: Run) -> bool:
    states = run.optimizer.state.values()
    return any(mapped.is_on_host(x) for state in states for x in state.values())


def _moves_weights(run: Run) -> bool:
    return bool(run.report.host_weights and _moves_state(run))


def _moves_activations(run: Run) -> bool:
    return bool(run.report.host_bytes > run.report.parameters)


def _recomputes(run: Run) -> object:
    return run.report.recompute_share


CASES = [
    Case("Replay of all ops", _drops),
    Case("Replay of all ops, under autocast", _drops, is_narrow=True),
    Case("Replay of some ops", _drops, _LONG, share=0.8),
    Case(
        "Checkpoints that are skipped",
        lambda run: run.report.is_final and not run.report.left_alone,
        share=100,
        steps=6,
        has_checkpoints=True,
    ),
    Case("A chunked head", lambda run: run.model.had_lazy_logits, _WIDE_HEAD),
    Case(
        "A chunked head, under autocast",
        lambda run: run.model.had_lazy_logits,
        _WIDE_HEAD,
        is_narrow=True,
    ),
    Case("Activations on the host", _moves_activations, _LONG, offloads=True),
    Case("Weights and their state on the host", _moves_weights, _WIDE, offloads=True),
    Case(
        "The same, under autocast and the script's checkpoints",
        _moves_weights,
        _WIDE,
        is_narrow=True,
        offloads=True,
        has_checkpoints=True,
    ),
    Case("A compiled plan", _recomputes, _WIDE_HEAD, steps=2, compiles="default"),
    Case(
        "A compiled plan, under autocast",
        _recomputes,
        _WIDE_HEAD,
        is_narrow=True,
        steps=2,
        compiles="default",
    ),
    Case(
        "A compiled plan, in CUDA graphs",
        lambda run: any(
            any(x["segment_pool_id"]) for x in torch.cuda.memory_snapshot()
        ),
        Size(1, 64, 96, 4, 64),
        dropout=0,
        compiles="reduce-overhead",
    ),
    Case(
        "Compiled blocks, with activations on the host",
        lambda run: run.report.graphs and _moves_activations(run),
        steps=2,
        offloads=True,
        compiles="blocks",
    ),
]


def train(case: Case, budget: int | None) -> Run:
    torch._dynamo.reset()
    gc.collect()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = LanguageModel(case.size, case.dropout, case.has_checkpoints)
    # In a narrow dtype, roundings would grow from one step to the next.
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * (not case.is_narrow), 0.9)
    forward: Any = model
    if budget and case.compiles not in ("", "blocks"):
        forward = torch.compile(model, mode=case.compiles)
    settings = {
        "activation_memory_host_budget": "4GB" if case.offloads else 0,
        "activation_memory_auto_compile": case.compiles == "blocks",
    }
    results = []
    torch.cuda.reset_peak_memory_stats()
    with config.patch(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The memory budget")
        torch.compiler.set_memory_budget(budget)
        for step in range(case.steps):
            torch.manual_seed(step)
            tokens = torch.randint(case.size.words, case.size[-2:], device="cuda")
            with torch.autocast("cuda", narrow_dtype(), case.is_narrow):
                loss = forward(tokens)
            # As a gradient scaler would, so that float16 does not underflow.
            (1024 * loss if case.is_narrow else loss).backward()
            found: Any = [loss, *(x.grad for x in model.parameters())]
            # To wait for a value would hide a race, so these are read at the end.
            results += [x.detach().clone() for x in found]
            optimizer.step()
            optimizer.zero_grad()
            del loss, found
        report = torch.compiler.memory_report() if budget else None
    return Run(results, torch.cuda.max_memory_allocated(), report, model, optimizer)


def largest_error(got: list[torch.Tensor], want: list[torch.Tensor]) -> float:
    """Return the most that an element is off, as a share of its tensor's largest."""
    pairs = zip(got, want, strict=True)
    errors = [(x - y).abs().max() / y.abs().max().clamp(1e-30) for x, y in pairs]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def check(case: Case) -> tuple[float, str]:
    """Return the largest error, and what is wrong, if anything."""
    want = train(case, None)
    try:
        got = train(case, max(int(case.share * want.peak), LOWEST))
        was_used = case.was_used(got)
    finally:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The memory budget")
            torch.compiler.set_memory_budget(None)
    error = largest_error(got.results, want.results)
    if error > TOLERANCES[case.dtype]:
        return error, "WRONG"
    return error, "" if was_used else "NOT USED"


def main() -> int:
    logging.getLogger("torch._functorch").setLevel(logging.ERROR)
    card = torch.cuda.get_device_name()
    if null_gpu.is_active():
        card = "the null GPU, where the CPU computes the values and NO TIME IS REAL"
    print(f"\ntorch {torch.__version__} on {card}\n")
    print("| Check | Figures | Verdict |\n|---|---|---|", flush=True)
    has_failed = False
    for case in CASES:
        try:
            error, fault = check(case)
            figures = f"error {error:.1e}, of {TOLERANCES[case.dtype]:.0e} allowed"
        except Exception as raised:
            traceback.print_exc()
            figures, fault = type(raised).__name__, "FAILED"
        print(f"| {case.name} | {figures} | {fault or 'right'} |", flush=True)
        has_failed |= bool(fault)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
