"""A comparison as a report to read, and as a table for other programs."""

from collections import Counter
from typing import Any

from tracekit.analysis.kernel_names import short_names
from tracekit.compare.model import (
    CaseComparison,
    Change,
    Comparison,
    Gate,
    LineChange,
    MemoryChange,
    ModuleChange,
)
from tracekit.compare.ranking import most_changed_first, surely_changed
from tracekit.compare.statistics import ALLOWANCE
from tracekit.report import units
from tracekit.report.blocks import Block, Heading, Paragraph, as_markdown, table
from tracekit.wording import counted, duration, module_name, role_name, shortened, size

ROWS = 5
_MOST_EXPLAINED = 3
_MOST_LISTED = 10
_SECTIONS = {
    "phases": "phase",
    "lines": "line",
    "modules": "module",
    "operators": "operator",
    "kernels": "kernel",
}
_BASES = {
    "profiled steps": "by the profiled steps, which include the profiler's own cost",
    "whole trace": "by the whole traces, which include the profiler's own cost",
}


def report(comparison: Comparison, top: int | None = None) -> list[Block]:
    blocks = overview(comparison)
    for case in _explained(comparison, top):
        if len(comparison.cases) > 1:
            blocks.append(Heading(case.label))
        blocks += explanation(case, top)
    return blocks + closing(comparison, top)


def render_markdown(comparison: Comparison, top: int | None = None) -> str:
    """For a pull-request comment: the verdicts in view, and each explanation folded away."""
    parts = [as_markdown(overview(comparison) + closing(comparison, top) + problems(comparison))]
    for case in _explained(comparison, top):
        inside = as_markdown([Heading(case.label), *explanation(case, top)])
        title = f"What changed in case {comparison.cases.index(case) + 1}: {_outcome(case)}"
        title = title if len(comparison.cases) > 1 else "What changed"
        parts.append(f"<details><summary>{title}</summary>\n\n{inside}\n\n</details>")
    return "\n\n".join(parts)


def overview(comparison: Comparison) -> list[Block]:
    """The verdicts, and what qualifies them."""
    cases = comparison.cases
    tally = Counter(map(_outcome, cases))
    title = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
    blocks: list[Block] = [
        Heading(
            _outcome(cases[0]).capitalize() if len(cases) == 1 else title or "No matching cases"
        ),
        Paragraph(f"Before: {comparison.before}"),
        Paragraph(f"After: {comparison.after}"),
    ]
    blocks += table(
        cases,
        {
            "case": lambda case: case.label,
            "before": lambda case: units.time(case.before.step_us),
            "after": lambda case: units.time(case.after.step_us),
            "ratio": lambda case: None if case.ratio is None else f"{case.ratio:.3f}",
            "interval": lambda case: case.interval and "–".join(map(_bound, case.interval)),
            "verdict": lambda case: None if case.memory_only else case.verdict,
            "memory": _memory_cell,
        },
    )
    lines = _method(comparison)
    lines += _shared(
        cases, [[f"Ratio {_BASES[c.basis]}."] if c.basis in _BASES else [] for c in cases]
    )
    lines += _shared(cases, [_waits(case) for case in cases])
    lines += _shared(cases, [_loops(case) for case in cases])
    lines += _shared(cases, [case.differences for case in cases])
    lines += _shared(cases, [[case.remedy] if case.remedy else [] for case in cases])
    for side, alone in (("before", comparison.only_before), ("after", comparison.only_after)):
        lines += [f"Only {side}: {_some(alone, '; ')}"] if alone else []
    lines += comparison.notes
    return blocks + [Paragraph(line, item=True, apart=not at) for at, line in enumerate(lines)]


def _outcome(case: CaseComparison) -> str:
    return "compared by memory" if case.memory_only else case.verdict


def _waits(case: CaseComparison) -> list[str]:
    said = [
        f"{duration(side.with_waits_us)} {name}"
        for name, side in (("before", case.before), ("after", case.after))
        if side.with_waits_us
    ]
    shown = "The times shown are without waits for a core. With them, a step took"
    return [f"{shown} {' and '.join(said)}."] if said else []


def _loops(case: CaseComparison) -> list[str]:
    """Which loop each side measured. A scenario has only one, which needs no word."""
    loops = {"Before": case.before.loop, "After": case.after.loop}
    told = {side: loop.description for side, loop in loops.items() if loop}
    if case.same_loop and all(not loop or loop.kind == "scenario" for loop in loops.values()):
        return []
    if told.get("Before") == told.get("After"):
        return list(told.values())[:1]
    return [f"{side}: {description}" for side, description in told.items()]


def _bound(ratio: float) -> str:
    return f"{ratio:.3f}" if ratio < 10 else f"{ratio:.3g}"


def _memory_cell(case: CaseComparison) -> str | None:
    peak = next((change for change in case.memory if change.measure == "peak"), None)
    if peak is None or peak.ratio is None:
        return None
    if peak.shapes_vary:
        return (
            f"≥{peak.least_ratio - 1:+.0%}"
            if peak.least_ratio and peak.least_ratio > 1
            else "varies"
        )
    return f"{peak.ratio - 1:+.1%}" if peak.delta_bytes else "equal"


def _method(comparison: Comparison) -> list[str]:
    judged = [case for case in comparison.cases if case.interval]
    if not judged:
        return []
    counts = sorted({len(side.process_us) for c in judged for side in (c.before, c.after)})
    processes = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    order = "interleaved" if comparison.interleaved else "stored"
    together = " for all cases together" if len(judged) > 1 else ""
    noun = "process" if counts == [1] else "processes"
    lines = [
        f"Unprofiled step times of {processes} {order} {noun} a side, at "
        f"{comparison.confidence:.0%} confidence{together}. "
        f"Same means within {comparison.tolerance * 100:g}%."
    ]
    if any(case.spread == "assumed" for case in judged):
        lines.append(
            "Where a side has one process, the interval assumes that identical processes differ "
            f"by under {ALLOWANCE:.2f} times. --processes 6 measures that."
        )
    return lines


def _shared(cases: list[CaseComparison], remarks: list[list[str]]) -> list[str]:
    """Each remark once, with the cases it concerns unless that is all of them."""
    concerns: dict[str, list[str]] = {}
    for case, own in zip(cases, remarks, strict=True):
        for remark in own:
            concerns.setdefault(remark, []).append(case.label)
    return [
        remark if len(labels) == len(cases) else f"{_some(labels, ', ', 3)}: {remark}"
        for remark, labels in concerns.items()
    ]


def _some(names: list[str], separator: str, most: int = _MOST_LISTED) -> str:
    listed = separator.join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def _explained(comparison: Comparison, top: int | None) -> list[CaseComparison]:
    """Every case if there are few or `top` is given, and else those that changed most."""
    if top is not None or len(comparison.cases) <= _MOST_EXPLAINED:
        return comparison.cases
    first, *others = most_changed_first(comparison)[:_MOST_LISTED]
    return [first, *(case for case in others if surely_changed(case, comparison.tolerance))]


def explanation(case: CaseComparison, top: int | None = None) -> list[Block]:
    """`top` is the rows in each table, or 0 for all."""
    rows = ROWS if top is None else top or None
    sure = case.verdict in ("slower", "faster")
    span = "a step" if case.before.steps and case.after.steps else "in the whole traces"
    lead = f"Time {span}, largest change first" + ("." if sure else ". These may be noise.")
    blocks: list[Block] = [] if case.memory_only else [Paragraph(lead, apart=True)]
    for section, title in _SECTIONS.items():
        blocks += _changes(getattr(case, section), title, rows, bool(case.kernels))
    for change in case.memory:
        blocks += _memory(change)
    return blocks + [Paragraph(note, item=True, apart=not at) for at, note in enumerate(case.notes)]


def _changes(changes: list[Change], title: str, rows: int | None, clocks: bool) -> list[Block]:
    names = [change.name for change in changes]
    shown = dict(zip(names, short_names(names) if title == "kernel" else names, strict=True))

    def name(change: Change) -> str:
        if isinstance(change, ModuleChange):
            return module_name(change.name, change.parent, change.kind)
        return shown[change.name]

    changed = [change for change in changes if change.delta_us or change.status != "changed"]
    if changes and not changed:
        return [Paragraph(f"No {title} changed.", apart=True)]
    blocks = table(
        changed[:rows],
        {
            title: name,
            "code": lambda c: c.text if isinstance(c, LineChange) else None,
            "on": lambda c: c.clock if clocks and title != "kernel" else None,
            "before": lambda c: "absent" if c.status == "appeared" else duration(c.before_us),
            "after": lambda c: "absent" if c.status == "vanished" else duration(c.after_us),
            "change": lambda c: _plus(c.delta_us) + duration(c.delta_us),
            "calls": _calls,
        },
        labels=2,
    )
    if title == "line":  # An edit adds and removes many that cost nothing.
        return blocks
    for status in ("appeared", "vanished"):
        # A name has gone only if it is on neither clock.
        stayed = {change.name for change in changes if change.status != status}
        if names := list(
            dict.fromkeys(shortened(name(c), 36) for c in changes if c.name not in stayed)
        ):
            blocks.append(
                Paragraph(f"{status.capitalize()}: {_some(names, ', ', rows or len(names))}")
            )
    return blocks


def _calls(change: Change) -> str | None:
    counts = (change.before_calls, change.after_calls)
    return " → ".join(dict.fromkeys(f"{round(n, 1):,g}" for n in counts if n is not None)) or None


def _memory(change: MemoryChange) -> list[Block]:
    what = "Peak memory" if change.measure == "peak" else "Memory growth over the baseline"
    what += f" on {change.device}"
    moved = [part for part in change.parts if part.delta_bytes]
    if not change.delta_bytes:
        return [Paragraph(f"{what} is unchanged at {size(change.after_bytes)}.", apart=True)]
    line = (
        f"{what} went from {size(change.before_bytes)} to {size(change.after_bytes)} "
        f"({_signed(change.delta_bytes)})."
    )
    if change.shapes_vary:
        line += " The two sides' steps had different shapes, so some of that is chance."
    columns = {
        "at the peak": lambda part: role_name(part.name),
        "before": lambda part: size(part.before_bytes),
        "after": lambda part: size(part.after_bytes),
        "change": lambda part: _signed(part.delta_bytes),
    }
    return [Paragraph(line, apart=True), *table(moved, columns)]


def _signed(count: int) -> str:
    return _plus(count) + size(count)


def _plus(number: float) -> str:
    return "+" if number > 0 else ""


def closing(comparison: Comparison, top: int | None = None) -> list[Block]:
    """What was left out, and the gate's outcome."""
    blocks: list[Block] = []
    if hidden := len(comparison.cases) - len(_explained(comparison, top)):
        more = f"{counted(hidden, 'more case')} can be explained with --top {ROWS}."
        blocks.append(Paragraph(more, apart=True))
    if gate := comparison.gate:
        reasons = gate.regressions + gate.unjudged + gate.notes
        blocks += [Paragraph(gate_line(gate), apart=True)]
        blocks += [Paragraph(reason, item=True) for reason in reasons]
    return blocks


def gate_line(gate: Gate) -> str:
    return {
        "passed": f"Gate passed: nothing is surely worse by more than {gate.percent:g}%.",
        "failed": f"Gate failed: surely worse by more than {gate.percent:g}%.",
        "cannot judge": f"The gate cannot judge whether anything is {gate.percent:g}% worse.",
    }[gate.outcome]


def problems(comparison: Comparison) -> list[Block]:
    return [
        Paragraph(f"{'Error' if skipped.error else 'Skipped'}: {skipped.path}: {skipped.reason}")
        for skipped in comparison.skipped
    ]


def case_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """A row for each case, those on one side only included."""
    rows = []
    for case in comparison.cases:
        peak = next((change for change in case.memory if change.measure == "peak"), None)
        low, high = case.interval or (None, None)
        rows.append(
            {
                "case": case.label,
                "verdict": case.verdict,
                "ratio": case.ratio,
                "low": low,
                "high": high,
                "basis": case.basis,
                "before_us": case.before.step_us,
                "after_us": case.after.step_us,
                "before_processes": len(case.before.process_us),
                "after_processes": len(case.after.process_us),
                "before_peak_bytes": peak and peak.before_bytes,
                "after_peak_bytes": peak and peak.after_bytes,
            }
        )
    rows += [{"case": name, "verdict": "only before"} for name in comparison.only_before]
    return rows + [{"case": name, "verdict": "only after"} for name in comparison.only_after]


def change_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """A row for each phase, line, module, operator and kernel of each case."""
    return [
        {"case": case.label, "kind": kind}
        | {name: getattr(change, name) for name in Change.__struct_fields__}
        for case in comparison.cases
        for section, kind in _SECTIONS.items()
        for change in getattr(case, section)
    ]
