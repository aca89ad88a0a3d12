"""Reads the environment variables that turn something on or off."""

from __future__ import annotations

import os


_WORDS = {
    **dict.fromkeys(("0", "false", "off", "no"), False),
    **dict.fromkeys(("1", "true", "on", "yes"), True),
}


def meaning_of(word: object) -> bool | None:
    return _WORDS.get(str(word).strip().lower())


def read_switch(name: str, default: bool) -> bool:
    """Return a variable's meaning, or default if it is unset or empty."""
    if not (word := os.environ.get(name, "").strip()):
        return default
    if (meaning := meaning_of(word)) is None:
        raise ValueError(
            f"{name} is {word!r}, but must be 0 or 1, false or true, off or on, or no "
            f"or yes."
        )
    return meaning
