"""A prediction as a report to read."""

from tracekit.report import units
from tracekit.report.blocks import Block, Heading, Paragraph, table
from tracekit.summary.prediction import Prediction
from tracekit.summary.scales import Applied
from tracekit.wording import counted, shortened

_MOST_RANKS = 16
_LONGEST_NAME = 60


def report(prediction: Prediction) -> list[Block]:
    p = prediction
    rows = {"recording": (p.recorded_us, p.before_us, p.after_us)}
    if p.before_step_us is not None:
        step = p.recorded_step_us or 0, p.before_step_us, p.after_step_us or 0
        rows = {f"{p.step_basis} of {counted(p.steps or 0, 'step')}": step, **rows}
    overhead = p.recorded_us != p.before_us
    blocks: list[Block] = [Heading(p.path)]
    blocks += [Paragraph(_applied(one), item=True) for one in p.changes]
    if not p.changes:
        advice = "Give --line, --module, --scale or --change to make one."
        blocks.append(Paragraph(f"Replayed with no change. {advice}"))
    blocks += table(
        rows,
        {
            "": str,
            "traced": lambda name: units.time(rows[name][0]) if overhead else None,
            "before": lambda name: units.time(rows[name][1]),
            "after": lambda name: units.time(rows[name][2]),
            "change": lambda name: _change(*rows[name][1:]),
        },
    )
    if p.before_step_us is not None:
        blocks += table(
            p.ranks[:_MOST_RANKS],
            {
                "rank": lambda rank: str(rank.rank),
                "step before": lambda rank: units.time(rank.before_step_us),
                "after": lambda rank: units.time(rank.after_step_us),
                "change": lambda rank: _change(rank.before_step_us, rank.after_step_us),
            },
        )
        if (rest := len(p.ranks) - _MOST_RANKS) > 0:
            blocks.append(Paragraph(f"… {rest:,} more (--format json)"))
    return blocks + [Paragraph(str(note), apart=not index) for index, note in enumerate(p.notes)]


def warnings(prediction: Prediction) -> list[Block]:
    return [Paragraph(f"Warning: {warning}") for warning in prediction.warnings]


def _applied(one: Applied) -> str:
    if one.events is None or (one.applies and not one.events):  # A line may run no operator.
        return f"{one.change}: {one.description}"
    names = ", ".join(shortened(name, _LONGEST_NAME) for name in one.names)
    matches = f"It matches {counted(one.events, 'event')}"
    if names:
        matches += f", such as {names}" if one.kind == "scale" else f" in {names}"
    return f"{one.change}: {one.description} {matches}."


def _change(before: float | None, after: float | None) -> str | None:
    return f"{after / before - 1:+.1%}" if before and after is not None else None
