"""The real patch set, on PyTorch's real files.

The oldest and newest release need their wheels: `python3 tools/run.py wheels`.
"""

import ast
import os
import subprocess
import sys
import zipfile

import pytest

from torch_knapsack import diff
from torch_knapsack.cli import main
from torch_knapsack.series import PatchSet, show
from torch_knapsack.survey import Survey
from torch_knapsack.target import find_target
from torch_knapsack.weave import Weave


PATCH_SET = PatchSet()
OLDEST, NEWEST = PATCH_SET.releases[0], PATCH_SET.releases[-1]
EDITED = sorted({path for patch in PATCH_SET.patches for path in patch.diff})
CONCERNS = list(dict.fromkeys(p.concern for p in PATCH_SET.for_release(NEWEST)))


def stock_tree(folder, release=None):
    """Lay out, like a checkout, the files that the patches edit."""
    if release is None:
        survey = Survey(find_target(None))
        files = {path: survey.original(path).content for path in EDITED}
        version = survey.target.version
    else:
        version = show(release)
        wheels = list(PATCH_SET.root.glob(f".cache/wheels/torch-{version}*.whl"))
        if not wheels:
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"no wheel of torch {version}; run `python3 tools/run.py wheels`")
        with zipfile.ZipFile(wheels[0]) as wheel:
            files = {path: wheel.read(path) for path in EDITED}
    for path, content in (files | {"version.txt": version.encode()}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


def contents(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and not {".git", ".torch-knapsack"} & set(file.parts)
    }


def stock_repository(folder, git):
    git(stock_tree(folder, NEWEST), "init")
    git(folder, "add", "--all")
    git(folder, "commit", "--message", "Stock")
    return folder


def test_every_file_is_listed_and_every_patch_gives_its_reason(box):
    assert PATCH_SET.unlisted() == []
    assert all(patch.subject and patch.body for patch in PATCH_SET.patches)
    (box.source / "patches/stray.patch").touch()
    assert [file.name for file in PatchSet(box.source).unlisted()] == ["stray.patch"]


def test_the_overlay_imports_only_what_torch_requires():
    allowed = {*sys.stdlib_module_names, "torch", "networkx"} - {"random", "time"}
    for file in PATCH_SET.root.glob("torch_overlay/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="ascii"))):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= allowed
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.split(".")[0] in allowed


@pytest.mark.parametrize("release", [OLDEST, None, NEWEST])
def test_round_trip(tmp_path, release):
    before = contents(stock_tree(tmp_path, release))
    assert main(["apply", str(tmp_path)]) == main(["status", str(tmp_path)]) == 0
    after = contents(tmp_path)
    assert "test/functorch/test_knapsack.py" in after
    sources = [ast.parse(after[path]) for path in EDITED]
    names = [getattr(node, "name", "") for tree in sources for node in tree.body]
    assert names.count("dp_knapsack_sliding_hirschberg") == 1
    assert main(["revert", str(tmp_path)]) == 0
    assert contents(tmp_path) == before


@pytest.mark.parametrize("release", [OLDEST, NEWEST])
def test_refresh_would_write_every_hunk_as_it_is(tmp_path, release):
    stock, patches = (
        contents(stock_tree(tmp_path, release)),
        PATCH_SET.for_release(release),
    )
    for path in EDITED:
        weave = Weave(path, diff.split_lines(stock[path]), patches)
        for p, patch in enumerate(patches):
            assert weave.hunks(p) == patch.diff.get(path, [])


def test_export_gives_the_files_that_apply_gives(tmp_path, git):
    applied = stock_tree(tmp_path / "applied", NEWEST)
    assert main(["apply", str(applied)]) == main(["export", str(tmp_path / "out")]) == 0
    repository = stock_repository(tmp_path / "repository", git)
    git(repository, "am", "--whitespace=error", *sorted(tmp_path.glob("out/*.patch")))
    assert contents(repository) == contents(applied)
    commits = git(repository, "rev-list", "HEAD").split()[:-1]
    assert len(commits) == len(CONCERNS) < 10
    for commit in commits:
        assert "language model" in git(repository, "show", "--no-patch", commit)
        rows = git(repository, "show", "--numstat", "--format=", commit).splitlines()
        assert sum(int(n) for row in rows for n in row.split()[:2]) < 2000
        assert any("test/functorch/test_" in row for row in rows)


@pytest.mark.parametrize("concern", CONCERNS)
def test_each_concern_applies_with_only_what_it_requires(tmp_path, git, concern):
    assert main(["export", str(tmp_path / "out"), "--only", concern]) == 0
    mails = sorted(tmp_path.glob("out/*.patch"))
    lead = next(patch for patch in PATCH_SET.patches if patch.name == concern)
    assert len(mails) == 1 or lead.requires
    repository = stock_repository(tmp_path / "repository", git)
    git(repository, "am", *mails)
    assert set(lead.adds) <= set(contents(repository))


def test_export_does_not_mix_with_another_series(tmp_path, capsys):
    assert main(["export", str(tmp_path)]) == main(["export", str(tmp_path)]) == 0
    assert main(["export", str(tmp_path), "--only", "solver"]) == 2
    assert "choose an empty folder" in capsys.readouterr().err


def test_the_installed_package_carries_the_patch_set(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target"]
    subprocess.run([*pip, tmp_path / "site", PATCH_SET.root], check=True)
    ours, theirs = (stock_tree(tmp_path / name) for name in ("ours", "theirs"))
    main(["apply", str(ours)])
    command = [sys.executable, "-S", "-m", "torch_knapsack", "apply", theirs]
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(command, env=variables, cwd=tmp_path, check=True)
    assert contents(theirs) == contents(ours)
