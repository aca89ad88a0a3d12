"""Gives a graph's symbolic sizes the values to plan for, without adding guards."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, TYPE_CHECKING, TypeAlias

import sympy

import torch
from torch.utils import _pytree as pytree


if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping


# A number, or a sympy expression in the sizes of the graph's inputs.
Formula: TypeAlias = Any


class Sizes:
    """Evaluates symbolic sizes without adding guards.

    values are for the sizes of the inputs. bounds take the place of the sizes that
    depend on data, and of those whose maximum is given.
    """

    def __init__(
        self,
        values: Mapping[sympy.Symbol, int] | None = None,
        bounds: Mapping[sympy.Symbol, Formula] | None = None,
    ) -> None:
        self.values, self.bounds = dict(values or {}), dict(bounds or {})
        self._known: dict[Formula, int] = {}

    def formula(self, size: Any) -> Formula:
        if not isinstance(size, torch.SymInt):
            return size
        expr = size.node.expr.xreplace(self.bounds)
        return int(expr) if isinstance(expr, int) or expr.is_number else expr

    def value(self, size: Any) -> int:
        formula = self.formula(size)
        if isinstance(formula, int):
            return formula
        if formula not in self._known:
            self._known[formula] = int(math.ceil(formula.xreplace(self.values)))
        return self._known[formula]

    def evaluate(self, formula: Formula) -> int:
        """As value, for a formula that may still have sizes that depend on data."""
        is_plain = isinstance(formula, int)
        return self.value(formula if is_plain else formula.xreplace(self.bounds))

    def bytes_formula(self, values: Any) -> Formula:
        """Return the bytes of all the tensors in values."""
        return sum(
            x.dtype.itemsize * math.prod(map(self.formula, x.shape))
            for x in tensors_in(values)
        )

    def nbytes(self, values: Any) -> int:
        return self.value(self.bytes_formula(values))

    def growing(self, amount: int, values: Any) -> Formula:
        """Return a formula that is amount now, and grows as the largest of values."""
        if not amount or not self.values:
            return amount
        formulas = [self.bytes_formula(x) for x in tensors_in(values)]
        varying = [f for f in formulas if not isinstance(f, int) and self.value(f)]
        if not varying:
            return amount
        largest = max(varying, key=self.value)
        return sympy.Rational(amount, self.value(largest)) * largest

    def tensor(self, like: torch.Tensor) -> torch.Tensor:
        """Return a new fake tensor, with sizes that depend on data at their bounds."""
        shape, strides = ([*map(self.symint, s)] for s in (like.shape, like.stride()))
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)

    def symint(self, size: Any) -> Any:
        formula = self.formula(size)
        if isinstance(formula, int):
            return formula
        shape_env = size.node.shape_env
        hint = int(formula.xreplace(traced_values(shape_env)))
        return shape_env.create_symintnode(formula, hint=hint)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sizes, (self.values, self.bounds)


def highest(formulas: Iterable[Formula]) -> list[Formula]:
    """Drop each formula that some other is above, whatever the sizes."""
    kept: dict[Formula, dict[Any, Any]] = {}
    distinct = list(dict.fromkeys(formulas))
    numbers = [m for m in distinct if isinstance(m, int) or m.is_number]
    if len(numbers) == len(distinct):
        return [int(math.ceil(max(numbers, default=0)))]
    for formula in distinct:
        terms = terms_of(formula)
        if not any(_is_above(other, terms) for other in kept.values()):
            kept = {
                m: other for m, other in kept.items() if not _is_above(terms, other)
            }
            kept[formula] = terms
    # Equal layers give evenly spaced formulas, of which only the ends can be highest.
    products = dict.fromkeys(product for terms in kept.values() for product in terms)
    rows = {tuple(t.get(p, 0) for p in products): m for m, t in kept.items()}
    return [
        formula
        for row, formula in rows.items()
        if not any(
            other != row and tuple(2 * a - b for a, b in zip(row, other)) in rows
            for other in rows
        )
    ]


def terms_of(formula: Formula) -> dict[Any, Fraction]:
    """Return the coefficient of each product of sizes, and of 1."""
    terms = sympy.sympify(formula).as_coefficients_dict()
    return {product: Fraction(int(c.p), int(c.q)) for product, c in terms.items()}


def _is_above(a: dict[Any, Fraction], b: dict[Any, Fraction]) -> bool:
    return all(a.get(product, 0) >= b.get(product, 0) for product in (*a, *b))


def traced_values(shape_env: Any) -> dict[sympy.Symbol, Any]:
    name = (
        "backed_var_to_val" if hasattr(shape_env, "backed_var_to_val") else "var_to_val"
    )
    values: dict[sympy.Symbol, Any] = getattr(shape_env, name)
    return values


def tensors_in(values: Any) -> list[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        return [values]
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def format_bytes(size: int) -> str:
    """Format a size, rounded up, so that a printed peak can be given as a budget."""
    for name, unit in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= unit:
            return f"{-(-100 * size // unit) / 100:.2f} {name}"
    return f"{size} B"
