"""Pinned memory within the host's limit, and the stream that copies to and from it."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Iterator


# PyTorch rounds pinned memory up to a power of two, so a tensor is copied in pieces of
# such sizes, which waste less than the smallest.
SMALLEST_PIECE, _LARGEST_PIECE = 1 << 18, 1 << 26


class CopyStream:
    """A second stream, whose copies overlap with the kernels of the current one."""

    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._stream = None if where.type == "cpu" else torch.Stream(where)

    def copy(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Copy:
        """Copy into the first of each pair, after all the work that is queued now."""
        if self._stream is None:
            for target, source in pairs:
                target.copy_(source)
            return Copy(None, None, pairs)
        current = torch.accelerator.current_stream(self._where)
        self._stream.wait_stream(current)
        with self._stream:
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return Copy(current, self._stream.record_event(), pairs)


class Copy:
    """A copy that may still be running. It keeps its tensors from being reused."""

    def __init__(self, stream: Any, event: Any, tensors: object) -> None:
        self._stream, self._event, self._tensors = stream, event, tensors

    def finish(self) -> None:
        """Have later kernels wait for it. The host does not wait."""
        if self._event is not None:
            current = torch.accelerator.current_stream(self._stream.device)
            for stream in {self._stream, current}:
                stream.wait_event(self._event)
        self._event = self._tensors = None

    # A backward pass may be skipped, or raise, while its tensors are on their way.
    __del__ = finish


class Host:
    """The memory of the host that one device may use. limit is in bytes."""

    def __init__(self, where: torch.device, limit: int) -> None:
        self.where, self.limit, self.stream = where, limit, CopyStream(where)
        # The bytes that have been pinned, and whether more have been refused.
        self.size, self.is_full = 0, False
        # By size. Only the one stream touches them, so they can be reused at once.
        self._free: dict[int, list[torch.Tensor]] = defaultdict(list)

    def take_pieces(self, size: int) -> list[torch.Tensor] | None:
        """Return bytes for a copy of that size, or None if the limit forbids it."""
        pieces: list[torch.Tensor] = []
        for each in _piece_sizes(size):
            if self._free[each]:
                pieces.append(self._free[each].pop())
            elif (piece := self.empty(each)) is not None:
                pieces.append(piece)
            else:
                self.give_back(pieces)
                return None
        return pieces

    def give_back(self, pieces: list[torch.Tensor]) -> None:
        for piece in pieces:
            self._free[len(piece)].append(piece)

    def empty(self, size: int) -> torch.Tensor | None:
        """Return new pinned bytes, which count until they are freed."""
        pinned = 1 << (size - 1).bit_length()
        if self.size + pinned > self.limit:
            self.is_full = True
            return None
        is_pinned = self.where.type != "cpu"
        x = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        self.size += pinned
        weakref.finalize(x.untyped_storage(), self._freed, pinned).atexit = False
        return x

    def _freed(self, size: int) -> None:
        self.size -= size


def _piece_sizes(size: int) -> Iterator[int]:
    left = -(-size // SMALLEST_PIECE) * SMALLEST_PIECE
    while left:
        piece = min(1 << (left.bit_length() - 1), _LARGEST_PIECE)
        left -= piece
        yield piece
