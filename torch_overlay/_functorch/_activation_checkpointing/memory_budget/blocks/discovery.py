"""Finds the repeated blocks and the heads in a tree of modules, by its shape alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary


CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# A head makes its rows at least this much wider.
_WIDENING = 2
# A matmul that is known only by its shape must widen them more than an MLP does.
WIDEST_MLP = 8


class Parts(NamedTuple):
    """Some modules of one model, by their names in it."""

    blocks: dict[str, nn.Module]
    heads: dict[str, nn.Module]


class Roles:
    """Remembers the parts of every model that has been called."""

    def __init__(self) -> None:
        # Each block and head, with a description of its model's blocks.
        self.blocks, self.heads = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # The number of blocks of each class.
        self.counts = Counter[type]()
        # The transposed shapes of the embeddings that could serve as a head's weight.
        self.tables: set[tuple[int, int]] = set()
        # Each weight's shape and its transpose's, to recognise autocast's copies.
        self.shapes: set[tuple[int, ...]] = set()
        self._seen = WeakIdKeyDictionary()

    def survey(self, model: nn.Module) -> None:
        if model in self._seen:
            return
        for module in model.modules():
            self._seen[module] = None
            for x in module.parameters(recurse=False):
                if not nn.parameter.is_lazy(x):
                    self.shapes |= {x.shape, x.shape[::-1]}
            if isinstance(module, nn.Embedding):
                shape = module.embedding_dim, module.num_embeddings
                self.tables |= {shape} if shape[1] > WIDEST_MLP * shape[0] else set()
        blocks, heads = parts_of(model)
        if not (blocks or heads) and _has_layers(model):
            # The script may call its blocks itself, one by one.
            blocks = {"": model}
        kinds = Counter(map(type, blocks.values()))
        names = [f"{count} x {kind.__name__}" for kind, count in kinds.items()]
        line = f"{', '.join(names)}, in {type(model).__name__}"
        self.counts += Counter(type(m) for m in blocks.values() if m not in self.blocks)
        for found, roles in ((blocks, self.blocks), (heads, self.heads)):
            for module in found.values():
                roles[module] = line


def parts_of(model: nn.Module) -> Parts:
    """Return the blocks, and the linear layers outside them that widen their rows.

    A block is held in a container, has layers of its own, and its class recurs. Stages
    that differ in their sizes give way to the blocks inside them, if those hold most of
    their weights.
    """
    counts = Counter(type(module) for module in model.modules())

    def blocks_in(parent: nn.Module) -> list[nn.Module]:
        by_class, found = defaultdict(list), []
        for child in parent.children():
            by_class[type(child)].append(child)
        for kind, siblings in by_class.items():
            may_be = isinstance(parent, CONTAINERS) and counts[kind] > 1
            may_be = may_be and kind.forward is not nn.Module.forward
            shapes = [_shapes(child) for child in siblings] if may_be else []
            are_equal = len(set(shapes)) < len(shapes)
            for child in siblings:
                is_block = may_be and _has_layers(child)
                inner = [] if is_block and are_equal else blocks_in(child)
                is_stage = 2 * sum(map(_size, inner)) > _size(child)
                found += [child] if is_block and not is_stage else inner
        return found

    blocks = blocks_in(model)
    tops = {id(block) for block in blocks}
    inside = {id(module) for block in blocks for module in block.modules()}
    named = dict(model.named_modules())
    heads = {n: m for n, m in named.items() if id(m) not in inside and _is_head(m)}
    if not blocks:
        # The model may be a block itself, whose first layer widens its rows too.
        last = [m for m in named.values() if isinstance(m, nn.Linear)][-1:]
        tables = [
            m.num_embeddings for m in named.values() if isinstance(m, nn.Embedding)
        ]
        heads = {
            n: m for n, m in heads.items() if m in last or m.out_features in tables
        }
    return Parts({n: m for n, m in named.items() if id(m) in tops}, heads)


def _shapes(module: nn.Module) -> tuple[torch.Size, ...]:
    return tuple(x.shape for x in module.parameters() if not nn.parameter.is_lazy(x))


def _size(module: nn.Module) -> int:
    return sum(shape.numel() for shape in _shapes(module))


def _has_layers(module: nn.Module) -> bool:
    """Whether it is more than one layer. An adapter does not count as another."""
    has_weights = next(module.parameters(), None) is not None
    return has_weights and bool(module._modules) and not hasattr(type(module), "weight")


def _is_head(module: nn.Module) -> bool:
    if (
        not isinstance(module, nn.Linear)
        or type(module).forward is not nn.Linear.forward
    ):
        return False
    return 0 < _WIDENING * module.in_features <= module.out_features
