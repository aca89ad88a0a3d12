"""The real patch set, on PyTorch's real files.

The oldest and newest release need their wheels: `python3 tools/run.py wheels`.
"""

import ast
import graphlib
import os
import py_compile
import re
import subprocess
import sys
import zipfile

import pytest

from torch_knapsack import diff
from torch_knapsack.cli import main
from torch_knapsack.series import PatchSet, show
from torch_knapsack.survey import State, Survey
from torch_knapsack.target import find_target
from torch_knapsack.weave import Weave


PATCH_SET = PatchSet()
OLDEST, NEWEST = PATCH_SET.releases[0], PATCH_SET.releases[-1]
RELEASED = {"0.1.0": "1c456cf", "0.2.0": "bf02c08", "0.3.0": "f110f4f"}
EDITED = sorted({path for patch in PATCH_SET.patches for path in patch.diff})
CONCERNS = list(dict.fromkeys(p.concern for p in PATCH_SET.for_release(NEWEST)))


def stock_tree(folder, release=None, paths=EDITED):
    """Lay out, like a checkout, the files that the patches edit."""
    if release is None:
        survey = Survey(find_target(None))
        files = {path: survey.original(path).content for path in paths}
        version = survey.target.version
    else:
        version = show(release)
        wheels = list(PATCH_SET.root.glob(f".cache/wheels/torch-{version}*.whl"))
        if not wheels:
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"no wheel of torch {version}; run `python3 tools/run.py wheels`")
        with zipfile.ZipFile(wheels[0]) as wheel:
            files = {path: wheel.read(path) for path in paths}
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


def everything(folder):
    """With the folders, which contents leaves out."""
    return contents(folder), {p.relative_to(folder) for p in folder.rglob("*")}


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
    allowed = {
        *sys.stdlib_module_names,
        "torch",
        "networkx",
        "sympy",
        "typing_extensions",
    } - {
        "random",
        "time",
    }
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


@pytest.mark.parametrize("then", ["apply", "revert"])
@pytest.mark.parametrize("commit", RELEASED.values(), ids=RELEASED)
def test_what_a_released_version_applied(tmp_path, git, commit, then):
    if subprocess.run(
        ["git", "-C", PATCH_SET.root, "cat-file", "-e", commit]
    ).returncode:
        pytest.skip(f"this copy has no commit {commit}")
    git(PATCH_SET.root, "archive", commit, "--output", tmp_path / "released.zip")
    zipfile.ZipFile(tmp_path / "released.zip").extractall(tmp_path / "released")
    patches = PatchSet(tmp_path / "released").for_release(NEWEST)
    paths = {*EDITED, *(path for patch in patches for path in patch.diff)}
    tree, fresh = (stock_tree(tmp_path / n, None, paths) for n in ("tree", "fresh"))
    stock = everything(tree)
    command = [sys.executable, "-S", "-B", "-m", "torch_knapsack", "apply", tree]
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "released/tools")}
    subprocess.run(command, env=variables, cwd=tmp_path, check=True)
    kept = {path for patch in PATCH_SET.patches for path in patch.adds} | paths
    gone = [path for path in contents(tree).keys() - kept if path.startswith("torch/")]
    assert gone
    for path in gone:
        py_compile.compile(tree / path)
    assert main(["status", str(tree)]) == State.OUTDATED
    if then == "apply":
        assert main(["apply", str(tree)]) == main(["apply", str(fresh)]) == 0
        assert everything(tree) == everything(fresh)
        for package in tree.glob("torch/_functorch/**/__init__.py"):
            py_compile.compile(package)
    assert main(["revert", str(tree)]) == 0
    assert everything(tree) == stock


def test_imports_run_one_way():
    """A part may import only those listed before it. Few may read config."""
    order = """solver knapsack switches strict context storages graph rules stock
    settings device costs plan backends chunking heads offload tape rows report
    partition runtime blocks hooks
    """.split()  # noqa: SIM905
    top = PATCH_SET.root / "torch_overlay/_functorch"
    for file in top.glob("*/*/**/*.py"):
        rank = [order.index(p) for p in file.with_suffix("").parts[-3:] if p in order][
            :1
        ]
        # Imports under TYPE_CHECKING are nested, and do not run.
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                for alias in node.names:
                    parts = [*(node.module or "").split("."), alias.name]
                    parts = [*file.parents[node.level - 1].parts[-2:], *parts]
                    used = [order.index(p) for p in parts if p in order][:1]
                    may_read = file.parent.name == "hooks" or file.stem in (
                        "recompile",
                        "backend",
                    )
                    assert "config" not in parts or may_read
                    assert used <= rank, f"{file.name} imports {'.'.join(parts)}"


def test_there_is_no_import_cycle():
    """Imports in functions and under TYPE_CHECKING count too."""
    files = {*PATCH_SET.root.glob("torch_overlay/**/*.py")}
    imports = {file: set() for file in files}
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = file.parents[node.level - 1]
                base = base.joinpath(*filter(None, (node.module or "").split(".")))
                names = [base, *(base / alias.name for alias in node.names)]
                imports[file] |= {name.with_suffix(".py") for name in names} & files
    assert sum(map(len, imports.values())) > len(files)
    graphlib.TopologicalSorter(imports).prepare()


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
    assert len(commits) == len(CONCERNS)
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


def imported_files(path):
    """Yield each file that loading this one may load, whether or not it exists."""
    pending = ast.parse(PATCH_SET.home_of(path).read_text()).body
    folder = path.split("/")[:-1]
    modules = [folder]
    for node in pending:
        # Tests import under a with. Imports under an if or a def do not run here.
        if isinstance(node, ast.With):
            pending += node.body
        elif isinstance(node, ast.ImportFrom):
            start = folder[: len(folder) + 1 - node.level] if node.level else []
            module = [*start, *filter(None, (node.module or "").split("."))]
            modules += [[*folder, *module], *([*module, x.name] for x in node.names)]
    for module in modules:
        for end in range(1, len(module) + 1):
            yield from ("/".join(module[:end]) + x for x in (".py", "/__init__.py"))


@pytest.mark.parametrize("concern", CONCERNS)
def test_each_concern_imports_only_what_it_requires(concern):
    patches = PATCH_SET.with_requirements(concern, NEWEST)
    absent = {path for patch in PATCH_SET.patches for path in patch.adds}
    absent -= {path for patch in patches for path in patch.adds}
    for path in (x for p in patches if p.concern == concern for x in p.adds):
        assert not absent.intersection(imported_files(path)), path


def test_the_stacks_apply_one_on_another(tmp_path, git, capsys):
    repository = stock_repository(tmp_path / "repository", git)
    sizes = []
    for stack in ("fixes", "solver", "planner", "tape", "run"):
        assert main(["export", str(tmp_path / stack), "--stack", stack]) == 0
        mails = sorted(tmp_path.glob(f"{stack}/*.patch"))
        git(repository, "am", *mails)
        sizes.append(len(mails))
        assert f"[PATCH {stack} 1/{len(mails)}]" in mails[0].read_text()
    assert max(sizes) < 10
    assert sum(sizes) == len(CONCERNS)
    assert main(["export", str(tmp_path / "out"), "--stack", "other"]) == 2
    assert "choose from fixes, solver, planner, tape, run" in capsys.readouterr().err


def test_the_tape_needs_no_change_to_the_compiler():
    """Beyond the fixes to stock PyTorch and the solver, which go first."""
    leads = [patch for patch in PATCH_SET.patches if patch.name in CONCERNS]
    stacks = {patch.name: patch.stack for patch in leads}
    last = [name for name in CONCERNS if stacks[name] == "tape"][-1]
    needed = PATCH_SET.with_requirements(last, NEWEST)
    later = [p for p in needed if stacks[p.concern] not in ("fixes", "solver")]
    paths = [path for patch in later for path in (*patch.diff, *patch.adds)]
    assert any(path.endswith("tape/tape.py") for path in paths)
    assert [x for x in paths if re.search("inductor|_dynamo|_aot_autograd", x)] == []


def test_the_first_commit_is_a_few_lines(tmp_path):
    assert main(["export", str(tmp_path), "--only", "solver-fix"]) == 0
    assert [file.name for file in tmp_path.iterdir()] == ["0001-solver-fix.patch"]
    (hunks,) = PATCH_SET.patches[0].diff.values()
    assert sum(line[0] != " " for hunk in hunks for line in hunk.lines) <= 40


def test_a_part_of_a_concern_exports_all_of_it(tmp_path):
    assert main(["export", str(tmp_path), "--only", "plan-report"]) == 0
    assert "memory_plan" in max(tmp_path.glob("*.patch")).read_text()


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
