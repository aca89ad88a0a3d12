"""apply, revert and status. Each returns the lines to print."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import Refusal
from .record import File, Record
from .survey import State, Survey
from .transaction import Changes, check_writable, commit, locked, remove_record


if TYPE_CHECKING:
    from .series import PatchSet
    from .target import Target


_ADVICE = {
    State.APPLIED: "",
    State.NOT_APPLIED: "",
    State.OUTDATED: "Another version of the patches is in place; apply replaces it.",
    State.EDITED: "These files have changed since apply:",
    State.REINSTALLED: "torch has been reinstalled since apply; run apply again.",
    State.INTERRUPTED: "An earlier run was cut short; run apply or revert.",
}


def status(target: Target, patch_set: PatchSet) -> tuple[State, list[str]]:
    with locked(target):
        survey = Survey(target)
        state = survey.state(patch_set)
    if state is State.NOT_APPLIED:
        patch_set.nearest_releases(target.version)
    lines = [f"{state.name.lower().replace('_', ' ')}: {target}", _ADVICE[state]]
    return state, [line for line in lines if line] + [f"  {p}" for p in survey.edited]


def apply(
    target: Target, patch_set: PatchSet, force: bool = False, dry_run: bool = False
) -> list[str]:
    with locked(target):
        survey = Survey(target)
        wanted = survey.wanted(patch_set)
        changes: Changes = {}
        for path, content in wanted.files.items():
            original = survey.original(path)
            changes[path] = File(content, original.mode if original else 0o644)
        changes |= _undoing(survey, [p for p in survey.entries if p not in changes])
        in_the_way = [
            path
            for path in wanted.added
            if path not in survey.entries
            and target.read(path) not in (None, wanted.files[path])
        ]
        after = survey.record_of(wanted)
        changes = _effective(survey, changes)
        if not changes and after == survey.record:
            return [f"Already applied to {target}."]
        lines = _carry_out(survey, changes, after, in_the_way, force, dry_run)
    verb = "Would apply" if dry_run else "Applied"
    return [*lines, f"{verb} the series for {wanted.release} to {target}."]


def revert(target: Target, force: bool = False, dry_run: bool = False) -> list[str]:
    with locked(target):
        survey = Survey(target)
        if survey.record is None:
            if not dry_run:
                remove_record(target)
            return [f"Nothing to revert in {target}."]
        changes = _effective(survey, _undoing(survey, list(survey.entries)))
        lines = _carry_out(survey, changes, None, [], force, dry_run)
    return [*lines, f"{'Would revert' if dry_run else 'Reverted'} {target}."]


def _undoing(survey: Survey, paths: list[str]) -> Changes:
    """Hooks go before the files that they call."""
    paths = sorted(paths, key=lambda path: survey.original(path) is None)
    return {path: survey.original(path) for path in paths}


def _effective(survey: Survey, changes: Changes) -> Changes:
    return {
        path: file
        for path, file in changes.items()
        if survey.target.read(path) != (file and file.content)
    }


def _describe(survey: Survey, path: str, file: File | None) -> str:
    if file is None:
        return f"remove {path}"
    return f"change {path}" if survey.current(path) else f"add {path}"


def _carry_out(
    survey: Survey,
    changes: Changes,
    after: Record | None,
    in_the_way: list[str],
    force: bool,
    dry_run: bool,
) -> list[str]:
    target = survey.target
    at_risk = [path for path in survey.edited + in_the_way if path in changes]
    if at_risk and not force:
        raise Refusal(
            f"this would overwrite your changes to {', '.join(at_risk)} in "
            f"{target.root}; pass --force to go on."
        )
    check_writable(target, changes)
    lines = [
        f"{link} is a symbolic link, so the files that change are in {link.resolve()}."
        for link in target.linked_folders(changes)
    ]
    if dry_run:
        return lines + [_describe(survey, path, file) for path, file in changes.items()]
    if edits := {p: text for p in at_risk if (text := target.read(p)) is not None}:
        folder = Path(tempfile.mkdtemp(prefix="torch-knapsack-edits-"))
        for path, text in edits.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(text)
        lines.append(f"Your versions of the overwritten files are in {folder}.")
    commit(survey, changes, after)
    return lines
