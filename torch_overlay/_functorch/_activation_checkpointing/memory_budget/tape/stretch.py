"""The ops from one cut to the next, with all that it takes to run them again."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections import defaultdict
from typing import Any, TYPE_CHECKING

import torch

from ..storages import layout_of, lazy_clone, view_of
from .schedule import choose_joints
from .values import UNRECORDED


if TYPE_CHECKING:
    import weakref
    from collections.abc import Iterator

    from ..device.base import Device
    from .activations import Activation
    from .recorded_op import RecordedOp, View
    from .replay_costs import ReplayCosts
    from .values import Snapshot, Value


class Stretch:
    """The ops between two cuts. It lives as long as any of its activations."""

    def __init__(self, start: int) -> None:
        # The positions of its first op and of the next stretch's.
        self.start = self.end = start
        self.ops: list[RecordedOp] = []
        # What its ops read that they did not make.
        self.sources: dict[Value, Snapshot] = {}
        # As of the last count: those of them that an earlier stretch has made.
        self.handed_on: list[Value] = []
        self.activation_refs: list[weakref.ref[Activation]] = []
        # Whether its weights are in memory at other times than those before it.
        self.starts_a_unit = False
        # The bytes of the gradients that its weights will get, and do not have yet.
        self.gradient_bytes = 0
        # The largest of its sources that it may yet find too costly to hold.
        self.doubtful_bytes = 0
        # As of the last count: what it holds, and would hold with nothing dropped.
        self.held_bytes = self.full_bytes = 0
        # The part of that which would be in memory with no tape.
        self.eager_bytes = 0
        # The time to make each of its values from its sources and its activations.
        self.seconds: dict[Value, float] = {}
        # It can be replayed a part at a time. These are the positions between parts,
        # and the values that pass from one to another, each with its first read.
        self.joints: list[int] = []
        self.joined: dict[Value, int] = {}
        # Those of the values that a replay of one part has made for the parts before.
        self.remade: dict[Value, torch.Tensor] = {}
        self._least: float = math.inf

    @property
    def activations(self) -> list[Activation]:
        return [x for ref in self.activation_refs if (x := ref()) is not None]

    @property
    def own_sources(self) -> list[tuple[Value, Snapshot]]:
        """The sources that only it keeps in memory, and no earlier stretch counts."""
        return [
            (value, snapshot)
            for value, snapshot in self.sources.items()
            if value.is_temporary and snapshot.first_read >= self.start
            if value.activation() is None
        ]

    @property
    def least_bytes(self) -> int:
        """The most that it holds if it is replayed a part at a time."""
        return int(min(self._least, self.full_bytes))

    @property
    def part_bytes(self) -> int:
        """As least_bytes, without the values that pass between its parts."""
        return max(self.least_bytes - sum([value.size for value in self.joined]), 0)

    def count(self) -> None:
        held = full = 0
        for activation in self.activations:
            if activation.value.is_temporary:
                full += activation.value.size
                held += activation.value.size * bool(activation.tensors)
        self.eager_bytes = full
        for value, snapshot in self.own_sources:
            full += value.size
            self.eager_bytes += value.size * (value.storage() is not None)
            held += value.size * (snapshot.tensor is not None)
        held += sum([value.size for value in self.remade])
        self.held_bytes, self.full_bytes = held, full
        self.handed_on = [x for x in self.sources if x.position != UNRECORDED]

    def absorb(self, later: Stretch) -> None:
        """Take over the stretch that follows, and let go of what passes between."""
        self.sources = {
            value: snapshot
            for value, snapshot in (self.sources | later.sources).items()
            if value.position < self.start or snapshot.last_read >= later.end
        }
        for activation in later.activations:
            activation.stretch = self
        self.ops += later.ops
        self.activation_refs += later.activation_refs
        self.seconds |= later.seconds
        self.gradient_bytes += later.gradient_bytes
        self.doubtful_bytes = max(self.doubtful_bytes, later.doubtful_bytes)
        self.end = later.end
        later.activation_refs = []
        later.forget()

    def divide(self) -> None:
        """Find the places that few bytes cross, to be replayed a part at a time."""
        length, reads = self.end - self.start + 1, defaultdict["Value", list[int]](list)
        widths, saved = [0] * length, [0] * length
        for op in self.ops:
            for x in op.reads:
                if x.value.position >= self.start:
                    reads[x.value].append(op.position)
        for value, positions in reads.items():
            widths[value.position + 1 - self.start] += value.size
            widths[positions[-1] + 1 - self.start] -= value.size
        for each in self.activations:
            place = min(max(each.last_use - self.start, 0), length - 1)
            saved[place] += each.value.size
        totals = [*itertools.accumulate(saved)]
        places = choose_joints([*itertools.accumulate(widths)], totals)
        self.joints = [self.start + k for k in places]
        for value, positions in reads.items() if places else ():
            part = self.part_at(value.position + 1)
            if later := [k for k in positions if self.part_at(k + 1) > part]:
                self.joined[value] = later[0]
        if places:
            edges = [0, *(totals[k] for k in places), totals[-1]]
            largest = max(b - a for a, b in itertools.pairwise(edges))
            self._least = largest + sum([value.size for value in self.joined])

    def join(self, later: Stretch, least_bytes: float) -> None:
        """As absorb, but the two can still be replayed one at a time."""
        before = self.sources | later.sources
        self.joints += [later.start, *later.joints]
        self.joined |= later.joined
        self.absorb(later)
        for value in before.keys() - self.sources.keys():
            self.joined[value] = before[value].first_read
        self._least = least_bytes

    def part_at(self, position: int) -> int:
        """Return the part of a tensor that was saved at position."""
        return bisect.bisect_left(self.joints, position)

    def dropped_in(self, first: int, last: int) -> list[Activation]:
        """Return the dropped activations that those parts, or any between, need."""
        return [
            x
            for x in self.activations
            if x.is_dropped and self.part_at(x.last_use) >= first
            if self.part_at(x.first_use) <= last
        ]

    def sources_before(self, part: int) -> list[Value]:
        """Return the values that the parts before that one take from each other.

        One that a later stretch reads too is a source, and so is held in any case.
        """
        found = [x for x, read in self.joined.items() if self.part_at(read + 1) < part]
        return [x for x in found if x not in self.sources]

    def forget(self) -> None:
        """Free its ops and sources. Its activations must all be in memory, and stay."""
        self.ops, self.sources, self.seconds, self.remade = [], {}, {}, {}

    def release_costly_sources(self) -> None:
        """Stop holding any unrecorded result that is larger than all it lets us drop.

        A weight that a library's own kernel has dequantized is such a result.
        """
        doubtful = [v for v, _ in self.own_sources if v.position == UNRECORDED]
        if not doubtful:
            return
        # For each value, a bit for each doubtful source that it is made from.
        needs = {value: 1 << k for k, value in enumerate(doubtful)}
        masks = []
        for op in self.ops:
            mask = 0
            for x in op.reads:
                mask |= needs.get(x.value, 0)
            masks.append(mask)
            if mask:
                needs |= dict.fromkeys(op.made, mask)
        saved = [(x.value.size, needs.get(x.value, 0)) for x in self.activations]
        released = needed = 0
        for activation in self.activations:
            needed |= needs.get(activation.value, 0) * activation.is_dropped
        for value in doubtful:
            if needs[value] & needed:
                continue
            if value.size >= sum(size for size, mask in saved if mask & needs[value]):
                released |= needs[value]
                del self.sources[value]
        for op, mask in zip(self.ops, masks):
            if mask & released:
                for value in op.made:
                    value.position = UNRECORDED
        self.ops = [op for op, mask in zip(self.ops, masks) if not mask & released]

    def estimate(self, device: Device) -> None:
        """Give each value its op's time, and that of the unsaved values before it."""
        seconds, so_far = self.seconds, 0.0
        for op in self.ops:
            total = op.estimate = op.seconds(device)
            so_far += total
            for value in {x.value: None for x in op.reads}:
                if value.activation() is None:
                    total += seconds.get(value, 0)
            # Paths that share an op count it once each, but none takes longer than all.
            total = min(total, so_far)
            for value in op.made:
                seconds[value] = total

    def replay(
        self, first: int, last: int, device_type: str, costs: ReplayCosts
    ) -> list[Activation]:
        """Make the dropped activations of those parts again, and return them."""
        dropped, earlier = self.dropped_in(first, last), self.sources_before(first)
        intact = {x.value: x.tensors[0] for x in self.activations if x.is_intact}
        with as_a_kernel_runs():
            replay = _Replay(self, intact | self.remade, device_type)
            made = replay.make({*earlier, *(x.value for x in dropped)})
            self.remade = {value: lazy_clone(made[value]) for value in earlier}
            for activation in dropped:
                activation.restore(made[activation.value].untyped_storage())
        costs.add(replay.seconds, dropped)
        return dropped


class _Replay:
    """Runs only the ops that some values need, and frees each result after its use."""

    def __init__(
        self, stretch: Stretch, intact: dict[Value, torch.Tensor], device_type: str
    ) -> None:
        self._stretch, self._intact, self._device_type = stretch, intact, device_type
        self._made: dict[Value, torch.Tensor] = {}
        self.seconds = 0.0

    def make(self, wanted: set[Value]) -> dict[Value, torch.Tensor]:
        made = self._made
        found = {x: lazy_clone(self._intact[x]) for x in wanted & self._intact.keys()}
        for op, last_reads in reversed(self._steps(wanted)):
            for old, _ in op.writes:
                if old not in made or old in found:
                    copy = self._some_view(old).untyped_storage().clone()
                    made[old] = view_of(copy, (torch.uint8, torch.Size([0]), (1,), 0))
            results = op.run(self._tensor_for, self._device_type)
            self.seconds += op.estimate
            for place, view in op.results:
                made[view.value] = _laid_out(results[place], view)
            for old, new in op.writes:
                made[new] = made.pop(old)
            del results
            found |= {value: made[value] for value in op.made if value in wanted}
            for value in last_reads:
                made.pop(value, None)
        return found

    def _steps(self, wanted: set[Value]) -> list[tuple[RecordedOp, list[Value]]]:
        """Return the ops to run, last first, each with the values freed after it."""
        needed, steps = set(wanted), []
        at_hand = self._intact.keys() | self._stretch.sources.keys()
        for op in reversed(self._stretch.ops):
            made = op.made
            if any(value in needed and value not in at_hand for value in made):
                ending = [v for v in made if v not in needed]
                for x in op.reads:
                    if x.value not in needed:
                        needed.add(x.value)
                        ending.append(x.value)
                steps.append((op, ending))
        return steps

    def _some_view(self, value: Value) -> torch.Tensor:
        if (x := self._made.get(value)) is None:
            x = self._intact.get(value)
        if x is None:
            x = self._stretch.sources[value].get()
            if x.untyped_storage().nbytes() < value.size:
                raise RuntimeError(
                    "The memory budget must recompute an activation from a sharded "
                    "weight that has not been gathered for the backward pass."
                )
        return x

    def _tensor_for(self, view: View) -> torch.Tensor:
        x, layout = self._some_view(view.value), view.layout
        if layout_of(x) == layout:
            return x
        if x.dtype is layout[0]:
            return x.as_strided(*layout[1:])
        return view_of(x.untyped_storage(), layout)


def _laid_out(x: torch.Tensor, view: View) -> torch.Tensor:
    """Return x with its recorded strides, as alignment may change a kernel's choice."""
    if layout_of(x) == view.layout:
        return x
    storage = torch.UntypedStorage(view.value.size, device=x.device)
    return view_of(storage, view.layout).copy_(x)


@contextlib.contextmanager
def as_a_kernel_runs() -> Iterator[None]:
    """Turn off autograd, autocast and all modes, as ops were recorded below those."""
    native: Any = torch._C
    with (
        torch.no_grad(),
        native._DisableAutocast(),
        native.DisableTorchFunction(),
        native._DisableTorchDispatch(),
        native._DisableFuncTorch(),
    ):
        yield
