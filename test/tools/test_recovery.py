"""Fails or kills the command at each of its writes in turn."""

import errno
import itertools
import os

import pytest

from torch_knapsack.cli import main
from torch_knapsack.survey import State


def before_write(number, action, monkeypatch):
    writes = itertools.count()

    def intercept(original):
        def call(*args, **kwargs):
            if next(writes) == number:
                action()
            return original(*args, **kwargs)

        return call

    for name in ("replace", "fsync", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, intercept(getattr(os, name)))


def is_killed(box, command, number, monkeypatch):
    if (child := os.fork()) == 0:
        try:
            before_write(number, lambda: os.kill(os.getpid(), 9), monkeypatch)
            main(box.arguments(command))
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def prepare(box, operation):
    """Return the command that carries out operation."""
    if operation != "apply":
        assert box.run("apply").code == 0
    if operation == "upgrade":
        box.edit(box.source / "patches/two.patch", "budget = ", "budget = not ")
        box.edit(box.source / "torch_overlay/extra/helper.py", "return ", "return -")
    return "revert" if operation == "revert" else "apply"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("operation", ["apply", "upgrade", "revert"])
@pytest.mark.parametrize("reapply", [True, False])
def test_the_next_run_recovers_from_a_kill(box, monkeypatch, operation, reapply):
    stock, states = box.snapshot(), set()
    for number in itertools.count():
        if not is_killed(box, prepare(box, operation), number, monkeypatch):
            break
        states.add(box.run("status").code)
        if "helper" in box.text("torch/core.py"):
            assert (box.tree / "torch/extra/helper.py").exists()
        if reapply:
            assert box.run("apply").code == 0
            assert box.run("status").code == State.APPLIED
        assert box.run("revert").code == 0
        assert box.snapshot() == stock
    assert State.INTERRUPTED in states
    assert states.isdisjoint([State.EDITED, State.REINSTALLED])


@pytest.mark.parametrize("operation", ["apply", "upgrade", "revert"])
def test_a_full_disk_changes_nothing(box, monkeypatch, operation):
    command = prepare(box, operation)
    before, fsync = box.snapshot(), os.fsync
    for number in itertools.count():
        calls = itertools.count()

        def fail_once(file, calls=calls, number=number):
            if next(calls) == number:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(file)

        monkeypatch.setattr(os, "fsync", fail_once)
        result = box.run(command)
        if result.code == 0:
            break
        assert "No space left" in result.err
        assert box.snapshot() == before
    assert number >= 3
