"""The report of several cases, jobs or traces: a row for each, and the slowest in brief."""

from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from tracekit.report import units
from tracekit.report.blocks import Block, Heading, Paragraph, table
from tracekit.report.commands import ending
from tracekit.report.screen import SCREEN, TALL_SCREEN, Room, Rooms
from tracekit.report.sections import jobs, operators, overview
from tracekit.report.sections.findings import first_findings
from tracekit.report.sections.scenarios import legend, scenario_table
from tracekit.report.sections.view import View, more
from tracekit.store.names import common_folder
from tracekit.summary import Summary, TraceSummary
from tracekit.wording import counted

if TYPE_CHECKING:
    from tracekit.analysis.ranks.job import Job

ROOMS: Rooms = {
    SCREEN: (Room(20, 3, 1),),
    TALL_SCREEN: (Room(20, 1, 1), Room(12), *(Room(rows, 0) for rows in range(12, 3, -2))),
}
_OPERATORS_OF_THE_SLOWEST = 3


class Subject(NamedTuple):
    """A trace by itself, or a job with the rank that stands for it."""

    trace: TraceSummary
    job: "Job | None" = None


class Collection:
    """A summary's traces, sorted into scenarios with several cases and all other subjects."""

    def __init__(self, summary: Summary) -> None:
        self.traces = {trace.path: trace for trace in summary.traces}
        self.jobs = [job for job in summary.jobs if len(job.ranks) > 1]
        job_of = {rank.path: job for job in self.jobs for rank in job.per_rank}
        leaders = {jobs.leading_rank(job).path for job in self.jobs}
        # Beside the replays that they explain, captures need no report of their own.
        explained = any(t.graphs and t.graphs.paired_events for t in summary.traces)
        self.subjects = [
            Subject(trace, job_of.get(path))
            for path, trace in self.traces.items()
            if (path in leaders or path not in job_of) and not (explained and trace.is_capture)
        ]
        with_grid = {(s.run, s.script) for s in summary.scenarios if len(s.cases) > 1}
        self.grids = [s for s in summary.scenarios if (s.run, s.script) in with_grid]
        self.others = [s for s in self.subjects if (s.trace.run, s.trace.script) not in with_grid]

    @property
    def slowest(self) -> Subject:
        return max(self.subjects, key=_slowness)

    def ranks(self, job: "Job") -> list[TraceSummary]:
        return [self.traces[rank.path] for rank in job.per_rank]

    def on_one_screen(self, view: View, room: Room, notes: list[Block]) -> list[Block]:
        trace, job = slowest = self.slowest
        said = [f"The slowest is {self._name(slowest)}."]
        if job and job.straggler is None:
            said.append(jobs.verdict(job))
        if trace.critical_path:
            said.append(trace.critical_path.sentence)
        blocks = [*self.tables(view, room), Paragraph(" ".join(said), apart=True)]
        if slow := operators.top_operators(trace, view, _OPERATORS_OF_THE_SLOWEST):
            blocks += [Paragraph(f"Its totals over {overview.extent(trace)}:", caption=True), *slow]
        # A grid takes the room that it needs, so nothing is won by only naming its finding.
        told = max(room.findings, 1) if self.grids else room.findings
        blocks += first_findings(list(self.traces.values()), told)
        paths = view.arguments or [common_folder(list(self.traces)) or "."]
        if self.grids:
            return blocks + ending(notes, view, paths, ["cases", "findings", "lines", "all"])
        if job:
            return blocks + ending(notes, view, paths, ["ranks", "cases", "findings"])
        return blocks + ending(notes, view, [trace.run or trace.path])

    def tables(self, view: View, room: Room | None = None) -> list[Block]:
        """Without a `room`, they are given in full."""
        blocks: list[Block] = []
        runs = Counter(script for script, _ in {(s.script, s.run) for s in self.grids})
        for scenario in self.grids:
            blocks += scenario_table(scenario, self.traces, brief=bool(room and not room.extras))
            if runs[scenario.script] > 1:
                blocks.append(Paragraph(f"Run: {scenario.run}"))
        if blocks:
            blocks += legend([trace for trace in self.traces.values() if trace.scenario])
        if self.others:
            blocks += self._side_by_side(view, room.rows if room else None)
        late = [one for one in self.subjects if one.job and one.job.straggler is not None]
        if late:
            named = (f"rank {s.job.straggler} of {self._name(s)}" for s in late[:3] if s.job)
            rest = f", and {len(late) - 3:,} more" if late[3:] else ""
            blocks.append(Paragraph(f"Stragglers: {', '.join(named)}{rest}."))
        return blocks

    def _side_by_side(self, view: View, most: int | None) -> list[Block]:
        ordered = sorted(self.others, key=_slowness, reverse=True)
        shown = view.first(ordered, most)
        rows = table(
            shown,
            {
                "slowest first": self._name,
                "steps": lambda row: units.count(row.trace.steps),
                "in all": lambda row: units.time(row.trace.recorded_us or None),
                "a step": lambda row: units.time(row.trace.headline.step_us),
                "bwd/fwd": lambda row: (
                    f"{h.ratio:.2f} {h.ratio_basis}" if (h := row.trace.headline).ratio else None
                ),
                "peak": lambda row: units.peak(
                    row.trace.headline.peak_bytes, row.trace.headline.peak_above_start
                ),
            },
        )
        rows += more(shown, ordered, "--show cases" if view.top is None else "--top 0")
        if any(row.trace.headline.peak_above_start for row in shown):
            rows.append(Paragraph("A peak with + counts from the start of the recording."))
        alone = sum(row.job is None for row in ordered)
        kinds = {"trace": alone, "job": len(ordered) - alone}
        return [Heading(" and ".join(counted(n, kind) for kind, n in kinds.items() if n)), *rows]

    def _name(self, subject: Subject) -> str:
        trace, job = subject
        if trace.scenario:
            name = trace.label
            if trace.run and self._labels[name] > 1:
                name += f" of {trace.run.rpartition('/')[2]}"
        else:
            name = trace.path.removeprefix(self._folder).lstrip("/")
        return f"{name} ({counted(len(job.ranks), 'rank')})" if job else name

    @cached_property
    def _labels(self) -> Counter[str]:
        return Counter(one.trace.label for one in self.subjects)

    @cached_property
    def _folder(self) -> str:
        return common_folder([one.trace.path for one in self.subjects if not one.trace.scenario])


def _slowness(subject: Subject) -> tuple[bool, float]:
    """A trace that marks no steps cannot be ranked among those that do, so it comes after them."""
    step_us = subject.trace.headline.step_us
    return step_us is not None, subject.trace.recorded_us if step_us is None else step_us
