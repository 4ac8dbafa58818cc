"""Comparing two sides of any kind: scripts are recorded first, in turns."""

import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tracekit.compare import Comparison, compare_sides
from tracekit.compare.matching import match
from tracekit.compare.model import CaseComparison
from tracekit.compare.rounds import LOOKS, Goal, is_explained, orders
from tracekit.compare.sides import Measured, Side, load_side
from tracekit.compare.statistics import TOLERANCE
from tracekit.errors import UsageError
from tracekit.experiment.isolation import isolator_for
from tracekit.experiment.revisions import Script, is_dotted_name, script_at, split_revision
from tracekit.experiment.script_side import ScriptSide
from tracekit.record.forks import Forks, Preload
from tracekit.record.isolator import Isolator
from tracekit.record.opening import shared_statements
from tracekit.record.options import Options
from tracekit.record.plan import PlannedCase
from tracekit.record.ranks import rank_and_size
from tracekit.record.runner import check_choices
from tracekit.record.source import find_module
from tracekit.wording import counted

_TRACED_STEPS = 5
_PATIENCE_SECONDS = 180
_FURTHER_TRACES = 7
_TRACING_SECONDS = 40
_SEED = 0


class CaseOfSide(NamedTuple):
    script: ScriptSide
    case: PlannedCase


@dataclass(frozen=True, kw_only=True)
class Request:
    """Without `processes`, they are added until the verdict is settled. Without `keep`, a folder,
    the recordings are discarded. `choices` are fields of `Options`; `tell` hears of progress.
    With `modules`, a script may be given by its dotted name."""

    choices: dict[str, Any] = field(default_factory=dict)
    modules: bool = False
    processes: int | None = None
    keep: Path | None = None
    tolerance: float = TOLERANCE
    fail_above: float | None = None
    tell: Callable[[str], None] = lambda message: None

    @property
    def options(self) -> Options:
        # One seed for both sides, so that a script which sets none draws the same shapes.
        return Options(**{"steps": _TRACED_STEPS, "seed": _SEED, **self.choices})


def _is_script(side: str, modules: bool) -> bool:
    if side.endswith(".py"):
        return not Path(side).is_dir()
    if not modules:
        return False
    if Path(side).exists():  # A folder of runs, unless it is a package that can be run.
        return Path(side, "__main__.py").exists()
    return is_dotted_name(side) or bool(split_revision(side, modules))


def record_and_compare(before: str, after: str, request: Request) -> Comparison:
    """Each side is a stored path, a script, or `REVISION:SCRIPT`."""
    names = before, after
    stored = {
        at: load_side(name)
        for at, name in enumerate(names)
        if not _is_script(name, request.modules)
    }
    if len(stored) == 2 and (request.choices or request.processes or request.keep):
        raise UsageError(
            "Neither side is a script, so nothing is recorded. Leave out the recording options."
        )
    # One for both sides, so that whatever it costs a step is the same on each.
    isolator = isolator_for(request.options) if len(stored) < 2 else None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tracekit-")))
        live = {
            at: _open_side(names, at, request, isolator, scratch, stack)
            for at in (0, 1)
            if at not in stored
        }
        if not stored:
            _prepare_turns(live[0], live[1], isolator, stack)
        cases = _shared_cases(live, stored, request.options) if live else []
        looks = _looks(request, stored)
        goal = Goal(len(cases), len(looks), request.tolerance, request.fail_above)
        for entries in cases:
            _time_case(entries, looks, goal, request.tell)
        sides = stored | {at: script.side(bool(request.keep)) for at, script in live.items()}

        def compare() -> Comparison:
            return compare_sides(
                sides[0],
                sides[1],
                tolerance=request.tolerance,
                fail_above=request.fail_above,
                interleaved=not stored,
                looks=len(looks),
            )

        comparison = compare()
        changed = [case for case in comparison.cases if case.verdict in ("slower", "faster")]
        if stored or not changed:  # The best of several traces would not be a stored one's equal.
            return comparison
        for case in changed:
            request.tell(f"{case.label}: {case.verdict}; tracing again to see why")
            _trace_further(case, _recorded_as(case, cases), sides, scratch / "traces")
        return compare()


def _open_side(
    names: tuple[str, str],
    at: int,
    request: Request,
    isolator: Isolator | None,
    scratch: Path,
    stack: ExitStack,
) -> ScriptSide:
    if rank_and_size():
        raise UsageError("Under torchrun, record each side with --processes, and compare the runs.")
    which = ("before", "after")[at]
    if revision := split_revision(names[at], request.modules):
        script = script_at(*revision, scratch / f"{which}-revision")
    elif names[at].endswith(".py"):
        script = Script(Path(names[at]))
    else:
        script = Script(find_module(names[at], Path.cwd()).path, module=names[at])
    folder = (request.keep or scratch) / which
    return ScriptSide(names[at], script, folder, request.options, isolator, stack, request.tell)


def _prepare_turns(
    before: ScriptSide, after: ScriptSide, isolator: Isolator | None, stack: ExitStack
) -> None:
    """Both sides are forked or neither, lest the way of starting pass for a difference."""
    before.sample_briefly()
    after.sample_briefly()
    old, new = before.opening(), after.opening()
    if isolator and old and new and (statements := shared_statements(old, new)):
        preload = Preload(statements, [str(old.folder), str(new.folder)])
        forks = stack.enter_context(closing(Forks(preload)))
        before.start_from(forks)
        after.start_from(forks)


def _shared_cases(
    live: dict[int, ScriptSide], stored: dict[int, Side], options: Options
) -> list[list[CaseOfSide]]:
    """For each case that both sides have, what there is to record."""
    identities = {at: [case.identity for case in side.cases] for at, side in stored.items()}
    identities |= {at: script.identities() for at, script in live.items()}
    check_choices([script.recorder for script in live.values()], options)
    pairs = match(identities[0], identities[1])
    columns = [
        [CaseOfSide(script, case) for case in script.narrow([pair[at] for pair in pairs])]
        for at, script in live.items()
    ]
    return [list(entries) for entries in zip(*columns, strict=True)]


def _looks(request: Request, stored: dict[int, Side]) -> tuple[int, ...]:
    """The numbers of processes at which to stop, or see whether to."""
    if request.processes:
        return (request.processes,)
    if stored:
        return (max(1, *(len(case.processes) for side in stored.values() for case in side.cases)),)
    return LOOKS


def _time_case(
    entries: list[CaseOfSide], looks: tuple[int, ...], goal: Goal, tell: Callable[[str], None]
) -> None:
    turns, began, done = orders(random.Random()), time.monotonic(), 0
    for processes in looks:
        tell(f"{entries[-1].case.name}: timing {counted(processes, 'process')} a side")
        for _ in range(processes - done):
            ordered = [entries[at] for at in next(turns) if at < len(entries)]
            # Both take their turn, so that each side's failure is seen.
            went_well = [script.time(case) for script, case in ordered]
            if not all(went_well):
                return
        done = processes
        if done == looks[-1] or time.monotonic() - began > _PATIENCE_SECONDS:
            return
        if goal.is_met(*(script.processes(case) for script, case in entries)):
            return


def _recorded_as(case: CaseComparison, cases: list[list[CaseOfSide]]) -> list[CaseOfSide]:
    if len(cases) == 1:  # As with unmodified scripts, whose stored names may not be the planned.
        return cases[0]
    wanted = case.scenario, case.params
    return next([old, new] for old, new in cases if (new.case.scenario, new.case.params) == wanted)


def _measured_as(side: Side, label: str, case: PlannedCase) -> Measured:
    wanted = label, case.params
    return next(one for one in side.cases if (one.identity.label, one.identity.params) == wanted)


def _trace_further(
    compared: CaseComparison, entries: list[CaseOfSide], sides: dict[int, Side], folder: Path
) -> None:
    """One process's page faults or busy neighbour can outweigh the change in its trace."""
    deadline = time.monotonic() + _TRACING_SECONDS
    firsts = [
        _measured_as(sides[0], compared.before.label, entries[0].case),
        _measured_as(sides[1], compared.after.label, entries[1].case),
    ]
    traces = [[first.costs] for first in firsts]
    for _ in range(_FURTHER_TRACES):
        for (script, case), own in zip(entries, traces, strict=True):
            own += [trace.costs for trace in script.trace(case, folder)]
        if time.monotonic() > deadline or is_explained(*traces):
            break
    for first, own in zip(firsts, traces, strict=True):
        first.costs = first.costs.with_further(own[1:])
