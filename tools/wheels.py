"""Fetches the oldest and the newest supported torch wheel into .cache/wheels.

The tests patch their Python files. The wheels are not installed.
"""

from __future__ import annotations

import subprocess
import sys

from torch_knapsack.series import PatchSet, show


def main() -> int:
    patch_set = PatchSet()
    folder = patch_set.root / ".cache/wheels"
    oldest, newest = show(patch_set.releases[0]), show(patch_set.releases[-1])
    requests = {
        oldest: [f"torch=={oldest}"],
        newest: ["-r", str(patch_set.root / "requirements-newest.txt")],
    }
    for version, request in requests.items():
        if not any(folder.glob(f"torch-{version}*.whl")):
            print(f"Fetching torch {version}", flush=True)
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--dest", str(folder), *request])
        if not any(folder.glob(f"torch-{version}*.whl")):
            print(f"pip did not fetch torch {version}.", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
