"""Opening and listing what users name: local paths, and fsspec URLs such as `s3://`."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from tracekit.errors import FileError

Location = str | Path


def displayable(path: str) -> str:
    """A file's name may be any bytes, but JSON holds only Unicode."""
    return os.fsencode(path).decode(errors="backslashreplace")


def is_url(path: Location) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+://", str(path)))


@contextmanager
def _remote(url: Location) -> Iterator[tuple[Any, str]]:
    """The URL's file system and its path there. Each store's own errors become OSError."""
    try:
        import fsspec

        yield fsspec.url_to_fs(str(url), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        remedy = "Install the `cluster` extra, or the fsspec package for this kind of URL."
        raise FileError(url, f"cannot be opened ({error}). {remedy}") from error
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error)) from error


def open_binary(path: Location) -> BinaryIO:
    if not is_url(path):
        return Path(path).open("rb")
    with _remote(path) as (system, inner):
        return cast(BinaryIO, system.open(inner, "rb"))


def unreadable(path: Location, error: OSError) -> FileError:
    cause = error.strerror or ("not found" if isinstance(error, FileNotFoundError) else error)
    return FileError(path, f"cannot be read ({cause}). Check the path and its permissions.")


def list_files(path: Location, on_error: Callable[[OSError], None]) -> list[str] | None:
    """The files under a folder, hidden ones aside, with forward slashes. None for a file."""
    if is_url(path):
        with _remote(path) as (system, inner):
            if system.info(inner)["type"] != "directory":
                return None
            below = (name[len(inner) :].lstrip("/") for name in system.find(inner))
            return [f"{str(path).rstrip('/')}/{n}" for n in below if "/." not in f"/{n}"]
    if not stat.S_ISDIR(Path(path).stat().st_mode):
        return None
    found, visited = [], set()
    for folder, folders, files in os.walk(path, onerror=on_error, followlinks=True):
        real = Path(folder).resolve()
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(folder, name).as_posix() for name in files if not name.startswith(".")]
    return found


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            with target.open("wb") as stream:
                yield stream
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        real = target.resolve()
        partial = real.with_name(f".{os.urandom(6).hex()}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(
            target, f"cannot be written ({error.strerror}). Check the folder and its free space."
        ) from error
