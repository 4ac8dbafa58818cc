"""From the places that were followed to what is stored of them."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import numpy as np
import psutil

from tracekit.analysis.attribution import Attribution
from tracekit.analysis.lines.causes import find_lines
from tracekit.analysis.lines.files import shared_names
from tracekit.analysis.lines.moves import Site
from tracekit.record.lines.statements import Statements
from tracekit.record.lines.trail import Inlined, Kernel, Place, Trail
from tracekit.record.objects import ipython_shell
from tracekit.store.lines import LineLog, Moves, SourceLine, StoredPlace
from tracekit.trace.table import Trace

_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*?)_at_\d+.*")
_PROJECT_SIGNS = (".git", "pyproject.toml", "setup.py")
_PART_OF_A_STATEMENT = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")


class Reading(NamedTuple):
    """Python's clock just before a mark in the trace, and just after it."""

    before_ns: int
    after_ns: int


class Sources:
    """Names files relative to the project of the file `main`, and knows their statements."""

    def __init__(self, paths: Iterable[str], main: str | None, codes: Iterable[CodeType]) -> None:
        running = defaultdict(list)
        for code in codes:
            running[code.co_filename].append(code)
        whole = {path: path if path[:1] == "<" else str(Path(path).absolute()) for path in paths}
        names = shared_names(whole.values(), _project_of(Path(main).absolute()) if main else None)
        began = psutil.Process().create_time()
        self._names = {path: _cell_of(path) or names[name] for path, name in whole.items()}
        self._statements = {
            name: Statements.of(path, running[path], began) for path, name in self._names.items()
        }

    def site(self, path: str, line: int, function: str) -> Site:
        """A statement goes by its first line, but a lambda in it by its own."""
        name = self._names[path]
        first = line if function == "<lambda>" else self._statements[name].first_line(line)
        return Site(name, first, _RESUMED.sub(r"\1", function))

    def text(self, site: Site) -> list[SourceLine]:
        """As a list that is empty if it is not known."""
        text = self._statements[site.file].text(site.line)
        return [SourceLine(site.file, site.line, text)] if text else []

    def costly(self, trace: Trace) -> list[SourceLine]:
        """The text of the lines that have a cost in this trace."""
        lines = find_lines(Attribution(trace))
        return [text for site in (lines.with_a_cost() if lines else ()) for text in self.text(site)]


def _cell_of(path: str) -> str | None:
    """As IPython's tracebacks call it, such as In[3]. Its file is named by a hash."""
    compiler = getattr(ipython_shell(), "compile", None)
    labelled = getattr(compiler, "format_code_name", lambda path: None)(path)
    return str(labelled[1]) if labelled else None


def _project_of(script: Path) -> str:
    """The nearest repository or Python project around it, or else where it is imported from."""
    home = Path("~").expanduser()
    for folder in script.parents:
        if home.is_relative_to(folder):
            break
        if any((folder / sign).exists() for sign in _PROJECT_SIGNS):
            return str(folder)
    return str(next((f for f in script.parents if not (f / "__init__.py").exists()), script.parent))


def places_in(trails: Sequence[Trail]) -> list[Place]:
    """Callers first."""
    found: dict[Place, None] = {}
    for trail in trails:
        for place in dict.fromkeys([*trail.places, *(place for _, place in trail.samples)]):
            chain = []
            while place.code and place not in found:
                chain.append(place)
                place = place.caller
            found |= dict.fromkeys(reversed(chain))
    return list(found)


@dataclass
class LineNotes:
    """`readings` come in groups, each taken at one boundary and in the order of their marks."""

    trails: Sequence[Trail]
    readings: Sequence[Sequence[Reading]]
    sources: Sources

    def log(self, marks: dict[int, tuple[int, int]], start_ns: int, end_ns: int) -> LineLog | None:
        """The moves in a period, on the clock of the trace whose `marks` had these spans."""
        clock = self._clock(marks)
        if not clock:
            return None
        numbering, threads = _Numbering(self.sources), []
        for trail in self.trails:
            moves = [(*move, False) for move in zip(trail.times, trail.places, strict=False)]
            moves += [(*sample, True) for sample in trail.samples]
            moves.sort(key=lambda move: move[0])
            times = _converted([move[0] for move in moves], clock)
            kept = Moves(thread=trail.native_id, after_ns=[], places=[], sampled=[])
            latest, was_sampled = 0, False
            for at in range(max(bisect_right(times, start_ns) - 1, 0), bisect_right(times, end_ns)):
                number, is_sampled = numbering.of(moves[at][1]), moves[at][2]
                if is_sampled or was_sampled or kept.places[-1:] != [number]:
                    kept.sampled += [len(kept.places)] if is_sampled else []
                    kept.after_ns.append(max(times[at] - latest, 0))
                    kept.places.append(number)
                    latest, was_sampled = max(times[at], latest), is_sampled
            threads += [kept] if kept.places else []
        return LineLog(files=list(numbering.files), places=list(numbering.places), threads=threads)

    def _clock(self, marks: dict[int, tuple[int, int]]) -> list[tuple[int, int]]:
        """Times on Python's clock, each with how far the trace's is ahead of it.

        A mark lies between its two readings, so each bounds that from both sides.
        """
        clock, number = [], 0
        for group in self.readings:
            seen = [(marks[n], r) for n, r in enumerate(group, number) if n in marks]
            number += len(group)
            if seen:
                least = max(end - reading.after_ns for (_, end), reading in seen)
                most = min(start - reading.before_ns for (start, _), reading in seen)
                clock.append((group[0].before_ns, (least + most) // 2))
        return clock


def _converted(times: list[int], clock: list[tuple[int, int]]) -> list[int]:
    """Floats hold only differences, as they would round an epoch's nanoseconds."""
    origin, ahead = clock[0]
    since = np.array(times, np.int64) - origin
    drift = np.interp(since, [t - origin for t, _ in clock], [a - ahead for _, a in clock])
    converted: list[int] = (since + drift.astype(np.int64) + (origin + ahead)).tolist()
    return converted


class _Numbering:
    def __init__(self, sources: Sources) -> None:
        self.files: dict[str, int] = {}
        self.places: dict[StoredPlace, int] = {}
        self._sources = sources
        self._listed: list[StoredPlace] = []
        self._numbers: dict[Place, int] = {}

    def of(self, place: Place) -> int:
        chain = []
        while place.code and place not in self._numbers:
            chain.append((place, place.code))
            place = place.caller
        number = self._numbers.get(place, -1)
        for inner, code in reversed(chain):
            if isinstance(code, Kernel):
                number = self._add_kernel(number, code)
            elif inner.line:
                number = self._add(number, code, inner.line)
            self._numbers[inner] = number
        return number

    def _add(self, caller: int, code: CodeType | Inlined, line: int) -> int:
        site = self._sources.site(code.co_filename, line, code.co_name)
        file = self.files.setdefault(site.file, len(self.files))
        if caller >= 0 and site.function in _PART_OF_A_STATEMENT:
            above = self._listed[caller]
            if (above.file, above.line) == (file, site.line):
                return caller
        return self._number(StoredPlace(caller, file, site.line, site.function))

    def _add_kernel(self, caller: int, kernel: Kernel) -> int:
        if caller < 0:
            return caller
        at = self._listed[caller]
        return self._number(StoredPlace(caller, at.file, at.line, at.function, *kernel))

    def _number(self, stored: StoredPlace) -> int:
        if stored not in self.places:
            self.places[stored] = len(self._listed)
            self._listed.append(stored)
        return self.places[stored]
