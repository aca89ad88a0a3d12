"""One file's lines, each labelled with the patches that add, remove or quote it.

The file as any patch sees it is a selection of these lines, so an edit to the
finished file can be handed to one patch and every patch's hunks written anew.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from .diff import Hunk, locate, occurrences
from .errors import Refusal


if TYPE_CHECKING:
    from .series import Patch


@dataclass(eq=False)
class _Line:
    # Patches are known by their place in the series.
    text: str
    added_by: int = -1
    removed_by: float = math.inf
    quoted_by: set[int] = field(default_factory=set)


class Weave:
    def __init__(self, path: str, stock: list[str], patches: list[Patch]) -> None:
        self.path, self.patches = path, patches
        self.lines = [_Line(text) for text in stock]
        for p, patch in enumerate(patches):
            hunks, seen = patch.diff.get(path, []), self._before(p)
            starts = locate(hunks, [line.text for line in seen], patch.name, path)
            for i, hunk in zip(starts, hunks):
                for text in hunk.lines:
                    if text[0] == "+":
                        self._insert(_Line(text[1:], p), seen, i)
                        continue
                    if text[0] == "-":
                        seen[i].removed_by = p
                    else:
                        seen[i].quoted_by.add(p)
                    i += 1

    def _before(self, p: int) -> list[_Line]:
        return [line for line in self.lines if line.added_by < p <= line.removed_by]

    def _insert(self, line: _Line, seen: list[_Line], i: int) -> None:
        at = self.lines.index(seen[i]) if i < len(seen) else len(self.lines)
        self.lines.insert(at, line)

    def absorb(self, edited: list[str], owner: int | None) -> None:
        """Give each edit to owner, or else to the one patch whose lines it touches."""
        seen = self._before(len(self.patches))
        matcher = SequenceMatcher(None, [line.text for line in seen], edited, False)
        for kind, i, i_end, j, j_end in matcher.get_opcodes():
            if kind == "equal":
                continue
            p = self._owner(seen, i, i_end, j) if owner is None else owner
            for text in edited[j:j_end]:
                self._insert(_Line(text, p), seen, i_end)
            for line in seen[i:i_end]:
                if line.added_by > p:
                    raise Refusal(
                        f"{self.path}:{j + 1} changes a line that the later patch "
                        f"{self.patches[line.added_by].name} adds."
                    )
                line.removed_by = p

    def _owner(self, seen: list[_Line], i: int, i_end: int, j: int) -> int:
        for lines in (seen[i:i_end], seen[max(0, i - 1) : i_end + 1]):
            owners = {line.added_by for line in lines} - {-1}
            if len(owners) == 1:
                return owners.pop()
        raise Refusal(
            f"the edit at {self.path}:{j + 1} belongs to no single patch; name one "
            f"with --patch."
        )

    def hunks(self, p: int) -> list[Hunk]:
        """Keep the context that a patch had, and add only what a hunk needs."""
        lines = [
            line
            for line in self.lines
            if line.added_by <= p <= line.removed_by
            and line.added_by != line.removed_by
        ]
        signs = [
            "+" if line.added_by == p else "-" if line.removed_by == p else " "
            for line in lines
        ]
        old = [line.text for line, sign in zip(lines, signs) if sign != "+"]
        # The last line is the empty text after the final line end.
        last = len(lines) - 1
        shown = [sign != " " or p in line.quoted_by for line, sign in zip(lines, signs)]
        while True:
            hunks, grew, start = [], False, 0
            for is_shown, run in itertools.groupby(list(shown)):
                end = start + len(list(run))
                if is_shown and set(signs[start:end]) != {" "}:
                    hunk = Hunk(
                        [signs[k] + lines[k].text for k in range(start, end)],
                        1 + start - signs[:start].count("+"),
                        1 + start - signs[:start].count("-"),
                    )
                    hunks.append(hunk)
                    is_vague = len(occurrences(hunk.old, old)) != 1
                    if is_vague and start > 0:
                        shown[start - 1] = grew = True
                    # git reads a hunk with no context below it as ending the file.
                    if (is_vague or signs[end - 1] != " ") and end < last:
                        shown[end] = grew = True
                start = end
            if not grew:
                return hunks
