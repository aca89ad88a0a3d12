"""The record that apply keeps, in torch/.torch-knapsack/, so that revert can undo it.

docs/command.md describes the format. Every later version must read format 1.
"""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from .errors import Refusal


if TYPE_CHECKING:
    from .target import Target


FORMAT = 1
FOLDER = "torch/.torch-knapsack"
PATH = f"{FOLDER}/record.json"


@dataclass(frozen=True)
class File:
    content: bytes
    mode: int = 0o644
    mtime_ns: int | None = None
    # Where the path pointed, if it was a symbolic link.
    link: str | None = None


@dataclass
class Entry:
    # None for a file that apply added.
    original: File | None
    # What we may have written: two digests while an upgrade is under way.
    digests: list[str]
    # Lines that only our version has. A file with none of them is not ours.
    marks: list[str] = field(default_factory=list)


@dataclass
class Record:
    torch_version: str
    release: str
    complete: bool
    files: dict[str, Entry]
    made_folders: list[str]

    def to_bytes(self) -> bytes:
        def encode(content: bytes) -> str:
            return base64.b64encode(content).decode("ascii")

        fields = {"format": FORMAT, **asdict(self)}
        return json.dumps(fields, indent=1, default=encode).encode("ascii")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def load_record(target: Target) -> Record | None:
    text = target.read(PATH)
    if text is None:
        return None
    try:
        fields = json.loads(text)
        if (found := fields.pop("format")) != FORMAT:
            raise Refusal(
                f"{target.root / PATH} has format {found}, but this torch-knapsack "
                f"reads format {FORMAT}; upgrade torch-knapsack."
            )
        for path, entry in fields["files"].items():
            if original := entry["original"]:
                content = base64.b64decode(original["content"], validate=True)
                entry["original"] = File(**original | {"content": content})
            fields["files"][path] = Entry(**entry)
        record = Record(**fields)
        for path in [*record.files, *record.made_folders]:
            parts = PurePosixPath(path).parts
            if parts[0] not in ("torch", "test") or ".." in parts:
                raise ValueError(path)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Refusal(
            f"{target.root / PATH} is damaged; reinstall torch, delete that file and "
            f"run `torch-knapsack apply --force`."
        ) from None
    return record
