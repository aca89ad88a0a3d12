"""A small made-up PyTorch and a patch set for it, to exercise the command quickly."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from torch_knapsack.cli import main


STOCK = {
    "torch/__init__.py": "",
    "torch/core.py": "def first():\n    return 1\n\n\ndef second():\n    return 2\n",
    "torch/config.py": "size = 1\nspeed = 2\n",
    "torch/other.py": "a = 1\nb = 2\n",
}
SOURCE = {
    "pyproject.toml": "",
    "patches/series": "releases: 2.9.1 2.10.0 2.12.0\none.patch\ntwo.patch 2.10-\n",
    "patches/one.patch": """\
Subject: Call the helper
Adds: torch/extra/helper.py
 test/functorch/test_helper.py

Because it helps.

--- a/torch/core.py
+++ b/torch/core.py
@@ -1,3 +1,3 @@
 def first():
-    return 1
+    return helper()
\x20
""",
    "patches/two.patch": """\
Subject: Add a setting

Because it is wanted.

--- a/torch/config.py
+++ b/torch/config.py
@@ -1,2 +1,3 @@
 size = 1
+budget = None
 speed = 2
""",
    "torch_overlay/extra/helper.py": "def helper():\n    return 3\n",
    "test/functorch/test_helper.py": "# A test.\n",
}


def write_files(folder, files, newline="\n"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.replace("\n", newline).encode())
    return folder


class Sandbox:
    def __init__(self, folder, capsys):
        self.source = write_files(folder / "source", SOURCE)
        self.tree = folder / "my env é" / "site-packages"
        self._capsys = capsys
        self.install()

    def install(self, version="2.12.0", newline="\n", **replaced):
        """As pip does: replace PyTorch's own files, and leave any others."""
        files = STOCK | {f"torch/{name}.py": text for name, text in replaced.items()}
        files["torch/version.py"] = f"__version__ = '{version}'\n"
        write_files(self.tree, files, newline)

    def arguments(self, command, *options):
        source = [] if command == "revert" else ["--source", str(self.source)]
        return [command, str(self.tree), *source, *map(str, options)]

    def run(self, command, *options):
        code = main(self.arguments(command, *options))
        out, err = self._capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    def refuses(self, command, *options):
        """Check that one line of error is all that happens, and return it."""
        before = self.snapshot(), self.snapshot(self.source)
        result = self.run(command, *options)
        assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
        assert (self.snapshot(), self.snapshot(self.source)) == before
        return result.err

    def snapshot(self, folder=None):
        folder = folder or self.tree
        return {
            path.relative_to(folder).as_posix(): (
                path.read_bytes() if path.is_file() else None,
                path.stat().st_mode,
                path.is_symlink(),
            )
            for path in folder.rglob("*")
        }

    def text(self, path):
        return (self.tree / path).read_text()

    def edit(self, path, old, new):
        file = Path(self.tree, path)
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def box(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return Sandbox(tmp_path, capsys)


@pytest.fixture
def git():
    def run(folder, *arguments):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        command = ["git", "-C", folder, *who, *arguments]
        variables = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
