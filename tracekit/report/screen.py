"""The default report: one screen that leads with the answer. `--show` has what it leaves out."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tracekit.report.blocks import Block, Heading, Paragraph, as_text
from tracekit.report.commands import ending
from tracekit.report.sections import compiled, device, history, jobs, lines, operators, overview
from tracekit.report.sections.findings import first_findings, not_checked
from tracekit.report.sections.memory import peak_line
from tracekit.report.sections.snapshot import short_snapshot
from tracekit.report.sections.view import View
from tracekit.summary import TraceSummary

if TYPE_CHECKING:
    from tracekit.analysis.ranks.job import Job


class Room(NamedTuple):
    """How many rows the main tables get, and how many findings are told in full.

    `extras` counts the optional parts that are given. Below 0, the title and how steps were
    found are left out too.
    """

    rows: int
    findings: int = 1
    extras: int = 0


# A terminal opens with 24 lines. Three rows and a finding are worth going somewhat past that.
SCREEN, TALL_SCREEN = 24, 30
Rooms = dict[int, tuple[Room, ...]]
"""By the height that the report may then have, the most generous first."""

ROOMS: Rooms = {
    SCREEN: (Room(6, 3, 3), Room(5, 2, 2), Room(4, 2, 2), Room(3, 2, 1), Room(3, 1, 1)),
    TALL_SCREEN: (Room(3), Room(3, 1, -1), Room(2, 1, -1)),
}
_SECTION_OF_FINDING = {
    **dict.fromkeys(("out-of-memory", "fragmentation", "needless-checkpointing"), "memory"),
    **dict.fromkeys(("slowdown", "periodic-stall", "memory-jump"), "history"),
}


def fitted(build: Callable[[Room], list[Block]], rooms: Rooms, view: View) -> list[Block]:
    """The fullest report that fits at 80 columns, or else the tightest. `--top` lifts the limit."""
    for height, choices in rooms.items():
        for room in choices:
            blocks = build(room)
            if view.top is not None or as_text(blocks).count("\n") < height:
                return blocks
    return blocks


def of_trace(trace: TraceSummary, view: View, room: Room, notes: list[Block]) -> list[Block]:
    title = Heading(trace.label if trace.scenario else trace.path)
    blocks: list[Block] = [title] if room.extras >= 0 else []
    if trace.snapshot:
        blocks += short_snapshot(trace, view, room.rows) + first_findings([trace], room.findings)
        sections = ["memory"]
    else:
        blocks += history.failure_line(trace) + answer(trace) + _figures(trace, room)
        blocks += first_findings([trace], room.findings) + not_checked(trace)
        blocks += compiled.first_problems(trace) + overview.serving(trace, view)
        blocks += _evidence(trace, view, room, "Totals")
        sections = _sections(trace)
    return blocks + ending(notes, view, view.arguments or [trace.path], sections)


def of_job(
    job: "Job", ranks: list[TraceSummary], view: View, room: Room, notes: list[Block]
) -> list[Block]:
    """The verdict, and then the rank that matters most."""
    trace = next(one for one in ranks if one.path == jobs.leading_rank(job).path)
    blocks = jobs.opening(job) + history.failure_line(trace)
    blocks += [Paragraph(jobs.step_line(job)), *jobs.unmatched(job)]
    blocks += answer(trace, f"Rank {trace.rank}: ")
    if trace.timing and not trace.history:
        blocks.append(Paragraph(overview.step_line(trace)))
    blocks += history.pace_and_curve(trace) + _ratio_and_peak(trace)
    blocks += overview.serving(trace, view) + first_findings(ranks, room.findings)
    blocks += _evidence(trace, view, room._replace(extras=0), f"Rank {trace.rank}'s totals")
    paths = view.arguments or [rank.path for rank in ranks]
    return blocks + ending(notes, view, paths, ["ranks", *_sections(trace)[:2], "all"])


def answer(trace: TraceSummary, prefix: str = "") -> list[Block]:
    return [Paragraph(prefix + trace.critical_path.sentence)] if trace.critical_path else []


def _figures(trace: TraceSummary, room: Room) -> list[Block]:
    if not trace.traced:
        return [*history.pace_and_curve(trace), Paragraph("No step has been traced.")]
    said = overview.remarks(trace)
    blocks = history.pace_and_curve(trace)
    if not (trace.history and trace.history.steady and blocks):
        said.append(overview.step_line(trace))
    if (loop := trace.loop) and loop.kind != "scenario" and (room.extras >= 0 or loop.may_train):
        said.append(loop.description)
    blocks = [*map(Paragraph, said), *blocks, *_ratio_and_peak(trace)]
    extras = [device.time_line(trace), overview.phase_line(trace)]
    return blocks + [Paragraph(line) for line in extras if line][: max(room.extras, 0)]


def _ratio_and_peak(trace: TraceSummary) -> list[Block]:
    peak = peak_line(trace.peaks[0]) if trace.peaks else str(trace.missing.get("memory", ""))
    return [Paragraph(line) for line in (overview.ratio_line(trace), peak) if line]


def _evidence(trace: TraceSummary, view: View, room: Room, title: str) -> list[Block]:
    """Where the time goes: the user's lines, the operators, and kernels that have none."""
    tables = lines.top_lines(trace, view, room.rows)
    if not tables and room.extras > 2:
        tables = operators.top_modules(trace, view, room.rows)
    # When room is short, the user's own lines are worth more than torch's operators.
    rows = room.rows - 1 if tables and room.extras < 0 else room.rows
    tables += operators.top_operators(trace, view, rows)
    tables += device.top_kernels(trace, view, room.rows)
    caption = Paragraph(f"{title} over {overview.extent(trace)}:", caption=True)
    return [caption, *tables] if tables else []


def _sections(trace: TraceSummary) -> list[str]:
    """Those that have more to tell, the most useful first, and as many as fit on a line."""
    leading = _SECTION_OF_FINDING.get(trace.findings[0].id) if trace.findings else None
    has: dict[str, object] = {
        leading or "": leading,
        "lines": trace.lines,
        "path": trace.critical_path,
        "findings": trace.findings[1:] or trace.unchecked,
        "phases": trace.traced,
        "operators": trace.operators,
        "kernels": trace.device.total_us,
        "modules": trace.modules,
    }
    has |= {"memory": trace.peaks or trace.out_of_memory, "history": trace.history}
    return [*[name for name, content in has.items() if content][:7], "all"]
