"""Expressions for a matrix, any range of whose rows can be computed alone."""

from __future__ import annotations

import bisect
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch

from ..offload.mapped import home_of, is_on_host
from ..storages import layout_of, try_lazy_clone
from ..tape.values import mark_of


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


# Each chunk reads the whole weight, so very many would be slow.
_MOST_CHUNKS = 64


class Held:
    """Keeps a tensor of the script's as it is now, by copy on write."""

    def __init__(self, x: torch.Tensor) -> None:
        self.needs_gradient, x = x.requires_grad, x.detach()
        self._mark: object = mark_of(x)
        # A weight on the host is copied at once, so the copy does not tell its address.
        self._origin = identity_of(x) if is_on_host(x) else None
        clone = try_lazy_clone(x, x.untyped_storage())
        self.tensor = x.clone() if clone is None else clone

    def identity(self, is_transposed: bool = False) -> object:
        """Return the identity of the script's tensor, if that has not been written."""
        own: Any = self._origin or identity_of(self.tensor)
        contents, dtype, shape, strides, offset = own
        step = -1 if is_transposed else 1
        return contents, dtype, shape[::step], strides[::step], offset

    def separate(self) -> None:
        """Take a real copy, so that the script's tensor keeps its address."""
        if self._mark is not None:
            self.tensor = self.tensor if self._origin else self.tensor.clone()
            self._mark = self._origin = None

    def __del__(self) -> None:
        # If the clone outlived the mark, to take that off would copy the tensor.
        vars(self).pop("tensor", None)


def identity_of(x: torch.Tensor) -> object:
    """Return a key that equals a held tensor's only if their contents are equal."""
    return _contents_of(x), *layout_of(x)


def _contents_of(x: torch.Tensor) -> object:
    if (home := home_of(x.untyped_storage())) is not None:
        return home, home.version
    return torch._C._data_address(x)  # type: ignore[attr-defined]


class Node:
    """A matrix of count rows, which are computed chunk rows at a time."""

    def __init__(self, count: int, inputs: Sequence[Node], chunk: int = 0) -> None:
        self.count, self.inputs = count, inputs
        self.chunk: int = min(
            filter(None, [chunk, *(x.chunk for x in inputs)]), default=0
        )
        self.depth: int = 1 + max([x.depth for x in inputs], default=0)
        self.heads: list[Head] = [*{h: None for x in inputs for h in heads_of(x)}]
        # Products with it that were computed before they were asked for.
        self.products: dict[object, torch.Tensor] = {}
        # With no rows, but with the type and the width of the result.
        self.sample: Any

    def compute(self, run: Pass, start: int, stop: int) -> Any:
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return int(self.count * self.sample.shape[1:].numel() * self.sample.itemsize)

    def whole(self) -> torch.Tensor:
        result = self.sample.new_empty(self.count, *self.sample.shape[1:])
        run = Pass(self)
        for start, stop in run.chunks():
            result[start:stop] = run.get(self, start, stop)
        return result  # type: ignore[no-any-return]


class Head(Node):
    """The logits of a head: hidden @ weight + bias."""

    def __init__(self, chunk_bytes: int, hidden: Any, weight: Any, bias: Any) -> None:
        row_bytes = weight.shape[1] * max(hidden.element_size(), 4)
        rows = max(chunk_bytes, hidden.nbytes) // row_bytes
        super().__init__(len(hidden), (), max(rows, -(-len(hidden) // _MOST_CHUNKS), 1))
        self.hidden, self.weight = Held(hidden), Held(weight)
        self.bias = None if bias is None else Held(bias)
        self.sample = self.compute(Pass(), 0, 0)

    def compute(self, run: Pass, start: int, stop: int) -> Any:
        hidden, weight = self.hidden.tensor[start:stop], self.weight.tensor
        if self.bias is None:
            return torch.mm(hidden, weight)
        return torch.addmm(self.bias.tensor, hidden, weight)

    def whole(self) -> Any:
        return self.compute(Pass(), 0, self.count)


def heads_of(node: Node) -> list[Head]:
    return [node] if isinstance(node, Head) else node.heads


class Given(Node):
    """A tensor that is in memory, with its rows along its first axis."""

    def __init__(self, x: torch.Tensor, chunk: int = 0) -> None:
        super().__init__(len(x), (), chunk)
        self.held, self._shape = Held(x[:, :1] if _is_repeated(x) else x), x.shape[1:]
        self.sample = x.new_empty(0, *self._shape)

    def compute(self, run: Pass, start: int, stop: int) -> Any:
        return self.held.tensor[start:stop].expand(-1, *self._shape)


def _is_repeated(x: torch.Tensor) -> bool:
    return x.dim() == 2 and x.stride(1) == 0


class RowOp(Node):
    """An op that treats each row alone. args has nodes, held tensors and constants."""

    def __init__(self, op: Any, *args: Any, **kwargs: Any) -> None:
        inputs = [x for x in args if isinstance(x, Node)]
        super().__init__(inputs[0].count, inputs)
        self.op, self.args, self.kwargs = op, args, kwargs
        # For the logarithms of probabilities: what cross_entropy.py has computed.
        self.guess: Any = None
        self.sample = self._call(lambda x: x.sample)

    def compute(self, run: Pass, start: int, stop: int) -> Any:
        return self._call(lambda x: run.get(x, start, stop))

    def _call(self, rows_of: Any) -> Any:
        args = [x.tensor if isinstance(x, Held) else x for x in self.args]
        args = [rows_of(x) if isinstance(x, Node) else x for x in args]
        return self.op(*args, **self.kwargs)


class Run(NamedTuple):
    """Consecutive rows of another node, or with None rows of zeros."""

    place: int
    source: Node | None
    first: int


class Rearranged(Node):
    """Rows of other nodes in a new order. Each run lasts until the next begins."""

    def __init__(
        self, count: int, runs: list[Run], sample: Any, chunk: int = 0
    ) -> None:
        sources = {run.source: None for run in runs}
        super().__init__(count, [x for x in sources if x is not None], chunk)
        self._runs, self.sample = runs, sample
        self._places = [*(run.place for run in runs), count]

    def compute(self, run: Pass, start: int, stop: int) -> Any:
        pieces, k = [], bisect.bisect_right(self._places, start) - 1
        while start < stop:
            place, source, first = self._runs[k]
            end = min(stop, self._places[k + 1])
            if source is None:
                pieces.append(self.sample.new_zeros(end - start, self.sample.shape[1]))
            else:
                pieces.append(
                    run.get(source, first + start - place, first + end - place)
                )
            start, k = end, k + 1
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class Pass:
    """Computes some nodes chunk by chunk. What two of them share is computed once."""

    def __init__(self, *roots: Node) -> None:
        self._roots, self._uses, pending = roots, Counter(roots), [*roots]
        for node in pending:
            for x in node.inputs:
                pending += [x] * (x not in self._uses)
                self._uses[x] += 1
        # By node and range: the rows, and how many more times they may be asked for.
        self._made: dict[tuple[Node, int, int], tuple[Any, int]] = {}

    def chunks(self) -> Iterator[tuple[int, int]]:
        count, size = self._roots[0].count, self._roots[0].chunk
        for start in range(0, count, size):
            yield start, min(start + size, count)
            self._made.clear()

    def get(self, node: Node, start: int, stop: int) -> Any:
        key = node, start, stop
        if key in self._made:
            rows, uses = self._made.pop(key)
        else:
            rows, uses = node.compute(self, start, stop), self._uses[node]
        if uses > 1:
            self._made[key] = rows, uses - 1
        return rows
