"""Time and memory by line of the user's code."""

from collections.abc import Callable

from tracekit.analysis.lines.line import OUTSIDE, Line
from tracekit.report.blocks import CODE, Block, Paragraph, table
from tracekit.report.sections.view import View, more, out_of
from tracekit.report.units import count, percent, size, time
from tracekit.summary import TraceSummary

_HOW = "Lines: not recorded. `tracekit record` records them, and with_stack=True functions."
_IN_FULL_ONLY = ("bwd host", "bwd dev", "syncs", "dev idle")


def top_lines(trace: TraceSummary, view: View, most: int) -> list[Block]:
    rows = trace.lines or []
    # Of recorded lines, those without text have no cost to speak of.
    costly = [row for row in rows if row.text or row.line is None]
    shown = view.first(costly if any(row.text for row in costly) else rows, most)
    # Memory has a say in which are shown, but the eye runs down the times.
    shown = sorted(shown, key=lambda row: -max(row.host_us or 0, row.device_us or 0))
    columns = _columns(out_of("line", shown, rows))
    return table(shown, {t: c for t, c in columns.items() if t not in _IN_FULL_ONLY}, labels=2)


def _columns(title: str) -> dict[str, Callable[[Line], str | None]]:
    return {
        title: lambda row: row.place,
        CODE: lambda row: row.text or row.function,
        "host": lambda row: time(row.host_us),
        "device": lambda row: time(row.device_us),
        "bwd host": lambda row: time(row.backward_host_us or None),
        "bwd dev": lambda row: time(row.backward_device_us or None),
        "syncs": lambda row: count(row.syncs or None),
        "dev idle": lambda row: time(row.idle_us or None),
        "at peak": lambda row: size(row.peak_bytes or None),
        "growth": lambda row: f"+{size(row.growth_bytes)}/step" if row.growth_bytes else None,
    }


def lines(trace: TraceSummary, view: View) -> list[Block]:
    if not trace.lines:
        return [Paragraph(_HOW, apart=True)]
    shown = view.first(trace.lines)
    kept = [
        Paragraph(f"{row.place} adds {size(row.growth_bytes)} a step, and keeps its graph.")
        for row in shown
        if row.keeps_graph
    ]
    blocks = table(shown, _columns("line"), labels=2) + more(shown, trace.lines) + kept
    return blocks + table(
        trace.loading,
        {
            "loading batches": lambda row: row.place or OUTSIDE,
            CODE: lambda row: row.text,
            "within": lambda row: row.within,
            "share": lambda row: percent(row.share),
        },
        labels=3,
    )
