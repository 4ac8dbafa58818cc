"""Keeps the report of a watched run short: its further traces are named, and not shown."""

from msgspec.structs import replace

from tracekit.report.blocks import Block, Paragraph
from tracekit.report.sections.view import View
from tracekit.summary import Summary
from tracekit.wording import commonest


def without_further_traces(summary: Summary, view: View) -> tuple[Summary, list[Block]]:
    """The first trace has their findings. They stay if a section of traced steps is asked for."""
    first = {(t.run, t.scenario, t.rank) for t in summary.traces if not t.trigger and t.run}
    left_out = {
        trace.path: trace
        for trace in summary.traces
        if trace.trigger
        and (trace.run, trace.scenario, trace.rank) in first
        and not (trace.traced and view.show - {"findings", "history", "cases", "ranks"})
    }
    if not left_out:
        return summary, []
    traces = [trace for trace in summary.traces if trace.path not in left_out]
    jobs = [job for job in summary.jobs if job.per_rank[0].path not in left_out]
    labels = list({(t.run, t.label): t.label for t in left_out.values() if t.traced}.values())
    also = Paragraph(f"Also traced: {commonest(labels)}; see --show lines.")
    return replace(summary, traces=traces, jobs=jobs), [also] if labels else []
