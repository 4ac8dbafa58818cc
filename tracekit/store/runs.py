"""Writing runs. Whatever happens midway, each file and each case is whole or absent."""

import itertools
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from tracekit.errors import FileError
from tracekit.store.case import CASE_FILE, RUN_FILE, TRACE_FILE, Case, Outcome, Run

_LONGEST_NAME = 120


def folder_name(text: str) -> str:
    """A name that every file system and shell takes, and that readers do not skip as hidden."""
    name = re.sub(r"[^\w.=+-]+", "_", text).encode()[:_LONGEST_NAME].decode(errors="ignore")
    return name.strip("._-") or "case"


def case_folder_names(cases: Iterable[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """A folder for each scenario and its axis values, distinct even where case is ignored."""
    taken = {RUN_FILE}
    names = []
    for scenario, values in cases:
        labels = (f"{axis}={_label(value)}" for axis, value in values.items())
        stem = folder_name("-".join([scenario, *labels]))
        name = next(name for name in _numbered(stem) if name.casefold() not in taken)
        taken.add(name.casefold())
        names.append(name)
    return names


def _label(value: Any) -> str:
    return "x".join(map(_label, value)) if isinstance(value, list) else str(value)


def _numbered(stem: str) -> Iterator[str]:
    yield stem
    yield from (f"{stem}-{number}" for number in itertools.count(2))


class RunWriter:
    """A run's folder, and its `run.json` kept current."""

    def __init__(self, folder: Path, started: str, cases: Iterable[str]) -> None:
        self.folder = folder
        self.started = started
        self.outcomes = {name: Outcome(case=name) for name in cases}

    @classmethod
    def create(cls, script_folder: Path, cases: Iterable[str]) -> "RunWriter":
        """Start a run in a folder that no other recording has, even one begun at the same time."""
        now = datetime.now(timezone.utc)
        with _writing(script_folder):
            script_folder.mkdir(parents=True, exist_ok=True)
            for name in _numbered(f"{now:%Y-%m-%d_%H-%M-%S}"):
                with suppress(FileExistsError):
                    (script_folder / name).mkdir()
                    break
        run = cls(script_folder / name, now.isoformat(timespec="microseconds"), cases)
        run.save()
        return run

    def save(self) -> None:
        run = Run(started=self.started, cases=list(self.outcomes.values()))
        replace_file(self.folder / RUN_FILE, run)


def replace_file(path: Path, content: Case | Run) -> None:
    """Write a `case.json` or `run.json` in one step."""
    partial = _partial(path)
    with _writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n")
            _flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def commit_case(folder: Path, worker: str, write_traces: Callable[[Path, Path], Case]) -> None:
    """Have `write_traces(trace, plugin_copy)` fill a hidden folder, then put that in place.

    torch-tb-profiler looks into hidden folders too, so its copy gets its name last.
    """
    staging = _partial(folder)
    unnamed_copy = ".plugin.json.gz"
    with _writing(folder):
        try:
            staging.mkdir(parents=True)
            case = write_traces(staging / TRACE_FILE, staging / unnamed_copy)
            _flush(staging / TRACE_FILE)
            _flush(staging / unnamed_copy)
            replace_file(staging / CASE_FILE, case)
            if folder.exists():  # This same recording has found better steps.
                shutil.rmtree(folder.rename(_partial(folder)))
            staging.rename(folder)
            (folder / unnamed_copy).rename(folder / f"{worker}.{time.time_ns()}.pt.trace.json.gz")
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.partial")


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise FileError(
            path, f"cannot be written ({cause}). Make room there, or choose another --out."
        ) from error
