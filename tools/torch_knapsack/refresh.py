"""Carries edits made in a patched tree back into the patch set."""

from __future__ import annotations

import os
import zipfile
from typing import TYPE_CHECKING

from . import diff
from .errors import Refusal
from .record import digest, Entry, File
from .series import parse_version
from .survey import Survey, Wanted
from .transaction import commit, locked
from .weave import Weave


if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from .series import Patch, PatchSet
    from .target import Target


def refresh(
    target: Target, patch_set: PatchSet, owner: str | None, stock: Path | None
) -> list[str]:
    if not (patch_set.root / "pyproject.toml").is_file():
        raise Refusal("refresh needs a clone of torch-knapsack; name it with --source.")
    with locked(target):
        survey = Survey(target)
        record = survey.record
        if record is None or not record.complete or survey.is_reinstalled:
            raise Refusal(f"the patches are not applied to {target}; run apply first.")
        patches = patch_set.for_release(parse_version(record.release))
        names = [patch.name for patch in patches]
        owner = owner and owner.removesuffix(".patch")
        if owner is not None and owner not in names:
            raise Refusal(f"the series for {record.release} has no patch {owner!r}.")
        for path, content in _edited_stock_files(survey, stock) if stock else ():
            survey.entries[path] = Entry(File(content), [digest(content)])
            survey.edited.append(path)

        added = [path for patch in patches for path in patch.adds]
        writes = _added_files(survey, patch_set, added)
        before = {patch.name: dict(patch.diff) for patch in patches}
        for path in survey.edited:
            if path not in added:
                _rewrite_hunks(
                    survey, patches, path, names.index(owner) if owner else None
                )
        for patch in patches:
            if patch.diff != before[patch.name]:
                writes[patch_set.root / f"patches/{patch.name}.patch"] = patch.text()
        if not writes:
            return [f"No edits in the {len(survey.entries)} files that apply wrote."]

        for file, content in writes.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            temporary = file.with_name(f".{file.name}.new")
            temporary.write_bytes(content)
            os.replace(temporary, file)
        _record_edits(survey, record.release, added)
    return [f"refreshed {file.relative_to(patch_set.root)}" for file in writes]


def _edited_stock_files(survey: Survey, stock: Path) -> Iterator[tuple[str, bytes]]:
    """Compare with an unpatched tree or wheel, for files that no patch edits yet."""
    if zipfile.is_zipfile(stock):
        with zipfile.ZipFile(stock) as wheel:
            names = [n for n in wheel.namelist() if n.endswith(".py")]
            files = {name: wheel.read(name) for name in names}
    elif (stock / "torch").is_dir():
        files = {
            file.relative_to(stock).as_posix(): file.read_bytes()
            for file in sorted(stock.glob("torch/**/*.py"))
        }
    else:
        raise Refusal(f"{stock} is neither a wheel nor a folder that holds torch/.")
    for path, content in files.items():
        is_source = path.startswith("torch/") and path != "torch/version.py"
        if is_source and path not in survey.entries:
            if survey.target.read(path) not in (None, content):
                yield path, content


def _added_files(
    survey: Survey, patch_set: PatchSet, added: list[str]
) -> dict[Path, bytes]:
    writes = {}
    for path in added:
        home, content = patch_set.home_of(path), survey.target.read(path)
        if content is None or (home.exists() and path not in survey.edited):
            continue
        text = diff.join_lines(diff.split_lines(content))
        if home.exists():
            ours = patch_set.added_lines(path)
            if diff.join_lines(ours) == text:
                continue
            _check_unchanged(survey, path, ours)
        writes[home] = text
    return writes


def _rewrite_hunks(
    survey: Survey, patches: list[Patch], path: str, owner: int | None
) -> None:
    original, content = survey.original(path), survey.target.read(path)
    if original is None or content is None:
        raise Refusal(f"{path} is gone from the tree or from its patch's Adds field.")
    lines = stock = diff.split_lines(original.content)
    for patch in patches:
        lines = diff.apply(patch.diff.get(path, []), lines, patch.name, path)
    if lines == diff.split_lines(content):
        return
    _check_unchanged(survey, path, lines)
    weave = Weave(path, stock, patches)
    weave.absorb(diff.split_lines(content), owner)
    for p, patch in enumerate(patches):
        if hunks := weave.hunks(p):
            if hunks != patch.diff.get(path):
                patch.diff[path] = hunks
        else:
            patch.diff.pop(path, None)


def _check_unchanged(survey: Survey, path: str, lines: list[str]) -> None:
    versions = {digest(diff.join_lines(lines, newline)) for newline in ("\n", "\r\n")}
    if versions.isdisjoint(survey.entries[path].digests):
        raise Refusal(
            f"{path} has changed both in the tree and in the patch set since apply; "
            f"run `apply --force`, which keeps a copy of your version, and edit again."
        )


def _record_edits(survey: Survey, release: str, added: list[str]) -> None:
    """The edits are now part of the patch set, so the record takes them as ours."""
    for path in added:
        if path not in survey.entries and (content := survey.target.read(path)):
            survey.entries[path] = Entry(None, [digest(content)])
    files = {path: survey.target.read(path) or b"" for path in survey.entries}
    commit(survey, {}, survey.record_of(Wanted(release, files, added)))
