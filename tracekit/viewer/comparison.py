"""Which two sides the viewer compares unless it is told, in which order, and as what it shows."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, structs

from tracekit.compare import Comparison, most_changed_first
from tracekit.compare.model import CaseComparison
from tracekit.errors import FileError
from tracekit.store.case import Run
from tracekit.store.discover import discover
from tracekit.store.files import locate
from tracekit.summary import cache
from tracekit.viewer.paths import Roots
from tracekit.wording import module_name, role_name

_EARLIER = {"before", "old", "base", "baseline"}
_LATER = {"after", "new"}


class Pair(Struct):
    before: str
    after: str
    ordered_by: Literal["role", "time"]


def usual_pair(runs: Mapping[str, Run], traces: Sequence[str]) -> Pair | None:
    """The latest pair of runs, or else the only two traces. Each of the runs holds a case, and no
    trace is a rank of a job."""
    if runs:
        return _pair_of_runs(runs)
    if len(traces) != 2:
        return None
    words = [set(re.findall(r"[a-z]+", _split_capitals(path))) for path in traces]
    if pair := _by_role(traces, words):
        return pair
    before, after = sorted(traces, key=_recorded_at)
    return Pair(before, after, "time")


def _pair_of_runs(runs: Mapping[str, Run]) -> Pair | None:
    """A script's last two, or the last ones in folders such as `before` and `after`.

    Runs with unfinished cases would change the verdict as they go on, so they are a last resort.
    """
    finished = [p for p, run in runs.items() if all(c.status != "pending" for c in run.cases)]
    for usable in (finished, list(runs)):
        by_script: dict[str, list[str]] = {}
        for path in sorted(usable, key=lambda path: (runs[path].started, path)):
            by_script.setdefault(posixpath.dirname(path), []).append(path)
        pairs = _in_opposite_roles([own[-1] for own in by_script.values()])
        pairs += [Pair(own[-2], own[-1], "time") for own in by_script.values() if len(own) > 1]
        if pairs:
            return max(pairs, key=lambda p: max(runs[p.before].started, runs[p.after].started))
    return None


def _in_opposite_roles(runs: list[str]) -> list[Pair]:
    """Among more than two, only runs whose folders differ in nothing but a role are paired."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for run in runs:
        folders = run.lower().split("/")[:-1] if len(runs) > 2 else []
        rest = tuple(name for name in folders if name not in _EARLIER | _LATER)
        alike.setdefault(rest, []).append(run)
    twos = [own for own in alike.values() if len(own) == 2]
    found = (_by_role(two, [set(run.lower().split("/")) for run in two]) for two in twos)
    return [pair for pair in found if pair]


def _by_role(paths: Sequence[str], words: list[set[str]]) -> Pair | None:
    """By the words that only one of two paths has."""

    def lateness(own: set[str]) -> int:
        return 1 if own & _LATER else -1 if own & _EARLIER else 0

    first, second = lateness(words[0] - words[1]), lateness(words[1] - words[0])
    if first == second:
        return None
    before, after = paths if first < second else reversed(paths)
    return Pair(before, after, "role")


def _split_capitals(path: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).lower()


def _recorded_at(path: str) -> tuple[int, int]:
    """By the trace's own clock, which copying it does not change, and then by its file's."""
    began = written = 0
    with suppress(FileError, OSError):
        for source in discover([path]).sources:
            began = cache.analysed(source).trace.origin_ns
        written = Path(locate(path)).stat().st_mtime_ns
    return began, written


def relocated_comparison(comparison: Comparison, roots: Roots) -> Comparison:
    """With paths that start at the roots."""

    def without_paths(case: CaseComparison) -> CaseComparison:
        before, after = (
            structs.replace(side, path=None, captured_in=[]) for side in (case.before, case.after)
        )
        return structs.replace(case, before=before, after=after)

    return structs.replace(
        comparison,
        before=roots.name(comparison.before),
        after=roots.name(comparison.after),
        cases=list(map(without_paths, comparison.cases)),
        skipped=[structs.replace(one, path=roots.name(one.path)) for one in comparison.skipped],
        notes=list(map(roots.within, comparison.notes)),
    )


def comparison_page(comparison: Comparison) -> dict[str, Any]:
    """With its cases' places in order of how much they moved, and names as reports give them."""
    places = {id(case): place for place, case in enumerate(comparison.cases)}
    order = [places[id(case)] for case in most_changed_first(comparison)]
    cases = list(map(_with_shown_names, comparison.cases))
    return structs.asdict(comparison) | {"most_changed": order, "cases": cases}


def _with_shown_names(case: CaseComparison) -> CaseComparison:
    modules = [
        structs.replace(one, name=module_name(one.name, one.parent, one.kind))
        for one in case.modules
    ]
    memory = [
        structs.replace(one, parts=[structs.replace(p, name=role_name(p.name)) for p in one.parts])
        for one in case.memory
    ]
    return structs.replace(case, modules=modules, memory=memory)
