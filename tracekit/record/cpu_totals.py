"""Making the CPU allocator's totals in a trace count the model, wherever its memory came from.

The allocator counts only blocks that it made on a profiled thread. Weights that were mapped from
a file, loaded by other threads, or made before the profiler started are not among them.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from tracekit.store.case import Resident

_TOTAL = "Total Allocated"


class _Change(NamedTuple):
    time: Decimal
    address: int
    size: int
    total: int


class CpuTotals:
    """Is shown every memory event with `note`, then told where the kept steps start."""

    def __init__(self) -> None:
        self._changes: list[_Change] = []
        self._shared: set[int] = set()
        self._missing = 0
        self.held = 0

    def note(self, time: Decimal, args: dict[str, Any]) -> None:
        if args.get("Device Type") == 0:
            if args["Bytes"] > 0 and args[_TOTAL] == 0:  # Shared memory has no total.
                self._shared.add(args["Addr"])
            self._changes.append(_Change(time, args["Addr"], args["Bytes"], args[_TOTAL]))

    def start_at(self, start: Decimal, resident: Sequence[Resident]) -> None:
        changes = [c for c in self._changes if c.total or c.address not in self._shared]
        changes.sort(key=lambda change: change.time)
        counted = changes[0].total - changes[0].size if changes else 0
        alive: dict[int, int] = {}
        for change in changes:
            if change.time >= start:
                break
            counted = change.total
            alive[change.address] = max(change.size, 0)
        alive |= {block.address: block.bytes for block in resident if block.device == "cpu"}
        self.held = sum(alive.values())
        self._missing = self.held - counted

    def corrected(self, args: dict[str, Any]) -> dict[str, Any]:
        if args.get("Device Type") != 0 or (args[_TOTAL] == 0 and args["Addr"] in self._shared):
            return args
        return args | {_TOTAL: max(args[_TOTAL] + self._missing, 0)}
