"""Runs mypy on the tools, and on the overlay at its place in the patched torch."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from torch_knapsack.series import PatchSet
from torch_knapsack.target import find_target


def main() -> int:
    patch_set, target = PatchSet(), find_target(None)
    added = {path for patch in patch_set.patches for path in patch.adds}
    with tempfile.TemporaryDirectory() as folder:
        # mypy reports nothing inside site-packages, so torch is linked from outside.
        Path(folder, "torch").symlink_to(target.root / "torch")
        command = [
            *(sys.executable, "-m", "mypy"),
            f"--config-file={patch_set.root / 'pyproject.toml'}",
            f"--cache-dir={patch_set.root / '.mypy_cache'}",
            str(patch_set.root / "tools"),
            *sorted(path for path in added if path.startswith("torch/")),
        ]
        return subprocess.run(command, cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main())
