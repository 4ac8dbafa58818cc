"""What `predict` prints: a trace's time, or a job's, before and after some changes."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import mul
from typing import Literal

from msgspec import Struct

from tracekit.analysis.attribution import microseconds
from tracekit.analysis.ranks import collectives
from tracekit.analysis.ranks.digest import Digest
from tracekit.analysis.ranks.grouping import group_jobs
from tracekit.analysis.ranks.job import jobs
from tracekit.analysis.replay import job as replay
from tracekit.analysis.replay.changes import CHANGES, NO_STRAGGLER
from tracekit.analysis.replay.charged import LINE
from tracekit.analysis.replay.clock import Times, median_step, uneven_means
from tracekit.analysis.replay.graph import Change
from tracekit.analysis.replay.replayer import Replayer
from tracekit.analysis.replay.scaling import Scale
from tracekit.analysis.timing import is_starved, step_timing
from tracekit.errors import FileError, NotATraceError, TracekitError, UsageError
from tracekit.store.discover import Source, discover
from tracekit.store.names import Location, displayable
from tracekit.store.notes import Note
from tracekit.summary.critical_path import inference_note
from tracekit.summary.reduce import analyse, rank_digest
from tracekit.summary.scales import Applied, Factor, by_name, by_place
from tracekit.summary.trace import Analysed
from tracekit.trace.parallel import Progress
from tracekit.wording import counted, duration

# With more, a long trace's nanoseconds would no longer fit 64 bits.
_LARGEST_FACTOR = 10_000
_BUSY_MACHINE = Note(
    id="busy-machine",
    message="The times include waits for a free core, which count as whatever was running.",
    remedy="Record on a quiet machine.",
)


class Request(Struct, frozen=True, kw_only=True):
    """`ranks` limits the changes to those ranks."""

    scales: tuple[Scale, ...] = ()
    lines: tuple[Factor, ...] = ()
    modules: tuple[Factor, ...] = ()
    changes: tuple[str, ...] = ()
    ranks: frozenset[int] | None = None
    keep_overhead: bool = False

    def __post_init__(self) -> None:
        for name in self.changes:
            if name not in CHANGES:
                raise UsageError(f"There is no change {name!r}. Choose from: {', '.join(CHANGES)}.")
        for scale in self.scales:
            try:
                re.compile(scale.pattern)
            except re.error as error:
                raise UsageError(
                    f"{scale.pattern!r} is no regular expression ({error})."
                ) from error
        for line in self.lines:
            if not LINE.fullmatch(line.name):
                raise UsageError(f"{line.name!r} is not FILE:N, such as 'train.py:25'.")
        patterns = (Factor(scale.pattern, scale.factor) for scale in self.scales)
        for name, factor in (*patterns, *self.lines, *self.modules):
            if not (math.isfinite(factor) and 0 <= factor <= _LARGEST_FACTOR):
                raise UsageError(
                    f"The factor for {name!r} must be from 0 to {_LARGEST_FACTOR:,}. "
                    "With 0.5, it takes half the time."
                )


class RankPrediction(Struct):
    rank: int
    path: str
    before_step_us: float | None
    after_step_us: float | None


class Prediction(Struct, kw_only=True):
    """Times run from the first event's start to the last one's end, and a step is the `step_basis`.

    `before_us` is less than `recorded_us` where the profiler's own cost has been taken out.
    `ratio` is after ÷ before, for a step if there are steps.
    """

    schema: int = 1
    path: str
    steps: int | None
    step_basis: Literal["median"]
    recorded_us: float
    before_us: float
    after_us: float
    recorded_step_us: float | None
    before_step_us: float | None
    after_step_us: float | None
    ratio: float | None
    changes: list[Applied]
    ranks: list[RankPrediction]
    notes: list[Note]
    warnings: list[str]


class _Rank(Struct):
    """What is kept of each trace, so that only one is in memory at a time."""

    path: str
    digest: Digest | None
    graph: replay.RankGraph
    recorded: Times
    applied: list[Applied]
    note: Note | None
    remarks: list[Note]
    warnings: list[str]


def predict(
    paths: Iterable[Location], request: Request, progress: Progress | None = None
) -> Prediction:
    """The paths hold one trace, or the ranks of one job."""
    paths = list(paths)
    where = ", ".join(displayable(str(path)) for path in paths)
    found = discover(paths, snapshots=False)
    for skipped in found.skipped:
        if skipped.error:
            raise FileError(skipped.path, skipped.reason)
    return _predicted(
        _one_job(list(_read(found.sources, request, progress)), where), request, where
    )


def predict_analysed(traces: Iterable[Analysed], request: Request, *, job: bool) -> Prediction:
    """For one trace, or the ranks of a `job`, that have been read with their details."""
    ranks = [_rank(analysed, request, in_job=job) for analysed in traces]
    return _predicted(_one_job(ranks, "the job"), request, "the job")


def _predicted(ranks: list[_Rank], request: Request, where: str) -> Prediction:
    digests = [rank.digest for rank in ranks if rank.digest]
    if request.ranks and (absent := request.ranks - {digest.rank for digest in digests}):
        raise UsageError(f"{where}: has no rank {min(absent)}.")
    applied, graphs = _merged([rank.applied for rank in ranks]), [rank.graph for rank in ranks]
    notes = [*next((rank.remarks for rank in ranks if rank.remarks), ())]
    notes += [rank.note for rank in ranks if rank.note][:1]
    shifts, met, stragglers = [0], [], list[int]()
    if len(ranks) > 1:
        matched = collectives.match(digests)
        shifts = _shifts(digests, collectives.clock_offsets(digests, matched.matches))
        met = replay.meetings(graphs, matched.matches, shifts)
        stragglers = _stragglers(digests) if NO_STRAGGLER in request.changes else []
    mended = [rank for rank in stragglers if request.ranks is None or rank in request.ranks]
    late = frozenset(member for member, one in enumerate(digests) if one.rank in mended)
    cut = replay.profilers_cost(graphs, met, shifts)
    notes += _overhead_notes(graphs, is_removed=cut is not None) + _ranks_notes(ranks, met)
    for one in applied:
        if one.change == NO_STRAGGLER and mended:
            one.applies, one.description = True, f"No rank waits for {_named(mended)}."
    before = replay.replay_job(graphs, met, shifts, cut, changed=False)
    after = replay.replay_job(graphs, met, shifts, cut, changed=True, unawaited=late)
    # A straggler that has been mended is as quick as the others.
    kept = [times for member, times in enumerate(after) if member not in late]
    recorded = [
        Times(rank.recorded.start + shift, rank.recorded.end + shift, rank.recorded.steps)
        for rank, shift in zip(ranks, shifts, strict=True)
    ]
    notes += _uneven_steps(before, kept)
    old, new = (_step(before), _step(kept)) if _step(before) else (_total(before), _total(kept))
    return Prediction(
        path=where if len(ranks) > 1 else ranks[0].path,
        steps=len(before[0].steps) or None,
        step_basis="median",
        recorded_us=_total(recorded),
        before_us=_total(before),
        after_us=_total(kept),
        recorded_step_us=_step(recorded),
        before_step_us=_step(before),
        after_step_us=_step(kept),
        ratio=(new or 0) / old if old else None,
        changes=applied,
        ranks=[
            RankPrediction(
                one.rank, one.path, _step([before[i]]), _step(kept if i in late else [after[i]])
            )
            for i, one in enumerate(digests)
            if len(ranks) > 1
        ],
        notes=notes,
        warnings=[
            *dict.fromkeys(warning for rank in ranks for warning in rank.warnings),
            *(_changes_nothing(one, len(ranks), stragglers) for one in applied if not one.applies),
        ],
    )


def _total(times: list[Times]) -> float:
    return microseconds(max(one.end for one in times) - min(one.start for one in times))


def _step(times: list[Times]) -> float | None:
    return microseconds(median_step(times)) if any(len(one.steps) for one in times) else None


def _uneven_steps(before: list[Times], after: list[Times]) -> list[Note]:
    if not (means := uneven_means(before, after)):
        return []
    mean, changed = means
    message = (
        f"The steps are uneven. After the first, the mean one goes from {duration(mean / 1000)} "
        f"to {duration(changed / 1000)} ({changed / mean - 1:+.1%})."
    )
    return [Note(id="uneven-steps", message=message)]


def _read(sources: list[Source], request: Request, progress: Progress | None) -> Iterator[_Rank]:
    for done, source in enumerate(sources):

        def report(share: float, done: int = done) -> None:
            if progress:
                progress((done + share) / len(sources))

        # Collectives are matched by their details, which a lone trace has no need of.
        several = len(sources) > 1
        try:
            for analysed in analyse(source, details=several, progress=report):
                if not several and analysed.source is not source:  # A merged file.
                    every = analyse(source, details=True)
                    yield from (_rank(one, request, in_job=True) for one in every)
                    break
                yield _rank(analysed, request, in_job=several or bool(request.ranks))
        except FileError as error:
            if source.named or not isinstance(error, NotATraceError):
                error.path = displayable(source.path)
                raise


def _rank(analysed: Analysed, request: Request, *, in_job: bool) -> _Rank:
    source, trace, case = analysed.source, analysed.trace, analysed.source.case
    if not len(trace.host) and not len(trace.device):
        raise FileError(
            source.path, "holds no operators or device work, so nothing can be replayed."
        )
    timing = step_timing(case.timings) if case and not request.keep_overhead else None
    replayer = Replayer(analysed.events, timing)
    changes: list[Change] = []
    applied, remarks = [], []
    if request.ranks is None or trace.rank in request.ranks:
        for scale in request.scales:
            change, one, notes = by_name(analysed, replayer.graph, scale)
            changes.append(change)
            applied.append(one)
            remarks += notes
        if request.lines or request.modules:
            change, each = by_place(analysed, replayer.graph, request.lines, request.modules)
            changes.append(change)
            applied += each
        for name in dict.fromkeys(request.changes):
            changes.append(CHANGES[name].make(replayer))
            what = CHANGES[name].description
            applied.append(Applied(change=name, description=what, applies=not changes[-1].is_empty))
    if case and case.timings and is_starved(case.timings[0]):
        remarks.append(_BUSY_MACHINE)
    return _Rank(
        path=displayable(source.path),
        digest=rank_digest(analysed) if in_job else None,
        graph=replay.rank_graph(replayer, reduce(mul, changes) if changes else None),
        recorded=replayer.recorded,
        applied=applied,
        note=inference_note(replayer.graph),
        remarks=remarks,
        warnings=trace.warnings,
    )


def _overhead_notes(graphs: list[replay.RankGraph], *, is_removed: bool) -> list[Note]:
    if is_removed:
        message = "The profiler's own cost is taken out, going by the unprofiled steps."
        return [Note(id="overhead-removed", message=message)]
    if all(graph.unprofiled_step is not None for graph in graphs):
        return []
    message = "The times include the profiler's own cost, which makes the host look slower."
    remedy = "`tracekit record` measures that cost, so that it can be taken out."
    return [Note(id="overhead-kept", message=message, remedy=remedy)]


def _one_job(ranks: list[_Rank], where: str) -> list[_Rank]:
    if not ranks:
        raise TracekitError(f"No trace in {where}.")
    if len(ranks) == 1:
        return ranks
    found = group_jobs([rank.digest for rank in ranks if rank.digest])
    if len(found) != 1 or len(found[0]) != len(ranks):
        raise UsageError(
            f"{where}: holds {counted(len(ranks), 'trace')} that are not the ranks of one job. "
            f"Name one, such as {ranks[0].path}."
        )
    by_path = {rank.path: rank for rank in ranks}
    return [by_path[digest.path] for digest in found[0]]


def _shifts(digests: list[Digest], offsets: list[int | None]) -> list[int]:
    """What to add to each rank's times to put them on one clock."""
    origins = [one.origin_ns + (offset or 0) for one, offset in zip(digests, offsets, strict=True)]
    return [origin - min(origins) for origin in origins]


def _stragglers(digests: list[Digest]) -> list[int]:
    job = jobs(digests)[0]
    late = {job.straggler, *job.also_late, *job.late_among_present}
    return [one.rank for one in digests if one.rank in late]


def _named(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks))}"


def _ranks_notes(ranks: list[_Rank], met: list[replay.Meetings]) -> list[Note]:
    alone = sum(len(rank.graph.transfers.piece) for rank in ranks) - sum(m.rows.size for m in met)
    if alone <= 0:
        return []
    return [
        Note(
            id="unmatched-collectives",
            message=f"In {counted(alone, 'collective')} with no partner here, waiting for other "
            "ranks counts as transfer, so a change to communication may gain less than shown.",
            remedy="Give the traces of all ranks to tell them apart." if len(ranks) == 1 else None,
        )
    ]


def _merged(by_rank: list[list[Applied]]) -> list[Applied]:
    merged = []
    for same in zip(*filter(None, by_rank), strict=True):
        first = max(same, key=lambda one: one.applies)
        if first.events is not None:
            first.events = sum(one.events or 0 for one in same)
        merged.append(first)
    return merged


def _changes_nothing(applied: Applied, ranks: int, stragglers: list[int]) -> str:
    if applied.change == NO_STRAGGLER and stragglers:
        why = f"the job waits for {_named(stragglers)}, which --rank leaves out"
    elif applied.change == NO_STRAGGLER:
        why = "no rank is a straggler" if ranks > 1 else "it needs the traces of several ranks"
    else:
        why = applied.unmatched or "the trace has nothing that it applies to"
    return f"{applied.change} changes nothing: {why}."
