"""`--fail-above`: whether anything is surely worse by more than a limit."""

from tracekit.compare.model import CaseComparison, Comparison, Gate
from tracekit.compare.statistics import exceeds
from tracekit.wording import counted, size


def judge(comparison: Comparison, percent: float, presumed: bool = False) -> Gate:
    """Cases that are only `presumed` to correspond are not judged."""
    gate = Gate(percent=percent, outcome="passed", regressions=[], unjudged=[], notes=[])
    if not comparison.cases:
        gate.unjudged.append("No case is on both sides. Record the same scenarios and parameters.")
    gate.unjudged += [f"{s.path}: {s.reason}" for s in comparison.skipped if s.error]
    if presumed:
        gate.unjudged.append(
            f"No case matches: {comparison.cases[0].label} are different scenarios. Give them one "
            "name, or name the two cases' folders."
        )
    for case in () if presumed else comparison.cases:
        _judge_time(case, comparison.tolerance, gate)
        _judge_memory(case, gate)
    if comparison.cases and (alone := len(comparison.only_before + comparison.only_after)):
        gate.notes.append(f"It says nothing of the {counted(alone, 'case')} on one side only.")
    gate.outcome = "failed" if gate.regressions else "cannot judge" if gate.unjudged else "passed"
    return gate


def _judge_time(case: CaseComparison, tolerance: float, gate: Gate) -> None:
    if case.interval is None:
        gate.unjudged.append(f"{case.label}: {case.remedy}")
        return
    low, high = case.interval
    span = f"{case.label}: step time changed by {low - 1:+.1%} to {high - 1:+.1%}"
    worse = exceeds(case.interval, gate.percent, tolerance)
    if worse:
        gate.regressions.append(f"{span}.")
    elif worse is None:
        remedy = case.remedy or "Time more processes, or use a quieter machine."
        gate.unjudged.append(f"{span}, which is too wide to tell. {remedy}")
    elif high > 1 + gate.percent / 100:
        gate.notes.append(f"{span}, which may be just over the limit, but not surely.")


def _judge_memory(case: CaseComparison, gate: Gate) -> None:
    """The allocator counts exactly, so one process is enough."""
    peaks = [change for change in case.memory if change.measure == "peak"]
    for peak in peaks:
        if peak.delta_bytes * 100 > peak.before_bytes * gate.percent:
            share = f" ({peak.ratio - 1:+.1%})" if peak.ratio else ""
            gate.regressions.append(
                f"{case.label}: peak memory on {peak.device} rose from "
                f"{size(peak.before_bytes)} to {size(peak.after_bytes)}{share}."
            )
    if not peaks and case.interval:
        gate.notes.append(f"{case.label}: peak memory is unknown on a side, so only time counts.")
