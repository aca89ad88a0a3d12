"""Finds the repeated blocks and the heads in a tree of modules, by its shape alone."""

from __future__ import annotations

import gc
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import nn


CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# A head makes its rows at least this much wider.
_WIDENING = 2


class Parts(NamedTuple):
    """The modules of one model that are worth compiling, by their names in it."""

    blocks: dict[str, nn.Module]
    heads: dict[str, nn.Module]


def all_modules() -> list[nn.Module]:
    """Return every module that is alive. A script may never call the outermost."""
    # isinstance would wake lazy modules and proxies, by asking for their class.
    objects = gc.get_objects()
    kinds = {id(kind): kind for kind in map(type, objects)}
    wanted = {key for key, kind in kinds.items() if issubclass(kind, nn.Module)}
    return [x for x in objects if id(type(x)) in wanted and "_modules" in vars(x)]


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in inner]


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
    return Parts(
        {name: module for name, module in named.items() if id(module) in tops},
        {name: m for name, m in named.items() if id(m) not in inside and _is_head(m)},
    )


def _shapes(module: nn.Module) -> tuple[torch.Size, ...]:
    return tuple(x.shape for x in module.parameters() if not nn.parameter.is_lazy(x))


def _size(module: nn.Module) -> int:
    return sum(shape.numel() for shape in _shapes(module))


def _has_layers(module: nn.Module) -> bool:
    """A layer with an adapter or a parametrization is still only one layer."""
    has_weights = next(module.parameters(), None) is not None
    return has_weights and bool(module._modules) and not hasattr(type(module), "weight")


def _is_head(module: nn.Module) -> bool:
    if (
        not isinstance(module, nn.Linear)
        or type(module).forward is not nn.Linear.forward
    ):
        return False
    return 0 < _WIDENING * module.in_features <= module.out_features
