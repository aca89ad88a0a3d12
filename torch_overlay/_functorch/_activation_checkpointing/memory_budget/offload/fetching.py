"""Gives an op a copy on the device of each operand that lives on the host.

A matmul reads an operand many times, which would be slow over the link. The copies are
only ever read, so they can be dropped at any time, and a wrong guess of what comes next
costs time and nothing else.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch

from ..context import current_stream
from ..storages import is_dense, layout_of, unobserved, view_of
from .host import CopyStream
from .mapped import home_of


if TYPE_CHECKING:
    from .host import Copy
    from .mapped import Home

    # A home, and how often it has been read since the batch began.
    Place = tuple[Any, int]


aten = torch.ops.aten
# These read little of their first argument, or nothing.
_SPARSE_READERS = {
    *(aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only),
    *(aten.index, aten.index_select, aten.gather, aten.is_same_size, aten.is_set_to),
}
# A block has about four times the bytes of its largest weight. With two on the device,
# its backward pass finds what its replay has fetched, while the next block arrives.
_LARGEST_PER_WINDOW = 8
_MOST_AHEAD = 64
# An op that reads less than this share of a storage does not have it fetched.
_LEAST_READ = 1 / 8

# The fetcher whose device is in a pass, if any.
active: Fetcher | None = None


class _Fetched(NamedTuple):
    storage: torch.UntypedStorage
    arrival: Copy


class Fetcher:
    """Fetches ahead in the order in which operands were last read."""

    def __init__(self, where: torch.device) -> None:
        self._where, self._stream = where, CopyStream(where)
        # The most that may be on the device ahead of its use.
        self.limit = 0
        self._largest, self._current = 0, current_stream(self._where)
        self._fetched: dict[Home, _Fetched] = {}
        # These may be written at any time, with no op to show it.
        self.never_ahead: weakref.WeakSet[Any] = weakref.WeakSet()
        self._next: dict[Place, Place] = {}
        self._place: Place = None, 0
        self._reads = Counter[Any]()
        # Since forget: how often each home was fetched. Then two totals: the bytes
        # fetched, and those that were not asked for ahead.
        self.counts = Counter[weakref.ref["Home"]]()
        self.fetched_bytes = self.late_bytes = 0
        # Since forget: the most that has been on the device ahead of its use.
        self.highest = 0
        # The most rows that any op has combined with a copy, since it was set to 0.
        self.most_rows = 0

    def begin(self) -> None:
        """Give copies only to ops on the stream that is current now."""
        self._current = current_stream(self._where)

    def begin_batch(self) -> None:
        self._place = None, 0
        self._reads.clear()

    def drop(self, home: Home | None = None) -> None:
        """Drop the copy of a home, or with None every copy."""
        for each in [*self._fetched] if home is None else [home]:
            if (found := self._fetched.pop(each, None)) is not None:
                found.arrival.finish()

    def forget(self) -> None:
        """Drop the copies and the order of reads, after more weights have moved."""
        self.drop()
        self._next, self._largest, self.highest = {}, 0, 0
        self.counts.clear()

    def shrink(self) -> bool:
        """Fetch less ahead from now on, and return whether that has freed anything.

        With no window, the copies are those that the last op will fetch again.
        """
        had_copies, half = bool(self._fetched and self.window), self.window // 2
        self.limit = half if half >= self._largest else 0
        self.drop()
        return had_copies

    def give_way(self, lacking: int) -> None:
        """Fetch less ahead, for a pass that would lack so many bytes."""
        held = sum([x.storage.nbytes() for x in self._fetched.values()])
        if (most := max(held - self._largest - lacking, 0)) < self.window:
            self.limit = most
            self.drop()

    def operands(self, op: Any, args: Any) -> Any:
        """Return the arguments of an ATen op that writes none of them."""
        homes = {}
        for k, x in enumerate(args):
            if isinstance(x, torch.Tensor):
                if not is_dense(x):
                    return args
                home = home_of(x.untyped_storage())
                if home is not None and x.nbytes >= _LEAST_READ * len(home.bytes):
                    homes[k] = home
        if homes and _reads_little(op):
            homes.pop(0, None)
        if not homes or current_stream(self._where) != self._current:
            return args
        with unobserved():
            self._advance([*homes.values()])
            others = [x for k, x in enumerate(args) if k not in homes]
            rows = [x.shape[:-1].numel() for x in others if isinstance(x, torch.Tensor)]
            self.most_rows, args = max([self.most_rows, *rows]), [*args]
            for k, home in homes.items():
                if (found := self._fetched.get(home)) is not None:
                    found.arrival.finish()
                    args[k] = view_of(found.storage, layout_of(args[k]))
        return args

    @property
    def window(self) -> int:
        return min(self.limit, _LARGEST_PER_WINDOW * self._largest)

    def _advance(self, homes: list[Home]) -> None:
        for home in homes:
            self._largest, ref = max(self._largest, len(home.bytes)), weakref.ref(home)
            if ref is not self._place[0]:
                self._reads[ref] += 1
                place = ref, self._reads[ref]
                self._next[self._place] = place
                self._place = place
        coming = self._coming(homes)
        self.highest = max(self.highest, sum([len(home.bytes) for home in coming]))
        wanted = dict.fromkeys(homes) | coming
        for home in self._fetched.keys() - wanted.keys():
            self.drop(home)
        for home in wanted:
            if home not in self._fetched and not self._fetch(home, home in homes):
                return

    def _coming(self, homes: list[Home]) -> dict[Home, None]:
        """Return the homes that were read next, as far as the window reaches."""
        coming, room = dict["Home", None](), self.window
        place: Any = self._place
        for _ in range(_MOST_AHEAD):
            if (place := self._next.get(place)) is None:
                break
            # A weight that has come back to the device has no home.
            home = place[0]()
            if home and not (
                home in coming or home in homes or home in self.never_ahead
            ):
                if (room := room - len(home.bytes)) < 0:
                    break
                coming[home] = None
        return coming

    def _fetch(self, home: Home, is_late: bool) -> bool:
        try:
            target = torch.empty_like(home.bytes, device=self._where)
        except torch.OutOfMemoryError:
            self.limit = self.window // 2
            return False
        arrival = self._stream.copy([(target, home.bytes)])
        self._fetched[home] = _Fetched(target.untyped_storage(), arrival)
        self.counts[weakref.ref(home)] += 1
        self.fetched_bytes += len(target)
        self.late_bytes += len(target) * is_late
        return True


def _reads_little(op: Any) -> bool:
    name = op.overloadpacket.__name__
    is_factory = name.startswith("new_") or name.endswith("_like")
    return is_factory or op.overloadpacket in _SPARSE_READERS
