"""A forward-moving view of a trace's unpacked bytes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import BinaryIO, cast

from isal import igzip
from isal.igzip_lib import IsalError

from tracekit.errors import FileError
from tracekit.store.archives import OPENING_BYTES, container_by_content
from tracekit.store.files import Location, open_binary, unreadable
from tracekit.trace import limits

CUT_SHORT = (
    "is cut short: it ends in the middle of the trace. The export or the copy was interrupted; "
    "copy or record it again."
)
_GZIP_MAGIC = b"\x1f\x8b"
_LEAST_READ = 1 << 16
_MOST_READ = 1 << 22


class Window:
    """Holds the bytes from `start` to `end`. All positions count from the start of the text."""

    def __init__(self, path: Location, file: BinaryIO) -> None:
        self.path = path
        self.packed = file.read(2) == _GZIP_MAGIC
        self._file_size = file.seek(0, os.SEEK_END)
        self.size_estimate = self._unpacked_size(file) if self.packed else self._file_size
        self._refuse_past_limit(self.size_estimate)
        file.seek(0)
        self._file = file
        self._stream = cast(BufferedIOBase, igzip.IGzipFile(fileobj=file) if self.packed else file)
        self._buffer = bytearray()  # It is read into again and again, and only ever grows.
        self.start = self.end = 0
        if reason := container_by_content(self.take(0, OPENING_BYTES)):
            raise FileError(path, reason)

    def fill(self, position: int) -> bool:
        """Read on until `position`, and say whether the text reaches that far."""
        while self.end < position:
            if not self._read(min(max(position - self.end, _LEAST_READ), _MOST_READ)):
                return False
            self._refuse_past_limit(self.end)
            ratio = self.end / max(self._file.tell(), 1)
            if self.end > limits.PACKING_RATIO_FLOOR and ratio > limits.PACKING_RATIO:
                raise FileError(
                    self.path,
                    f"unpacks to over {limits.PACKING_RATIO} times its size, the limit. "
                    "If it really is a trace, unpack it first.",
                )
        return True

    def _read(self, size: int) -> int:
        """A small file gets a small buffer, however much is asked for."""
        held = self.end - self.start
        size = min(size, max(self.size_estimate - self.end, self.end, _LEAST_READ))
        if (lacking := held + size - len(self._buffer)) > 0:
            self._buffer += bytes(lacking)
        with memoryview(self._buffer)[held : held + size] as room:
            count = self._stream.readinto(room)
        self.end += count
        return count

    def move_to(self, position: int) -> None:
        """Let go of everything before `position`."""
        if position > self.end:
            self._stream.seek(position)
            self.end = position
        elif position > self.start:
            self._buffer[: self.end - position] = self.take(position, self.end)
        self.start = position

    def take(self, start: int, end: int) -> bytes:
        self.fill(end)
        return bytes(self._view(start, end))

    def bracketed(self, start: int, end: int) -> bytes:
        return b"".join((b"[", self._view(start, end), b"]"))

    def _view(self, start: int, end: int) -> memoryview:
        return memoryview(self._buffer)[start - self.start : min(end, self.end) - self.start]

    def find(self, pattern: re.Pattern[bytes], start: int, reach: int) -> tuple[int, int] | None:
        """The span of the first match after `start`, if there is one within about `reach` bytes."""
        length = 1 << 12
        while True:
            more = self.fill(start + length)
            found = pattern.search(self._buffer, start - self.start, self.end - self.start)
            # A match that touches the edge might turn out longer, or not to be one.
            if found and (found.end() + self.start < self.end or not more):
                return found.start() + self.start, found.end() + self.start
            if not more or length >= reach:
                return None
            length *= 2

    def _unpacked_size(self, file: BinaryIO) -> int:
        """Gzip stores the size modulo 4 GiB, and a file that is cut short stores none."""
        file.seek(max(self._file_size - 4, 0))
        size = int.from_bytes(file.read(4), "little")
        return size if 3 <= size / self._file_size <= 100 else self._file_size * 3

    def _refuse_past_limit(self, size: int) -> None:
        if size > limits.UNPACKED_BYTES:
            raise FileError(
                self.path,
                f"holds over {limits.UNPACKED_BYTES >> 30} GiB, the limit. Record fewer steps.",
            )


@contextmanager
def open_window(path: Location) -> Iterator[Window]:
    """Open a trace, gzipped or not, and turn what can go wrong with its bytes into one error."""
    try:
        with open_binary(path) as file:
            yield Window(path, file)
    except EOFError as error:
        raise FileError(path, CUT_SHORT) from error
    except (igzip.BadGzipFile, IsalError) as error:  # type: ignore[misc]
        raise FileError(path, f"is a damaged gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise unreadable(path, error) from error
    except RecursionError as error:
        raise FileError(
            path,
            f"nests JSON more than {limits.JSON_NESTING} levels deep, the limit. "
            "Remove the deep value; the profiler writes none.",
        ) from error
