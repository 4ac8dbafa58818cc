"""What to fix, and what could not be checked."""

from collections import defaultdict

from tracekit.analysis.findings import Finding
from tracekit.report.blocks import Block, Paragraph
from tracekit.report.sections.view import View
from tracekit.report.units import percent, time
from tracekit.summary import TraceSummary
from tracekit.summary.watched import precedence
from tracekit.wording import counted

_TITLE = "What to fix, largest saving first:"


def findings(trace: TraceSummary, view: View) -> list[Block]:
    blocks = _advice([(one.id, one) for one in trace.findings], len(trace.findings))
    if not blocks and not trace.snapshot:
        blocks.append(Paragraph("None of the known faults was found.", apart=True))
    if trace.unchecked:
        parts = (f"{', '.join(each.ids)} (no {each.lacks})" for each in trace.unchecked)
        blocks.append(Paragraph(f"Not checked: {'; '.join(parts)}."))
    return blocks


def first_findings(traces: list[TraceSummary], most: int) -> list[Block]:
    """Each finding once, from the trace that it costs most. All but `most` are only named."""
    if len(traces) == 1:
        return _advice([(one.id, one) for one in traces[0].findings], most)
    by_id = defaultdict(list)
    for trace in traces:
        for finding in trace.findings:
            by_id[finding.id].append((finding, trace))
    titled = []
    for found in by_id.values():
        finding, trace = min(found, key=lambda pair: precedence(pair[0]))
        where = trace.label
        if trace.rank is not None and trace.scenario:
            where += f" rank {trace.rank}"
        others = f" and {len(found) - 1:,} more" if found[1:] else ""
        titled.append((f"{finding.id}, in {where}{others}", finding))
    return _advice(sorted(titled, key=lambda pair: precedence(pair[1])), most)


def not_checked(trace: TraceSummary) -> list[Block]:
    if not trace.unchecked:
        return []
    checks = counted(sum(len(each.ids) for each in trace.unchecked), "possible fault")
    lacks = ", ".join(f"no {each.lacks}" for each in trace.unchecked)
    return [Paragraph(f"Not checked: {checks} ({lacks}).")]


def _advice(titled: list[tuple[str, Finding]], most: int) -> list[Block]:
    if not titled:
        return []
    if not most:
        ids = ", ".join(one.id for _, one in titled)
        return [Paragraph(f"What to fix (--show cases says how): {ids}.", apart=True)]
    blocks: list[Block] = [Paragraph(_TITLE, apart=True)]
    blocks += [Paragraph(f"{title}: {_told(one)}", item=True) for title, one in titled[:most]]
    if rest := [f"{one.id} at {one.line}" if one.line else one.id for _, one in titled[most:]]:
        blocks.append(Paragraph(f"Also: {', '.join(rest)}.", item=True))
    return blocks


def _told(finding: Finding) -> str:
    """What is wrong, what to do, and what that would save."""
    text = f"{finding.message} {finding.remedy}"
    if finding.saving_us is None:
        return text
    a_step = finding.step_saving_us
    saving = f"{time(finding.saving_us)} in all" if a_step is None else f"{time(a_step)} a step"
    return f"{text} Predicted saving: {saving} ({percent(finding.share)})."
