"""Pinned memory within the host's limit, and the stream that copies to and from it."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from collections import Counter, defaultdict
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


# Activations are copied in pieces whose sizes are powers of two, which batches of other
# lengths can use again. Nothing less than the smallest is worth a move.
SMALLEST_PIECE, _LARGEST_PIECE = 1 << 18, 1 << 26
# The flags of cudaHostRegister: every card may use the memory, and its kernels too.
_PORTABLE_AND_MAPPED = 3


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


class Pinned:
    """Memory of the host's that stays pinned for as long as this object lives.

    PyTorch's own allocator would round its size up to a power of two, and keep it.
    """

    def __init__(self, size: int) -> None:
        # A shared mapping is not copied when a data loader forks.
        self.bytes = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)


class Host:
    """The memory of the host that one device may use.

    limit_with is given the bytes that are pinned, and returns the most that may be.
    """

    def __init__(self, where: torch.device, limit_with: Callable[[int], int]) -> None:
        self.where, self.stream = where, CopyStream(where)
        # The bytes that are pinned, and those that have been refused since the last.
        self.size = self.refused = 0
        self.set_limit(limit_with)
        # Why the system has refused some, if it has.
        self.failure = ""
        # By size. A copy waits for all the work that is queued before it, so these can
        # be used again at once.
        self._free: dict[int, list[Pinned]] = defaultdict(list)
        # By size: how many of those have been free ever since the last trim.
        self._idle = Counter[int]()
        # Checkpoints are loaded by several threads.
        self.lock = threading.RLock()

    def set_limit(self, limit_with: Callable[[int], int]) -> None:
        self._limit_with, self.limit = limit_with, limit_with(self.size)

    def take(self, size: int) -> Pinned | None:
        """Return so many bytes, or None if they cannot be had."""
        with self.lock:
            if self._free[size]:
                self._idle[size] = min(self._idle[size], len(self._free[size]) - 1)
                return self._free[size].pop()
            self.limit = self._limit_with(self.size)
            if self.size + size > self.limit:
                self.trim()
            if self.size + size <= self.limit and (new := self._pin(size)):
                self.refused = 0
                return new
            self.refused += size
            return None

    def take_pieces(self, size: int) -> list[Pinned] | None:
        pieces = [self.take(each) for each in _piece_sizes(size)]
        if len(found := [*filter(None, pieces)]) == len(pieces):
            return found
        self.give_back(found)
        return None

    def give_back(self, pieces: list[Pinned]) -> None:
        for piece in pieces if self.limit else ():
            self._free[len(piece.bytes)].append(piece)

    def trim(self) -> None:
        """Unpin all that is not in use."""
        self._free, self._idle = defaultdict(list), Counter()

    def trim_idle(self) -> None:
        """Unpin what has not been used since the last call."""
        with self.lock:
            for size, pieces in [*self._free.items()]:
                del pieces[: self._idle[size]]
                self._idle[size] = len(pieces)

    def close(self) -> None:
        """What is still in use will be unpinned when it is given back."""
        self.set_limit(lambda _: 0)
        self.trim()

    def _pin(self, size: int) -> Pinned | None:
        try:
            new = Pinned(size)
            if self.where.type == "cuda":
                _register(self.where, new.bytes)
        except (OSError, torch.cuda.CudaError) as error:
            self.failure = str(error)
            return None
        self.size += size
        weakref.finalize(new, self._unpin, new.bytes).atexit = False
        return new

    def _unpin(self, memory: torch.Tensor) -> None:
        self.size -= len(memory)
        if self.where.type == "cuda" and not torch.cuda._is_in_bad_fork():
            torch.cuda.synchronize(self.where)
            _runtime().cudaHostUnregister(memory.data_ptr())


def _register(where: torch.device, memory: torch.Tensor) -> None:
    with torch.cuda.device(where):
        status = _runtime().cudaHostRegister(
            memory.data_ptr(), len(memory), _PORTABLE_AND_MAPPED
        )
    if int(status):
        # CUDA keeps the error, and the next kernel's launch would raise it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=where)
        raise torch.cuda.CudaError(int(status))


def _runtime() -> Any:
    return torch.cuda.cudart()


def _piece_sizes(size: int) -> Iterator[int]:
    left = -(-size // SMALLEST_PIECE) * SMALLEST_PIECE
    while left:
        piece = min(1 << (left.bit_length() - 1), _LARGEST_PIECE)
        left -= piece
        yield piece
