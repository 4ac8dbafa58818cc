"""Joins the traces of one watched run with its history, which changes while they do not."""

from collections import defaultdict

from msgspec.structs import replace

from tracekit.analysis.findings import Finding
from tracekit.analysis.findings.starvation import FREE_CORE, outweighs_waits
from tracekit.analysis.findings.unchecked import Unchecked
from tracekit.errors import FileError
from tracekit.store.case import read_stored
from tracekit.store.discover import Source
from tracekit.store.history import Generation, StoredHistory
from tracekit.summary.history import History, history_of
from tracekit.summary.trace import TraceSummary
from tracekit.summary.watched import findings
from tracekit.summary.watched.out_of_memory import with_failure

# These matter more than any fault that the steps had all along.
_FIRST = ("out-of-memory", "slowdown")


def precedence(finding: Finding) -> tuple[bool, bool, float]:
    """Sorts findings. Of the ranks that slowed, one that can name its line is the cause."""
    return (
        finding.id not in _FIRST,
        finding.id == "slowdown" and finding.line is None,
        -finding.share,
    )


def joined(read: list[tuple[Source, TraceSummary]]) -> list[TraceSummary]:
    """The same traces in the same order. Each has its run's history and the run's findings."""
    runs: dict[object, list[int]] = defaultdict(list)
    for index, (source, _) in enumerate(read):
        if source.case or source.history:
            runs[source.loop_key].append(index)
    traces = [trace for _, trace in read]
    for indices in runs.values():
        if not any(read[i][0].history or read[i][0].is_further for i in indices):
            continue
        for index, trace in zip(indices, _of_one_run([read[i] for i in indices]), strict=True):
            traces[index] = trace
    return traces


def _of_one_run(read: list[tuple[Source, TraceSummary]]) -> list[TraceSummary]:
    traces = [with_failure(trace) for _, trace in read]
    if rank_folder := read[0][0].loop_key[1]:  # Only a trace of steps says which rank it is.
        rank = int(rank_folder.removeprefix("rank-"))
        traces = [trace if trace.traced else replace(trace, rank=rank) for trace in traces]
    history = None
    if path := next((source.history for source, _ in read if source.history), None):
        try:
            history = history_of(read_stored(path, StoredHistory))
        except FileError as error:
            traces[0] = replace(traces[0], warnings=[*traces[0].warnings, str(error)])
    triggers = [source.case.trigger if source.case else None for source, _ in read]
    found = findings.of_further_traces(history, traces, triggers)
    failed = next((trace for trace in traces if trace.out_of_memory), None)
    result = []
    for trace, own in zip(traces, found, strict=True):
        if trace.trigger is None:
            own = [finding for each in found for finding in each]
            trace = replace(trace, out_of_memory=failed and failed.out_of_memory)
            trace = _with_steady_state(trace, history) if history else trace
        result.append(_with_findings(replace(trace, history=history), own))
    return result


def _with_findings(trace: TraceSummary, added: list[Finding]) -> TraceSummary:
    """What the whole run shows takes the place of what a few steps showed of the same thing."""
    ids = {finding.id for finding in added}
    every = added + [finding for finding in trace.findings if finding.id not in ids]
    return replace(trace, findings=sorted(every, key=precedence))


def _with_steady_state(trace: TraceSummary, history: History) -> TraceSummary:
    if not trace.traced:
        trace = replace(
            trace,
            label=history.scenario,
            script=history.script,
            scenario=history.scenario,
        )
    if history.steady:
        headline = replace(trace.headline, step_us=history.steady.step_us, step_basis="unprofiled")
        trace = replace(trace, headline=headline)
    if (steady := history.steady) and (path := trace.critical_path) and history.loader_workers:
        share, traced = steady.data_us / steady.step_us, trace.phases.get("data")
        is_bound = share > 0.5 and outweighs_waits(share, history.waiting_share)
        if is_bound and ((traced and traced.host_us) or 0) < trace.recorded_us / 2:
            sentence = (
                f"The steady state is bound by waiting for data: {share:.0%} of a step. The traced "
                "steps waited less, as the loader's workers had batches ready."
            )
            trace = replace(trace, critical_path=replace(path, sentence=sentence))
    if history.generation:
        trace = _with_cache(trace, history.generation)
    return _with_those_that_hold(trace, findings.of_history(history, trace), history)


def _with_those_that_hold(trace: TraceSummary, found: list[Finding], run: History) -> TraceSummary:
    """Workers that wait for a core are late with their batches, however many there are."""
    spoilt = [
        one.id
        for one in found
        if one.id == "data-loading"
        and run.loader_workers
        and not outweighs_waits(one.share, run.waiting_share)
    ]
    judged = {one.id for one in found}
    spoilt += [
        id
        for each in trace.unchecked
        if each.lacks == FREE_CORE
        for id in each.ids
        if id not in judged
    ]
    unchecked = [each for each in trace.unchecked if each.lacks != FREE_CORE]
    unchecked += [Unchecked(spoilt, FREE_CORE)] if spoilt else []
    trace = _with_findings(replace(trace, unchecked=unchecked), found)
    return replace(trace, findings=[one for one in trace.findings if one.id not in spoilt])


def _with_cache(trace: TraceSummary, generation: Generation) -> TraceSummary:
    """A cache's growth is no fault. One of fixed size is older than the trace, and so unseen."""
    growth = (generation.cache_bytes_a_token or 0) * ((trace.whole_steps or 1) - 1)
    kept = [
        finding
        for finding in trace.findings
        if finding.id != "memory-growth" or (finding.saving_bytes or 0) > 2 * growth
    ]
    trace = replace(trace, findings=kept)
    if not (trace.peaks and (roles := trace.peaks[0].by_role) and generation.cache_bytes):
        return trace
    if generation.cache_bytes_a_token or "kv_cache" in roles:
        return trace
    roles = roles | {"kv_cache": 0}
    for role in (
        ("buffers", "before") if roles.get("buffers", 0) >= generation.cache_bytes else ("before",)
    ):
        moved = min(roles.get(role, 0), generation.cache_bytes - roles["kv_cache"])
        roles[role] = roles.get(role, 0) - moved
        roles["kv_cache"] += moved
    peak, *others = trace.peaks
    memory = trace.memory | {peak.device: replace(trace.memory[peak.device], at_peak=roles)}
    return replace(trace, memory=memory, peaks=[replace(peak, by_role=roles), *others])
