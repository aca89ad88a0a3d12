"""Names the module that a node came from, as named_modules() would."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from torch import fx


# Steps that Dynamo takes on its way to a module, and that are no part of its name.
_PLUMBING = ("L", "G", "getattr", "__dict__", "_modules", "__self__", "_orig_mod")


class ModulePaths:
    """Finds the path of the module that each node of one graph came from."""

    def __init__(self, graph: fx.Graph) -> None:
        # The variable that holds the model is left out, unless there are several.
        roots = {parts[0] for parts in map(_parts, graph.nodes) if parts}
        self._start = int(len(roots) == 1)

    def of(self, node: fx.Node) -> str:
        parts = _parts(node)
        if not parts:
            return "(no module)"
        return ".".join(parts[self._start or parts[0] == "self" :]) or "(the model)"


def _parts(node: fx.Node) -> list[str]:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    # A library may wrap a function in a module of its own, which is not the model's.
    paths = [path for path, _ in (stack or {}).values() if "__import_" not in path]
    if not paths:
        return []
    path = re.sub(r"\[slice\(.*?\)\]", "", paths[-1])
    return [part for part in re.findall(r"[\w-]+", path) if part not in _PLUMBING]
