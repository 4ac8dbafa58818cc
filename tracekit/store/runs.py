"""Writing runs. Whatever happens midway, each file and each case is whole or absent."""

import itertools
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from tracekit.store.case import CASE_FILE, RUN_FILE, TRACE_FILE, Case, Outcome, Run
from tracekit.store.history import HISTORY_FILE
from tracekit.store.writing import hidden_sibling, replacing, write_errors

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
        with write_errors(script_folder):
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


def replace_file(path: Path, content: msgspec.Struct) -> None:
    """Write a `case.json`, a `run.json` or their like in one step."""
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n")


def commit_case(
    folder: Path, worker: str | None, write_traces: Callable[[Path, Path], Case]
) -> None:
    """Have `write_traces(trace, plugin_copy)` fill a hidden folder, then put that in place.

    torch-tb-profiler looks into hidden folders too, so its copy gets its name last. With no
    `worker` there is no such copy.
    """
    staging = hidden_sibling(folder)
    unnamed_copy = ".plugin.json.gz"
    with write_errors(folder):
        try:
            staging.mkdir(parents=True)
            case = write_traces(staging / TRACE_FILE, staging / unnamed_copy)
            replace_file(staging / CASE_FILE, case)
            if folder.exists():  # This same recording has found better steps, or has a history.
                with suppress(FileNotFoundError):
                    shutil.copy(folder / HISTORY_FILE, staging)
                shutil.rmtree(folder.rename(hidden_sibling(folder)))
            staging.rename(folder)
            if worker:
                name = f"{worker}.{time.time_ns()}.pt.trace.json.gz"
                (folder / unnamed_copy).rename(folder / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
