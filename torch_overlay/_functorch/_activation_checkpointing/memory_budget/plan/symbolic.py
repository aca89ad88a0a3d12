"""A simulation whose numbers are formulas, so that it can be run at any sizes."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, TYPE_CHECKING

from ..graph.sizes import highest, terms_of
from .plan import CheckResult


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..graph.joint import OutputUse
    from ..graph.sizes import Formula, Sizes
    from .simulation import Buffers, Simulation


@dataclasses.dataclass(eq=False)
class SymbolicSimulation:
    """The structure of a Simulation, with a formula for each of its sizes."""

    structure: Simulation
    # By buffer, by op, and throughout the backward pass.
    sizes: list[Formula] = dataclasses.field(default_factory=list)
    workspace: list[Formula] = dataclasses.field(default_factory=list)
    fixed_bytes: Formula = 0
    # The buffer behind each of the forward pass's outputs that has one.
    outputs: list[int | None] = dataclasses.field(default_factory=list)

    def at(self, sizes: Sizes, use: OutputUse) -> Simulation:
        return self._evaluated(sizes.value, use)

    def formulas(self, saved: Buffers, use: OutputUse) -> CheckResult:
        """Return the simulated memory of one plan, as formulas in the sizes."""
        # Memory is linear in the sizes, so each product of symbols is simulated alone.
        formulas = [*self.sizes, *self.workspace, self.fixed_bytes]
        terms = {formula: terms_of(formula) for formula in dict.fromkeys(formulas)}
        products = [*dict.fromkeys(p for each in terms.values() for p in each)]
        results = [
            self._evaluated(lambda f, p=p: terms[f].get(p, 0), use).run(saved)
            for p in products
        ]

        def combined(*columns: Any) -> list[Formula]:
            rows = dict.fromkeys(zip(*columns))
            return highest(sum(map(operator.mul, products, row)) for row in rows)

        return CheckResult(
            combined(*(result.forward.values() for result in results)),
            combined(*(result.backward.values() for result in results)),
            *combined(*([result.candidate.saved_bytes] for result in results)),
        )

    def bytes_of(self, buffers: Buffers) -> Formula:
        return sum(self.sizes[b] for b in sorted(buffers))

    def _evaluated(self, value: Callable[..., Any], use: OutputUse) -> Simulation:
        ops, outputs = zip(self.structure.ops, self.workspace), self.structure.outputs
        kept = [b for k, b in enumerate(self.outputs) if k not in use.released]
        measured = [b for k, b in enumerate(self.outputs) if k in use.measured]
        return dataclasses.replace(
            self.structure,
            ops=[op._replace(workspace=value(workspace)) for op, workspace in ops],
            sizes=[*map(value, self.sizes)],
            fixed_bytes=value(self.fixed_bytes),
            released=outputs.difference(kept),
            kept_anyway=outputs.intersection(kept + measured),
        )
