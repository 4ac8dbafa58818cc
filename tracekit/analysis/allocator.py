"""One device's allocations, and the allocator's total over time."""

from collections import Counter
from functools import cached_property

import numpy as np
from msgspec import Struct

from tracekit.trace.arrays import Array, at
from tracekit.trace.table import Trace


class Ledger(Struct, frozen=True, dict=True):
    """`rows` index the trace's memory events, and `level` is the total after each.

    Traces from 2021 have no totals. There `baseline` is None, and levels count from 0.
    """

    device: str
    rows: Array
    time: Array
    size: Array
    address: Array
    level: Array
    baseline: int | None

    @cached_property
    def successor(self) -> Array:
        """The position of the next event at each one's address, or else the number of events."""
        order = np.argsort(self.address, kind="stable")
        same = self.address[order[1:]] == self.address[order[:-1]]
        successor = np.full(len(order), len(order))
        successor[order[:-1][same]] = order[1:][same]
        return successor

    @property
    def peak_position(self) -> int:
        """Where the total first reaches its highest, or -1 if that is before the first event."""
        top = int(self.level.argmax()) if len(self.level) else -1
        return top if top >= 0 and self.level[top] > (self.baseline or 0) else -1

    @cached_property
    def alive_at_peak(self) -> Array:
        """The positions of the allocations that have not been freed by then."""
        until = self.peak_position + 1
        return np.flatnonzero((self.size[:until] > 0) & (self.successor[:until] >= until))

    @property
    def peak(self) -> int:
        return int(self.levels(np.array([self.peak_position]))[0])

    def levels(self, positions: Array) -> Array:
        return at(self.level, positions, self.baseline or 0)

    def level_at(self, time: Array) -> Array:
        return self.levels(np.searchsorted(self.time, time, "right") - 1)


def ledgers(trace: Trace) -> list[Ledger]:
    memory = trace.memory
    found = []
    for index, device in enumerate(trace.memory_devices):
        rows = np.flatnonzero((memory.device == index) & ~memory.failed)
        has_totals = memory.allocated[rows] >= 0
        if has_totals.any():
            rows = rows[has_totals]
        if device == "cpu":
            rows = rows[~_shared_memory(memory.size[rows], memory.allocated[rows])]
        time, size, level = memory.start[rows], memory.size[rows], memory.allocated[rows]
        baseline = _baseline(time, size, level) if has_totals.any() and len(rows) else None
        level = np.cumsum(size) if baseline is None else level
        found.append(Ledger(device, rows, time, size, memory.address[rows], level, baseline))
    return found


def _shared_memory(size: Array, total: Array) -> Array:
    """Shared memory is outside the allocator, and its events give a total of 0 whatever it is."""
    counted = np.flatnonzero(total != 0)
    position = np.arange(len(total))
    before = at(counted, np.searchsorted(counted, position) - 1, -1)
    next_start = total[counted[0]] - size[counted[0]] if len(counted) else 0
    empties = np.where(before >= 0, at(total, before, 0) + size == 0, next_start == 0)
    shared: Array = (total == 0) & ((size > 0) | ~empties)
    return shared


def _baseline(time: Array, size: Array, level: Array) -> int:
    """The total before the first event. Of several at once, the first continues none of them."""
    first = slice(int(np.searchsorted(time, time[0], "right")))
    starts = (level[first] - size[first]).tolist()
    unexplained = Counter(starts) - Counter(level[first].tolist())
    return max(int(next(iter(unexplained), min(starts))), 0)
