import shutil

import pytest

from torch_knapsack.survey import State


@pytest.fixture
def stock(box, tmp_path):
    copy = shutil.copytree(box.tree, tmp_path / "stock")
    box.run("apply")
    return copy


def refreshed_files(box, *options):
    """Refresh, and check that applying the result from scratch gives the same tree."""

    def sources():
        return {k: v for k, v in box.snapshot().items() if k.endswith(".py")}

    edited = sources()
    result = box.run("refresh", *options)
    assert result.code == 0, result.err
    assert box.run("status").code == State.APPLIED
    assert "No edits" in box.run("refresh").out
    assert box.run("revert").code == box.run("apply").code == 0
    assert sources() == edited
    return [line.removeprefix("refreshed ") for line in result.out.splitlines()]


def test_without_edits_nothing_changes(box, stock):
    before = box.snapshot(box.source)
    assert box.run("refresh", "--stock", stock).code == 0
    assert box.snapshot(box.source) == before


def test_edits_go_to_the_patch_and_file_that_they_touch(box, stock):
    box.edit("torch/config.py", "budget = None\n", "budget = 1\nextra = 2\n")
    box.edit("torch/extra/helper.py", "3", "4")
    assert refreshed_files(box) == [
        "torch_overlay/extra/helper.py",
        "patches/two.patch",
    ]
    assert "Because it is wanted." in (box.source / "patches/two.patch").read_text()


def test_an_edit_elsewhere_needs_a_patch_name(box, stock):
    box.edit("torch/core.py", "return 2", "return 22")
    assert "torch/core.py:6 belongs to no single patch" in box.refuses("refresh")
    assert "no patch 'three'" in box.refuses("refresh", "--patch", "three")
    assert refreshed_files(box, "--patch", "two") == ["patches/two.patch"]


def test_a_new_patch_with_a_new_file(box, stock):
    head = "Subject: More\nAdds: torch/more.py\n\nWhy.\n"
    (box.source / "patches/three.patch").write_text(head)
    box.edit(box.source / "patches/series", "2.10-\n", "2.10-\nthree.patch\n")
    (box.tree / "torch/more.py").write_text("more = True\n")
    box.edit("torch/other.py", "a = 1\n", "a = 1\nimport more\n")
    box.edit("torch/core.py", "helper()", "helper() + 1")
    files = refreshed_files(box, "--patch", "three", "--stock", stock)
    assert files == ["torch_overlay/more.py", "patches/three.patch"]
    box.run("revert")
    assert box.snapshot() == box.snapshot(stock)


def test_a_new_hunk_quotes_enough_to_be_unique(box):
    box.install(config="size = 1\nspeed = 2\n" + "pass\n" * 4 + "end = 0\n")
    box.run("apply")
    box.edit("torch/config.py", "pass\nend", "new = 1\npass\nend")
    assert refreshed_files(box, "--patch", "two") == ["patches/two.patch"]


def test_newer_work_in_the_clone_is_not_overwritten(box, stock):
    box.edit(box.source / "torch_overlay/extra/helper.py", "3", "5")
    assert "No edits" in box.run("refresh").out
    box.edit("torch/extra/helper.py", "3", "4")
    assert "both in the tree and in the patch set" in box.refuses("refresh")


def test_needs_a_patched_tree(box):
    assert "run apply first" in box.refuses("refresh")
