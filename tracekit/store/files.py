"""Opening the files that users name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import FileError

Location = str | Path


def open_binary(path: Location) -> BinaryIO:
    return Path(path).open("rb")


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    partial = target.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            with target.open("wb") as stream:
                yield stream
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(
            target, f"cannot be written ({error.strerror}). Check the folder and its free space."
        ) from error
