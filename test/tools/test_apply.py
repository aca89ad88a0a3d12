import json
import os
import py_compile
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch_knapsack
from torch_knapsack.survey import State


RECORD = "torch/.torch-knapsack/record.json"


def test_apply_then_revert_restores_everything(box):
    (box.tree / "torch/core.py").chmod(0o755)
    before, mtime = box.snapshot(), (box.tree / "torch/core.py").stat().st_mtime_ns
    assert box.run("status").code == State.NOT_APPLIED
    assert box.run("apply").code == 0
    assert "return helper()" in box.text("torch/core.py")
    assert "return 3" in box.text("torch/extra/helper.py")
    assert not (box.tree / "test").exists()
    assert box.run("status").code == State.APPLIED
    py_compile.compile(box.tree / "torch/extra/helper.py")
    assert box.run("revert").code == 0
    assert box.snapshot() == before
    assert (box.tree / "torch/core.py").stat().st_mtime_ns == mtime
    assert "Nothing to revert" in box.run("revert").out


def test_applying_twice_writes_nothing(box, monkeypatch):
    box.run("apply")
    monkeypatch.delattr(os, "replace")
    assert "Already applied" in box.run("apply").out


def test_dry_run_lists_the_changes_and_makes_none(box):
    before = box.snapshot()
    assert box.run("apply", "--dry-run").out.splitlines()[:3] == [
        "add torch/extra/helper.py",
        "change torch/core.py",
        "change torch/config.py",
    ]
    assert box.snapshot() == before
    box.run("apply")
    assert "remove torch/extra/helper.py" in box.run("revert", "--dry-run").out
    assert box.run("status").code == State.APPLIED


def test_upgrade_drops_what_the_new_set_lacks(box):
    before = box.snapshot()
    box.run("apply")
    (box.source / "patches/series").write_text("releases: 2.12.0\ntwo.patch\n")
    box.edit(box.source / "patches/two.patch", "None", "0.5")
    assert box.run("status").code == State.OUTDATED
    assert box.run("apply").code == 0
    assert box.run("status").code == State.APPLIED
    assert box.text("torch/config.py") == "size = 1\nbudget = 0.5\nspeed = 2\n"
    assert "helper" not in box.text("torch/core.py")
    assert not (box.tree / "torch/extra/helper.py").exists()
    box.run("revert")
    assert box.snapshot() == before


@pytest.mark.parametrize("command", ["apply", "revert"])
@pytest.mark.parametrize("path", ["torch/core.py", "torch/extra/helper.py"])
def test_an_edit_is_overwritten_only_by_force_and_is_kept(box, command, path):
    box.run("apply")
    box.edit(path, "def ", "def my_")
    status = box.run("status")
    assert status.code == State.EDITED
    assert path in status.out
    assert re.search(f"{path}.*--force", box.refuses(command))
    kept = re.search(r"are in (.*)\.", box.run(command, "--force").out)[1]
    assert "def my_" in Path(kept, path).read_text()
    assert box.run("status").code == {"apply": 0, "revert": 1}[command]


def test_a_file_of_the_users_in_our_place_is_kept(box):
    (box.tree / "torch/extra").mkdir()
    (box.tree / "torch/extra/helper.py").write_text("mine\n")
    before = box.snapshot()
    assert "--force" in box.refuses("apply")
    box.run("apply", "--force")
    box.run("revert")
    assert box.snapshot() == before


def test_a_module_that_our_package_would_hide_is_named(box):
    (box.source / "torch_overlay/extra/__init__.py").write_text("")
    helper = "torch/extra/helper.py"
    (patch,) = (x for x in box.source.glob("patches/*") if helper in x.read_text())
    box.edit(patch, helper, f"{helper}\n torch/extra/__init__.py")
    (box.tree / "torch/extra.py").write_text("theirs\n")
    assert "would hide its torch/extra.py" in box.refuses("apply")


@pytest.mark.parametrize("version", ["2.12.0", "2.10.0"])
@pytest.mark.parametrize("reapply", [True, False])
def test_a_reinstall_is_never_undone(box, version, reapply):
    box.run("apply")
    box.install(version, config="size = 1\nspeed = 2\nnewer = 3\n")
    assert box.run("status").code == State.REINSTALLED
    if reapply:
        assert box.run("apply").code == 0
        assert box.run("status").code == State.APPLIED
    assert box.run("revert").code == 0
    assert box.text("torch/config.py") == "size = 1\nspeed = 2\nnewer = 3\n"
    assert not (box.tree / "torch/extra").exists()


@pytest.mark.parametrize(
    "version,series",
    [
        ("2.9.1", "2.9.1"),
        ("2.10.0+cpu", "2.10.0"),
        ("2.11.2", "2.10.0"),
        ("2.12.0.dev20260101+cu130", "2.12.0"),
        ("2.17.0a0+git1234567", "2.12.0"),
    ],
)
def test_nearest_series(box, version, series):
    box.install(version)
    assert f"series for {series} " in box.run("apply").out
    assert ("budget" in box.text("torch/config.py")) == (series != "2.9.1")


def test_a_nightly_may_still_be_like_the_release_before(box):
    box.install("2.10.0.dev20250901", config="size = 5\n")
    assert "series for 2.9.1 " in box.run("apply").out


@pytest.mark.parametrize(
    "config,problem",
    [
        ("size = 1 \nspeed = 2\n", "does not match"),
        ("size = 1\nspeed = 2\n" * 2, "is ambiguous in"),
    ],
)
def test_no_fuzz(box, config, problem):
    box.install("2.13.0", config=config)
    assert f"hunk 1 of two.patch {problem} torch/config.py" in box.refuses("apply")


@pytest.mark.parametrize("command", ["apply", "status"])
def test_older_release(box, command):
    box.install("2.8.0")
    assert "older than 2.9.1" in box.refuses(command)


@pytest.mark.parametrize("command", ["apply", "revert", "status"])
def test_not_pytorch(box, command):
    shutil.rmtree(box.tree / "torch")
    assert "is not PyTorch" in box.refuses(command)


@pytest.mark.parametrize("path", ["torch", "torch/config.py"])
def test_read_only(box, path):
    (box.tree / path).chmod(0o555)
    assert "read-only" in box.refuses("apply")
    (box.tree / path).chmod(0o755)


def test_crlf(box):
    box.install(newline="\r\n")
    before = box.snapshot()
    box.run("apply")
    for path in ("torch/core.py", "torch/extra/helper.py"):
        content = (box.tree / path).read_bytes()
        assert b"helper" in content
        assert content.count(b"\n") == content.count(b"\r\n")
    assert box.run("status").code == State.APPLIED
    box.run("revert")
    assert box.snapshot() == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_never_writes_through_a_link_into_a_cache(box, tmp_path, link):
    cached = (box.tree / "torch/core.py").rename(tmp_path / "cached.py")
    link(cached, box.tree / "torch/core.py")
    before, content = box.snapshot(), cached.read_bytes()
    box.run("apply")
    assert "helper" in box.text("torch/core.py")
    assert cached.read_bytes() == content
    box.run("revert")
    assert box.snapshot() == before


@pytest.mark.parametrize("folder", ["torch", "torch/extra"])
def test_names_the_real_folder_behind_a_link(box, tmp_path, folder):
    (box.tree / folder).mkdir(exist_ok=True)
    real = (box.tree / folder).rename(tmp_path / "elsewhere")
    (box.tree / folder).symlink_to(real)
    before = box.snapshot(real)
    for command in (["apply", "--dry-run"], ["apply"], ["revert"]):
        assert f"are in {real.resolve()}." in box.run(*command).out
    assert box.snapshot(real) == before
    assert (box.tree / folder).is_symlink()


def test_unchecked_bytecode_does_not_hide_the_patch(box):
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compiled = py_compile.compile(box.tree / "torch/core.py", invalidation_mode=mode)
    box.run("apply")
    assert not Path(compiled).exists()


def run_without_git(*arguments, path=()):
    tools = Path(torch_knapsack.__file__).parents[1]
    variables = {"PATH": "", "PYTHONPATH": os.pathsep.join(map(str, [tools, *path]))}
    # -S leaves out site-packages, and with it the real torch.
    command = [sys.executable, "-S", "-B", "-m", "torch_knapsack", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_inside_another_repository_and_without_git(box, git):
    git(box.tree.parent, "init")
    assert run_without_git(*box.arguments("apply")).returncode == 0
    assert "helper" in box.text("torch/core.py")


def test_editable_checkout_gets_the_tests_and_is_not_imported(box, tmp_path, git):
    box.tree = box.tree.rename(tmp_path / "pytorch")
    (box.tree / "version.txt").write_text("2.17.0a0\n")
    (box.tree / "torch/version.py").unlink()
    (box.tree / "torch/__init__.py").write_text("raise ImportError('not built')\n")
    git(box.tree, "init")
    before = box.snapshot()
    result = run_without_git("apply", "--source", box.source, path=[box.tree])
    assert "torch 2.17.0a0" in result.stdout
    assert box.text("test/functorch/test_helper.py") == "# A test.\n"
    assert "knapsack" not in git(box.tree, "ls-files", "--others", "--exclude-standard")
    box.run("revert")
    assert box.snapshot() == before


def test_no_torch_at_all():
    result = run_without_git("apply")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "has no torch" in result.stderr


def test_format_1_record_is_reverted(box):
    before = box.snapshot()
    (box.tree / "torch/config.py").write_text("size = 1\nbudget = None\nspeed = 2\n")
    (box.tree / RECORD).parent.mkdir()
    shutil.copy(Path(__file__).with_name("record_format_1.json"), box.tree / RECORD)
    assert box.run("status").code == State.OUTDATED
    assert box.run("revert").code == 0
    assert box.snapshot() == before


@pytest.mark.parametrize(
    "change,message",
    [
        ({"format": 2}, "upgrade torch-knapsack"),
        ({"files": 3}, "damaged"),
        ({"made_folders": ["../elsewhere"]}, "damaged"),
    ],
)
def test_unreadable_record(box, change, message):
    box.run("apply")
    (box.tree / RECORD).write_text(json.dumps(json.loads(box.text(RECORD)) | change))
    assert message in box.refuses("revert")
