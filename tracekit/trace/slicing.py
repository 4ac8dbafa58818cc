"""Decides which of a trace's written events belong to chosen steps, and moves events in time."""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec
from msgspec import Raw

from tracekit.store.files import Location
from tracekit.trace.kinds import STEP_PREFIX, Kind, kind_of
from tracekit.trace.rewrite import Event, value_of
from tracekit.trace.scan import read_header, read_trailer, scan
from tracekit.trace.window import open_window

Span = tuple[Decimal, Decimal]
"""Microseconds as the trace writes them, with every digit."""

_DEVICE_WORK = (Kind.KERNEL, Kind.COPY, Kind.MEMSET)
_LAUNCH_FLOWS = ("ac2g", "async", "async_gpu", "async_cpu_to_gpu")
_ROUNDING_US = 2
_NULL = Raw(b"null")


class _Args(msgspec.Struct, gc=False):
    correlation: Any = None


class _Glance(msgspec.Struct, gc=False):
    ph: Any = None
    cat: Any = ""
    name: Any = ""
    pid: Any = 0
    ts: Raw = _NULL
    dur: Raw = _NULL
    args: _Args | list[Any] | str | float | bool | None = None

    @property
    def kind(self) -> Kind:
        return kind_of(str(self.cat), str(self.name), self.pid) if self.ph == "X" else Kind.UNKNOWN

    @property
    def correlation(self) -> int | None:
        found = self.args.correlation if isinstance(self.args, _Args) else None
        return found if isinstance(found, int) else None

    @property
    def span(self) -> Span | None:
        start = _time(self.ts)
        return None if start is None else (start, start + max(_time(self.dur) or 0, 0))


_glance_at_all = msgspec.json.Decoder(list[_Glance]).decode
_glance_at = msgspec.json.Decoder(_Glance).decode


def _time(text: Raw) -> Decimal | None:
    try:
        time = Decimal(bytes(text).decode().strip('"'))
    except InvalidOperation:
        return None
    return time if time.is_finite() and time.adjusted() < 20 else None


def _written(time: Decimal) -> Raw:
    return Raw(f"{time:f}".encode())


def shift(event: Event, microseconds: Decimal) -> None:
    if microseconds and (time := _time(event.get("ts", _NULL))) is not None:
        event["ts"] = _written(time + microseconds)


@dataclass
class Survey:
    """What must be known before the first event is written, since events come in no order."""

    base_ns: int = 0
    steps: list[tuple[str, Span]] = field(default_factory=list)
    launches: dict[int, Decimal] = field(default_factory=dict)
    device_work: list[tuple[int | None, Decimal]] = field(default_factory=list)


def survey(path: Location) -> Survey:
    found = Survey()

    def consume(piece: bytes) -> None:
        for event in _glance_at_all(piece):
            kind = event.kind
            if kind not in (Kind.STEP, Kind.RUNTIME, *_DEVICE_WORK) or not (span := event.span):
                continue
            if kind is Kind.STEP:
                found.steps.append((event.name.removeprefix(STEP_PREFIX), span))
            elif kind is not Kind.RUNTIME:
                found.device_work.append((event.correlation, span[0]))
            elif correlation := event.correlation:
                found.launches[correlation] = span[0]

    with open_window(path) as window:
        metadata, start = read_header(window)
        read_trailer(scan(window, start, consume).trailer, metadata, path)
    base = metadata.values.get("baseTimeNanoseconds")
    found.base_ns = base if isinstance(base, int) else 0
    found.steps.sort(key=lambda step: step[1])
    return found


class Slice:
    """Device work goes with the step that launched it, however late it ran."""

    def __init__(self, known: Survey, steps: Collection[str]) -> None:
        self._launches = known.launches
        self._steps = [span for number, span in known.steps if number in steps]
        self._starts = [start for start, _ in self._steps]
        kept = (time for id, time in known.device_work if self._holds(self._launched(id, time)))
        self._device_starts = sorted(kept)

    def keep(self, event: Event) -> bool:
        """Frames and annotations that reach outside the steps are cut to them."""
        seen = _glance_at(msgspec.json.encode(event))
        if seen.ph == "M":
            return True
        if not (span := seen.span):
            return False
        start, end = span
        kind = seen.kind
        if seen.cat in _LAUNCH_FLOWS:
            return self._holds(self._launched(value_of(event, "id"), start))
        if kind in _DEVICE_WORK or seen.cat in ("cuda_sync", "cuda_event"):
            return self._holds(self._launched(seen.correlation, start))
        if seen.cat == "gpu_user_annotation":
            first = bisect_right(self._device_starts, start - _ROUNDING_US)
            return first < bisect_right(self._device_starts, end)
        if kind not in (Kind.FRAME, Kind.ANNOTATION, Kind.BOOKKEEPING):
            return self._holds(start)
        first = bisect_right(self._starts, start) - self._holds(start)
        last = bisect_right(self._starts, max(end - Decimal("0.001"), start)) - 1
        if first > last:
            return False
        low, high = max(start, self._starts[first]), min(end, self._steps[last][1])
        if (low, high) != span:
            event["ts"], event["dur"] = _written(low), _written(high - low)
        return True

    def _launched(self, correlation: object, otherwise: Decimal) -> Decimal:
        return (
            self._launches.get(correlation, otherwise)
            if isinstance(correlation, int)
            else otherwise
        )

    def _holds(self, time: Decimal) -> bool:
        step = bisect_right(self._starts, time) - 1
        return step >= 0 and time < self._steps[step][1]
