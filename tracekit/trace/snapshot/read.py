"""Reads a snapshot into an event table that has memory events alone."""

import numpy as np
from msgspec.structs import replace

from tracekit.errors import FileError
from tracekit.store.files import Location
from tracekit.trace.arrays import Array
from tracekit.trace.empty import empty_trace
from tracekit.trace.kinds import MEMORY, OUT_OF_MEMORY
from tracekit.trace.snapshot.history import KNOWN_ACTIONS, History, Snapshot, snapshot_of
from tracekit.trace.snapshot.rows import Rows
from tracekit.trace.snapshot.unpickle import load_rows
from tracekit.trace.table import MemoryEvents, Trace
from tracekit.wording import commonest, counted

_NAMES = sorted([MEMORY, OUT_OF_MEMORY])


def read_snapshot(path: Location) -> Trace:
    """Each device's events are its state at the start, and then its history's entries."""
    rows = load_rows(path)
    snapshot = snapshot_of(rows)
    if not snapshot.devices:
        raise FileError(
            path,
            "is a memory snapshot in which nothing was allocated. Call "
            "torch.cuda.memory._record_memory_history() before the work, and dump it after.",
        )
    histories = list(snapshot.devices.values())
    origin_us = (
        min(int(h.time_us.min()) for h in histories if len(h)) if snapshot.has_times else None
    )
    parts = [_events(history, device, origin_us) for device, history in enumerate(histories)]
    memory = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return replace(
        empty_trace(str(path)),
        names=list(_NAMES),
        memory=MemoryEvents(**memory),
        memory_devices=list(snapshot.devices),
        origin_ns=(origin_us or 0) * 1000,
        asked_for_memory=True,
        warnings=_warnings(rows, snapshot),
        snapshot=snapshot,
    )


def _events(history: History, device: int, origin_us: int | None) -> dict[str, Array]:
    position = np.arange(len(history) + 1)
    time = 1000 * (position if origin_us is None else np.append(0, history.time_us - origin_us))
    failed = np.append(False, history.failed)
    allocated, reserved = history.allocated, history.reserved
    return {
        "name": np.where(failed, _NAMES.index(OUT_OF_MEMORY), _NAMES.index(MEMORY)),
        "track": np.zeros_like(position),
        # Entries within one microsecond keep their order by following a nanosecond apart.
        "start": np.maximum.accumulate(time - position) + position,
        "device": np.full_like(position, device),
        "size": np.append(0, history.blocks.size + history.refused),
        "address": np.append(0, history.blocks.address),
        "allocated": np.maximum(allocated, 0),
        "reserved": np.where(reserved >= allocated, reserved, -1),
        "failed": failed,
    }


def _warnings(rows: Rows, snapshot: Snapshot) -> list[str]:
    warnings = []
    if unknown := [entry.action for entry in rows.entries if entry.action not in KNOWN_ACTIONS]:
        entries = counted(len(unknown), "history item")
        warnings.append(f"{entries} of unknown kind: left out ({commonest(unknown)}).")
    if not any(map(len, snapshot.devices.values())):
        warnings.append(
            "The snapshot has no history, so its peak is only what was held at the dump. Call "
            "torch.cuda.memory._record_memory_history() before the work."
        )
    elif not snapshot.has_times:
        warnings.append("The history has no times, so the curve gives each entry 1 µs.")
    warnings += [
        f"The history of {device} does not lead to the blocks at the dump, so what was held "
        "before it is uncertain. Dump the snapshot before the history is turned off."
        for device, history in snapshot.devices.items()
        if not history.reaches_the_dump
    ]
    return warnings
