"""What the HTML report shows without JavaScript, as in a mail preview: the text report."""

import re
from dataclasses import replace

import msgspec

from tracekit.compare import Comparison
from tracekit.compare.tuned import Tuning
from tracekit.report import comparison as comparison_report
from tracekit.report import text
from tracekit.report import tuning as tuning_report
from tracekit.report.blocks import Block, Command, Heading, Paragraph, Table, as_html
from tracekit.report.sections.view import View
from tracekit.report.tuning import Code
from tracekit.summary import Summary
from tracekit.viewer.paths import shareable

_LONGEST = 200_000
_MOST_ROWS = 100
_MOST_IN_FULL = 3
_SIDE_BY_SIDE = View(frozenset({"cases", "ranks"}), top=_MOST_ROWS)
_IN_FULL = View(
    _SIDE_BY_SIDE.show | {"findings", "history", "phases", "lines", "operators", "device"}, top=10
)


def fallback(summary: Summary, comparison: Comparison | None, tunings: dict[str, Tuning]) -> str:
    """The verdict comes first, so that it is never what has to be left out."""
    blocks: list[Block] = []
    if comparison:
        blocks += comparison_report.report(comparison) + comparison_report.problems(comparison)
    for path, tuning in tunings.items():
        blocks.append(Heading(path))
        for part in tuning_report.report(tuning):
            blocks.append(Paragraph(f"`{part.shown}`") if isinstance(part, Code) else part)
    others = [skipped for skipped in summary.skipped if skipped.path not in tunings]
    summary = msgspec.structs.replace(summary, skipped=others)
    view = _IN_FULL if len(summary.traces) <= _MOST_IN_FULL else _SIDE_BY_SIDE
    blocks += text.problems(summary) + text.report(summary, view)
    parts, room = [], _LONGEST
    for block in blocks:
        parts.append(as_html(_for_the_page(block)))
        if (room := room - len(parts[-1])) < 0:
            parts[-1] = as_html([Heading("The rest needs JavaScript.")])
            break
    return re.sub(r"`([^`<]*)`", r"<code>\1</code>", "".join(parts))


def _for_the_page(block: Block) -> list[Block]:
    if isinstance(block, Command):
        return []
    if not isinstance(block, Table):
        return [replace(block, text=shareable(block.text))]
    rows = [list(map(shareable, row)) for row in block.rows[:_MOST_ROWS]]
    shown: list[Block] = [replace(block, header=list(map(shareable, block.header)), rows=rows)]
    if rest := len(block.rows) - len(rows):
        shown.append(Paragraph(f"… {rest:,} more"))
    return shown
