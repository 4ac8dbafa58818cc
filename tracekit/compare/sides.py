"""One side of a comparison: its traces, each reduced to what comparing needs."""

import math
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev

from tracekit.analysis.cuda_graphs.model import Graphs
from tracekit.analysis.modules import Module
from tracekit.analysis.timing import is_starved, unhindered_us, waits_add_up
from tracekit.compare.changes import describe_machine
from tracekit.compare.costs import StepCosts, step_costs
from tracekit.compare.loops import SeenLoop, trains
from tracekit.compare.matching import Identity
from tracekit.compare.memory import MemoryUse, memory_use
from tracekit.compare.shapes import Sizes, changing_sizes
from tracekit.compare.statistics import Process
from tracekit.errors import FileError
from tracekit.store.case import Case, Run, Timing
from tracekit.store.discover import Skipped, Source, discover
from tracekit.store.names import Location, displayable, file_and_rank, is_url
from tracekit.summary import Options, TraceSummary, cache
from tracekit.summary.captures import Seen, link_captures
from tracekit.summary.reduce import analyse
from tracekit.summary.trace import Analysed

_QUICKEST_SAMPLES = 4


@dataclass
class Measured:
    """One trace. `processes` are the unprofiled timings of its case."""

    identity: Identity
    path: str | None
    processes: list[Process]
    steps: int | None
    profiled_us: float
    costs: StepCosts
    memory: MemoryUse
    sizes: Sizes | None
    loop: SeenLoop
    machine: dict[str, str]
    warnings: list[str]
    graphs: Graphs | None = None
    modules: list[Module] = field(default_factory=list)


@dataclass
class Side:
    """`chosen` says that the user pointed at the very cases, and not at a run that holds them.

    `unrecorded` names a script's cases that were not run, for want of a counterpart.
    """

    name: str
    cases: list[Measured]
    chosen: bool = False
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unrecorded: list[str] = field(default_factory=list)


def load_side(path: Location, captures: Iterable[str] = ()) -> Side:
    """As `read_side`, but raises if there is nothing to compare."""
    side = read_side(path, captures)
    if not side.cases:
        for skipped in sorted(side.skipped, key=lambda skipped: not skipped.error):
            raise FileError(skipped.path, skipped.reason)
        raise FileError(path, "holds no recorded case. Record one with `tracekit record`.")
    return side


def read_side(path: Location, captures: Iterable[str] = ()) -> Side:
    """Read a trace, a case, a run, or a folder of them.

    The captures of its CUDA graphs are those that it holds, or else the given ones.
    """
    found = discover([path])
    side = Side(str(path), [], skipped=found.skipped)
    cases: dict[str, list[Measured]] = {}

    def read(source: Source) -> list[Measured]:
        try:
            cases[source.path] = [_measure(one, str(path)) for one in _traces_in(source)]
        except FileError as error:
            side.skipped.append(Skipped.of(error, named=source.named))
        return cases.get(source.path, [])

    seen = []
    for source in found.sources:
        source.captures = source.captures or tuple(captures)
        traces = [Seen(m.path or source.path, m.identity.rank, m.graphs) for m in read(source)]
        seen.append((source, traces))
    for source in link_captures(seen):
        read(source)
    every = [case for of_file in cases.values() for case in of_file]
    side.cases = [case for case in every if not (case.graphs and case.graphs.is_capture)] or every
    _add_outcomes(side, found.runs, {source.run for source in found.sources})
    side.chosen = not any(source.run for source in found.sources)
    return side


def timed_processes(case: Case | None) -> list[Process]:
    if case is None:
        return []
    return [
        _process(timing, waits_add_up(case))
        for timing in case.timings
        if min(timing.step_us, default=0) > 0
        and not (timing.loop and case.loop and timing.loop.kind != case.loop.kind)
    ]


def _process(timing: Timing, alone: bool) -> Process:
    mean, quickest = fmean(timing.step_us), sorted(timing.step_us)[:_QUICKEST_SAMPLES]
    unhindered = unhindered_us(timing)  # On a crowded machine no sample escapes waiting.
    # Near the least, the usual gap between two samples is also the least's standard deviation.
    gap = math.log(quickest[-1] / quickest[0]) / max(len(quickest) - 1, 1)
    # The least of n normal values has a standard deviation of about π / √(12 ln n) times theirs.
    logs = [math.log(us) for us in timing.step_us]
    draw = stdev(logs) * math.pi / math.sqrt(12 * math.log(len(logs))) if len(logs) > 1 else 0.0
    value = min(quickest[0], unhindered) if alone else quickest[0]
    with_waits = mean if value < quickest[0] and is_starved(timing) else None
    mean += timing.passed_over_us or 0
    return Process(
        value, mean, luck=gap, luck_of_draw=draw, unhindered_us=unhindered, with_waits_us=with_waits
    )


def _traces_in(source: Source) -> Iterable[Analysed]:
    """The file's trace, or each rank of a merged file."""
    analysed = cache.analysed(source)
    if file_and_rank(analysed.trace.path)[1] == file_and_rank(source.path)[1]:
        return [analysed]
    return analyse(source, details=True)


def _measure(analysed: Analysed, root: str) -> Measured:
    source, case, events = analysed.source, analysed.source.case, analysed.events
    summary = analysed.summary(Options(details=False))
    sizes = changing_sizes(events)
    top = displayable(root if is_url(root) else Path(root).as_posix())
    below = displayable(source.path).removeprefix(top).lstrip("/")
    if below.startswith("#"):  # A rank of the very file that was named.
        below = ""
    return Measured(
        identity=Identity(
            name=summary.label if case else below or summary.label,
            script=summary.script,
            scenario=summary.scenario,
            params=summary.params,
            named_by_file=not case or not case.is_scenario,
            rank=None if summary.world_size == 1 else summary.rank,
        ),
        path=source.path,
        processes=timed_processes(case),
        steps=events.steps.count or None,
        profiled_us=events.median_step_us or _whole_us(summary),
        costs=step_costs(analysed),
        memory=replace(memory_use(events, summary.memory, sizes), snapshot=summary.snapshot or {}),
        sizes=sizes,
        loop=SeenLoop(summary.loop, trains(events, summary.loop)),
        machine=describe_machine(summary.environment, summary.device.names),
        warnings=summary.warnings,
        graphs=summary.graphs,
        modules=summary.modules,
    )


def _whole_us(summary: TraceSummary) -> float:
    """How long a snapshot's history lasts says nothing of speed."""
    return 0.0 if summary.snapshot else summary.recorded_us


def _add_outcomes(side: Side, runs: dict[str, Run], used: set[str | None]) -> None:
    """List what failed in the runs used, or in a newer one that left nothing to use."""
    in_order = sorted(runs, key=lambda folder: runs[folder].started)
    newest = {posixpath.dirname(folder): folder for folder in in_order}.values()
    for folder in in_order:
        for outcome in runs[folder].cases if folder in used or folder in newest else ():
            where = posixpath.join(folder, outcome.case)
            if outcome.status == "failed":
                side.skipped.append(Skipped(where, f"failed to record: {outcome.reason}"))
            elif outcome.status == "pending":
                side.skipped.append(Skipped(where, "did not finish. Record it again."))
    if len(runs) > len(used & set(runs)) > 0:
        shown = ", ".join(folder for folder in in_order if folder in used)
        side.notes.append(f"{side.name} holds {len(runs)} runs; this is of the newest: {shown}.")
