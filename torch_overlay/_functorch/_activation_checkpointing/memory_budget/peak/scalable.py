"""A simulation whose numbers are formulas, so that it can be run at any sizes."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, TYPE_CHECKING

from ..sizes import highest, terms_of


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..joint_graph import Caller
    from ..sizes import Formula, Sizes
    from .simulation import Buffers, Simulation


@dataclasses.dataclass
class Scalable:
    simulation: Simulation
    # By buffer, by op, and throughout the backward pass.
    sizes: list[Formula] = dataclasses.field(default_factory=list)
    scratch: list[Formula] = dataclasses.field(default_factory=list)
    fixed_bytes: Formula = 0
    # The buffer behind each of the forward pass's outputs that has one.
    outputs: list[int | None] = dataclasses.field(default_factory=list)

    def at(self, sizes: Sizes, caller: Caller | None = None) -> Simulation:
        sim = self._evaluated(sizes.value)
        if caller is not None:
            kept = [b for k, b in enumerate(self.outputs) if k not in caller.released]
            sim.released = sim.outputs.difference(kept)
            kept += [self.outputs[k] for k in caller.measured]
            sim.kept_anyway = sim.outputs.intersection(kept)
            sim.forward_extra = caller.forward_extra
        return sim

    def moments(self, saved: Buffers) -> list[Formula]:
        """Return the bytes in use at each moment that can be the peak."""
        # Usage is linear in the sizes, so each product of symbols is simulated alone.
        formulas = [*self.sizes, *self.scratch, self.fixed_bytes]
        terms = {formula: terms_of(formula) for formula in dict.fromkeys(formulas)}
        products = [*dict.fromkeys(p for each in terms.values() for p in each)]
        columns = [
            self._evaluated(lambda f, p=p: terms[f].get(p, 0)).usage(saved)
            for p in products
        ]
        return highest(
            sum(map(operator.mul, products, row))
            for row in dict.fromkeys(zip(*columns))
        )

    def bytes_of(self, buffers: Buffers) -> Formula:
        return sum(self.sizes[b] for b in sorted(buffers))

    def _evaluated(self, value: Callable[..., Any]) -> Simulation:
        ops = zip(self.simulation.ops, self.scratch)
        return dataclasses.replace(
            self.simulation,
            ops=[op._replace(scratch=value(scratch)) for op, scratch in ops],
            sizes=[*map(value, self.sizes)],
            fixed_bytes=value(self.fixed_bytes),
        )
