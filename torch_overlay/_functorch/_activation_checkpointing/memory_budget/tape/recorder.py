"""The dispatch mode, which runs each op as it is and records those that repeat."""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..storages import is_dense, is_marked, layout_of, lazy_clone, try_lazy_clone
from . import kernel_settings
from .ops import generator_of, races, traits_of, written_by
from .recorded_op import flattened, RecordedOp, View
from .retry import retrying
from .values import (
    before_write,
    is_known,
    is_weight,
    Snapshot,
    UNRECORDED,
    Value,
    value_of,
)


if TYPE_CHECKING:
    from collections.abc import Callable

    from .cuts import Cutter
    from .ops import Traits


_native: Any = torch._C
_Key = torch._C.DispatchKey


class TransparentMode(TorchDispatchMode):
    """A mode under which ops give what they would give under none."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # It is taken off the stack for compiled code, so Dynamo need not be imported.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The script's __torch_function__ has had this call already.
        with _native.DisableTorchFunction():
            return self.dispatch(func, args, kwargs or {})

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def run_as_eager(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run op with the conjugate and negative keys on, which a mode turns off."""
    guard = _native._SetExcludeDispatchKeyGuard
    with guard(_Key.Conjugate, False), guard(_Key.Negative, False):
        return op(*args, **kwargs)


class Recorder(TransparentMode):
    """Adds ops to the open stretch. may_record says whether they can be replayed."""

    def __init__(
        self, where: torch.device, cutter: Cutter, may_record: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._where, self._cutter, self._may_record = where, cutter, may_record
        self._is_accelerator = where.type != "cpu"
        # Whether the weights in use are gathered for each pass, as under FSDP.
        self.has_sharded_weights = False
        # Is called when an op has run out of memory, and says whether it freed any.
        self.make_room: Callable[[], bool] = bool
        # Given a matmul's call, it may return a result that takes no memory.
        self.make_lazy: Callable[..., Any] = lambda *_: None

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        if traits.is_view:
            return op(*args, **kwargs)
        if traits.is_heavy and (lazy := self.make_lazy(op, args, kwargs)) is not None:
            return lazy
        if (
            traits.may_repeat
            and self._may_record()
            and not (self._is_accelerator and races(op, traits, args))
        ):
            self._cutter.before_op()
            record, tensors = RecordedOp(op), list[torch.Tensor]()
            written = written_by(traits, args, kwargs) if traits.written else []
            if self._describe(record, args, kwargs, tensors) and (
                not written or self._may_overwrite(written, traits)
            ):
                return self._record(record, traits, args, kwargs, tensors, written)
        return self._pass(op, traits, args, kwargs)

    def _describe(
        self, record: RecordedOp, args: Any, kwargs: Any, tensors: list[torch.Tensor]
    ) -> bool:
        """Fill in the arguments, and return whether a replay could be given them."""
        reads, describe = record.reads, self._described
        record.args = [describe(x, reads, tensors) for x in args]
        if kwargs:
            record.kwargs = {k: describe(x, reads, tensors) for k, x in kwargs.items()}
        if len(reads) < len(tensors) or any(x.value.is_volatile for x in reads):
            return False
        # A custom function saves what it needs, and would have freed its temporaries.
        is_in_function = not _native._is_fwd_grad_enabled()
        return not (is_in_function and any(map(_is_unheld_result, reads)))

    def _described(self, x: Any, reads: list[View], tensors: list[torch.Tensor]) -> Any:
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            if is_dense(x) and (x.device == self._where or (x.is_cpu and not x.dim())):
                reads.append(View(value_of(x), layout_of(x)))
                return reads[-1]
        elif type(x) is list and x and type(x[0]) is not int:
            return [self._described(each, reads, tensors) for each in x]
        return x

    def _may_overwrite(self, written: list[torch.Tensor], traits: Traits) -> bool:
        """Whether the write is worth recording, as its replay may need a copy."""
        start = self._cutter.open.start
        for x in written:
            value = value_of(x)
            is_outside = value.position < start
            if x.device != self._where or (is_outside and x.nbytes < value.size):
                return traits.allocates and not value.is_temporary
            if not (value.is_temporary or traits.allocates):
                return False
        return True

    def _record(
        self,
        record: RecordedOp,
        traits: Traits,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        written: list[torch.Tensor],
    ) -> Any:
        op, where, stretch = record.op, self._where, self._cutter.open
        if traits.is_seeded and (generator := generator_of(op, args, kwargs, where)):
            record.draw = generator, generator.get_state()
        if traits.is_heavy:
            record.settings = kernel_settings.read(where.type)
        overwritten = {}
        if written:
            self._hold_sources(record, tensors)
            views = {id(x): view for x, view in zip(tensors, record.reads)}
            overwritten = {views[id(x)].value: x for x in written}
            for x in written:
                before_write(x)

        result = self._run(record, args, kwargs)

        new = [
            (place, x) for place, x in enumerate(flattened(result)) if self._is_new(x)
        ]
        repeats = traits.may_make_integers or not _is_choice(record, new)
        position = stretch.end if repeats else UNRECORDED
        for old, x in overwritten.items():
            is_recorded = old.is_temporary and repeats
            value = self._add(
                x, old.is_temporary, position if is_recorded else UNRECORDED
            )
            if is_recorded and old.position >= stretch.start:
                if (activation := old.activation()) is not None:
                    activation.follow(value)
            record.writes.append((old, value))
            record.moved_bytes += x.nbytes
        for place, x in new:
            if not is_known(x.untyped_storage()):
                value = self._add(x, True, position)
                record.results.append((place, View(value, layout_of(x))))
                record.moved_bytes += value.size
        for x, view in zip(tensors, record.reads):
            value = view.value
            record.moved_bytes += min(x.nbytes, value.size)
            if value.is_watched and value.is_current and not is_marked(x):
                # The kernel took a writable pointer, though its schema says it reads.
                lazy_clone(x)
                if (snapshot := value.snapshot()) is not None:
                    snapshot.share_again(x)
        if repeats and (record.results or record.writes):
            if not written:
                self._hold_sources(record, tensors)
            record.position = position
            stretch.ops.append(record)
            stretch.end += 1
        return result

    def _run(self, record: RecordedOp, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the op, and retry it if it runs out of memory, unless it writes."""
        op = record.op
        if any(x.layout[0].is_complex for x in record.reads):
            call = functools.partial(run_as_eager, op, args, kwargs)
        else:
            call = functools.partial(op._op, *args, **kwargs)
        if traits_of(op).written:
            return call()
        return retrying(call, self.make_room, record.draw)

    def _pass(self, op: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op that will not be replayed, and note which memory it has changed."""
        written = [*filter(is_dense, written_by(traits, args, kwargs))]
        before = [before_write(x) for x in written]
        may_retry = traits.may_repeat and not (traits.written or traits.is_seeded)
        call = functools.partial(run_as_eager, op, args, kwargs)
        result = retrying(call, self.make_room) if may_retry else call()
        for x, old in zip(written, before):
            is_copied = old.snapshot() is not None and x.nbytes < old.size
            value = self._add(x, old.is_temporary, UNRECORDED)
            value.is_volatile = old.is_volatile or is_copied
        for x in flattened(result):
            if self._is_new(x):
                self._add(x, True, UNRECORDED)
        return result

    def _is_new(self, x: Any) -> bool:
        return (
            isinstance(x, torch.Tensor)
            and is_dense(x)
            and x.device == self._where
            and not is_known(x.untyped_storage())
        )

    def _add(self, x: torch.Tensor, is_temporary: bool, position: int) -> Value:
        storage = x.untyped_storage()
        if position != UNRECORDED and try_lazy_clone(x, storage) is None:
            position = UNRECORDED
        value = Value(storage, is_temporary, position)
        value.is_watched = position != UNRECORDED
        if is_temporary:
            self._cutter.note(value)
        return value

    def _hold_sources(self, record: RecordedOp, tensors: list[torch.Tensor]) -> None:
        stretch = self._cutter.open
        for x, view in zip(tensors, record.reads):
            value = view.value
            if value.position >= stretch.start:
                continue
            if (snapshot := value.snapshot()) is None:
                if _is_unheld_result(view):
                    self._cutter.saved_bytes += value.size
                    stretch.doubtful_bytes = max(stretch.doubtful_bytes, value.size)
                is_sharded = self.has_sharded_weights and is_weight(x)
                snapshot = Snapshot(value, x, stretch.end, is_sharded)
                weight = x if x._base is None else x._base
                if is_weight(x) and weight.requires_grad and weight.grad is None:
                    stretch.gradient_bytes += weight.nbytes
            snapshot.last_read = stretch.end
            stretch.sources[value] = snapshot


def _is_unheld_result(x: View) -> bool:
    """Whether it cannot be made again, and nothing holds it for the backward pass."""
    value = x.value
    return (
        value.position == UNRECORDED
        and value.is_temporary
        and value.activation() is None
        and value.snapshot() is None
    )


def _is_choice(record: RecordedOp, new: list[tuple[int, torch.Tensor]]) -> bool:
    """Whether it makes indices of floats, as topk does. A rounding could flip those."""
    return any(x.dtype is torch.int64 for _, x in new) and any(
        x.layout[0].is_floating_point for x in record.reads
    )
