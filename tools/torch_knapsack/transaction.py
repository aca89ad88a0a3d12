"""Changes a target's files so that neither an error nor a kill can damage it.

The record is written first and names every content that a file may have until the
change ends, so the next run can finish or undo it. Each file is replaced by a
rename, which is atomic and replaces a linked file rather than writing through it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from .errors import Refusal
from .record import File, FOLDER, PATH, Record


if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from .survey import Survey
    from .target import Target


# Files to write by path. None deletes one.
Changes = dict[str, File | None]

_IGNORE = f"{FOLDER}/.gitignore"


@contextlib.contextmanager
def locked(target: Target) -> Iterator[None]:
    """Make runs on one target take turns, as when every rank of a job applies."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    folder = os.open(target.root / "torch", os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder.
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def check_writable(target: Target, changes: Changes) -> None:
    for path in [*changes, PATH]:
        file = target.root / path
        if file.is_dir():
            raise Refusal(f"{file} is a folder, where a file belongs.")
        folder = next(parent for parent in file.parents if parent.exists())
        for place in (
            (folder, file) if file.exists() and not file.is_symlink() else (folder,)
        ):
            if not os.access(place, os.W_OK) or not place.stat().st_mode & 0o222:
                raise Refusal(f"{place} is read-only, so nothing was changed.")


def commit(survey: Survey, changes: Changes, after: Record | None) -> None:
    """Make changes, then leave the record after, or none."""
    root = survey.target.root
    during = _covering(survey, after)
    steps: Changes = {
        _IGNORE: File(b"*\n"),
        PATH: File(during.to_bytes()),
        **changes,
    }
    undo: Changes = {}
    try:
        for path, file in steps.items():
            undo[path] = survey.current(path)
            _write(root / path, file)
        for path in during.files:
            _temporary(root / path).unlink(missing_ok=True)
        if after is not None:
            _write(root / PATH, File(after.to_bytes()))
    except BaseException:
        # If this fails as well, the record stays and the next run recovers.
        with contextlib.suppress(OSError):
            for path, file in reversed(undo.items()):
                if survey.current(path) != file:
                    _write(root / path, file)
            _remove_if_empty(root, [*during.made_folders, FOLDER])
        raise
    # An upgrade may have emptied some too.
    _remove_if_empty(root, during.made_folders)
    if after is None:
        remove_record(survey.target)


def remove_record(target: Target) -> None:
    for path in (PATH, _IGNORE):
        if (target.root / FOLDER).is_dir():
            _write(target.root / path, None)
    _remove_if_empty(target.root, [FOLDER])


def _covering(survey: Survey, after: Record | None) -> Record:
    """Return a record that holds before, during and after the change."""
    base = after or survey.record
    if base is None:
        raise AssertionError("there is nothing to change")
    files = dict(survey.entries)
    for path, entry in after.files.items() if after else ():
        old = files.get(path, entry)
        files[path] = replace(
            entry,
            digests=sorted({*old.digests, *entry.digests}),
            marks=sorted({*old.marks, *entry.marks}),
        )
    version = survey.target.version
    return replace(base, torch_version=version, complete=False, files=files)


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.torch-knapsack")


def _write(path: Path, file: File | None) -> None:
    temporary = _temporary(path)
    temporary.unlink(missing_ok=True)
    _drop_bytecode(path, deleting=file is None)
    if file is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        source = path.parent / file.link if file.link else None
        if (
            file.link
            and source
            and source.is_file()
            and source.read_bytes() == file.content
        ):
            temporary.symlink_to(file.link)
        else:
            with temporary.open("wb") as stream:
                stream.write(file.content)
                stream.flush()
                os.fsync(stream.fileno())
            temporary.chmod(file.mode)
            if file.mtime_ns is not None:
                os.utime(temporary, ns=(file.mtime_ns, file.mtime_ns))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _drop_bytecode(path: Path, deleting: bool) -> None:
    """Python notices a changed source, unless its bytecode is marked unchecked."""
    cache = path.parent / "__pycache__"
    for compiled in list(cache.glob(f"{path.stem}.*.pyc")):
        if deleting or compiled.read_bytes()[4:8] == b"\1\0\0\0":
            compiled.unlink()
            _remove_if_empty(path.parent, [cache.name])


def _remove_if_empty(root: Path, folders: list[str]) -> None:
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            (root / folder).rmdir()
