"""Works out, without writing, what a target holds and what it should hold."""

from __future__ import annotations

import enum
import os
import stat
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import diff
from .errors import Refusal
from .record import digest, Entry, File, load_record, Record
from .series import show


if TYPE_CHECKING:
    from .series import Patch, PatchSet
    from .target import Target


class State(enum.IntEnum):
    """The values are the exit codes of status. 2 stands for an error."""

    APPLIED = 0
    NOT_APPLIED = 1
    OUTDATED = 3
    EDITED = 4
    REINSTALLED = 5
    INTERRUPTED = 6


@dataclass
class Wanted:
    release: str
    files: dict[str, bytes]
    added: list[str]


class Survey:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.record = record = load_record(target)
        self.entries = entries = dict(record.files) if record else {}
        self.edited: list[str] = []
        self.is_reinstalled = False
        if record is None:
            return

        # A reinstall replaces PyTorch's own files, and may leave the ones we added.
        patched = [path for path, entry in entries.items() if entry.marks]
        stock = [path for path in patched if not self._bears_marks(path)]
        self.is_reinstalled = bool(stock) and (
            target.version != record.torch_version
            or (record.complete and stock == patched)
        )
        for path, entry in record.files.items():
            content = target.read(path)
            if content is not None and digest(content) in entry.digests:
                continue
            if self.is_reinstalled and path in stock:
                del entries[path]
            elif content != (entry.original and entry.original.content) or (
                record.complete and not self.is_reinstalled
            ):
                self.edited.append(path)

    def _bears_marks(self, path: str) -> bool:
        lines = diff.split_lines(self.target.read(path) or b"")
        return not set(self.entries[path].marks).isdisjoint(map(_mark, lines))

    def current(self, path: str) -> File | None:
        file, content = self.target.root / path, self.target.read(path)
        if content is None:
            return None
        info = file.stat()
        link = os.readlink(file) if file.is_symlink() else None
        return File(content, stat.S_IMODE(info.st_mode), info.st_mtime_ns, link)

    def original(self, path: str) -> File | None:
        """Return the file as it would be without the patch set."""
        entry = self.entries.get(path)
        return entry.original if entry else self.current(path)

    def wanted(self, patch_set: PatchSet) -> Wanted:
        """Apply, in memory, the nearest series that fits."""
        problems = []
        for release in patch_set.nearest_releases(self.target.version):
            try:
                patches = patch_set.for_release(release)
                return self.patched(patch_set, patches, show(release))
            except Refusal as problem:
                problems.append(
                    f"the series for {show(release)} does not fit "
                    f"{self.target}: {problem}"
                )
        raise Refusal(problems[0])

    def patched(
        self, patch_set: PatchSet, patches: list[Patch], release: str
    ) -> Wanted:
        texts: dict[str, list[str]] = {}
        newlines: dict[str, str] = {}
        for patch in patches:
            name = f"{patch.name}.patch"
            for path, hunks in patch.diff.items():
                if path not in texts:
                    if (original := self.original(path)) is None:
                        raise Refusal(f"{name} edits {path}, which is missing.")
                    texts[path] = diff.split_lines(original.content)
                    newlines[path] = diff.newline_of(original.content)
                texts[path] = diff.apply(hunks, texts[path], name, path)
        newline = next(iter(newlines.values()), "\n")
        # Added files come first, so that no hook is written before what it calls.
        files = {
            path: diff.join_lines(patch_set.added_lines(path), newline)
            for patch in patches
            for path in patch.adds
            if self.target.is_checkout or path.startswith("torch/")
        }
        added = list(files)
        for package in (x.removesuffix("/__init__.py") for x in added):
            if package not in files and self.original(f"{package}.py") is not None:
                raise Refusal(f"our package {package} would hide its {package}.py.")
        for path, lines in texts.items():
            files[path] = diff.join_lines(lines, newlines[path])
        return Wanted(release, files, added)

    def record_of(self, wanted: Wanted) -> Record:
        """Return the record that describes the target once it holds wanted."""
        entries = {}
        folders = dict.fromkeys(self.record.made_folders if self.record else [])
        for path, content in wanted.files.items():
            entries[path] = entry = Entry(self.original(path), [digest(content)])
            if entry.original and path not in wanted.added:
                new = set(diff.split_lines(content))
                new -= set(diff.split_lines(entry.original.content))
                # Short lines might well turn up in another release too.
                telling = [line for line in new if len(line.strip()) > 30]
                entry.marks = sorted(map(_mark, telling or new))
            while (path := path.rpartition("/")[0]) and not (
                self.target.root / path
            ).exists():
                folders[path] = None
        return Record(
            self.target.version, wanted.release, True, entries, sorted(folders)
        )

    def state(self, patch_set: PatchSet) -> State:
        if self.record is None:
            return State.NOT_APPLIED
        if self.is_reinstalled:
            return State.REINSTALLED
        if self.edited:
            return State.EDITED
        if not self.record.complete:
            return State.INTERRUPTED
        try:
            files = self.wanted(patch_set).files
        except Refusal:
            return State.OUTDATED
        installed = {path: self.target.read(path) for path in self.entries}
        return State.APPLIED if installed == files else State.OUTDATED


def _mark(line: str) -> str:
    return digest(diff.join_lines([line]))[:16]
