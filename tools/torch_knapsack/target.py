"""Finds the PyTorch to work on, without importing it."""

from __future__ import annotations

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import Refusal


if TYPE_CHECKING:
    from collections.abc import Iterable


@dataclass(frozen=True)
class Target:
    # The folder that holds torch/.
    root: Path
    version: str
    is_checkout: bool

    def read(self, path: str) -> bytes | None:
        file = self.root / path
        return file.read_bytes() if file.is_file() else None

    def linked_folders(self, paths: Iterable[str]) -> list[Path]:
        """Return the symbolic links among the folders that lead to paths."""
        folders = {parent for path in paths for parent in Path(path).parents[:-1]}
        return sorted(self.root / f for f in folders if (self.root / f).is_symlink())

    def __str__(self) -> str:
        return f"torch {self.version} in {self.root}"


def find_target(folder: Path | None) -> Target:
    """folder holds torch/, or is torch/ itself or a virtual environment."""
    if folder is None:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise Refusal(
                f"{sys.executable} has no torch; install it, or name a checkout or a "
                f"folder that holds torch/."
            )
        # Not resolved: the file may be a link into a package cache.
        folder = Path(spec.origin).parent
    folder = folder.expanduser().absolute()
    if not folder.is_dir():
        raise Refusal(f"{folder} is not a folder.")
    roots = [folder, folder / "Lib/site-packages"]
    roots += sorted(folder.glob("lib/python*/site-packages"))
    if folder.name == "torch":
        roots.append(folder.parent)
    for root in roots:
        if version := _version_in(root):
            has_version_txt = (root / "version.txt").is_file()
            is_checkout = (root / "test").is_dir() and (root / ".git").exists()
            is_checkout |= (root / "test/functorch").is_dir()
            is_checkout |= has_version_txt and not root.name.endswith("-packages")
            return Target(root, version, is_checkout)
    raise Refusal(f"{folder} is not PyTorch: it holds no torch/ with a version.")


def _version_in(root: Path) -> str | None:
    if (
        not (root / "torch/__init__.py").is_file()
        and not (root / "torch/_functorch").is_dir()
    ):
        return None
    # In a checkout version.py dates from the last build, so version.txt comes first.
    sources = [("torch/version.py", r"(?m)^__version__\b.*?['\"](.+?)['\"]")]
    if not root.name.endswith("-packages"):
        sources.insert(0, ("version.txt", r"(\d+\.\d+\S*)"))
    for name, pattern in sources:
        if (root / name).is_file():
            text = (root / name).read_text(encoding="utf-8", errors="replace")
            if match := re.search(pattern, text):
                return match[1]
    return None
