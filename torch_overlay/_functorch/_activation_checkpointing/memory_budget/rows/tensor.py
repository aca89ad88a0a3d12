"""The tensor that a head returns, and that ops on its rows return in their turn."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.utils import _pytree as pytree

from ..heads.lazy_tensor import announce_read, FACTORIES, LazyTensor, LazyValue
from ..storages import is_dense
from ..tape.stretch import as_a_kernel_runs
from . import elements, rules, transposes
from .nodes import heads_of, Node
from .rules import Lazy, Transposed


if TYPE_CHECKING:
    from collections.abc import Iterator


aten = torch.ops.aten
# A longer expression would come near Python's limit on recursion.
_MOST_DEPTH = 100

_uncomputed: weakref.WeakKeyDictionary[_Rows, None] = weakref.WeakKeyDictionary()
# By the sequence number of its autograd node: the argument of an op with a small
# result. Its shape, and its rows in a chunk.
reductions: dict[int, tuple[tuple[int, ...], int]] = {}


class _Rows(LazyValue):
    """Stands for a storage, which all views of the tensor share."""

    def __init__(self, x: Lazy) -> None:
        super().__init__()
        self.node: Any = x.node
        self._lead, _uncomputed[self] = x.lead, None

    def make(self) -> None:
        announce_read(self.node.nbytes)
        self.compute()

    @torch._disable_dynamo
    def compute(self) -> None:
        with _computing():
            whole = _whole(Lazy(self.node, self._lead))
            self.node = _uncomputed.pop(self)
            self.set(whole)


def before_update() -> None:
    """Copy each lazy tensor's weights, or compute the tensor if it is smaller."""
    for rows in [*_uncomputed]:
        held = [x for h in heads_of(rows.node) for x in (h.weight, h.bias) if x]
        held = [x for x in held if x.needs_gradient]
        if rows.node.nbytes <= sum([x.tensor.nbytes for x in held]):
            rows.compute()
        else:
            for x in held:
                x.separate()


def wrap(x: Lazy) -> Any:
    """Return a tensor for x, which is lazy only if that takes less memory."""
    node = x.node
    held = sum([head.hidden.tensor.nbytes for head in heads_of(node)])
    if node.nbytes <= held or node.depth > _MOST_DEPTH:
        with _computing():
            return _whole(x)
    shape, dtype = (*x.lead, node.sample.shape[1]), node.sample.dtype
    like = torch.empty(shape, dtype=dtype, device="meta")
    return RowTensor(like, node.sample.device, _Rows(x))


def _whole(x: Lazy) -> Any:
    return aten._unsafe_view(x.node.whole(), (*x.lead, x.node.sample.shape[1]))


@contextlib.contextmanager
def _computing() -> Iterator[None]:
    with torch.inference_mode(False), as_a_kernel_runs():
        yield


class RowTensor(LazyTensor):
    """A lazy tensor that stays so through the ops that treat each row alone."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in _LOSSES and len(args) > 1 and _has_classes_second(*args[:2]):
                x, target, *rest = args
                rows = x.mT.flatten(0, 1)
                losses = function(rows, target.flatten(), *rest, **kwargs)
                return losses.view(target.shape) if losses.dim() else losses
            if getattr(function, "__wrapped__", function) in _READERS:
                return getattr(args[0], function.__name__)(*args[1:], **kwargs)
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_view = op.is_view or op is aten._unsafe_view.default
        # In inference mode, ops such as reshape arrive before they are decomposed.
        if is_view and torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), "CompositeImplicitAutograd"
        ):
            return op.decompose(*args, **kwargs)
        if op in _DIAGONALS and not args[0].is_computed:
            diagonal = args[0]._derived(aten.diagonal.default, args[1:], kwargs)
            if torch.is_grad_enabled() and args[0].requires_grad:
                _note_reduction(args[0])
            return diagonal if is_view else diagonal.clone()
        if not is_view and op.overloadpacket not in FACTORIES:
            if (result := _by_rows(op, args, kwargs)) is not None:
                return result
            for x in pytree.tree_leaves((args, kwargs)):
                if isinstance(x, LazyTensor):
                    _ = x.value
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _storage(self) -> _Rows:
        return self._value.root()  # type: ignore[return-value]

    def _operand(self) -> Lazy | Transposed | torch.Tensor | None:
        """Describe it by its layout, if that is of whole rows. Compute a diagonal."""
        node, like = self._storage().node, self._like
        width, lead = node.sample.shape[1], tuple(like.shape[:-1])
        if like.dtype != node.sample.dtype or like.is_neg() or like.is_conj():
            return None
        if like.stride() == (width + 1,) and like.numel():
            places = torch.arange(len(like), device=self.device) * (width + 1)
            places += like.storage_offset()
            return elements.picked(node, places // width, places % width)
        if like.shape == (width, node.count) and like.stride() == (1, width):
            return Transposed(node)
        if not like.dim() or (like.shape[-1], like.stride(-1)) != (width, 1):
            return None
        if like.is_contiguous() and like.numel() == node.count * width:
            return Lazy(node, lead)
        steps = [step * (size > 1) for size, step in zip(lead, like.stride())]
        if any(k % width for k in (*steps, like.storage_offset())):
            return None
        # An op's result would have its axes in the same order, and not as a node has.
        if (moving := [k for k in steps if k]) != sorted(moving, reverse=True):
            return None
        numbers = rules.numbers_for((node.count,)).as_strided(
            lead, [k // width for k in steps], like.storage_offset() // width
        )
        found = rules.rearranged(numbers, [node])
        return None if found is None else Lazy(found, lead)


# These reach a tensor's memory with no op, and may be called through the class.
_READERS = [
    getattr(torch.Tensor, name)
    for name in ("numpy", "tolist", "data_ptr", "const_data_ptr")
    if hasattr(torch.Tensor, name)
]
_DIAGONALS = aten.diagonal.default, aten.diagonal_copy.default
_LOSSES = (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)


def _has_classes_second(x: Any, target: Any) -> bool:
    """Whether the loss would first copy the logits into another order."""
    return bool(
        isinstance(x, RowTensor)
        and x.dim() == 3
        and x.stride(1) == 1
        and isinstance(target, torch.Tensor)
        and target.shape == (x.shape[0], x.shape[2])
    )


def _by_rows(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the op's result, or None if its arguments have to be computed."""
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    lazy = [x for x in tensors if isinstance(x, RowTensor) and not x.is_computed]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if not lazy or torch.is_inference_mode_enabled():
        return None
    with as_a_kernel_runs(), failing_quietly():
        described = {id(x): _describe(x) for x in tensors}
        if any(x is None for x in described.values()):
            return None
        operands = pytree.tree_map_only(torch.Tensor, lambda x: described[id(x)], args)
        if op._schema.is_mutable:
            return _in_place(op, args[0], operands, kwargs, trains)
        if all(isinstance(x, torch.Tensor) for x in described.values()):
            return op(*operands, **kwargs)
        result = transposes.apply(op, operands, kwargs, trains)
        if isinstance(result, Lazy):
            return wrap(result)
        if isinstance(result, Transposed):
            x = wrap(Lazy(result.node, (result.node.count,)))
            return x._derived(aten.t.default, (), {}) if type(x) is RowTensor else x.T
        if trains and result is not None and op is not aten.nll_loss_forward.default:
            _note_reduction(lazy[0])
        return result
    return None


def _note_reduction(x: RowTensor) -> None:
    number = torch._C._autograd._get_sequence_nr() - 1
    reductions[number] = x.shape, x._storage().node.chunk


@contextlib.contextmanager
def failing_quietly() -> Iterator[None]:
    """Swallow an op's refusal, which it will repeat for the real arguments."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError):
        pass


def _describe(x: torch.Tensor) -> Any:
    if isinstance(x, RowTensor) and not x.is_computed:
        return x._operand()
    if isinstance(x, LazyTensor):
        return x.value.detach().requires_grad_(x.requires_grad)
    return x if is_dense(x) else None


def _in_place(op: Any, x: Any, operands: Any, kwargs: Any, trains: bool) -> Any:
    """Apply an edit of a whole storage by replacing its expression, or return None."""
    name, old = op.overloadpacket.__name__, operands[0]
    if not (name.endswith("_") and isinstance(old, Lazy)):
        return None
    functional = getattr(getattr(aten, name[:-1], None), op._overloadname, None)
    if functional is None or old.node is not x._storage().node:
        return None
    new = transposes.apply(functional, operands, kwargs, trains)
    if (
        not isinstance(new, Lazy)
        or new.lead != old.lead
        or not _is_like(new.node, old.node)
    ):
        return None
    x._storage().node = new.node
    return x


def _is_like(new: Node, old: Node) -> bool:
    return new.sample.dtype == old.sample.dtype and new.depth <= _MOST_DEPTH
