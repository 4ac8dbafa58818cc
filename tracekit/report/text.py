"""A summary as a report to read: which sections, for how many traces, in which order."""

from collections import defaultdict
from functools import partial

from tracekit.report import collection, screen
from tracekit.report.blocks import Block, Heading, Paragraph, as_text
from tracekit.report.collection import Collection
from tracekit.report.sections import in_full
from tracekit.report.sections.findings import first_findings
from tracekit.report.sections.jobs import job_report, lone_ranks
from tracekit.report.sections.view import View, more
from tracekit.report.watched import without_further_traces
from tracekit.summary import Summary, TraceSummary

_MOST_PROBLEMS = 12
_MOST_NOTES = 3
_MOST_FINDINGS = 5
_OF_SEVERAL_TRACES = {"cases", "ranks"}


def render(summary: Summary, view: View = View(), width: int = 80) -> str:  # noqa: B008
    return as_text(report(summary, view), width)


def report(summary: Summary, view: View = View()) -> list[Block]:  # noqa: B008
    summary, further = without_further_traces(summary, view)
    said = summary.notes if view.show else view.first(summary.notes, _MOST_NOTES)
    notes = lone_ranks(summary.jobs) + further + [Paragraph(note) for note in said]
    notes += more(said, summary.notes, "--show cases")
    if notes and isinstance(notes[0], Paragraph):
        notes[0].apart = True
    found = Collection(summary)
    if not found.subjects:
        return notes
    if view.show:
        return _asked_for(found, view) + notes
    trace, job = found.slowest
    if len(found.subjects) > 1:
        return screen.fitted(
            partial(found.on_one_screen, view, notes=notes), collection.ROOMS, view
        )
    if job:
        build = partial(screen.of_job, job, found.ranks(job), view)
    else:
        build = partial(screen.of_trace, trace, view)
    return screen.fitted(partial(build, notes=notes), screen.ROOMS, view)


def shown_in_full(summary: Summary) -> list[TraceSummary]:
    """The one trace of which the default report shows more than a row."""
    found = Collection(summary)
    return [found.slowest.trace] if found.subjects else []


def _asked_for(found: Collection, view: View) -> list[Block]:
    blocks = found.tables(view) if len(found.subjects) > 1 else []
    for job in found.jobs:
        blocks += job_report(job, view)
    if len(found.traces) > 1 and view.show <= _OF_SEVERAL_TRACES:
        blocks += first_findings(list(found.traces.values()), _MOST_FINDINGS)
    else:
        for trace in found.traces.values():
            rank = "" if trace.rank is None else f", rank {trace.rank}"
            blocks.append(Heading(trace.label + rank if trace.scenario else trace.path))
            blocks += in_full(trace, view)
    return blocks


def _and_others(first: str, total: int) -> str:
    return f"{first} and {total - 1:,} more" if total > 1 else first


def problems(summary: Summary) -> list[Block]:
    """Unreadable files and warnings. The same warning on many traces is given once."""
    lines = [f"Error: {s.path}: {s.reason}" for s in summary.skipped if s.error]
    others: dict[tuple[str, str], list[str]] = defaultdict(list)
    for trace in summary.traces:
        for warning in trace.warnings:
            others["Warning", warning].append(trace.path)
    for skipped in summary.skipped:
        if not skipped.error:
            others["Skipped", skipped.reason].append(skipped.path)
    for (kind, message), paths in list(others.items())[:_MOST_PROBLEMS]:
        lines.append(f"{kind}: {_and_others(paths[0], len(paths))}: {message}")
    if len(others) > _MOST_PROBLEMS:
        lines.append(f"… {len(others) - _MOST_PROBLEMS:,} more; --format json lists them all.")
    return [Paragraph(line) for line in lines]
