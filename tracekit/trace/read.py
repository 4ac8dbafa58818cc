"""Reads a trace file into the event table."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from tracekit.errors import FileError, NotATraceError
from tracekit.store.files import Location
from tracekit.store.lines import LINES_KEY
from tracekit.store.snapshots import has_pickle_name, is_pickle
from tracekit.trace import arrays, ascend, launches, merged_ranks
from tracekit.trace.arrays import Array
from tracekit.trace.decode import NO_TIME, Columns, Detail
from tracekit.trace.empty import empty_table
from tracekit.trace.helpers import cores
from tracekit.trace.kinds import OUT_OF_MEMORY, Kind
from tracekit.trace.limits import MOST_RANKS
from tracekit.trace.merge import Merged, keep, merge, take_out
from tracekit.trace.nesting import Warn, nest_frames, nest_host, sort_spans
from tracekit.trace.parallel import Decoded, Progress, decode_file
from tracekit.trace.scan import NOT_A_TRACE, Metadata
from tracekit.trace.table import (
    Details,
    DeviceEvents,
    Gpu,
    HostEvents,
    Markers,
    MemoryEvents,
    Spans,
    Table,
    Trace,
)
from tracekit.wording import commonest, counted

# AMD devices (6) are called cuda, as in torch.
_DEVICE_TYPES = {1: "cuda", 6: "cuda", 12: "xpu", 13: "mps", 19: "mtia", 20: "privateuseone"}
_LONGEST_SPAN_NS = 30 * 86_400 * 10**9
# Such numbers fit 32 bits, with room to make keys of them.
_SMALL_SEQUENCE = 1 << 28
_EVENTS = ("host", "device", "frames", "memory")
_T = TypeVar("_T")
_Table = TypeVar("_Table", bound=Table)


def read_trace(
    path: Location,
    *,
    details: bool = False,
    processes: int | None = None,
    progress: Progress | None = None,
) -> Trace:
    """`details` adds shapes, sizes and collective arguments. `progress` gets a share of 1.

    A merged file gives the rank that the path names, or else its first with a warning.
    """
    trace = next(read_ranks(path, details=details, processes=processes, progress=progress))
    if trace.path != str(path):
        trace.warnings.append(
            f"The file holds several ranks, and this is rank {trace.rank}. Add #rank=N to its "
            "path for another."
        )
    return trace


def read_ranks(
    path: Location,
    *,
    details: Detail = False,
    processes: int | None = None,
    progress: Progress | None = None,
) -> Iterator[Trace]:
    """A file's one trace, or each rank of a merged file in turn, with the rank in its `path`."""
    if not (has_pickle_name(path) and is_pickle(path)):
        try:
            yield from _read_json(path, details, processes, progress)
            return
        except FileError:
            if not is_pickle(path):
                raise
    from tracekit.trace.snapshot.read import read_snapshot

    yield read_snapshot(path)


def _read_json(
    path: Location, details: Detail, processes: int | None, progress: Progress | None
) -> Iterator[Trace]:
    file, wanted = merged_ranks.file_and_rank(str(path))
    metadata, sections = decode_file(
        path if wanted is None else file,
        details=details,
        processes=processes or cores(),
        progress=progress,
    )
    warnings = _text_warnings(metadata, sections)
    merged = merge([part for _, part in sections])
    owners = merged_ranks.track_owners(merged)
    ranks = sorted({owner.rank for owner in owners.values()})
    if wanted is not None and wanted not in ranks:
        there = f"It holds ranks {ranks[0]} to {ranks[-1]}" if ranks else "It is no merged file"
        raise FileError(file, f"has no rank {wanted}. {there}.")
    if not ranks:
        yield _build(file, merged, metadata.values, warnings, details)
    one_of_many = wanted is None and len(ranks) > 1
    for rank in ranks if wanted is None else [wanted]:
        info = merged_ranks.distributed_info(metadata.values, rank, ranks)
        yield _build(
            merged_ranks.rank_path(file, rank) if one_of_many else str(path),
            merged_ranks.of_rank(merged, owners, rank),
            metadata.values | {"distributedInfo": info},
            list(warnings),
            details,
        )


def _build(
    path: str, merged: Merged, metadata: dict[str, Any], warnings: list[str], details: Detail
) -> Trace:
    def warn(noun: str, what: str, names: Array) -> None:
        which = commonest(merged.names[name] for name in names.tolist())
        warnings.append(f"{counted(len(names), noun)} {what} ({which}).")

    ascend.sort_out(merged)
    _drop_uncategorised(merged, warn)
    host, device, frames, memory, points, markers = merged.tables.values()
    written = device["correlation"]
    _drop_untimed(merged, warn)
    _require_events(path, merged)
    launches.drop_misplaced(device, host, warn)
    origin = _shift_to_origin(merged)
    last = nest_host(host, merged.names, warn)
    nest_frames(frames)
    sort_spans(device, device["track"], "correlation", "name")
    window_ends = points["start"][points["kind"] == Kind.WINDOW_END]
    launches.drop_overruns(device, host, max(window_ends.tolist(), default=None), warn)
    answered = device["launch"] = launches.find_launches(device, host)
    if len(written) != len(answered):
        answered = np.flatnonzero(np.isin(host["correlation"], written))
    if (points["kind"] == Kind.WORK_FLOW).any():
        device["launch"] = ascend.flow_launches(device, host, points)
    launches.link_markers(markers, host)

    if np.abs(host["sequence"]).max(initial=0) < _SMALL_SEQUENCE:
        host["sequence"] = host["sequence"].astype(np.int32)
    host_events = _table(HostEvents, host)
    host_events.__dict__["last"] = last
    device["operator"] = arrays.at(host_events.operator, device["launch"], -1)
    devices = _sort_memory(memory, merged.names)
    distributed = _typed(metadata, "distributedInfo", dict) or {}
    trace = Trace(
        path=path,
        names=merged.names,
        tracks=merged.tracks,
        host=host_events,
        device=_table(DeviceEvents, device),
        track_names=merged.track_names,
        frames=_table(Spans, frames),
        markers=_table(Markers, markers),
        memory=_table(MemoryEvents, memory),
        memory_devices=devices,
        flows=_flows(points, host_events),
        details=Details(merged.details) if details else None,
        origin_ns=origin + (_typed(metadata, "baseTimeNanoseconds", int) or 0),
        rank=_typed(distributed, "rank", int),
        world_size=_typed(distributed, "world_size", int),
        groups=_groups(distributed),
        gpus=_gpus(metadata),
        asked_for_memory=metadata.get("profile_memory") == 1,
        line_log=metadata.get(LINES_KEY),
        warnings=warnings,
    )
    counters = any(kind is Kind.COUNTER_RANGE for kind, _ in merged.unused)
    warnings += launches.launch_warnings(trace, answered, counters) + _unknown_categories(merged)
    warnings += _mixed_processes(trace)
    return trace


def _drop_uncategorised(merged: Merged, warn: Warn) -> None:
    """Another maker's device rows would pass for operators."""
    host = merged.tables["host"]
    uncategorised = np.zeros(len(merged.tracks), bool)
    uncategorised[merged.uncategorised] = True
    if uncategorised[arrays.distinct(host["track"])].any():
        rows = uncategorised.take(host["track"])
        what = "had no category, in a layout that is unknown here: left out, with any device time"
        warn("span", what, take_out(host, rows)["name"])


def _mixed_processes(trace: Trace) -> list[str]:
    tracks = arrays.distinct(trace.host.track[trace.host.kind == Kind.STEP]).tolist()
    if (count := len({trace.tracks[track][0] for track in tracks})) < 2:
        return []
    return [
        f"The file holds the steps of {count:,} processes, and does not say which device work is "
        "whose. Its figures mix them: summarize the files that it was merged from."
    ]


def _unknown_categories(merged: Merged) -> list[str]:
    unknown = Counter({c or "none": n for (k, c), n in merged.unused.items() if k is Kind.UNKNOWN})
    spans, which = counted(unknown.total(), "span"), commonest(unknown.elements())
    return [f"{spans} of unknown category: left out ({which})."] if unknown else []


def _table(kind: type[_Table], columns: Columns) -> _Table:
    """Empty tables are shared, since a small trace takes as long to hand over as it has arrays."""
    if not len(columns["start"]):
        return empty_table(kind)
    return kind(*(columns[name] for name in kind.__struct_fields__))


def _text_warnings(metadata: Metadata, sections: list[Decoded]) -> list[str]:
    warnings = []
    if mended := sum(scanned.mended for scanned, _ in sections):
        warnings.append(f"The text is not valid JSON: repaired {counted(mended, 'event')}.")
    if skipped := sum(scanned.skipped + part.unusable for scanned, part in sections):
        warnings.append(f"Skipped {counted(skipped, 'event')} that could not be read or repaired.")
    if keys := [key for key in metadata.unreadable if key]:
        warnings.append(f"Skipped metadata that is not valid JSON (key {commonest(keys)}).")
    if "" in metadata.unreadable:
        warnings.append("Skipped a block of metadata that is not valid JSON or is too large.")
    return warnings


def _drop_untimed(merged: Merged, warn: Warn) -> None:
    """Drop events without a usable start or duration, and give spans their `end`."""
    nouns = {"host": "span", "device": "device event", "frames": "frame", "memory": "memory event"}
    for name, table in merged.tables.items():
        untimed = table["start"] == NO_TIME
        if "duration" in table:
            duration = table.pop("duration")
            untimed |= (duration < 0) | (duration > _LONGEST_SPAN_NS)
            table["end"] = table["start"] + duration
        if untimed.any():
            if name in nouns:
                what = "had a missing, negative or impossible time: left out"
                warn(nouns[name], what, table["name"][untimed])
            keep(table, ~untimed)


def _require_events(path: Location, merged: Merged) -> None:
    if any(len(table["start"]) for name, table in merged.tables.items() if name in _EVENTS):
        return
    if any(kind is Kind.UNKNOWN for kind, _ in merged.unused):
        raise NotATraceError(path, NOT_A_TRACE.format("none of its events is PyTorch's"))
    raise FileError(
        path,
        "holds no events: nothing was recorded. Check that the profiler's schedule reaches its "
        "active steps, and that the loop calls step() on the profiler.",
    )


def _shift_to_origin(merged: Merged) -> int:
    timed = [t["start"] for n, t in merged.tables.items() if n in _EVENTS and len(t["start"])]
    origin = min((int(start.min()) for start in timed), default=0)
    for table in merged.tables.values():
        for name in {"start", "end"} & table.keys():
            table[name] -= origin
    return origin


def _sort_memory(memory: Columns, names: list[str]) -> list[str]:
    """Order the events, give them `device` and `failed` columns, and return the devices' names."""
    if not len(memory["start"]):
        return []
    types = np.where(memory["device_type"] == 6, 1, memory["device_type"])
    key = arrays.combine(types, np.where(types == 0, 0, memory["device_id"]))
    _, first, memory["device"] = np.unique(key, return_index=True, return_inverse=True)
    devices = [
        f"{_DEVICE_TYPES.get(kind, f'device{kind}')}:{max(number, 0)}" if kind else "cpu"
        for kind, number in zip(
            types[first].tolist(), memory["device_id"][first].tolist(), strict=True
        )
    ]
    keep(memory, np.lexsort((memory["index"], arrays.combine(memory["device"], memory["start"]))))
    memory["failed"] = memory["name"] == (
        names.index(OUT_OF_MEMORY) if OUT_OF_MEMORY in names else -1
    )
    return devices


def _flows(points: Columns, host: HostEvents) -> tuple[Array, Array]:
    starts, ends = (
        np.flatnonzero(points["kind"] == kind) for kind in (Kind.FORWARD_FLOW, Kind.BACKWARD_FLOW)
    )
    if not len(ends):
        return starts[:0], ends
    ids, time = points["id"], points["start"]
    partner = arrays.latest_before(ids[starts], time[starts], ids[ends], time[ends])
    both = np.concatenate([starts[partner[partner >= 0]], ends[partner >= 0]])
    numbered = np.flatnonzero(host.sequence >= 0)
    found = arrays.latest_before(
        host.track[numbered], host.start[numbered], points["track"][both], time[both]
    )
    forward, backward = arrays.at(numbered, found, -1).reshape(2, -1)
    linked = (forward >= 0) & (backward >= 0)
    return forward[linked], backward[linked]


def _typed(values: dict[str, Any], key: str, kind: type[_T]) -> _T | None:
    value = values.get(key)
    return value if isinstance(value, kind) else None


def _groups(distributed: dict[str, Any]) -> list[tuple[int, ...]]:
    groups = []
    for entry in _typed(distributed, "pg_config", list) or ():
        if isinstance(entry, dict):
            # Torch leaves the list empty for a group of all ranks.
            everyone = range(min(_typed(distributed, "world_size", int) or 0, MOST_RANKS))
            members = _typed(entry, "ranks", list) or everyone
            groups.append(tuple(sorted(rank for rank in members if isinstance(rank, int))))
    return list(dict.fromkeys(groups))


def _gpus(metadata: dict[str, Any]) -> dict[int, Gpu]:
    gpus = {}
    listed = _typed(metadata, "deviceProperties", list) or _typed(
        metadata, "computeProperties", list
    )
    for entry in listed or ():
        if isinstance(entry, dict) and (number := _typed(entry, "id", int)) is not None:
            major = _typed(entry, "computeMajor", int) or _typed(entry, "major", int)
            minor = _typed(entry, "computeMinor", int) or _typed(entry, "minor", int) or 0
            gpus[number] = Gpu(
                _typed(entry, "name", str) or None,
                _typed(entry, "totalGlobalMem", int),
                (major, minor) if major else None,
            )
    return gpus
