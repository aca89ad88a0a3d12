"""Writes ops and their arguments as text, which cached code can carry as a constant."""

from __future__ import annotations

import json
import operator
from typing import Any, NamedTuple

import torch


class Value(NamedTuple):
    """Stands for a tensor or a size, by its place in a list that is given later."""

    number: int


def op_named(name: str) -> Any:
    """Return the overload of that name, as str gives it, or operator.getitem."""
    return (
        operator.getitem if name == "getitem" else operator.attrgetter(name)(torch.ops)
    )


def dumps(value: Any) -> str:
    """Raises TypeError for what is not plain, a named tuple or a tensor option."""
    return json.dumps(_encode(value), separators=(",", ":"))


def loads(text: str, *records: type) -> Any:
    """Undo dumps. Tuples become lists, except for Value and the given records."""
    kinds = {kind.__name__: kind for kind in (Value, *records)}

    def decode(record: dict[str, Any]) -> Any:
        ((kind, value),) = record.items()
        if kind in kinds:
            return kinds[kind](*value)
        return torch.device(value) if kind == "device" else getattr(torch, value)

    return json.loads(text, object_hook=decode)


def _encode(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        parts = [*map(_encode, x)]
        return {type(x).__name__: parts} if hasattr(x, "_fields") else parts
    if isinstance(x, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(x).removeprefix("torch.")}
    return {"device": str(x)} if isinstance(x, torch.device) else x
