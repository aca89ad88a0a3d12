"""Decides which weights live on the host. A gradient lives where its weight does.

Nothing moves until nothing else can meet the budget. Then every weight goes, a step is
measured, and as many come back as that step has left room for.
"""

from __future__ import annotations

import contextlib
import enum
import sys
import weakref
from collections import deque
from typing import Any, TYPE_CHECKING

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..graph.sizes import format_bytes
from ..offload import mapped
from ..offload.host import Host
from ..storages import holders_of, is_dense, unobserved
from ..tape.streaming import Streamer


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from ..device.base import Device
    from ..offload.mapped import Departure


# The share of the room that may hold weights ahead of their use, and the share that may
# hold gradients on their way to the host.
_FETCHED_SHARE, _LEAVING_SHARE = 1 / 6, 1 / 24
# A matmul with so few rows has one tile along them, and reads its weight once.
_FEW_ROWS = 32
# A call with no more rows is taken to allocate less than this share of the room.
_GENERATING_SHARE = 1 / 8
# Multiples of it fall evenly between 0 and 1, however many are taken.
_GOLDEN_RATIO = 0.6180339887498949


class Weights(enum.Enum):
    """Where a run's weights are."""

    ON_DEVICE = enum.auto()
    # All that could go has gone, and no whole step has been measured since.
    ON_HOST = enum.auto()
    # A measured step has decided which of them are where.
    PLACED = enum.auto()


class Placement:
    """Moves weights between one device and the host, from the first that is loaded.

    limit returns the bytes that may be allocated. host_limit is as for Host.
    """

    def __init__(
        self,
        device: Device,
        limit: Callable[[], int],
        host_limit: Callable[[int], int],
        weights: WeakIdKeyDictionary,
    ) -> None:
        self.device, self.limit = device, limit
        self.host = Host(device.where, host_limit)
        self.streamer = Streamer(device)
        self.state, self._weights = Weights.ON_DEVICE, weights
        # The bytes to keep free, for what measured steps took beyond their plans.
        self.reserve = 0
        # Is given the bytes that have come back, or 0 when weights have gone.
        self.on_move: Callable[[int], object] = int
        # The weights that are on the host, and all else that has been moved there.
        self._away, self._others = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._leaving = deque["Departure"]()
        # The bytes that came back the last time, and the most that may the next time.
        self._returned, self._most_returned = 0, sys.maxsize
        # The kind and the arguments' sizes of the last inference, if it had few rows.
        self._generating: tuple[object, list[int]] | None = None

    @property
    def room(self) -> int:
        """The bytes that may be allocated before something has to move."""
        return max(self.limit() - self.reserve, 0)

    @property
    def level(self) -> int:
        now = self.device.in_use()
        return now.level if now else 0

    @property
    def has_weights_on_host(self) -> bool:
        return bool(self._away)

    @property
    def weight_bytes(self) -> int:
        """The weights that are on the host."""
        return _bytes_on_host(self._away)

    @property
    def state_bytes(self) -> int:
        """The optimizers' state that is on the host."""
        return _bytes_on_host(self._others)

    @property
    def obstacle(self) -> str:
        """Say why something that should have gone to the host has not, if so."""
        host = self.host
        if host.refused:
            why = f"TORCH_MEMORY_HOST_BUDGET is {format_bytes(host.limit)}"
            why = f"pinning has failed ({host.failure})" if host.failure else why
            needed = format_bytes(host.size + host.refused)
            return (
                f"more stays on the device because {why}, and the run needs at least "
                f"{needed} of the host's memory"
            )
        if self.state is not Weights.ON_DEVICE and host.limit:
            if why := mapped.why_not_mapped(host.where):
                return f"every weight stays on the device, as {why}"
        return ""

    def lacking(self, size: int) -> int:
        """Return what has to move before size more bytes are allocated."""
        return self.level + size - self.room

    def is_full_for(self, size: int) -> bool:
        """As lacking, but for loading, when free blocks may not be of any use."""
        now = self.device.in_use()
        if now is not None and now.level + size <= self.room < now.reserved + size:
            self.device.release_cache()
            now = self.device.in_use()
        return now is not None and now.reserved + size > self.room

    def note(self, weights: Iterable[torch.Tensor]) -> None:
        for x in weights:
            self._weights[x] = None
            if mapped.is_on_host(x):
                self._away[x] = None

    def before_first_batch(self) -> None:
        """Move the weights if their gradients would not fit, or if some have gone."""
        with unobserved():
            weights = [x for x in self._weights if x.requires_grad and x.is_leaf]
            coming = [mapped.size_on(self.host.where, x) for x in weights]
            coming = [size for x, size in zip(weights, coming) if x.grad is None]
        is_short = self.state is Weights.ON_DEVICE and self.lacking(sum(coming)) > 0
        if is_short or self.has_weights_on_host:
            self.move_weights()

    def make_room(self) -> bool:
        """Free memory for an op that has run out of it, and say if any was freed."""
        if self.state is Weights.PLACED:
            # It may be in a call that no step measures, such as an evaluation's.
            self._most_returned = self._returned // 2
        return (
            self._finish_leaving(0)
            or self.move_weights()
            or self.streamer.fetcher.shrink()
        )

    def move_weights(self, some: list[torch.Tensor] | None = None) -> bool:
        """Move all weights or some, with their gradients. Say if any has gone."""
        if not self.host.limit or (not some and self.device.has_private_pools()):
            return False
        size = 0
        self.host.refused *= bool(some)
        with self.host.lock, unobserved():
            for x in some or [*self._weights]:
                # Before the move, a copy on write may have to be made.
                with contextlib.suppress(torch.OutOfMemoryError):
                    size += mapped.move(x, self.host)
                if mapped.is_on_host(x):
                    self._away[x] = None
                    if (gradient := _own_gradient(x)) is not None:
                        size += mapped.move(gradient, self.host)
        if size or self.state is Weights.ON_DEVICE:
            self.state = Weights.ON_HOST
            self.streamer.fetcher.limit = int(_FETCHED_SHARE * self.room)
        if size:
            self.streamer.fetcher.forget()
            if not some:
                self.device.release_cache()
            self.on_move(0)
        return size > 0

    def settle(self, spare: int) -> bool:
        """Bring back the weights that fit in spare, and return whether any has come."""
        fetcher, size = self.streamer.fetcher, 0
        # A step that had to learn the order of the weights has fetched less ahead.
        unused = max(fetcher.window - fetcher.highest, 0)
        self.state, spare = Weights.PLACED, min(spare - unused, self._most_returned)
        self.streamer.stop()
        with unobserved():
            away = [x for x in self._weights if mapped.is_on_host(x)]
            homes: Any = [mapped.home_of(x.untyped_storage()) for x in away]
            # What is fetched most comes first, from all over the model, so that the
            # copies that remain are spread over the step.
            order = [
                (-fetcher.counts[weakref.ref(home)], k * _GOLDEN_RATIO % 1, k)
                for k, home in enumerate(homes)
            ]
            del homes
            for x in (away[k] for _, _, k in sorted(order)):
                needed = x.untyped_storage().nbytes() + x.nbytes * x.requires_grad
                if needed <= spare - size and self.bring_back(x):
                    size += needed
                    if (gradient := _own_gradient(x)) is not None:
                        self.bring_back(gradient)
            self._away = WeakIdKeyDictionary(
                {x: None for x in away if mapped.is_on_host(x)}
            )
        self._returned = size
        if size:
            self.host.trim()
            self.on_move(size + unused)
        return size > 0

    def move(self, tensors: list[torch.Tensor]) -> int:
        """Move an optimizer's state, and return the bytes that have gone."""
        size = sum([mapped.move(x, self.host) for x in tensors])
        self.track(tensors)
        return size

    def track(self, tensors: list[torch.Tensor]) -> None:
        self._others.update((x, None) for x in tensors if mapped.is_on_host(x))

    def bring_back(self, x: torch.Tensor) -> int:
        if not self.device.has_private_pools():
            with contextlib.suppress(torch.OutOfMemoryError):
                return mapped.bring_back(x)
        return 0

    @contextlib.contextmanager
    def inference(self, kind: object, tensors: list[torch.Tensor]) -> Iterator[None]:
        """Fetch weights for a call between batches, unless it goes on generating.

        Such a call reads each weight once, so a copy would save nothing, and its ops
        are too short to pass through Python. On a device that is nearly full, it needs
        the streamer all the same, to retry an op.
        """
        with unobserved():
            sizes = [size for x in tensors if not x.is_nested for size in x.shape]
        last, self._generating = self._generating, None
        is_next = last is not None and last[0] == kind and _follows(last[1], sizes)
        if is_next and self.lacking(int(_GENERATING_SHARE * self.room)) < 0:
            yield
        else:
            fetcher = self.streamer.fetcher
            fetcher.begin_batch()
            fetcher.most_rows = 0
            with self.streamer.switched(True):
                yield
            is_next = 0 < fetcher.most_rows <= _FEW_ROWS
        self._generating = (kind, sizes) if is_next and sizes else None

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Send each gradient after its weight, as soon as it has been computed."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._finish_leaving, 0)
            for x in [*self._away]:
                if x.requires_grad and x.is_leaf:
                    hook = x.register_post_accumulate_grad_hook(self._after_gradient)
                    stack.enter_context(hook)
            yield

    def close(self) -> None:
        """Bring back all that the device has room for. The rest stays valid there."""
        self.streamer.stop()
        self.host.close()
        with unobserved():
            weights = [*self._away]
            gradients = [x.grad for x in weights if x.is_leaf and x.grad is not None]
            free = self.device.capacity(0)[0] - self.level if self.host.size else 0
            for x in (*weights, *gradients, *self._others):
                if mapped.is_on_host(x) and x.untyped_storage().nbytes() < free:
                    free -= self.bring_back(x)

    def _after_gradient(self, weight: torch.Tensor) -> None:
        with unobserved():
            gradient = _own_gradient(weight)
            if gradient is not None and (new := mapped.depart(gradient, self.host)):
                self._leaving.append(new.watch())
        self._finish_leaving(int(_LEAVING_SHARE * self.room))

    def _finish_leaving(self, most: int) -> bool:
        count = len(self._leaving)
        while sum([each.size for each in self._leaving]) > most:
            self._leaving.popleft().finish()
        return len(self._leaving) < count


def _follows(before: list[int], after: list[int]) -> bool:
    """Whether the sizes are the next token's: each is the same or one more."""
    is_like = len(before) == len(after)
    return is_like and all(0 <= b - a <= 1 for a, b in zip(before, after))


def _own_gradient(x: torch.Tensor) -> torch.Tensor | None:
    """Return its gradient, unless that shares memory, as one in DDP's bucket does."""
    gradient = x.grad if x.is_leaf else None
    if gradient is None or gradient.requires_grad or not is_dense(gradient):
        return None
    return gradient if holders_of(gradient.untyped_storage()) == 1 else None


def _bytes_on_host(tensors: Iterable[torch.Tensor]) -> int:
    with unobserved():
        homes: Any = {mapped.home_of(x.untyped_storage()) for x in [*tensors]} - {None}
    return sum([len(home.bytes) for home in homes])
