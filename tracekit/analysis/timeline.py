"""A trace's spans laid out in lanes, and any window of them at no more detail than can be drawn."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import NO_PHASE, Attribution
from tracekit.analysis.kernel_names import KernelClass, short_name
from tracekit.analysis.module_tree import MODULE_PREFIXES
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Kind
from tracekit.trace.table import Table

MOST_LEVELS = 128
_COLOURS = ("annotation", "module", "python", "collective", "copy")
_ANNOTATION, _MODULE, _PYTHON, _COLLECTIVE, _COPY = range(len(_COLOURS))


class Group(Struct):
    """The lanes of one thread or stream, outermost first."""

    label: str
    kind: str
    first_lane: int
    lanes: int


class Layout(Struct):
    """`too_deep` counts the spans left out for lying below `MOST_LEVELS` others."""

    groups: list[Group]
    end_ns: int
    spans: int
    too_deep: int
    python_frames: int
    colours: list[str]
    kinds: list[str]


class Window(Struct):
    """Spans by lane and start, as columns. Times are nanoseconds, and -1 is none.

    Neighbours shorter than `resolution_ns` are merged into blocks of `count` spans, which are
    `busy` for part of their duration and carry the name of their longest. The `link` columns lead
    from device work to its launch, and from a host span to the first of the `launched` events.
    """

    start_ns: int
    end_ns: int
    resolution_ns: int
    spans: int
    names: list[str]
    short_names: list[str]
    details: list[dict[str, Any]]
    columns: dict[str, list[int]]


@dataclass(frozen=True)
class _Part:
    """Rows of one table, numbered from `offset` among all the trace's spans."""

    kind: str
    table: Table
    rows: Array
    offset: int
    depth: Array


class Timeline:
    """Either the Python frames, which can outnumber the rest many times, or all other spans."""

    def __init__(self, events: Attribution, *, python: bool) -> None:
        trace = events.trace
        self._events, self._python = events, python
        self._tables = trace.host, trace.device, trace.frames
        self._is_module = trace.named(trace.frames, starting=MODULE_PREFIXES)
        parts = self._parts()
        groups, lanes = _lanes(parts, trace.tracks)
        lane = np.concatenate(lanes)
        span = np.concatenate([part.rows + part.offset for part in parts])
        order = np.argsort(lane, kind="stable")[int((lane < 0).sum()) :]
        self._span, self._lane = span[order], lane[order]
        self._start, self._end = (self._column(name)[self._span] for name in ("start", "end"))
        self._edges = np.searchsorted(self._lane, np.arange(sum(g.lanes for g in groups) + 1))
        self._reach = self._end.copy()
        for low, high in pairwise(self._edges):
            np.maximum.accumulate(self._end[low:high], out=self._reach[low:high])
        self.layout = Layout(
            groups,
            end_ns=max(1, *(int(table.end.max(initial=0)) for table in self._tables)),
            spans=len(order),
            too_deep=len(lane) - len(order),
            python_frames=int((~self._is_module).sum()),
            colours=[*_COLOURS, *events.phase_names],
            kinds=[kind.name.lower() for kind in Kind],
        )

    def window(self, start: int, end: int, most: int) -> Window:
        """The spans that overlap these times, merged until about `most` blocks are left."""
        ranges = [
            np.arange(
                low + np.searchsorted(self._reach[low:high], start),
                low + np.searchsorted(self._start[low:high], end, "right"),
            )
            for low, high in pairwise(self._edges)
        ]
        rows = np.concatenate([np.zeros(0, np.int64), *ranges])
        lane, begins, ends = self._lane[rows], self._start[rows], self._end[rows]
        duration = ends - begins
        resolution, first = _blocks(lane, begins, duration, end - start, most)
        count = np.diff(first, append=len(rows))
        longest = np.flatnonzero(duration == np.repeat(np.maximum.reduceat(duration, first), count))
        merged = {
            "start": begins[first],
            "duration": np.maximum.reduceat(ends, first) - begins[first],
            "busy": np.add.reduceat(duration, first),
            "count": count,
        }
        shown = rows[longest[np.searchsorted(longest, first)]]
        return Window(start, end, resolution, len(rows), *self._described(shown, merged))

    def search(self, text: str, most: int) -> Window:
        """The longest spans whose name holds the text. `spans` counts them all."""
        text = text.lower()
        matches = np.array([text in name.lower() for name in self._events.trace.names])
        found = np.flatnonzero(matches[self._column("name")[self._span]])
        duration = self._end[found] - self._start[found]
        kept = np.sort(np.argsort(-duration, kind="stable")[:most])
        rows, duration = found[kept], duration[kept]
        single = {"start": self._start[rows], "duration": duration, "busy": duration}
        described = self._described(rows, single | {"count": np.ones(len(rows), int)})
        return Window(0, self.layout.end_ns, 0, len(found), *described)

    def _column(self, name: str) -> Array:
        return np.concatenate([getattr(table, name) for table in self._tables])

    def _parts(self) -> list[_Part]:
        host, device, frames = self._tables

        def nested(kind: str, table: Any, wanted: Array, offset: int) -> _Part:
            rows = np.flatnonzero(wanted)
            parent = arrays.parents(table.track[rows], table.start[rows], table.end[rows])
            return _Part(kind, table, rows, offset, depths(arrays.last_descendants(parent)))

        if self._python:
            return [nested("python", frames, ~self._is_module, len(host) + len(device))]
        attached = np.flatnonzero(~host.detached)
        return [
            _Part("host", host, attached, 0, depths(host.last)[attached]),
            nested("modules", frames, self._is_module, len(host) + len(device)),
            nested("asynchronous", host, host.detached, 0),
            _Part("device", device, np.arange(len(device)), len(host), np.zeros(len(device), int)),
        ]

    @cached_property
    def _position(self) -> Array:
        """Each span's place in lane order, or -1."""
        position = np.full(sum(map(len, self._tables)), -1, np.int32)
        position[self._span] = np.arange(len(self._span))
        return position

    @cached_property
    def _by_launch(self) -> tuple[Array, Array, Array]:
        """Device rows in the order of their launches, those launches, and the running time."""
        device = self._events.trace.device
        order = np.argsort(device.launch, kind="stable")
        return order, device.launch[order], np.append(0, np.cumsum(device.duration[order]))

    def _described(
        self, rows: Array, times: dict[str, Array]
    ) -> tuple[list[str], list[str], list[dict[str, Any]], dict[str, list[int]]]:
        trace = self._events.trace
        facts = self._facts(self._span[rows])
        link = at(self._position, facts.pop("link"), -1)
        facts |= {
            "link_lane": at(self._lane, link, -1),
            "link_start": at(self._start, link, -1),
            "link_end": at(self._end, link, -1),
            "link_name": self._of_spans(at(self._span, link, -1), "name"),
        }
        for name in facts.keys() - {"name", "colour", "kind"}:
            facts[name] = np.where(times["count"] > 1, -1, facts[name])
        names = _renumber(facts, "name", "link_name", "operator")
        texts = [trace.names[name] for name in names]
        of_kernels = np.isin(names, trace.device.distinct_names).tolist()
        short = [
            short_name(t) if kernel else t for t, kernel in zip(texts, of_kernels, strict=True)
        ]
        details = [trace.detail(index) for index in _renumber(facts, "detail")]
        columns = {"lane": self._lane[rows]} | times | facts
        return texts, short, details, {name: column.tolist() for name, column in columns.items()}

    def _split(self, spans: Array) -> list[Array]:
        """Each span's row in the host, device and frame tables, or -1."""
        found = []
        for table in self._tables:
            found.append(np.where((spans >= 0) & (spans < len(table)), spans, -1))
            spans = spans - len(table)
        return found

    def _of_spans(self, spans: Array, column: str) -> Array:
        pairs = zip(self._tables, self._split(spans), strict=True)
        values = [
            at(getattr(table, column), rows, 0).astype(np.int64) - (rows < 0)
            for table, rows in pairs
            if hasattr(table, column)
        ]
        known: Array = np.max(values, axis=0)
        return known

    def _facts(self, spans: Array) -> dict[str, Array]:
        events, (host, device, _) = self._events, self._tables
        on_host, on_device, in_frames = self._split(spans)
        order, launches, running = self._by_launch
        low = np.searchsorted(launches, on_host)
        high = np.searchsorted(launches, at(host.last, on_host, -1), "right")
        launching = (on_host >= 0) & (high > low)
        phase = at(events.phase, on_host, NO_PHASE)
        kernel_class = at(events.kernel_class, on_device, KernelClass.OTHER)
        colours: list[tuple[Array, Any]] = [
            (in_frames >= 0, _PYTHON if self._python else _MODULE),
            (kernel_class == KernelClass.COLLECTIVE, _COLLECTIVE),
            (kernel_class == KernelClass.COPY, _COPY),
            (on_device >= 0, at(events.device_phase, on_device, 0) + len(_COLOURS)),
            (phase != NO_PHASE, phase + len(_COLOURS)),
        ]
        first_launched = np.append(order, -1)[low] + len(host)
        return {
            "name": self._of_spans(spans, "name"),
            "kind": np.where(in_frames >= 0, Kind.FRAME, self._of_spans(spans, "kind")),
            "colour": np.select(
                [test for test, _ in colours], [c for _, c in colours], _ANNOTATION
            ),
            "detail": self._of_spans(spans, "detail"),
            "self": at(host.self_time, on_host, -1),
            "launched": np.where(launching, high - low, -1),
            "device": np.where(launching, running[high] - running[low], -1),
            "operator": at(host.name, at(device.operator, on_device, -1), -1),
            "link": np.where(launching, first_launched, at(device.launch, on_device, -1)),
        }


def depths(last: Array) -> Array:
    """How many ancestors each row has, given the rows at which their subtrees end."""
    depth: Array = np.arange(len(last)) - np.cumsum(np.bincount(last + 1))[: len(last)]
    return depth


def _lanes(
    parts: list[_Part], tracks: list[tuple[int | str, int | str]]
) -> tuple[list[Group], list[Array]]:
    """Threads in the order of their first span, then streams; and each row's lane, or -1."""
    found = []
    for index, part in enumerate(parts):
        track = part.table.track[part.rows]
        edges = np.flatnonzero(np.diff(track, prepend=-1, append=-1)).tolist()
        found += [(index, int(track[a]), a, b) for a, b in pairwise(edges)]
    began: dict[int, int] = {}
    for index, own, low, _ in found:
        began.setdefault(own, int(parts[index].table.start[parts[index].rows[low]]))
    found.sort(key=lambda g: (parts[g[0]].kind == "device", began[g[1]], g[1], g[0]))
    groups: list[Group] = []
    lanes = [np.empty(len(part.rows), np.int32) for part in parts]
    for index, own, low, high in found:
        depth, kind = parts[index].depth[low:high], parts[index].kind
        first = groups[-1].first_lane + groups[-1].lanes if groups else 0
        lanes[index][low:high] = np.where(depth < MOST_LEVELS, first + depth, -1)
        count = min(int(depth.max()) + 1, MOST_LEVELS)
        groups.append(Group(_label(kind, *tracks[own]), kind, first, count))
    return groups, lanes


def _label(kind: str, process: int | str, thread: int | str) -> str:
    if kind == "device":
        return f"Device {process}, stream {str(thread).removeprefix('stream ')}"
    return f"Thread {thread}" + {"host": "", "python": ", Python frames"}.get(kind, f", {kind}")


def _blocks(lane: Array, start: Array, duration: Array, width: int, most: int) -> tuple[int, Array]:
    """The finest power of two that leaves at most `most` blocks, and the row that begins each."""
    if len(lane) <= most:
        return 0, np.arange(len(lane))
    new_lane = lane[1:] != lane[:-1]
    longer = np.maximum(duration[1:], duration[:-1])
    # Two neighbours stay apart below this resolution: one is as long, or a boundary parts them.
    apart_below = np.maximum(longer, start[1:] ^ start[:-1])
    apart_below[new_lane] = np.iinfo(np.int64).max
    needed = int(np.partition(apart_below, len(lane) - 1 - most)[len(lane) - 1 - most])
    resolution = 1 << min(needed, width).bit_length()
    return resolution, np.flatnonzero(np.append(True, apart_below >= resolution))


def _renumber(columns: dict[str, Array], *names: str) -> list[int]:
    """Make the columns index the list of their distinct values, which is returned."""
    distinct = np.unique(np.concatenate([[-1], *(columns[name] for name in names)]))
    for name in names:
        columns[name] = np.searchsorted(distinct, columns[name]) - 1
    used: list[int] = distinct[1:].tolist()
    return used
