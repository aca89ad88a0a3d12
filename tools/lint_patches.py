"""Runs ruff on the files that the patches edit, and reports on the added lines."""

from __future__ import annotations

import json
import subprocess
import sys

from torch_knapsack import diff
from torch_knapsack.series import PatchSet
from torch_knapsack.survey import Survey
from torch_knapsack.target import find_target


def main() -> int:
    patch_set, target = PatchSet(), find_target(None)
    edited = {path for patch in patch_set.patches for path in patch.diff}
    survey, problems = Survey(target), 0
    for path in sorted(edited):
        file = target.root / path
        # PyTorch's own limit, where its formatter leaves a line alone.
        command = ["ruff", "check", "--output-format=json", "--line-length=120"]
        command += [
            f"--config={patch_set.root / 'pyproject.toml'}",
            "--ignore=E402,I001,RUF100",
        ]
        result = subprocess.run(
            [sys.executable, "-m", *command, file], capture_output=True
        )
        lines = diff.split_lines(file.read_bytes())
        original = survey.original(path)
        stock = set(diff.split_lines(original.content) if original else ())
        for finding in json.loads(result.stdout):
            if lines[(row := finding["location"]["row"]) - 1] not in stock:
                print(f"{path}:{row}: {finding['code']} {finding['message']}")
                problems += 1
    return problems > 0


if __name__ == "__main__":
    sys.exit(main())
