"""The dispatch mode under which an optimizer steps when its state may not fit."""

from __future__ import annotations

from collections import deque
from typing import Any, TYPE_CHECKING

import torch
from torch.utils.weak import TensorWeakRef

from ..graph.sizes import tensors_in
from ..offload import mapped
from ..offload.host import SMALLEST_PIECE
from ..storages import is_dense
from .ops import traits_of
from .recorder import run_as_eager, TransparentMode


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..offload.host import Host


class Spiller(TransparentMode):
    """Moves the oldest results to the host before an op's own would not fit.

    lacking is given the bytes that an op needs, and returns how many must go for that.
    A foreach op is run on part_bytes of its lists at a time.
    """

    def __init__(self, host: Host, lacking: Callable[[int], int], part_bytes: int):
        super().__init__()
        self._host, self._lacking, self._part_bytes = host, lacking, part_bytes
        self._results = deque[TensorWeakRef]()

    def note(self, tensors: list[torch.Tensor]) -> None:
        where = self._host.where
        self._results += [TensorWeakRef(x) for x in tensors if mapped.size_on(where, x)]

    def _move(self, size: float) -> bool:
        """Move so many bytes, and return whether any have gone."""
        moved = 0
        while moved < size and self._results:
            if (x := self._results.popleft()()) is not None:
                moved += mapped.move(x, self._host)
        return moved > 0

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        if traits.is_view or not traits.allocates:
            return run_as_eager(op, args, kwargs)
        if not (traits.may_repeat and _maps_lists(op, args)):
            return self._run(op, args, kwargs)
        results, start, size = [], 0, 0
        for stop, x in enumerate(args[0], 1):
            if (size := size + x.nbytes) >= self._part_bytes or stop == len(args[0]):
                part = [y[start:stop] if isinstance(y, list) else y for y in args]
                results += self._run(op, part, kwargs)
                start, size = stop, 0
        return results

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # As a rule the results are as large as the first argument, or twice if wider.
        size = sum([x.nbytes for x in tensors_in(args[:1]) if is_dense(x)])
        if size >= SMALLEST_PIECE:
            self._move(self._lacking(2 * size))
        traits = traits_of(op)
        try:
            result = run_as_eager(op, args, kwargs)
        except torch.OutOfMemoryError:
            # The room that there was has been lost to fragmentation.
            if traits.written or traits.is_seeded or not self._move(4 * size + 1):
                raise
            return self._run(op, args, kwargs)
        self.note(tensors_in(result))
        return result


def _maps_lists(op: Any, args: Any) -> bool:
    """Whether it is a foreach op with one result for each tensor of its first list."""
    return (
        op.name().startswith("aten::_foreach_")
        and isinstance(args[0], list)
        and len(args[0]) > 1
        and all(map(is_dense, args[0]))
        # A tensor among the lists may hold a scalar for each of their places.
        and not any(isinstance(x, torch.Tensor) and x.dim() for x in args)
    )
