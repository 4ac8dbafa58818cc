"""Summaries of traces and folders. The CLI, the viewer and `tracekit.load` all come here."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from tracekit.store.discover import Found, Skipped, discover
from tracekit.store.files import Location
from tracekit.store.notes import Note
from tracekit.summary.captures import with_captures
from tracekit.summary.reduce import Reduced, by_trace, reduce_all
from tracekit.summary.scenarios import Scenario, scenarios
from tracekit.summary.trace import Options, TraceSummary
from tracekit.trace.merged_ranks import file_and_rank
from tracekit.trace.parallel import Progress
from tracekit.wording import counted

if TYPE_CHECKING:
    from tracekit.analysis.ranks.job import Job
else:
    Job = Any  # one trace should not pay for importing the analysis of many

__all__ = ["Options", "Summary", "TraceSummary", "combine", "summarize"]

# With fewer files, reading again the few that are shown in full could cost more than is saved.
_FEWEST_FOR_ROWS = 16


class Summary(Struct, kw_only=True):
    """What `summarize --format json` prints. `notes` has the `remarks` as sentences."""

    schema: int = 1
    skipped: list[Skipped]
    notes: list[str]
    remarks: list[Note] = []
    scenarios: list[Scenario]
    traces: list[TraceSummary]
    jobs: list[Job]

    @property
    def failed(self) -> bool:
        return not self.traces or any(skipped.error for skipped in self.skipped)


def summarize(
    paths: Iterable[Location],
    options: Options = Options(),  # noqa: B008
    *,
    all_runs: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
    in_full: Callable[[Summary], list[TraceSummary]] | None = None,
) -> Summary:
    """Summarize files, folders and URLs. What cannot be read is listed, not raised.

    `in_full` is for the default report, and picks the traces of which that shows more than a row.
    What it does not show is left out.
    """
    found = discover(paths, all_runs=all_runs, whole_runs=True)
    sources = found.sources
    reduce = partial(reduce_all, for_job=len(sources) > 1, scheduler=scheduler, progress=progress)
    options = replace(options, depth="screen") if in_full else options
    if not in_full or len(sources) < _FEWEST_FOR_ROWS or any(s.case or s.history for s in sources):
        return combine(found, with_captures(sources, partial(reduce, options=options)))
    results = with_captures(sources, partial(reduce, options=replace(options, depth="row")))
    summary = combine(found, results)
    files = {file_and_rank(trace.path)[0] for trace in in_full(summary)}
    again = [
        index
        for index, result in enumerate(results)
        if isinstance(result, Reduced) and file_and_rank(result.summary.path)[0] in files
    ]
    if not again:
        return summary
    for index, result in zip(again, reduce([sources[i] for i in again], options), strict=True):
        results[index] = result
    return combine(found, results, summary.jobs)


def combine(
    found: Found, results: list[Reduced | Skipped], by_job: list[Job] | None = None
) -> Summary:
    """Merge the results of the found sources. `by_job` are their jobs, if those are at hand."""
    pairs = by_trace(found.sources, results)
    digests = [reduced.digest for _, reduced in pairs if reduced.digest]
    by_job = by_job or []
    if digests and not by_job:
        from tracekit.analysis.ranks.job import jobs

        by_job = jobs(digests)
    remarks = found.remarks + _busy_machine([reduced.summary for _, reduced in pairs])
    traces = _as_ranks([one.summary for _, one in pairs], by_job)
    sources = [source for source, _ in pairs]
    if any(source.history or source.is_further for source in sources):
        from tracekit.summary.watched import joined

        traces = joined(list(zip(sources, traces, strict=True)))
    cases = zip(sources, traces, strict=True)
    return Summary(
        skipped=found.skipped + [result for result in results if isinstance(result, Skipped)],
        notes=list(map(str, remarks)),
        remarks=remarks,
        scenarios=scenarios([(s.case, trace) for s, trace in cases if s.case and not s.is_further]),
        traces=traces,
        jobs=by_job,
    )


def _as_ranks(traces: list[TraceSummary], jobs: list[Job]) -> list[TraceSummary]:
    if not jobs:
        return traces
    from tracekit.summary.in_job import as_rank

    amend = {
        rank.path: partial(as_rank, rank=rank, is_whole_job=not job.missing_ranks)
        for job in jobs
        for rank in job.per_rank
    }
    return [amend[trace.path](trace) if trace.path in amend else trace for trace in traces]


def _busy_machine(traces: list[TraceSummary]) -> list[Note]:
    starved = [trace for trace in traces if trace.timing and trace.timing.starved]
    if not starved:
        return []
    count = len({(trace.run, trace.label) for trace in starved})  # A job's ranks share both.
    if all(not trace.loop or trace.loop.kind == "scenario" for trace in starved):
        who = counted(count, "case")
    else:
        who = counted(count, "recording") if count > 1 else starved[0].script or "The loop"
    has_threads = any(trace.environment and trace.environment.threads > 1 for trace in starved)
    fewer = ", or with fewer threads (OMP_NUM_THREADS)" if has_threads else ""
    message = f"{who} had to wait for a free core, which inflates the times."
    return [Note(id="busy-machine", message=message, remedy=f"Record on a quiet machine{fewer}.")]
