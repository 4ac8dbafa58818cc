"""Keeps recent traces and their summaries in memory, for a second look in one process."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from tracekit.errors import FileError
from tracekit.store.discover import Skipped, Source
from tracekit.store.files import file_version
from tracekit.summary.reduce import Reduced, reduce_all, reduce_analysed
from tracekit.summary.trace import Analysed, Options
from tracekit.trace.empty import empty_trace
from tracekit.trace.merged_ranks import file_and_rank
from tracekit.trace.parallel import BYTES_PER_PROCESS, Progress
from tracekit.trace.read import read_trace

_Value = TypeVar("_Value")
_Key = tuple[str, Options | None, tuple[str, ...]]
# File times move in ticks, so a file this fresh could change again without its stamp changing.
SETTLED_NS = 50_000_000
# At some 250 bytes an event, these take a quarter of the room for traces.
_MOST_HELD_TEXT_BYTES = 256 << 20


@dataclass
class _Entry(Generic[_Value]):
    stamp: Hashable
    value: _Value
    weight: int


class _Recent(Generic[_Value]):
    """Drops the least recently used values past a total weight, but always keeps the latest.

    A key is a path, what was asked of it, and its captures. A new version of the file replaces
    the old one.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._total = 0
        self._entries: OrderedDict[_Key, _Entry[_Value]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: _Key, stamp: Hashable) -> _Value | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or entry.stamp != stamp:
                self._drop(key)
                return None
            self._entries.move_to_end(key)
            return entry.value

    def put(self, key: _Key, stamp: Hashable, value: _Value, weight: int) -> None:
        with self._lock:
            self._drop(key)
            if stamp is None:
                return
            self._entries[key] = _Entry(stamp, value, weight)
            self._total += weight
            while self._total > self._most and len(self._entries) > 1:
                self._drop(next(iter(self._entries)))

    def forget(self, path: str) -> None:
        with self._lock:
            for key in [key for key in self._entries if path in (key[0], file_and_rank(key[0])[0])]:
                self._drop(key)

    def _drop(self, key: _Key) -> None:
        if entry := self._entries.pop(key, None):
            self._total -= entry.weight


_traces: _Recent[Analysed] = _Recent(most=4_000_000)  # events
_summaries: _Recent[Reduced] = _Recent(most=1_000_000)  # table rows


def forget(path: str) -> None:
    """Let go of all that is kept of a file."""
    _traces.forget(path)
    _summaries.forget(path)


def _stamp(source: Source) -> Hashable:
    """What changes whenever the file or its case does. None if that cannot be known."""
    try:
        status = Path(file_and_rank(source.location)[0]).stat()
    except OSError:  # a URL, or a file that reading will report
        return None
    if time.time_ns() - status.st_ctime_ns < SETTLED_NS:
        return None
    file = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return file, hash(repr(source)), *map(file_version, source.captures)


def analysed(source: Source, progress: Progress | None = None) -> Analysed:
    """The trace with its details. Raises FileError."""
    stamp = _stamp(source)
    if (found := _traces.get(_key(source), stamp)) is None:
        found = _read(source, progress)
        _keep_trace(source, stamp, found)
    return found


def small_traces(sources: list[Source]) -> list[Analysed | Skipped] | None:
    """Reads many files that can all be held at once, so that their summaries can wait.

    None where they are too large, or where one is merged or holds the captures of others.
    """
    from tracekit.summary.pool import for_each, text_bytes

    sizes = list(map(text_bytes, sources))
    if len(sizes) < 2 or max(sizes) > BYTES_PER_PROCESS or sum(sizes) > _MOST_HELD_TEXT_BYTES:
        return None
    stamps = list(map(_stamp, sources))
    known = [_traces.get(_key(s), stamp) for s, stamp in zip(sources, stamps, strict=True)]
    unread = [source for source, one in zip(sources, known, strict=True) if one is None]
    fresh = iter(for_each(lambda at: _read_or_skip(unread[at]), unread))
    results = [one or next(fresh) for one in known]
    for source, stamp, one in zip(sources, stamps, results, strict=True):
        if isinstance(one, Analysed):
            _keep_trace(source, stamp, one)
            if _is_merged(source, one) or (one.graphs and one.graphs.captured_launches):
                return None
    return results


def reduced_later(traces: list[Analysed], options: Options) -> list[Reduced]:
    """The summaries of traces as they were read, whatever has become of their files since."""
    from tracekit.summary.pool import for_each

    keys = [(_key(one.source, options), _stamp_if_unchanged(one)) for one in traces]
    known = [_summaries.get(*key) for key in keys]
    new = [one for one, result in zip(traces, known, strict=True) if result is None]
    fresh = iter(for_each(lambda at: reduce_analysed(new[at], options), [t.source for t in new]))
    results = [result or next(fresh) for result in known]
    for key, result in zip(keys, results, strict=True):
        _keep_summary(*key, result)
    return results


def _key(source: Source, options: Options | None = None) -> _Key:
    return source.path, options, source.captures


def _stamp_if_unchanged(one: Analysed) -> Hashable:
    stamp = _stamp(one.source)
    return stamp if _traces.get(_key(one.source), stamp) is one else None


def _is_merged(source: Source, one: Analysed) -> bool:
    """Whether the trace is only the first of its file's ranks."""
    return file_and_rank(one.trace.path)[1] != file_and_rank(source.path)[1]


def _read(source: Source, progress: Progress | None = None) -> Analysed:
    if source.is_untraced:
        return Analysed(source, empty_trace(source.location))
    return Analysed(source, read_trace(source.location, details=True, progress=progress))


def _read_or_skip(source: Source) -> Analysed | Skipped:
    try:
        return _read(source)
    except FileError as error:
        error.path = source.path
        return Skipped.of(error, named=source.named)


def _keep_trace(source: Source, stamp: Hashable, one: Analysed) -> None:
    tables = one.trace.host, one.trace.device, one.trace.frames, one.trace.memory
    _traces.put(_key(source), stamp, one, 1000 + sum(map(len, tables)))


def _keep_summary(key: _Key, stamp: Hashable, result: Reduced) -> None:
    summary = result.summary
    tables = summary.operators, summary.operators_by_shape, summary.kernels, summary.modules
    _summaries.put(key, stamp, result, 100 + sum(len(table or ()) for table in tables))


def reduced(
    sources: list[Source], options: Options, progress: Progress | None = None
) -> list[Reduced | Skipped]:
    """As `reduce_all`, reading only what has changed. The results must not be modified."""
    keys = [(_key(source, options), _stamp(source)) for source in sources]
    results: list[Reduced | Skipped | None] = [_summaries.get(*key) for key in keys]
    missing = [index for index, result in enumerate(results) if result is None]
    fresh: list[Reduced | Skipped]
    if len(missing) == 1:  # Its events are likely to be asked for next.
        source = sources[missing[0]]
        try:
            one = analysed(source, progress)
            if _is_merged(source, one):
                fresh = reduce_all([source], options, for_job=True)
            else:
                fresh = [reduce_analysed(one, options)]
        except FileError as error:
            error.path = source.path
            fresh = [Skipped.of(error, named=source.named)]
    else:
        fresh = reduce_all([sources[i] for i in missing], options, for_job=True, progress=progress)
    for index, result in zip(missing, fresh, strict=True):
        results[index] = result
        if isinstance(result, Reduced):
            _keep_summary(*keys[index], result)
    return [result for result in results if result is not None]
