"""Loads the Python code that Inductor generates, with its kernels left out."""

from __future__ import annotations

import ast
import functools
from typing import Any, cast, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping


# Calls that check or steer real tensors and devices.
_IGNORED = ("assert_", "get_raw_stream", "copy_misaligned", "copy_if_misaligned")


class _Nothing:
    """Stands for a kernel, a stream or a device guard."""

    def __call__(self, *args: Any, **kwargs: Any) -> _Nothing:
        return self

    def __getattr__(self, name: str) -> _Nothing:
        return self


class _Strip(ast.NodeTransformer):
    """Removes checks, since no real data could have every size at its bound."""

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Pass()

    def visit_If(self, node: ast.If) -> ast.AST:
        if isinstance(node.body[0], ast.Raise) or "__main__" in ast.unparse(node.test):
            return ast.Pass()
        return self.generic_visit(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        """Once round a loop shows its memory."""
        node.body.append(ast.Break())
        return self.generic_visit(node)

    def visit_With(self, node: ast.With) -> Any:
        """Of device guards and streams, only the device's index matters."""
        self.generic_visit(node)
        return node.body

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        name = _called(node.value)
        if name.startswith("torch.") and name.endswith(".set_device"):
            cast("ast.Call", node.value).func = ast.Name("set_device", ast.Load())
        elif name.startswith("torch.") and name.endswith(".synchronize"):
            return ast.Pass()
        return ast.Pass() if name.startswith(_IGNORED) else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        name = _called(node.value)
        if name == "AsyncCompile" or name.startswith("get_raw_stream"):
            node.value = ast.Name("nothing", ast.Load())
        elif name.startswith(_IGNORED):
            return ast.Pass()
        return node


def _called(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def outline(code: str) -> list[str]:
    """Return the lines that allocate, free or call, without kernels or comments."""
    tree = _Strip().visit(ast.parse(code))
    lines = [
        line.strip()
        for node in tree.body
        if isinstance(node, (ast.FunctionDef, ast.ClassDef))
        for line in ast.unparse(ast.fix_missing_locations(node)).splitlines()
    ]
    return [line for line in lines if line != "pass"]


def load(code: str, constants: Mapping[str, Any]) -> Callable[[list[Any]], Any]:
    tree = ast.fix_missing_locations(_Strip().visit(ast.parse(code)))
    names: dict[str, Any] = {"__name__": __name__, "nothing": _Nothing()}
    exec(compile(tree, "<inductor dry run>", "exec"), names)
    allocator = _Allocator()
    for name in list(names):
        if name.startswith("empty_strided_"):
            names[name] = functools.partial(allocator.allocate, name.split("_")[2])
    names["set_device"] = allocator.set_device
    names |= constants
    names["reinterpret_tensor"] = _reinterpret
    call: Callable[[list[Any]], Any] = names["call"]
    return call


class _Allocator:
    """Makes fake tensors on the device that the code has selected."""

    def __init__(self) -> None:
        self._index: int | None = None

    def set_device(self, index: int) -> None:
        self._index = index

    def allocate(
        self, kind: str, size: Any, stride: Any, dtype: torch.dtype
    ) -> torch.Tensor:
        device = (
            kind if kind == "cpu" or self._index is None else f"{kind}:{self._index}"
        )
        return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _reinterpret(x: torch.Tensor, size: Any, stride: Any, offset: Any = 0) -> Any:
    return x.as_strided(size, stride, 0)
