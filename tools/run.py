"""Sets up an environment with a patched torch, then runs one task in it.

The CUDA tasks use .venv-cuda, and the null GPU if there is no card. Others use .venv.

usage: python3 tools/run.py TASK [ARGUMENTS]

  demo            run out of memory, then train with only a budget set; also --cuda
  test            run the tests, and with --slow all of them; the rest goes to pytest
  test-cuda       run the CUDA tests
  check-card      check values and time steps on a card, with the torch installed there
  lint            run ruff, also on the lines that the patches add, and mypy
  wheels          fetch the oldest and newest torch for the tests to patch
  releases        apply, test and revert on every supported release
  bench-solver    compare the knapsack solvers
  bench-ablation  time the solver without each of its accelerations
  bench-saved     check that Swin-T and T5-small stay within budget 0.05
  bench-libraries train TRL, diffusers and others under a budget and a hard limit
  bench-models    the same for 34 of Hugging Face's architectures, cut small
  bench-cuda      the same for real architectures on a CUDA card
  bench-cards     train Llamas on cards of 8 to 80 GB
  bench-recipes   train the libraries' recipes there, beside their defaults
  bench-long      train there for 2,000 steps of random lengths
  bench-peers     compare with checkpoints, Liger, offloading and tiling there
  bench-start     measure how much longer a budget takes to start there
  bench-host      measure the time that the host takes for a step there
  bench-finetune  compare the loss curves of distilgpt2 with and without a budget
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import venv
from pathlib import Path


ROOT = Path(__file__).resolve().parents[1]
MODULES = {
    "demo": "demo",
    "wheels": "wheels",
    "releases": "releases",
    "bench-solver": "benchmarks.solver",
    "bench-ablation": "benchmarks.accelerations",
    "bench-saved": "benchmarks.saved",
    "bench-libraries": "benchmarks.libraries",
    "bench-models": "benchmarks.architectures",
    "bench-cuda": "benchmarks.cuda",
    "bench-cards": "benchmarks.cards",
    "bench-recipes": "benchmarks.recipes",
    "bench-long": "benchmarks.long_run",
    "bench-peers": "benchmarks.peers",
    "bench-start": "benchmarks.start",
    "bench-host": "benchmarks.host_time",
    "bench-finetune": "benchmarks.finetune",
}
# The status with which pytest says that it has selected none.
NO_TESTS = 5
# The number of workers follows -n. An idle worker takes tests from a busy one.
PARALLEL = "-q", "--dist=worksteal", "-n"
CUDA_MODULES = (
    "demo_cuda",
    "benchmarks.cuda",
    "benchmarks.cards",
    "benchmarks.recipes",
    "benchmarks.long_run",
    "benchmarks.peers",
    "benchmarks.start",
    "benchmarks.host_time",
)


class Environment:
    def __init__(self, is_cuda: bool) -> None:
        suffix = "-cuda" * is_cuda
        self.folder = ROOT / f".venv{suffix}"
        self.requirements = f"requirements{suffix}.txt"
        python = "Scripts/python.exe" if os.name == "nt" else "bin/python"
        self.interpreter = str(self.folder / python)
        # What goes between the interpreter and a task's arguments.
        self.launcher = ["-m", "null_gpu", "--unless-there-is-a-card", "--count=2"]
        self.launcher = [*self.launcher, self.interpreter] * is_cuda

    def python(self, *arguments: str, folder: Path = ROOT, tolerated: int = 0) -> int:
        variables = os.environ | {
            "PYTHONPATH": str(ROOT / "tools"),
            # The profiler, which measures memory, would announce each start and stop.
            "KINETO_LOG_LEVEL": "6",
        }
        command = [self.interpreter, *arguments]
        code = subprocess.run(command, cwd=folder, env=variables).returncode
        if code not in (0, tolerated):
            sys.exit(code)
        return code

    def set_up(self) -> None:
        sources = [*sorted(ROOT.glob("requirements*.txt")), ROOT / "pyproject.toml"]
        wanted = b"".join(file.read_bytes() for file in sources)
        stamp = self.folder / "installed-from"
        if not stamp.is_file() or stamp.read_bytes() != wanted:
            print(
                f"Installing into {self.folder}; that takes some minutes.", flush=True
            )
            venv.create(self.folder, with_pip=True)
            self.python(
                "-m", "pip", "install", "-q", "-r", self.requirements, "-e", "."
            )
            stamp.write_bytes(wanted)
        self.python("-m", "torch_knapsack", "apply")


def check_card(arguments: list[str]) -> None:
    """It installs nothing if this Python has a torch, so that it works offline."""
    environment = Environment(is_cuda=True)
    if importlib.util.find_spec("torch") is None:
        environment.set_up()
    else:
        environment.interpreter = sys.executable
    environment.python("-m", "check_card", *arguments)


def main() -> None:
    task, *arguments = sys.argv[1:] or [""]
    if task not in (*MODULES, "test", "test-cuda", "check-card", "lint"):
        print(__doc__)
        sys.exit(0 if task in ("-h", "--help") else 2)
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("torch-knapsack needs Python 3.10 or later.")
    if task == "check-card":
        return check_card(arguments)
    module = MODULES.get(task, "")
    if task == "demo" and "--cuda" in arguments:
        arguments.remove("--cuda")
        module = "demo_cuda"
    on_a_card = task == "test-cuda" or module in CUDA_MODULES
    # timm needs torchvision, which only the CUDA environment has.
    environment = Environment(on_a_card or task == "bench-libraries")
    environment.set_up()
    python, launcher = environment.python, environment.launcher * on_a_card
    if task in ("test", "releases") and "--slow" in arguments:
        arguments.remove("--slow")
        os.environ["PYTORCH_TEST_WITH_SLOW"] = "1"
    if task == "test":
        python("-m", "pytest", *PARALLEL, "auto", "--maxprocesses=8", *arguments)
    elif task == "test-cuda":
        options = *PARALLEL, "2", "--show-capture=stderr", "-o", "testpaths=test/cuda"
        # With values the null GPU is slower, and takes real memory.
        codes = [
            python(
                *launcher[:-1],
                *flags,
                *(environment.interpreter, "-m", "pytest", "-m", marks),
                *options,
                *arguments,
                tolerated=NO_TESTS,
            )
            for flags, marks in (([], "not values"), (["--values"], "values"))
        ]
        sys.exit(min(codes))
    elif task == "lint":
        python("-m", "ruff", "check")
        python("-m", "ruff", "format", "--check")
        python("-m", "lint_patches")
        python("-m", "typecheck")
    else:
        if launcher and "--values" in arguments:
            launcher.insert(-1, "--values")
        python(*launcher, "-m", module, *arguments, folder=Path.cwd())


if __name__ == "__main__":
    main()
