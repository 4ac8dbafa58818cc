"""Turns pieces of the event array into raw columns, with repeated values interned."""

import re
import struct
from collections import defaultdict
from decimal import Decimal
from itertools import count, islice
from operator import attrgetter
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from tracekit.trace.arrays import Array, age_the_heap, distinct
from tracekit.trace.kinds import MARKERS, MEMORY, OUT_OF_MEMORY, Kind, kind_of
from tracekit.trace.schema import DETAIL_FIELDS, Schema, schema

NO_TIME = -(1 << 62)
Columns = dict[str, Array]
Detail = bool | Literal["without shapes"]
"""Whether arguments are kept. Without shapes, those of torch's own operators are not."""
Label = tuple[str | Kind, str, int | str, int | str]
"""What many events share: the category or else the kind, the name, process and thread."""
Group = tuple[str | Kind, int | str, int | str]
"""A label without its name."""

# Below this many microseconds, a float64 holds three decimals exactly enough.
_EXACT_FLOAT_US = 1 << 43
_LARGEST_US = (1 << 62) // 1000
_EPOCH_TIME = re.compile(rb'"ts"\s*:\s*\d{14}')
_FLOWS = {
    "fwdbwd": (Kind.FORWARD_FLOW, Kind.BACKWARD_FLOW),
    "forward_backward": (Kind.FORWARD_FLOW, Kind.BACKWARD_FLOW),
    "async_npu": (Kind.LAUNCH_FLOW, Kind.WORK_FLOW),
}
_INSTANTS = {MEMORY: Kind.MEMORY, OUT_OF_MEMORY: Kind.MEMORY, "Record Window End": Kind.WINDOW_END}
_KINDS_OF_TABLE = {
    "host": (Kind.STEP, Kind.ANNOTATION, Kind.OPERATOR, Kind.RUNTIME),
    "device": (Kind.KERNEL, Kind.COPY, Kind.MEMSET),
    "frames": (Kind.FRAME,),
    "markers": tuple(MARKERS.values()),
    "memory": (Kind.MEMORY,),
    "unused": (Kind.COUNTER_RANGE, Kind.UNKNOWN),
}
_TABLES = ("ignored", *_KINDS_OF_TABLE)
_TABLE_OF_KIND = np.zeros(len(Kind), np.uint8)
for _table, _kinds in _KINDS_OF_TABLE.items():
    _TABLE_OF_KIND[list(_kinds)] = _TABLES.index(_table)
_DETAILS = slice(-len(DETAIL_FIELDS), None)
# So many labels cannot be repeating much. One that comes again just gets a second number.
_MOST_REMEMBERED = 50_000


class Part(Struct):
    """The events of one part of the file, in file order. Times are whole nanoseconds.

    An event's label is its place in `names`, `kinds` and `group_numbers`, which index `groups`.
    `titles` are the names given to processes, whose thread is None, and to threads.
    """

    names: list[str]
    kinds: bytes
    group_numbers: Array
    groups: list[Group]
    details: list[bytes]
    tables: dict[str, Columns]
    unusable: int
    titles: dict[tuple[int | str, int | str | None], str]


class _Labels:
    """Numbers the labels of events, and keeps what each number stands for in columns."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.kinds = bytearray()
        self.groups: dict[Group, int] = defaultdict(count().__next__)
        self.group_numbers: list[int] = []
        self.number: dict[Label, int] = defaultdict(count().__next__)
        self._described = 0

    def column(self, numbers: list[int]) -> Array:
        """Takes what has been looked up in `number` since the last call."""
        if unseen := len(self.number) - self._described:
            new = list(islice(reversed(self.number), unseen))[::-1]
            self.names += [label[1] for label in new]
            self.kinds.extend(map(_kind, new))
            self.group_numbers += [self.groups[cat, pid, tid] for cat, _, pid, tid in new]
            if len(self.number) > _MOST_REMEMBERED:
                self.number.clear()
            self._described = len(self.number)
        return _column(numbers, "i")


def _kind(label: Label) -> Kind:
    category, name, process, _ = label
    if isinstance(category, str):
        return MARKERS.get(category) or kind_of(category, name, process)
    return category


def _spans_and_others(events: list[Any], span: type) -> tuple[list[Any], list[Any]]:
    """Flows from launches to device work are many, and say no more than the correlation ids."""
    spans, others = [], []
    for event in events:
        if type(event) is span:
            spans.append(event)
        elif event.cat != "ac2g":
            others.append(event)
    return spans, others


def _column(values: list[Any], code: str = "q") -> Array:
    try:
        return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)
    except struct.error:  # an unsigned 64-bit address or id
        return np.array([value % (1 << 64) for value in values], np.uint64).view(np.int64)


def _flags(values: list[bool]) -> Array:
    return np.frombuffer(bytes(values), bool)


def _nanoseconds(microseconds: Array) -> Array:
    """Whole and fractional parts are converted apart, since their product can miss by 1 ns."""
    usable = np.abs(microseconds) < _LARGEST_US
    if not usable.all():
        return np.where(usable, _nanoseconds(np.where(usable, microseconds, 0)), NO_TIME)
    whole = np.floor(microseconds)
    result: Array = whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(
        np.int64
    )
    return result


def _starts(events: list[Any], time: type) -> Array:
    if time is not Decimal:
        return _nanoseconds(_column([event.ts for event in events], "d"))
    return _column(
        [
            round(event.ts * 1000)
            if event.ts.is_finite() and event.ts.copy_abs() < _LARGEST_US
            else NO_TIME
            for event in events
        ]
    )


class Decoder:
    """Collects the pieces of one part of the file."""

    def __init__(self, details: Detail) -> None:
        age_the_heap()
        self._with_details = details
        self._labels = _Labels()
        self._details: dict[bytes, int] = defaultdict(count().__next__)
        self._tables: dict[str, dict[str, tuple[np.dtype[Any], bytearray]]] = defaultdict(dict)
        self._unusable = 0
        self._titles: dict[tuple[int | str, int | str | None], str] = {}
        self._time: type = float
        self._memory_spans = False

    def consume(self, piece: bytes) -> None:
        events, used, unusable = self._decode(piece)
        number = self._labels.number
        spans, others = _spans_and_others(events, used.span)
        label = self._labels.column([number[e.cat, e.name, e.pid, e.tid] for e in spans])
        table = _TABLE_OF_KIND.take(np.frombuffer(self._labels.kinds, np.uint8).take(label))
        present = [_TABLES[place] for place in distinct(table).tolist()]
        if "memory" in present and not self._memory_spans:
            self._memory_spans = True  # Only the export without Kineto writes these.
            self.consume(piece)
            return
        self._unusable += unusable
        for name in present:
            rows = (table == _TABLES.index(name)).nonzero()[0]
            own = spans if len(present) == 1 else [spans[row] for row in rows.tolist()]
            self._add_spans(name, own, label.take(rows), used.time)
        self._add_others(others, used)

    def _add_others(self, others: list[Any], used: Schema) -> None:
        named = [e for e in others if type(e) in used.instants and e.name in _INSTANTS]
        self._add_memory([e for e in named if _INSTANTS[e.name] is Kind.MEMORY], used.time)
        ends = [e for e in named if _INSTANTS[e.name] is Kind.WINDOW_END]
        self._add_points(ends, Kind.WINDOW_END, used.time, [0] * len(ends))
        self._add_flows([e for e in others if e.cat in _FLOWS], used)
        for event in [e for e in others if type(e) is used.metadata]:
            self._add_title(event)

    def finish(self) -> Part:
        tables = {
            table: {name: np.frombuffer(data, dtype) for name, (dtype, data) in columns.items()}
            for table, columns in self._tables.items()
        }
        return Part(
            self._labels.names,
            bytes(self._labels.kinds),
            np.array(self._labels.group_numbers, np.int32),
            list(self._labels.groups),
            list(self._details),
            tables,
            self._unusable,
            self._titles,
        )

    def _decode(self, piece: bytes) -> tuple[list[Any], Schema, int]:
        """Decode times in the cheapest type that keeps them exact. Also counts unusable events."""
        if self._time is float and _EPOCH_TIME.search(piece, 0, 4096):
            self._time = int
        for time in {float: (float, int, Decimal), int: (int, Decimal)}.get(self._time, (Decimal,)):
            used = schema(time, bool(self._with_details), self._memory_spans)
            try:
                events = used.decode(piece)
            except msgspec.ValidationError:
                continue
            is_epoch = time is int or self._is_epoch(events)
            if time is float and is_epoch:
                continue
            self._time = time if is_epoch else float
            return events, used, 0
        events, unusable = used.decode_leniently(piece)
        return events, used, unusable

    @staticmethod
    def _is_epoch(events: list[Any]) -> bool:
        sample = events[:: len(events) // 16 + 1] if len(events) > 256 else events
        return any(float(getattr(event, "ts", 0)) >= _EXACT_FLOAT_US for event in sample)

    def _add_spans(self, table: str, spans: list[Any], label: Array, time: type) -> None:
        if table == "memory":
            self._add_memory(spans, time)
        elif table == "unused":
            self._append(table, {"label": label})
        elif table != "ignored":
            duration = _nanoseconds(_column([e.dur for e in spans], "d"))
            self._append(
                table, {"label": label, "start": _starts(spans, time), "duration": duration}
            )
        if table == "host":
            self._add_host_args([e.args for e in spans])
        elif table == "device":
            self._append(table, {"correlation": _column([e.args.correlation for e in spans])})
        elif table == "markers":
            self._add_marker_args([e.args for e in spans])
        if self._with_details and table in ("host", "device"):
            self._add_details(table, spans)

    def _add_host_args(self, args: list[Any]) -> None:
        columns = {
            "external_id": _column([a.external_id or a.old_external_id for a in args]),
            "correlation": _column([a.correlation for a in args]),
            "sequence": _column([a.sequence for a in args]),
            "in_backward": _flags([a.forward_thread > 0 for a in args]),
            "finished": _flags([a.finished for a in args]),
        }
        self._append("host", columns)

    def _add_marker_args(self, args: list[Any]) -> None:
        names = "correlation", "wait_stream", "wait_correlation"
        self._append("markers", {n: _column(list(map(attrgetter(n), args))) for n in names})

    def _add_flows(self, flows: list[Any], used: Schema) -> None:
        for category in {e.cat for e in flows}:
            for phase, kind in zip((used.flow_start, used.flow_end), _FLOWS[category], strict=True):
                links: list[Any] = [e for e in flows if type(e) is phase]
                links = [e for e in links if e.cat == category and type(e.id) is int]
                self._add_points(links, kind, used.time, [e.id for e in links])

    def _add_title(self, event: Any) -> None:
        title = event.args.get("name") if isinstance(event.args, dict) else None
        if isinstance(title, str) and isinstance(event.pid, int | str):
            if event.name == "process_name":
                self._titles[event.pid, None] = title
            elif event.name == "thread_name" and isinstance(event.tid, int | str):
                self._titles[event.pid, event.tid] = title

    def _add_details(self, table: str, spans: list[Any]) -> None:
        encode, number = msgspec.json.Encoder().encode, self._details
        skipped = ("aten::",) if self._with_details == "without shapes" else ()
        details = [
            -1 if e.name.startswith(skipped) else number[encode(astuple(e.args)[_DETAILS])]
            for e in spans
        ]
        self._append(table, {"detail": _column(details, "i")})

    def _add_memory(self, events: list[Any], time: type) -> None:
        if not events:
            return
        number, args = self._labels.number, [e.args for e in events]
        columns = {
            "label": self._labels.column([number["", e.name, e.pid, e.tid] for e in events]),
            "start": _starts(events, time),
            "index": _column([a.index for a in args]),
            "size": _column([a.size for a in args]),
            "address": _column([a.address for a in args]),
            "allocated": _column([a.allocated for a in args]),
            "reserved": _column([a.reserved for a in args]),
            "device_type": _column([a.device_type for a in args]),
            "device_id": _column([a.device_id for a in args]),
        }
        self._append("memory", columns)

    def _add_points(self, events: list[Any], kind: Kind, time: type, ids: list[int]) -> None:
        if events:
            number = self._labels.number
            label = self._labels.column([number[kind, "", e.pid, e.tid] for e in events])
            self._append(
                "points", {"label": label, "start": _starts(events, time), "id": _column(ids)}
            )

    def _append(self, table: str, columns: Columns) -> None:
        """Keeping each piece's arrays would leave the heap full of holes."""
        stored = self._tables[table]
        for name, column in columns.items():
            if name not in stored:
                stored[name] = column.dtype, bytearray()
            stored[name][1].extend(column.data)
