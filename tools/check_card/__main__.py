"""Checks values and times steps on this machine's card, or else on the null GPU.

It needs no network, and patches a temporary copy of the installed torch. The table that
it prints can be pasted into a report. Exits with 1 if a value is wrong or a run fails.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from torch_knapsack.cli import main as torch_knapsack
from torch_knapsack.target import find_target


# These hold most of torch's bytes, and no file that a patch edits.
_LINKED = ("lib", "bin", "include")


def patched_copy(folder: Path) -> None:
    installed, copy = find_target(None).root / "torch", folder / "torch"
    shutil.copytree(
        installed, copy, ignore=lambda at, _: _LINKED if Path(at) == installed else ()
    )
    for name in _LINKED:
        (copy / name).symlink_to(installed / name)
    if code := torch_knapsack(["apply", str(folder)]):
        sys.exit(code)


def main() -> int:
    argparse.ArgumentParser(prog="check-card", description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        patched_copy(Path(folder))
        paths = os.pathsep.join([folder, str(Path(__file__).parents[1])])
        variables = os.environ | {"PYTHONPATH": paths, "TORCH_MEMORY_BUDGET": ""}

        def run(part: str, flag: str) -> int:
            command = [sys.executable, "-m", "null_gpu", "--unless-there-is-a-card"]
            command += [flag, sys.executable, "-m", f"check_card.{part}"]
            return subprocess.run(command, env=variables).returncode

        codes = run("values", "--values"), run("speed", "--count-bytes")
    return any(codes)


if __name__ == "__main__":
    sys.exit(main())
