"""Decodes stretches of one file in several processes.

A helper can only guess where an event starts. Its result is used if the stretch before it ends
exactly there; otherwise, and after any failure, that stretch is decoded again in this process.
"""

import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from itertools import accumulate

from tracekit.store.files import Location
from tracekit.trace.decode import Decoder, Part
from tracekit.trace.scan import Metadata, Scanned, first_cut, read_header, read_trailer, scan
from tracekit.trace.window import Window, open_window

Progress = Callable[[float], None]
Stretch = tuple[Scanned, Part]

BYTES_PER_PROCESS = 6 << 20
_MOST_PROCESSES = 8
# A helper must inflate all that precedes its stretch, at about this share of decoding's cost.
_INFLATE_COST = 0.2


def usable_processes() -> int:
    """Forking is quick, but safe only on Linux and while no other Python thread holds a lock."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return 1
    return len(os.sched_getaffinity(0))


def decode_file(
    path: Location, *, details: bool, processes: int, progress: Progress | None
) -> tuple[Metadata, list[Stretch]]:
    with open_window(path) as window, ExitStack() as helpers:
        metadata, position = read_header(window)
        stops = _stops(window, position, processes)
        ahead = [
            helpers.enter_context(_Helper(path, start, stop, details))
            for start, stop in zip(stops, [*stops[1:], None], strict=False)
        ]
        own = stops[0] if stops else window.size_estimate
        report = (lambda at: progress(min(at / own, 1))) if progress else None
        stretches = [_decode(window, position, stops[0] if stops else None, details, report)]
        for helper in ahead:
            previous = stretches[-1][0]
            if previous.finished:
                break
            stretch = helper.result()
            if stretch is None or stretch[0].start != previous.end:
                stretch = _decode(window, previous.end, helper.stop, details)
            stretches.append(stretch)
        read_trailer(stretches[-1][0].trailer, metadata, path)
    return metadata, stretches


def _stops(window: Window, first: int, processes: int) -> list[int]:
    """Where each stretch but the last should end, for all to take equally long."""
    size = window.size_estimate - first
    count = min(processes, _MOST_PROCESSES, size // BYTES_PER_PROCESS)
    shares = [(1 - _INFLATE_COST * window.packed) ** index for index in range(count)]
    return [first + int(size * share / sum(shares)) for share in accumulate(shares[:-1])]


def _decode(
    window: Window,
    start: int,
    stop: int | None,
    details: bool,
    progress: Callable[[int], None] | None = None,
) -> Stretch:
    decoder = Decoder(details)
    return scan(window, start, decoder.consume, stop=stop, progress=progress), decoder.finish()


class _Helper:
    """A forked process that decodes one stretch. It dies with the pipe if its parent goes."""

    def __init__(self, path: Location, near: int, stop: int | None, details: bool) -> None:
        self.stop = stop
        reading, writing = os.pipe()
        with warnings.catch_warnings():  # native threads, such as OpenBLAS's, are not touched
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(reading)
                with open_window(path) as window, os.fdopen(writing, "wb") as pipe:
                    if (start := first_cut(window, near)) is not None:
                        pickle.dump(_decode(window, start, stop, details), pipe, protocol=5)
            finally:
                os._exit(0)
        os.close(writing)
        self._pipe = os.fdopen(reading, "rb")

    def result(self) -> Stretch | None:
        try:
            stretch: Stretch = pickle.load(self._pipe)
        except (EOFError, pickle.UnpicklingError):
            return None
        return stretch

    def __enter__(self) -> "_Helper":
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
