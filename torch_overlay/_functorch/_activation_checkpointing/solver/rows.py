"""The two profiles of one Hirschberg division, and the best way to join them.

A profile never falls as capacity grows, so a row is kept as its *points*: the
(weight, value) pairs at which it rises. A point is dropped when the fractional
bound shows that no completion reaches the floor. Short rows are Python lists;
long ones move to tensor_rows.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from typing import TypeAlias

from .tensor_rows import join_rows, Point, Sweep, TensorRow, Workspace


# (weight, value, a tag of the caller's). Plain tuples: these loops are hot.
Item: TypeAlias = tuple[int, int, int]

# Past about this length, the fixed cost of some twenty tensor calls is repaid.
_LONGEST_LIST = 128
# A pass of the Python loop takes about a microsecond, a dense cell a nanosecond.
_LIST_POINT_WORK = 1024


def best_split(
    items: list[Item], middle: int, capacity: int, floor: int, workspace: Workspace
) -> tuple[Point, Point] | None:
    """Return what items[:middle] and items[middle:] weigh and earn in an optimum.

    Returns None if the optimum is below floor.
    """
    unit = math.gcd(*[item[0] for item in items])
    weights = [item[0] // unit for item in items]
    values = [item[1] for item in items]
    capacity //= unit
    sweep = Sweep(
        weights,
        values,
        [0, *itertools.accumulate(weights)],
        [0, *itertools.accumulate(values)],
        capacity,
        floor,
    )
    # Both sweeps run towards the middle, so the items that a row has yet to see
    # are always one slice, in the order that the fractional bound needs.
    n = len(items)
    left = _profile(sweep, [(i, i + 1, n) for i in range(middle)], "left", workspace)
    if not left:
        return None
    order = [(i, 0, i) for i in reversed(range(middle, n))]
    right = _profile(sweep, order, "right", workspace)
    if not right:
        return None
    if isinstance(left, list) and isinstance(right, list):
        split = _join_lists(left, right, capacity)
    else:
        split = join_rows(left, right, sweep, workspace)
    if split is None or split[0][1] + split[1][1] < floor:
        return None
    (left_weight, left_value), (right_weight, right_value) = split
    return (left_weight * unit, left_value), (right_weight * unit, right_value)


def _profile(
    sweep: Sweep, order: list[tuple[int, int, int]], side: str, workspace: Workspace
) -> list[Point] | TensorRow:
    """Slide one row over order, a list of (item, start, end of the unseen items)."""
    weights, values, weight_sums, value_sums, capacity, floor = sweep
    row = [(0, 0)]
    for done, (i, start, end) in enumerate(order):
        if len(row) > _LONGEST_LIST and sweep.largest_number() < 1 << 62:
            return TensorRow(row, sweep, side, workspace).slide(order[done:])
        workspace.spend(len(row) * _LIST_POINT_WORK, points=len(row))
        weight, value = weights[i], values[i]
        room = capacity - weight
        merged = row + [(w + weight, v + value) for w, v in row if w <= room]
        merged.sort()
        reach, goal = weight_sums[start] + capacity, floor + value_sums[start]
        row, best = [], -1
        for point in merged:
            w, v = point
            if v <= best:
                continue
            best = v
            k = bisect_right(weight_sums, reach - w, start, end + 1) - 1
            v += value_sums[k]
            if k < end:
                v += (reach - w - weight_sums[k]) * values[k] // weights[k]
            if v >= goal:
                if row and row[-1][0] == w:
                    row.pop()
                row.append(point)
        if not row:
            break
    return row


def _join_lists(
    left: list[Point], right: list[Point], capacity: int
) -> tuple[Point, Point] | None:
    best, split = -1, None
    j = len(right) - 1
    for point in left:
        while j >= 0 and point[0] + right[j][0] > capacity:
            j -= 1
        if j < 0:
            break
        if point[1] + right[j][1] > best:
            best, split = point[1] + right[j][1], (point, right[j])
    return split
