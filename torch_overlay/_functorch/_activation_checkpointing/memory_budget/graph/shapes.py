"""Decides the sizes that a graph is planned for."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple, TYPE_CHECKING

import sympy

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, StrictMinMaxConstraint
from torch.utils._ordered_set import OrderedSet

from .sizes import Sizes, tensors_in, traced_values


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from torch import fx

    from .sizes import Formula


aten = torch.ops.aten

# What the partitioner takes a size that depends on data to be.
ASSUMED_SIZE = 4096
# Where nothing is known, a range still ends at about the largest integer.
_NO_BOUND = sys.maxsize // 2
# Their results have no more rows than an operand has elements.
_SELECTIONS = (
    *(aten.nonzero, aten.masked_select, aten.index, aten._unique2, aten._unique),
    *(aten.unique_dim, aten.unique_consecutive),
)


class Shapes(NamedTuple):
    """The sizes that a graph is planned for, and which of them are only a guess."""

    sizes: Sizes
    # The nodes that make a size of which no bound is known.
    unbounded: tuple[fx.Node, ...] = ()


def find_shapes(graph: fx.Graph, given: Mapping[str, int] | None = None) -> Shapes:
    """Inputs are planned for as they are, or at mark_dynamic's max if it gave one.

    given has other values for some of their sizes, by name.
    """
    origins: dict[sympy.Symbol, fx.Node] = {}
    sizing: OrderedSet[sympy.Symbol] = OrderedSet()
    shape_env = None
    for node in graph.nodes:
        value = node.meta.get("val")
        dims = [n for x in tensors_in(value) for n in x.shape]
        strides = [
            n
            for x in tensors_in(value)
            if x.layout == torch.strided
            for n in x.stride()
        ]
        for size in (value, *dims, *strides):
            if isinstance(size, torch.SymInt):
                shape_env = size.node.shape_env
                for symbol in sorted(free_symbols(size), key=str):
                    origins.setdefault(symbol, node)
        sizing.update(free_symbols([n for n in dims if isinstance(n, torch.SymInt)]))
    if shape_env is None:
        return Shapes(Sizes())

    traced, ranges = traced_values(shape_env), dict(_declared_ranges(shape_env))
    values: dict[sympy.Symbol, int] = {}
    bounds: dict[sympy.Symbol, Formula] = {}
    unbounded = []
    for symbol, node in origins.items():
        if ranges.get(symbol, _NO_BOUND) < _NO_BOUND:
            bounds[symbol] = sympy.Integer(ranges[symbol])
        elif symbol in traced:
            # A jagged tensor's ragged size is a symbol too, but has no number.
            if sympy.sympify(traced[symbol]).is_Integer:
                values[symbol] = (given or {}).get(str(symbol), int(traced[symbol]))
        else:
            known = Sizes(values, bounds)
            found = [*_upper_bounds(symbol, node, shape_env, known)]
            bounds[symbol] = sympy.sympify(
                min(found, key=known.value, default=ASSUMED_SIZE)
            )
            if not found and symbol in sizing:
                unbounded.append(node)
    return Shapes(Sizes(values, bounds), tuple(unbounded))


def _declared_ranges(shape_env: Any) -> Iterator[tuple[Formula, Any]]:
    """Yield each size that was given a range, with the range's upper end."""
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for dim, constraint in enumerate(constraints):
            size = tracked.fake.shape[dim]
            if isinstance(constraint, StrictMinMaxConstraint):
                if isinstance(size, torch.SymInt):
                    yield size.node.expr, constraint.vr.upper


def _upper_bounds(
    symbol: sympy.Symbol, origin: fx.Node, shape_env: Any, known: Sizes
) -> Iterator[Formula]:
    if (upper := shape_env.var_to_range[symbol].upper) < _NO_BOUND:
        yield int(upper)
    if getattr(origin.target, "overloadpacket", None) in _SELECTIONS:
        operands = tensors_in([arg.meta.get("val") for arg in origin.all_input_nodes])
        masks = [x for x in operands if x.dtype == torch.bool] or operands[:1]
        yield max((known.formula(x.numel()) for x in masks), key=known.value)
    # From torch._check(size <= other), or from a split, whose parts add up to a whole.
    for checks in shape_env.deferred_runtime_asserts.values():
        for check in (check.expr for check in checks if check.expr.has(symbol)):
            if isinstance(check, (sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt)):
                differences = [check.lts - check.gts]
            elif isinstance(check, sympy.Eq):
                differences = [check.lhs - check.rhs, check.rhs - check.lhs]
            else:
                continue
            for difference in differences:
                if (bound := _solved(symbol, difference, shape_env, known)) is not None:
                    yield bound


def _solved(
    symbol: sympy.Symbol, difference: Formula, shape_env: Any, known: Sizes
) -> Formula | None:
    """Given that difference <= 0, bound symbol by taking other parts to be empty."""
    terms = difference.as_coefficients_dict()
    if terms.get(symbol, 0) < 1:
        return None
    rest = sum(
        -coefficient * term
        for term, coefficient in terms.items()
        if term != symbol
        and not (
            coefficient > 0
            and term.is_Symbol
            and term not in known.values
            and shape_env.var_to_range[term].lower >= 0
        )
    )
    rest = sympy.sympify(rest).xreplace(known.bounds)
    return rest if rest.free_symbols <= known.values.keys() else None
