"""Reads, writes and applies unified diffs, with no fuzz.

A hunk is placed by its text alone, which must occur exactly once in the file. Its
line numbers are kept for other tools.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .errors import Refusal


_HUNK_HEAD = re.compile(r"@@ -(\d+),(\d+) \+(\d+),(\d+) @@")


@dataclass
class Hunk:
    # Each line starts with " ", "-" or "+" and has no line end.
    lines: list[str]
    old_start: int = field(default=0, compare=False)
    new_start: int = field(default=0, compare=False)

    @property
    def old(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def new(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]


# Hunks by path, relative to the folder that holds torch/.
Diff = dict[str, list[Hunk]]


def split_lines(content: bytes) -> list[str]:
    """Split LF or CRLF text. The last entry is what follows the last line end."""
    return content.decode("utf-8", "surrogateescape").replace("\r\n", "\n").split("\n")


def join_lines(lines: list[str], newline: str = "\n") -> bytes:
    return newline.join(lines).encode("utf-8", "surrogateescape")


def newline_of(content: bytes) -> str:
    return "\r\n" if 2 * content.count(b"\r\n") > content.count(b"\n") else "\n"


def parse(lines: list[str], name: str) -> Diff:
    diff: Diff = {}
    hunks: list[Hunk] | None = None
    rest = iter(lines)
    for line in rest:
        if line.startswith("+++ b/"):
            hunks = diff.setdefault(line.removeprefix("+++ b/"), [])
        elif (head := _HUNK_HEAD.match(line)) and hunks is not None:
            old_start, old_left, new_start, new_left = map(int, head.groups())
            hunks.append(Hunk([], old_start, new_start))
            while old_left or new_left:
                # Editors strip the space from an empty line of context.
                text = next(rest, "?") or " "
                old_left -= text[0] != "+"
                new_left -= text[0] != "-"
                if text[0] not in " -+" or min(old_left, new_left) < 0:
                    raise Refusal(f"{name} is damaged: the hunk {line} is cut short.")
                hunks[-1].lines.append(text)
        elif line and not line.startswith("--- a/"):
            raise Refusal(f"{name} is damaged: {line!r} belongs to no hunk.")
    return diff


def render(diff: Diff, git_headers: bool = False) -> list[str]:
    lines = []
    for path, hunks in diff.items():
        if git_headers:
            lines.append(f"diff --git a/{path} b/{path}")
        lines += [f"--- a/{path}", f"+++ b/{path}"]
        for h in hunks:
            old, new = f"{h.old_start},{len(h.old)}", f"{h.new_start},{len(h.new)}"
            lines += [f"@@ -{old} +{new} @@", *h.lines]
    return lines


def occurrences(block: list[str], lines: list[str]) -> list[int]:
    return [
        i
        for i, line in enumerate(lines)
        if block[:1] == [line] and lines[i : i + len(block)] == block
    ]


def locate(hunks: list[Hunk], lines: list[str], patch: str, path: str) -> list[int]:
    """Return the line at which each hunk starts."""
    starts, end = [], 0
    for number, hunk in enumerate(hunks, 1):
        found = occurrences(hunk.old, lines)
        if len(found) != 1 or found[0] < end:
            problem = "is ambiguous in" if len(found) > 1 else "does not match"
            text = next((line.strip() for line in hunk.old if line.strip()), "")
            raise Refusal(f"hunk {number} of {patch} {problem} {path} (at `{text}`).")
        starts.append(found[0])
        end = found[0] + len(hunk.old)
    return starts


def apply(hunks: list[Hunk], lines: list[str], patch: str, path: str) -> list[str]:
    result = list(lines)
    for start, hunk in reversed(list(zip(locate(hunks, lines, patch, path), hunks))):
        result[start : start + len(hunk.old)] = hunk.new
    return result
