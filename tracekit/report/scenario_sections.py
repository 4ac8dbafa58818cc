"""A scenario's cases side by side."""

from collections.abc import Callable
from functools import partial

from tracekit.analysis.timing import UPDATE
from tracekit.api import TraceSummary
from tracekit.api.scenarios import CaseRow, Scenario
from tracekit.report import units
from tracekit.report.blocks import Block, Heading, Paragraph, table
from tracekit.report.units import metric, percent, size, time, times
from tracekit.wording import counted

_Cell = Callable[[CaseRow], str | None]


def scenario_table(scenario: Scenario, traces: dict[str, TraceSummary]) -> list[Block]:
    def of(cell: Callable[[TraceSummary], str | None]) -> _Cell:
        return lambda case: cell(traces[case.path])

    def phase(name: str, trace: TraceSummary) -> str | None:
        phases = trace.timing.phase_us if trace.timing else {}
        return units.spread(phases.get(name)) if len(phases) > 1 else None

    cases = [traces[case.path] for case in scenario.cases]
    varying = [a for a in scenario.axes if len({repr(c.values[a]) for c in scenario.cases}) > 1]
    name: dict[str, _Cell] = {
        " ".join(varying) or "case": lambda case: (
            " ".join(str(case.values[axis]) for axis in varying) or scenario.scenario
        )
    }
    trainable = {
        "trainable": of(lambda t: t.model and metric(t.model.trainable_parameters or None))
    }
    differs = len({case.model and case.model.trainable_parameters for case in cases}) > 1
    phases = dict.fromkeys(p for case in cases if case.timing for p in case.timing.phase_us)
    columns: dict[str, _Cell] = {
        "step": of(lambda t: t.timing and units.spread(t.timing.step_us)),
        "median": of(lambda t: t.timing and time(t.timing.step_us.median)),
        "speed-up": lambda case: "baseline" if case.is_baseline else times(case.speedup),
        "bwd/fwd": of(lambda t: f"{r:.2f}" if (r := t.backward_forward.leading) else None),
        "peak": of(lambda t: t.main_memory and size(t.main_memory.peak_allocated_bytes)),
        **(trainable if differs else {}),
        "profiler": of(lambda t: t.timing and _signed(t.timing.profiler_overhead)),
        "compiling": of(lambda t: t.timing and time(t.timing.compile_us)),
    }
    by_phase = {p: of(partial(phase, p)) for p in phases if p not in (UPDATE, "other")}
    if UPDATE in phases and scenario.baseline:
        by_phase |= {
            "bwd+opt": of(partial(phase, UPDATE)),
            "its speed-up": lambda case: times(case.phase_speedups.get(UPDATE)),
            "its peak": of(
                lambda t: t.main_memory and size(t.main_memory.phase_peak_bytes.get(UPDATE))
            ),
        }
    if len({case.model and case.model.parameters for case in cases}) > 1 and not scenario.baseline:
        by_phase |= {
            "parameters": of(lambda t: t.model and metric(t.model.parameters or None)),
            "fwd MACs": of(lambda t: t.model and metric(t.model.forward_macs or None)),
        }
    fixed = {a: scenario.cases[0].values[a] for a in scenario.axes if a not in varying}
    constants = units.values(fixed | scenario.constants)
    blocks: list[Block] = [Heading(scenario.scenario + (f" ({constants})" if constants else ""))]
    blocks += table(scenario.cases, name | columns)
    blocks += _averages(scenario)
    if any(cell(case) for cell in by_phase.values() for case in scenario.cases):
        blocks += table(scenario.cases, name | by_phase)
    return blocks


def _signed(share: float | None) -> str | None:
    return None if share is None else f"{'+' * (share >= 0)}{percent(share)}"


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
    bases = dict.fromkeys(t.backward_forward.basis for t in traces if t.backward_forward.basis)
    ratio = f" bwd/fwd is by {' or '.join(map(str, bases))} time." if bases else ""
    text = (
        f"Measured on {'; '.join(machines)}. Steps and phases are unprofiled, mean ± std; "
        f"speed-ups compare medians; profiler is its overhead.{ratio}"
    )
    return [Paragraph(text, apart=True)]
