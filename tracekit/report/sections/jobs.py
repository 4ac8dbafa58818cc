"""A job across its ranks."""

from typing import TYPE_CHECKING

from tracekit.analysis.host_time import BETWEEN_OPERATORS
from tracekit.report import units
from tracekit.report.blocks import Block, Heading, Paragraph, table
from tracekit.report.sections.view import View, more
from tracekit.report.units import count, metric, percent, size, time
from tracekit.wording import counted

if TYPE_CHECKING:
    from tracekit.analysis.ranks.job import Job, Rank
    from tracekit.analysis.ranks.straggler import Lateness


_OBSTACLES = {
    "missing ranks": "ranks are missing",
    "unknown groups": "the traces do not say which process group each collective belongs to",
    "no collectives": "some ranks have no collective that could be matched with another's",
}


def leading_rank(job: "Job") -> "Rank":
    """The one to look at first: the straggler, or else the first."""
    return next((rank for rank in job.per_rank if rank.rank == job.straggler), job.per_rank[0])


def opening(job: "Job") -> list[Block]:
    steps = f", steps {job.steps[0]} to {job.steps[-1]}" if job.steps else ""
    total = f" of {job.world_size}" if job.world_size else ""
    missing = f" Missing ranks: {units.ranges(job.missing_ranks)}." if job.missing_ranks else ""
    return [
        Heading(f"Job: {counted(len(job.ranks), 'rank')}{total}{steps}"),
        Paragraph(verdict(job) + missing),
    ]


def step_line(job: "Job") -> str:
    step = job.across_ranks_us["step"]
    return (
        f"{'A traced step' if job.steps else 'The recording'} takes {time(step.median)} on the "
        f"median rank, and at most {time(step.max)} (rank {step.max_rank})."
    )


def across_ranks(job: "Job") -> list[Block]:
    blocks = table(
        job.across_ranks_us.items(),
        {
            f"{'per step' if job.steps else 'total'} ({job.clock} phases)": lambda row: row[0],
            "least": lambda row: time(row[1].min),
            "median": lambda row: time(row[1].median),
            "most": lambda row: time(row[1].max),
            "on rank": lambda row: str(row[1].max_rank),
        },
    )
    if job.compared_steps != job.steps:
        later = counted(len(job.compared_steps), "step")
        blocks.append(Paragraph(f"Figures for a step are means over the last {later}."))
    return blocks


def unmatched(job: "Job") -> list[Block]:
    calls = counted(job.unmatched_collectives, "communication call")
    return [Paragraph(f"Not matched across ranks: {calls}.")] if job.unmatched_collectives else []


def job_report(job: "Job", view: View) -> list[Block]:
    blocks = [*opening(job), Paragraph(f"First trace: {job.per_rank[0].path}")]
    if "ranks" not in view.show:
        return blocks
    blocks += across_ranks(job)
    shown = view.first(job.collective_totals)
    blocks += table(
        shown,
        {
            "collective": lambda row: row.name,
            "calls": lambda row: count(row.calls),
            "total size": lambda row: size(row.bytes),
            "total transfer": lambda row: time(row.transfer_us),
            "bandwidth": lambda row: metric(row.bytes_per_s, "B/s"),
            "total wait a rank": lambda row: time(row.wait_us),
        },
    )
    blocks += more(shown, job.collective_totals) + unmatched(job)
    return blocks + table(
        view.first(job.per_rank),
        {
            "rank": lambda row: str(row.rank),
            "step": lambda row: time(row.step_us),
            "waiting": lambda row: time(row.wait_us),
            "bubble": lambda row: time(row.bubble_us),
            **{
                name: lambda row, name=name: time(row.phase_us[name])
                for name in job.per_rank[0].phase_us
            },
        },
    )


def lone_ranks(jobs: "list[Job]") -> list[Block]:
    """A line for the traces that are the only one here of their job."""
    lone = [job for job in jobs if len(job.ranks) == 1 and job.missing_ranks]
    lines = {
        f"Only rank {job.ranks[0]} of {job.world_size} is here. "
        f"Missing ranks: {units.ranges(job.missing_ranks)}. Straggler: unknown."
        for job in lone
    }
    if len(lines) > 1:
        lines = {f"{len(lone):,} traces are each one rank of a job whose other ranks are missing."}
    return [Paragraph(line) for line in lines]


def verdict(job: "Job") -> str:
    text = _no_straggler(job)
    if job.unknown_because:
        text = f"Straggler: unknown, since {_OBSTACLES[job.unknown_because]}."
    elif job.verdict == "pipeline":
        text = "No straggler is named: the stages of a pipeline wait for each other by design."
    elif job.lateness:
        text = _straggler(job, job.lateness)
    if job.late_among_present:
        text += f" Of those here, the latest: {units.ranges(job.late_among_present)}."
    if job.bubble:
        each = " a step" if job.steps else ""
        text += (
            f" Pipeline bubble: the mean rank waits {time(job.bubble.time_us)}{each} "
            f"({percent(job.bubble.share)}) for other stages. More micro-batches or better "
            "balanced stages shrink that."
        )
    return text


def _no_straggler(job: "Job") -> str:
    from tracekit.analysis.ranks.straggler import LEAST_SHARE

    wait, step = job.across_ranks_us.get("waiting"), job.across_ranks_us["step"].median
    if not wait or wait.median <= LEAST_SHARE * step:
        return "No straggler: none keeps the others waiting."
    return (
        f"No straggler, but the ranks take turns being late: the median one waits "
        f"{time(wait.median)}{' a step' if job.steps else ''} ({percent(wait.median / step)}). "
        "Even out their work, for example with batches of like length."
    )


def _straggler(job: "Job", late: "Lateness") -> str:
    each = " a step" if job.steps else ""
    text = (
        f"Straggler: rank {job.straggler}. The others wait {time(late.late_us)}{each} for it "
        f"({percent(late.share_of_step)})."
    )
    if late.phase:
        where = late.phase.strip("()") if late.phase == BETWEEN_OPERATORS else f"in {late.phase}"
        text += f" It loses {time(late.phase_excess_us)} of {late.clock} time {where}"
        operators = [f"{name} +{time(lost)}" for name, lost in late.operator_excess_us.items()]
        text += f": {', '.join(operators[:3])}." if operators else "."
    return text + (f" Nearly as late: {units.ranges(job.also_late)}." if job.also_late else "")
