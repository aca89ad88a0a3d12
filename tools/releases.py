"""Applies, tests and reverts on real wheels, one temporary environment at a time."""

from __future__ import annotations

import argparse
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import TYPE_CHECKING

from torch_knapsack.series import parse_version, Patch, PatchSet, show
from torch_knapsack.target import find_target


if TYPE_CHECKING:
    from collections.abc import Callable


# The solver, and a step under each kind of budget with each backend.
QUICK = (
    "knapsack or fits_and_keeps or goes_below_the_logits or returned_logits "
    "or test_memory_budget_cache or pieces_that_ddp or kept_but_not_read "
    "or leaves_no_trace or tell_name_adamw or come_back_twice "
    "or grouped_queries or a_transpose_swaps or test_tape or test_step_memory_eager "
    "or a_loss_on_rows or unusual_uses or test_host_memory"
)


class Environment:
    def __init__(self, folder: Path, release: str, patch_set: PatchSet) -> None:
        self.folder, self.root = folder, patch_set.root
        venv.create(folder / "venv", with_pip=True)
        wanted = [f"torch=={release}", "-r", "requirements-test.txt", "."]
        if release == show(patch_set.releases[-1]):
            wanted += ["-r", "requirements-newest.txt"]
        self.check("pip", "install", "--quiet", "--no-compile", *wanted)

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        python = "Scripts/python.exe" if os.name == "nt" else "bin/python"
        variables = os.environ | {
            "PYTHONPATH": "",
            # Bytecode goes elsewhere, so that the comparison can cover every file.
            "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
        }
        return subprocess.run(
            [self.folder / "venv" / python, "-m", *arguments],
            cwd=self.root,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def check(self, *arguments: str) -> None:
        if (result := self.run(*arguments)).returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{result.stdout}")

    def test(self, *arguments: str, should_pass: bool = True) -> tuple[bool, str]:
        """Return whether the tests did as they should, and pytest's totals."""
        result = self.run("pytest", "-q", "--tb=short", "-W", "ignore", *arguments)
        last_line = result.stdout.strip().splitlines()[-1]
        totals = ", ".join(re.findall(r"\d+ [a-z]+", last_line))
        if should_pass:
            as_expected = result.returncode == 0
        else:
            # Tests that cannot be collected or set up show nothing about the patch.
            as_expected = "failed" in totals and "error" not in totals
        if not as_expected:
            print(result.stdout, file=sys.stderr)
        return as_expected, totals

    def digests(self) -> dict[Path, bytes]:
        torch = find_target(self.folder / "venv").root / "torch"
        return {
            path: hashlib.sha256(path.read_bytes()).digest() if path.is_file() else b""
            for path in torch.rglob("*")
        }

    def apply_only(self, patches: list[Patch], release: str) -> None:
        source = self.folder / "source"
        for part in ("patches", "torch_overlay", "test"):
            shutil.copytree(self.root / part, source / part, dirs_exist_ok=True)
        lines = [f"releases: {release}", *(f"{patch.name}.patch" for patch in patches)]
        (source / "patches/series").write_text("\n".join(lines))
        self.check("torch_knapsack", "apply", "--source", str(source))


def check_release(
    environment: Environment, release: str, jobs: str, selection: tuple[str, ...] = ()
) -> bool:
    before = environment.digests()
    environment.check("torch_knapsack", "apply")
    environment.check("torch_knapsack", "status")
    workers = "--dist=worksteal", "-n", jobs
    passed, totals = environment.test("test/functorch", *selection, *workers)
    environment.check("torch_knapsack", "revert")
    is_same = environment.digests() == before
    print(
        f"| {release} | {totals} | {'identical' if is_same else 'DIFFERS'} |",
        flush=True,
    )
    return passed and is_same


def check_concerns(
    environment: Environment, release: str, jobs: str, names: list[str]
) -> bool:
    """Each concern's tests must fail without it, and pass with only it."""
    patch_set, results = PatchSet(), []
    version = parse_version(release)
    for lead in patch_set.for_release(version):
        if lead.concern != lead.name or lead.name not in names:
            continue
        patches = patch_set.with_requirements(lead.name, version)
        added = [path for p in patches if p.concern == lead.name for path in p.adds]
        tests = [path for path in added if Path(path).name.startswith("test_")]
        environment.apply_only([p for p in patches if p.concern != lead.name], release)
        failed, without = environment.test(*tests, "-x", should_pass=False)
        environment.apply_only(patches, release)
        passed, alone = environment.test(*tests, "-n", jobs)
        print(f"| {release} {lead.name} | {without} | {alone} |", flush=True)
        results += [failed, passed]
    return all(results)


def main() -> int:
    patch_set = PatchSet()
    known = [show(release) for release in patch_set.releases]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help="default: all in patches/series")
    parser.add_argument("--jobs", default="auto", help="test processes")
    parser.add_argument(
        "--each-concern",
        action="store_true",
        help="test each concern alone and absent (default: on the newest release)",
    )
    concerns = [*dict.fromkeys(patch.concern for patch in patch_set.patches)]
    parser.add_argument(
        "--concerns",
        nargs="+",
        choices=concerns,
        default=concerns,
        metavar="CONCERN",
        help="for --each-concern (default: all)",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="only the solver's tests and a few more (default: on the newest release)",
    )
    args = parser.parse_args()
    check: Callable[[Environment, str, str], bool]
    if args.each_concern:
        check = functools.partial(check_concerns, names=args.concerns)
        releases = args.releases or known[-1:]
        print("| Concern | Without it, to the first failure | With it alone |")
    else:
        check = functools.partial(check_release, selection=("-k", QUICK) * args.quick)
        releases = args.releases or (known[-1:] if args.quick else known)
        print("| Release | Tests after apply | Files after revert |")
    print("|---|---|---|", flush=True)
    results = []
    for release in releases:
        with tempfile.TemporaryDirectory() as folder:
            environment = Environment(Path(folder), release, patch_set)
            results.append(check(environment, release, args.jobs))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
