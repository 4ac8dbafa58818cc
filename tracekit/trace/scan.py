"""Cuts a trace's text into its metadata and valid pieces of the event array.

A piece is cut where one object seems to end and the next to begin. If it does not decode, the cut
was false or the text is malformed, and only that piece is walked event by event.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from tracekit.errors import FileError, NotATraceError
from tracekit.store.files import Location
from tracekit.trace import limits
from tracekit.trace.mend import is_json, mend_event, parse_metadata, salvage_metadata
from tracekit.trace.window import CUT_SHORT, Window

PIECE_BYTES = 1 << 20
NOT_A_TRACE = "is not a profiler trace: {}. Give a file written by torch.profiler."

_TEXT = re.compile(rb"\S")
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_CUT = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_EVENT_END = re.compile(
    rb'\}(?=\s*(?:,\s*\{\s*"(?:ph|name|cat|args)"\s*:|,?\s*\]\s*(?:,\s*"|\})))|\}(?=\s*\]\s*\Z)'
)
_ARRAY_END = re.compile(rb"\}\s*\]")
_NEXT_VALUE = re.compile(rb"[^\s,]")
_KINETO_KEY = re.compile(rb'"(?:schemaVersion|deviceProperties|distributedInfo)"\s*:')
_MOST_NESTED_EVENT_KEYS = 100
_MOST_FALSE_ENDS = 4
_TAIL_BYTES = 4096

_value_at = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode

Consume = Callable[[bytes], None]
"""Takes a JSON array of events. Raises DecodeError or UnicodeError, with no effect, if invalid."""


class Metadata(Struct):
    """The keys beside the events. `unreadable` names those left out; "" stands for many."""

    values: dict[str, Any] = {}
    unreadable: list[str] = []
    bare_array: bool = False

    def add(self, text: bytes) -> None:
        values, left_out = parse_metadata(text) or (salvage_metadata(text), [""])
        self.values |= values
        self.unreadable += left_out


class Scanned(Struct):
    """A section of the event array. The last one is `finished`, and has the text after it."""

    start: int
    end: int
    finished: bool = False
    trailer: bytes = b""
    mended: int = 0
    skipped: int = 0


def read_header(window: Window) -> tuple[Metadata, int]:
    """The metadata before the events, and where the events start."""
    begin = len(codecs.BOM_UTF8) if window.take(0, 3) == codecs.BOM_UTF8 else 0
    first = window.find(_TEXT, begin, limits.METADATA_BYTES)
    if first is None:
        raise FileError(window.path, "is empty. The export or the copy failed; do it again.")
    begin, position = first
    if window.take(begin, position) == b"[":
        if not re.search(rb'"ph"\s*:', window.take(begin, begin + PIECE_BYTES + 4096)):
            raise NotATraceError(window.path, NOT_A_TRACE.format("its list holds no events"))
        return Metadata(bare_array=True), position
    for _ in range(_MOST_NESTED_EVENT_KEYS):
        key = window.find(_EVENTS_KEY, position, limits.METADATA_BYTES)
        if key is None:
            break
        before, position = window.take(begin, key[0]), key[1]
        text = before + b'"":0}'
        # Metadata can hold a `traceEvents` of its own, but Kineto never starts a line with that.
        in_place = before.rstrip(b" \t").endswith(b"\n") or b"\n" not in before.rstrip()
        if parse_metadata(text) or (in_place and _is_malformed(before)):
            metadata = Metadata()
            metadata.add(text)
            return metadata, position
    raise _without_events(window, begin)


def _is_malformed(opening: bytes) -> bool:
    """Whether an object's text goes wrong before its end, rather than just stopping there."""
    try:
        _value_at(opening.decode("latin-1"))
    except json.JSONDecodeError as error:
        return opening.startswith(b"{") and error.pos < len(opening.rstrip())
    return False


def _ran_out(error: json.JSONDecodeError) -> bool:
    longest_token = len("-Infinity")
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - longest_token


def _without_events(window: Window, begin: int) -> FileError:
    if window.fill(begin + limits.METADATA_BYTES):
        reason = f"it has no traceEvents in its first {limits.METADATA_BYTES >> 20} MiB, the limit"
        kind = FileError if _KINETO_KEY.search(window.take(begin, begin + 4096)) else NotATraceError
        return kind(window.path, NOT_A_TRACE.format(reason))
    text = window.take(begin, window.end)
    try:
        _value_at(text.decode("latin-1"))
    except json.JSONDecodeError as error:
        if text.startswith(b"{") and (_ran_out(error) or _KINETO_KEY.search(text)):
            return FileError(window.path, CUT_SHORT)
        return FileError(window.path, NOT_A_TRACE.format("it is not JSON in UTF-8"))
    return NotATraceError(window.path, NOT_A_TRACE.format("it has no list of traceEvents"))


def read_trailer(text: bytes, metadata: Metadata, path: Location) -> None:
    """Add the metadata that follows the events."""
    if len(text) >= limits.METADATA_BYTES:
        metadata.unreadable.append("")
    elif not metadata.bare_array:
        text = text.rstrip()
        if not text.endswith(b"}"):
            raise FileError(path, CUT_SHORT)
        text = b'{"":0' + re.sub(rb"\A\s*,", b",\n", text)
        if _EVENTS_KEY.search(text) and parse_metadata(text) is None:
            raise FileError(path, "holds more than one trace. Give each a file of its own.")
        metadata.add(text)


def first_cut(window: Window, position: int) -> int | None:
    """Where `scan` will end when it is told to stop at `position`, unless that cut is false."""
    window.move_to(position)
    cut = window.find(_CUT, position, limits.EVENT_BYTES)
    return cut[1] if cut else None


def scan(
    window: Window,
    start: int,
    consume: Consume,
    *,
    stop: int | None = None,
    progress: Callable[[int], None] | None = None,
) -> Scanned:
    """Hand the events from `start` to `consume`, up to the first cut after `stop` or to the end."""
    done = Scanned(start, start)
    while not done.finished:
        window.move_to(done.end)
        target = done.end + PIECE_BYTES
        if stop is not None:
            target = min(target, max(stop, done.end))
        if not window.fill(target) and window.end - _TAIL_BYTES > done.end:
            target = window.end - _TAIL_BYTES  # Should the end have to be walked, that is short.
            _finish_at_once(window, done, consume, target)
        cut = None if done.finished else window.find(_CUT, target, PIECE_BYTES)
        if cut and _accepts(consume, window.bracketed(done.end, cut[0] + 1)):
            done.end = cut[1]
        elif not done.finished:
            consume(_walk(window, done, until=cut[1] if cut else target))
        if progress:
            progress(done.end)
        if stop is not None and cut and cut[0] >= stop:
            break
    return done


def _finish_at_once(window: Window, done: Scanned, consume: Consume, near: int) -> None:
    """If all up to a closing bracket is valid, that bracket can only be the array's own."""
    close = window.find(_ARRAY_END, near, _TAIL_BYTES)
    if close and _accepts(consume, window.bracketed(done.end, close[0] + 1)):
        _close(window, done, close[1] - 1)


def _close(window: Window, done: Scanned, bracket: int) -> None:
    done.end, done.finished = bracket, True
    done.trailer = window.take(bracket + 1, bracket + 1 + limits.METADATA_BYTES)


def _accepts(consume: Consume, piece: bytes) -> bool:
    try:
        consume(piece)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return True


def _walk(window: Window, done: Scanned, until: int) -> bytes:
    """Advance event by event, mending as needed, and return those events as a valid array."""
    events: list[bytes] = []
    while True:
        found = window.find(_NEXT_VALUE, done.end, limits.EVENT_BYTES)
        if found is None:
            raise _no_end(window, done.end)
        done.end = found[0]
        if window.take(*found) == b"]":
            _close(window, done, found[0])
        if done.finished or done.end >= until:
            return b"[" + b",".join(events) + b"]"
        if event := _next_event(window, done):
            events.append(event)


def _next_event(window: Window, done: Scanned) -> bytes | None:
    """Pass the event at `done.end`, and return it as valid JSON if it is or can be made so."""
    whole = _well_formed_value(window, done.end)
    if whole and is_json(whole):
        done.end += len(whole)
        return whole
    shortest = None
    for written in [whole] if whole else _possible_events(window, done.end):
        shortest = shortest or written
        if event := mend_event(written):
            done.end += len(written)
            done.mended += 1
            return event
    if shortest is None:
        raise _no_end(window, done.end)
    done.end += len(shortest)
    done.skipped += 1
    return None


def _well_formed_value(window: Window, start: int) -> bytes | None:
    """The value at `start`, if its quotes and brackets are in order."""
    length = 1 << 10
    while length <= limits.EVENT_BYTES:
        text = window.take(start, start + length)
        try:
            return text[: _value_at(text.decode("latin-1"))[1]] if text.startswith(b"{") else None
        except json.JSONDecodeError as error:
            if len(text) < length or not _ran_out(error):
                return None
        length *= 4
    raise _no_end(window, start)


def _possible_events(window: Window, start: int) -> Iterator[bytes]:
    """Ever longer texts that a malformed event might be, since its strings can hold anything."""
    end = start
    for attempt in range(_MOST_FALSE_ENDS):
        if (found := window.find(_EVENT_END, end, limits.EVENT_BYTES)) is None:
            return
        end = found[1]
        written = window.take(start, end)
        if attempt and written.count(b'"ts"') > 1:
            return  # that would swallow the next event
        yield written


def _no_end(window: Window, start: int) -> FileError:
    if not window.fill(start + limits.EVENT_BYTES):
        return FileError(window.path, CUT_SHORT)
    return FileError(
        window.path,
        f"has an event of over {limits.EVENT_BYTES >> 20} MiB, the limit, at byte {start:,}. "
        "The file is probably damaged; copy or record it again.",
    )
