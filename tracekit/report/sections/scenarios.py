"""A scenario's cases side by side."""

from collections.abc import Callable
from typing import NamedTuple

from tracekit.analysis.attribution import PHASES
from tracekit.analysis.timing import UPDATE, StepTiming
from tracekit.report import units
from tracekit.report.blocks import Block, Heading, Paragraph, table
from tracekit.report.units import metric, percent, time, times
from tracekit.summary import TraceSummary
from tracekit.summary.headline import Peak
from tracekit.summary.scenarios import CaseRow, Scenario
from tracekit.wording import counted


class _Row(NamedTuple):
    case: CaseRow
    trace: TraceSummary


_Cell = Callable[[_Row], str | None]


def scenario_table(
    scenario: Scenario, traces: dict[str, TraceSummary], *, brief: bool
) -> list[Block]:
    """A second table has the phases. In `brief` it stays only where the cases' models differ."""
    rows = [_Row(case, traces[case.path]) for case in scenario.cases]
    varying = [a for a in scenario.axes if len({repr(c.values[a]) for c in scenario.cases}) > 1]
    fixed = {a: scenario.cases[0].values[a] for a in scenario.axes if a not in varying}
    constants = units.values(fixed | scenario.constants)
    names = {axis: _value(axis) for axis in varying} or {"case": lambda row: scenario.scenario}
    adapts = _trainable_differs(scenario, rows)
    further = _phase_columns(rows, with_update=adapts)
    sizes = {trace.model.parameters for _, trace in rows if trace.model}
    if other_models := len(sizes) > 1 and not scenario.baseline:
        further |= {"parameters": _cost("parameters"), "fwd MACs": _cost("forward_macs")}
    main = _step_columns() | ({"trainable": _cost("trainable_parameters")} if adapts else {})
    (further or main)["profiler"] = _timing(lambda timing: _signed(timing.profiler_overhead))
    (further or main)["compiling"] = _timing(lambda timing: time(timing.compile_us))
    blocks: list[Block] = [Heading(scenario.scenario + (f" ({constants})" if constants else ""))]
    blocks += _titled(rows, names, main) + _averages(scenario)
    if further and (not brief or adapts or other_models):
        blocks += _titled(rows, names, further)
    return blocks


def _titled(rows: list[_Row], names: dict[str, _Cell], figures: dict[str, _Cell]) -> list[Block]:
    """An axis may be called `step` or `peak` too."""
    names = {f"{name}=" if name in figures else name: cell for name, cell in names.items()}
    return table(rows, names | figures, labels=len(names))


def _value(axis: str) -> _Cell:
    return lambda row: str(row.case.values[axis])


def _timing(cell: Callable[[StepTiming], str | None]) -> _Cell:
    return lambda row: cell(row.trace.timing) if row.trace.timing else None


def _peak(pick: Callable[[Peak], int | None]) -> _Cell:
    def cell(row: _Row) -> str | None:
        peaks = row.trace.peaks
        return units.peak(pick(peaks[0]), peaks[0].above_start) if peaks else None

    return cell


def _cost(field: str) -> _Cell:
    return lambda row: metric(getattr(row.trace.model, field, None))


def _trainable_differs(scenario: Scenario, rows: list[_Row]) -> bool:
    """Whether any case trains other parameters than its baseline, as an adapter does."""
    counts: dict[str, set[int]] = {}
    for case, trace in rows:
        if trace.model and scenario.baseline:
            shared = [value for axis, value in case.values.items() if axis not in scenario.baseline]
            counts.setdefault(repr(shared), set()).add(trace.model.trainable_parameters)
    return any(len(found) > 1 for found in counts.values())


def _step_columns() -> dict[str, _Cell]:
    return {
        "step": _timing(lambda timing: units.spread(timing.step_us)),
        "median": _timing(lambda timing: time(timing.step_us.median)),
        "speed-up": lambda row: "baseline" if row.case.is_baseline else times(row.case.speedup),
        "bwd/fwd": lambda row: f"{r:.2f}" if (r := row.trace.headline.ratio) else None,
        "peak": _peak(lambda peak: peak.bytes),
    }


def _phase_columns(rows: list[_Row], *, with_update: bool) -> dict[str, _Cell]:
    def phase(name: str) -> _Cell:
        # A step with a single phase would only repeat its own time.
        return _timing(
            lambda t: units.spread(t.phase_us.get(name)) if len(t.phase_us) > 1 else None
        )

    timed = {name for _, trace in rows if trace.timing for name in trace.timing.phase_us}
    shown = [name for name in PHASES[:-1] if name in timed] + sorted(timed - {*PHASES, UPDATE})
    columns = {name: phase(name) for name in shown}
    if with_update and UPDATE in timed:
        columns["bwd+opt"] = phase(UPDATE)
        columns["its speed-up"] = lambda row: times(row.case.phase_speedups.get(UPDATE))
        columns["its peak"] = _peak(lambda peak: peak.phase_bytes.get(UPDATE))
    return columns if len(columns) > 1 else {}


def _signed(share: float | None) -> str | None:
    return None if share is None else f"+{percent(share)}"


def _averages(scenario: Scenario) -> list[Block]:
    averages = [
        f"{' '.join(map(str, average.values.values()))} {times(average.speedup)}"
        for average in scenario.average_speedups
        if average.cases > 1
    ]
    if not averages:
        return []
    cases = counted(max(average.cases for average in scenario.average_speedups), "case")
    return [Paragraph(f"Average speed-up (geometric, {cases}): {', '.join(averages)}.")]


def legend(traces: list[TraceSummary]) -> list[Block]:
    """What the tables' columns mean, and what they were measured on."""
    machines = dict.fromkeys(
        f"{e.gpu or f'{e.cpu}, ' + counted(e.threads, 'thread')}, torch {e.torch}"
        for trace in traces
        if (e := trace.environment)
    )
    bases = dict.fromkeys(t.headline.ratio_basis for t in traces if t.headline.ratio_basis)
    ratio = f" bwd/fwd is by {' or '.join(map(str, bases))} time." if bases else ""
    text = (
        f"Measured on {'; '.join(machines)}. Steps and phases are unprofiled, mean ± std; "
        f"speed-ups compare medians; profiler is its overhead.{ratio}"
    )
    return [Paragraph(text, apart=True)]
