"""Vectorised searches over sorted events and trees of them. Row -1 means "none" throughout."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Intervals = tuple[Array, Array]

NEVER = np.iinfo(np.int64).max
"""Later than any time."""

# Temporary arrays of this length stay in the cache, and add nothing to the peak of memory.
BLOCK = 1 << 15
_POINTER_JUMPS = 48
_QUICK_TO_COPY = 4096
_LARGEST_ADAPTIVE_BLOCK = 31 << 20


def age_the_heap() -> None:
    """Free one large block, as any long-running process has done.

    Until then glibc hands freed arrays back to the system, or not, by the luck of the heap's
    layout, and the page faults can make the same work ten times slower.
    """
    np.empty(_LARGEST_ADAPTIVE_BLOCK, np.uint8)


def blocks(stop: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + BLOCK, stop)) for first in range(start, stop, BLOCK))


def at(values: Array, rows: Array, none: Any) -> Array:
    """`values[rows]`, with `none` for row -1."""
    if len(values) > _QUICK_TO_COPY and len(rows) * 4 < len(values):
        return np.where(rows >= 0, values.take(rows), np.array(none, values.dtype))
    padded = np.empty(len(values) + 1, values.dtype)
    padded[:-1], padded[-1] = values, none
    return padded.take(rows)


def sum_by(groups: Array, values: Array, count: int) -> Array:
    """The sum of each group's values. Sums of nanoseconds stay exact up to 104 days."""
    if len(groups) <= BLOCK or values.dtype != np.int64:
        return np.bincount(groups, values, count).astype(np.int64)
    totals = np.zeros(max(count, int(groups.max()) + 1), np.int64)
    for block in blocks(len(groups)):
        np.add.at(totals, groups[block].astype(np.intp), values[block])
    return totals


def distinct(indices: Array) -> Array:
    """The different values among small non-negative ones, in order. Quicker than `np.unique`."""
    return np.bincount(indices, minlength=1).nonzero()[0]


def combine(groups: Array, times: Array) -> Array:
    """One key that sorts by group and then by time."""
    if not len(times):
        return times
    low = int(times.min())
    span = int(times.max()) - low + 1
    if (int(np.abs(groups).max()) + 1) * span >= 1 << 62:
        groups, times = (np.unique(v, return_inverse=True)[1] for v in (groups, times))
        low, span = 0, len(times)
    key: Array = groups.astype(np.int64)
    key *= span
    key += times
    key -= low
    return key


def latest_before(groups: Array, times: Array, query_groups: Array, query_times: Array) -> Array:
    """For each query, the last row of its group whose time is not after the query's."""
    if not (len(groups) and len(query_groups)):
        return np.full(len(query_groups), -1)
    key = combine(np.concatenate([groups, query_groups]), np.concatenate([times, query_times]))
    own, queries = key[: len(groups)], key[len(groups) :]
    order = own.argsort(kind="stable")
    rows = at(order, own[order].searchsorted(queries, "right") - 1, -1)
    return np.where((rows >= 0) & (at(groups, rows, 0) == query_groups), rows, -1)


def lookup(keys: Array, queries: Array) -> Array:
    """For each query, a row with that key."""
    if not (len(keys) and len(queries)):
        return np.full(len(queries), -1)
    order = keys.argsort(kind="stable")
    rows = at(order, keys[order].searchsorted(queries, "right") - 1, -1)
    return np.where(at(keys, rows, 0) == queries, rows, -1)


def parents(track: Array, start: Array, end: Array) -> Array:
    """The innermost span that contains each one, given spans by track, start and longer first.

    This equals torch's stack walk. Each row starts at its predecessor and jumps along that row's
    pointer until it meets a span that reaches far enough.
    """
    count = len(start)
    if not count:
        return np.empty(0, np.int32)
    needed = np.maximum(end, start + 1)
    reach = np.append(end, NEVER)
    parent = np.arange(-1, count - 1, dtype=np.int32)
    parent[np.flatnonzero(track[1:] != track[:-1]) + 1] = -1
    open_rows = np.flatnonzero(reach.take(parent) < needed)
    needed, candidate = needed[open_rows], parent[open_rows]
    for _ in range(_POINTER_JUMPS):
        candidate = parent.take(candidate)
        parent[open_rows] = candidate
        short = np.flatnonzero(reach.take(candidate) < needed)
        open_rows, needed, candidate = open_rows[short], needed[short], candidate[short]
        if not len(open_rows):
            break
    # Jumping gains only a level a round on the way out of very deep nesting.
    for row, wanted in zip(open_rows.tolist(), needed.tolist(), strict=True):
        above = row - 1
        while reach[above] < wanted:
            above = parent[above]
        parent[row] = above
    return parent


def nearest(parent: Array, wanted: Array) -> Array:
    """Each row's innermost wanted ancestor, itself included."""
    rows = np.arange(len(parent) + 1, dtype=np.int32)
    rows[-1] = -1
    np.copyto(rows[:-1], parent, where=~wanted)
    return _follow(rows)[:-1]


def last_descendants(parent: Array) -> Array:
    """The row at which each row's subtree ends."""
    rows = np.arange(len(parent) + 1, dtype=np.int32)
    rows[parent] = rows[:-1].copy()  # the last child is written last
    rows[-1] = len(parent)
    return _follow(rows)[:-1]


def _follow(pointers: Array) -> Array:
    """Where each chain of pointers ends, doubling the stride each round."""
    while ((further := pointers.take(pointers)) != pointers).any():
        pointers = further
    return pointers


def subtree_sums(values: Array, last: Array) -> Array:
    running = np.cumsum(values)
    totals: Array = running.take(last) - running + values
    return totals


def ranges(first: Array, sizes: Array) -> Array:
    """The rows of several runs, one run after another."""
    offsets = np.repeat(first - np.cumsum(sizes) + sizes, sizes)
    rows: Array = offsets + np.arange(len(offsets))
    return rows


def union(start: Array, end: Array) -> Intervals:
    """The intervals merged into disjoint ones, in order."""
    if not len(start):
        return start, end
    order = start.argsort(kind="stable")
    start, reach = start[order], np.maximum.accumulate(end[order])
    gap_before = np.ones(len(start) + 1, bool)
    gap_before[1:-1] = start[1:] > reach[:-1]
    return start[gap_before[:-1]], reach[gap_before[1:]]


def without(intervals: Intervals, removed: Intervals) -> Intervals:
    """What is left of disjoint intervals when others are taken away."""
    start, end = intervals
    if not len(start):
        return intervals
    # The result lies between the pieces of what is outside the first or inside the second.
    far = NEVER
    outside = union(
        np.concatenate([[-far], end, removed[0]]), np.concatenate([start, [far], removed[1]])
    )
    return outside[1][:-1], outside[0][1:]


def covered(intervals: Intervals, start: Array, end: Array) -> Array:
    """How much of each span the disjoint intervals cover."""
    opens, closes = intervals
    if not (len(opens) and len(start)):
        return np.zeros(len(start), np.int64)
    # With an empty interval in front, every time has one that opened before it.
    latest_close = np.concatenate([[-NEVER // 2], closes])
    total = np.concatenate([[0], (closes - opens).cumsum()])

    def until(time: Array) -> Array:
        opened = opens.searchsorted(time, "right")
        amount: Array = total[opened] - np.maximum(latest_close[opened] - time, 0)
        return amount

    difference: Array = until(end) - until(start)
    return difference


def length(intervals: Intervals) -> int:
    return int((intervals[1] - intervals[0]).sum())


def largest(values: Array, count: int | None = None) -> list[int]:
    """The positions of the largest positive values, largest first."""
    rows = np.flatnonzero(values > 0)
    if count and len(rows) > BLOCK > count:  # Only those that can be among them are sorted.
        rows = rows[values[rows] >= np.partition(values[rows], -count)[-count]]
    order: list[int] = rows[np.argsort(-values[rows], kind="stable")][:count].tolist()
    return order
