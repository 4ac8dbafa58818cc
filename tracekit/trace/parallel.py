"""Decodes sections of one file in several processes.

A helper can only guess where an event starts. Its result is used if the section before it ends
exactly there; otherwise, and after any failure, that section is decoded again in this process.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

from tracekit.store.files import Location
from tracekit.trace.decode import Decoder, Detail, Part
from tracekit.trace.helpers import can_fork, in_background
from tracekit.trace.scan import Metadata, Scanned, first_cut, read_header, read_trailer, scan
from tracekit.trace.window import Window, open_window

Progress = Callable[[float], None]
Decoded = tuple[Scanned, Part]

BYTES_PER_PROCESS = 6 << 20
BYTES_PER_NEW_INTERPRETER = 40 << 20
_MOST_PROCESSES = 8
# A helper must inflate all that precedes its section, at about this share of decoding's cost.
_INFLATE_COST = 0.2


def decode_file(
    path: Location, *, details: Detail, processes: int, progress: Progress | None
) -> tuple[Metadata, list[Decoded]]:
    with open_window(path) as window, ExitStack() as helpers:
        metadata, position = read_header(window)
        stops = _stops(window, position, processes)
        ahead = [
            (
                helpers.enter_context(in_background(partial(_decode_near, path, *span, details))),
                span[1],
            )
            for span in zip(stops, [*stops[1:], None], strict=False)
        ]
        own = stops[0] if stops else window.size_estimate
        report = (lambda at: progress(min(at / own, 1))) if progress else None
        sections = [_decode(window, position, stops[0] if stops else None, details, report)]
        for result, stop in ahead:
            previous = sections[-1][0]
            if previous.finished:
                break
            section = result()
            if section is None or section[0].start != previous.end:
                section = _decode(window, previous.end, stop, details)
            sections.append(section)
        read_trailer(sections[-1][0].trailer, metadata, path)
    return metadata, sections


def _stops(window: Window, first: int, processes: int) -> list[int]:
    """Where each section but the last should end, for all to take equally long."""
    size = window.size_estimate - first
    least = BYTES_PER_PROCESS if can_fork() else BYTES_PER_NEW_INTERPRETER
    count = min(processes, _MOST_PROCESSES, size // least)
    ratio = 1 - _INFLATE_COST if window.packed else 1
    shares = [ratio**index for index in range(count)]
    return [first + int(size * share / sum(shares)) for share in accumulate(shares[:-1])]


def _decode(
    window: Window,
    start: int,
    stop: int | None,
    details: Detail,
    progress: Callable[[int], None] | None = None,
) -> Decoded:
    decoder = Decoder(details)
    return scan(window, start, decoder.consume, stop=stop, progress=progress), decoder.finish()


def _decode_near(path: Location, near: int, stop: int | None, details: Detail) -> Decoded | None:
    with open_window(path) as window:
        start = first_cut(window, near)
        return None if start is None else _decode(window, start, stop, details)
