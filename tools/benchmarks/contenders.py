"""The solvers under comparison, and a capped process to run one in. Linux only."""

from __future__ import annotations

import functools
import math
import multiprocessing
import re
import resource
import time
from pathlib import Path
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing import knapsack
from torch_knapsack.errors import Refusal
from torch_knapsack.survey import Survey
from torch_knapsack.target import find_target

from .knapsacks import Case


if TYPE_CHECKING:
    from collections.abc import Callable
    from multiprocessing.connection import Connection

    # Does any set-up, and returns the call to time. That returns the saved indices.
    Contender = Callable[[Case], Callable[[], list[int] | None]]


_STOCK_FILE = "torch/_functorch/_activation_checkpointing/knapsack.py"
_STOCK_NAMES = {
    "dp": "dp_knapsack",
    "ilp": "ilp_knapsack",
    "greedy": "greedy_knapsack",
    "shipped": "dp_knapsack_sliding_hirschberg",
}


def contenders() -> dict[str, Contender]:
    """The stock solvers come from this install's file as it was before apply."""
    survey = Survey(find_target(None))
    original = survey.original(_STOCK_FILE)
    if survey.record is None or original is None:
        raise Refusal("run `torch-knapsack apply` first.")
    stock: dict[str, Any] = {}
    exec(original.content, stock)
    found: dict[str, Contender] = {"ours": _ours}
    for name, function in _STOCK_NAMES.items():
        if function in stock:
            found[name] = functools.partial(_stock, stock[function])
    return found | {"or-tools": _or_tools, "one-pass": _one_pass}


def _ours(case: Case) -> Callable[[], list[int]]:
    solve: Any = knapsack.dp_knapsack_sliding_hirschberg
    return lambda: solve(case.weights, case.values, case.capacity, scale=1)[1]


def _stock(solve: Any, case: Case) -> Callable[[], list[int]]:
    memory = [weight / case.unit for weight in case.weights]
    return lambda: solve(memory, case.values, case.capacity / case.unit)[1]


def _or_tools(case: Case) -> Callable[[], list[int]]:
    from ortools.algorithms.python import knapsack_solver

    is_whole = all(value % 1 == 0 for value in case.values)
    scale = 1 if is_whole else 2**53 / sum(case.values)
    values = [math.ceil(value * scale) for value in case.values]
    kind = knapsack_solver.SolverType.KNAPSACK_MULTIDIMENSION_BRANCH_AND_BOUND_SOLVER

    def run() -> list[int]:
        solver = knapsack_solver.KnapsackSolver(kind, "")
        solver.init(values, [case.weights], [case.capacity])
        solver.solve()
        return [i for i in range(len(values)) if solver.best_solution_contains(i)]

    return run


def _one_pass(case: Case) -> Callable[[], None]:
    """One vectorized DP pass that finds the value but not the items."""

    def run() -> None:
        row = torch.zeros(case.capacity + 1, dtype=torch.int32)
        scratch = torch.empty_like(row)
        for w, value in zip(case.weights, case.values):
            if 0 < w <= case.capacity:
                torch.add(row[:-w], int(value), out=scratch[w:])
                torch.maximum(row[w:], scratch[w:], out=row[w:])

    return run


def run_capped(
    contender: Contender, case: Case, seconds: float, gigabytes: float
) -> dict[str, Any]:
    """Return outcome and megabytes, with seconds and saved if the outcome is "ok"."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_child, args=(contender, case, gigabytes, theirs))
    child.start()
    theirs.close()
    try:
        before = ours.recv()
        if ours.poll(seconds):
            result: dict[str, Any] = ours.recv()
            return result
        added = _kilobytes("VmHWM", str(child.pid)) - before
        return {"outcome": "out of time", "megabytes": added * 1024 / 1e6}
    except EOFError:
        return {"outcome": "crashed", "megabytes": None}
    finally:
        child.kill()
        child.join()


def _child(
    contender: Contender, case: Case, gigabytes: float, pipe: Connection
) -> None:
    # Loading code is not the solver's memory or time.
    contender(Case("", "", [3, 4, 5], [3, 4, 6], 8))()
    run = contender(case)
    cap = _kilobytes("VmSize") * 1024 + int(gigabytes * 1e9)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    Path("/proc/self/clear_refs").write_text("5")
    before = _kilobytes("VmHWM")
    pipe.send(before)
    times: list[float] = []
    try:
        while len(times) < 7 and sum(times) < 0.4:
            start = time.perf_counter()
            saved = run()
            times.append(time.perf_counter() - start)
        result: dict[str, Any] = {
            "outcome": "ok",
            "seconds": min(times),
            "saved": saved,
        }
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError) or "allocate" in str(error)
        result = {"outcome": "out of memory" if is_memory else str(error)}
    pipe.send(result | {"megabytes": (_kilobytes("VmHWM") - before) * 1024 / 1e6})


def _kilobytes(field: str, process: str = "self") -> int:
    match = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(match[1]) if match else 0
