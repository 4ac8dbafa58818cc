"""Names what differs between two traces of one loop."""

from collections import Counter
from typing import NamedTuple

from tracekit.analysis.lines.line import Line
from tracekit.summary.trace import TraceSummary
from tracekit.wording import duration, size

# A change is named if it explains this much. Three traced steps are too few to trust less.
_LEAST_SHARE = 0.4
_NOT_IN_TENSORS = "Look for arrays or Python objects that the script begins to keep there."


class Change(NamedTuple):
    sentence: str
    remedy: str
    line: str | None = None


def in_time(before: TraceSummary, after: TraceSummary, lost_us: float) -> Change:
    """`lost_us` is what a step has lost without the profiler."""
    if (waited_us := _communication_us(after) - _communication_us(before)) >= lost_us / 2:
        return Change(
            f"It waits {duration(waited_us)} more for other ranks in a traced step.",
            "Look at their findings, and if none has slowed, at the network.",
        )
    # Where the device's work has grown, the host only waits for it, at some other line.
    on_device = _device_us(after) - _device_us(before) >= _LEAST_SHARE * lost_us
    old, new = _by_line(before, on_device), _by_line(after, on_device)
    operator, operator_us = _most_grown(
        _by_operator(before, on_device), _by_operator(after, on_device)
    )
    if operator_us < _LEAST_SHARE * lost_us:
        operator = None
    added = Counter({place: us for place, us in new.items() if place not in old})
    if old and added.total() >= lost_us / 2:  # Noise can slow any line, but it adds none.
        ((place, rise),) = added.most_common(1)
        how = f"is new, and takes {duration(rise)} in a traced step"
        is_alone = rise >= 2 * (added.total() - rise)
        if not is_alone:
            how += f", of {duration(added.total())} in all new lines"
        has_operator = is_alone and _calls(after, operator) > _calls(before, operator)
    else:
        grown, rise = _most_grown(old, new)
        if grown is None or rise < _LEAST_SHARE * max(lost_us, new.total() - old.total()):
            return _without_a_line(operator)
        place, how = grown, f"takes {duration(rise)} more in a traced step"
        has_operator = operator_us - ((new - old).total() - rise) >= _LEAST_SHARE * rise
    line = next(line for line in after.lines or () if line.place == place)
    within = f", mostly in {operator}" if operator and has_operator else ""
    return Change(
        f"{_quoted(line)} {how}{within}.",
        "Make that line cheaper, or run it less often.",
        place if line.line else None,
    )


def _without_a_line(operator: str | None) -> Change:
    if operator:
        return Change(f"Most of it is in {operator}.", "Look at what changes its calls there.")
    return Change(
        "No line or operator stands out in the trace taken then.",
        "If all of the step has slowed, look for other work on the machine, or throttling.",
    )


def _communication_us(trace: TraceSummary) -> float:
    causes = trace.critical_path.by_cause_us if trace.critical_path else {}
    return causes.get("communication", 0) / (trace.steps or 1)


def _calls(trace: TraceSummary, operator: str | None) -> float:
    return sum(row.calls for row in trace.operators if row.name == operator) / (trace.steps or 1)


def _device_us(trace: TraceSummary) -> float:
    return (trace.device.total_us or 0) / (trace.steps or 1)


def _by_line(trace: TraceSummary, on_device: bool) -> Counter[str]:
    """Microseconds a step."""
    spent: Counter[str] = Counter()
    for line in trace.lines or ():
        us = (line.device_us if on_device else line.host_us) or 0
        spent[line.place] += round(us / (trace.steps or 1))
    return spent


def _by_operator(trace: TraceSummary, on_device: bool) -> Counter[str]:
    spent: Counter[str] = Counter()
    for row in trace.operators:
        if row.kind == "operator":
            us = (row.self_device_us if on_device else row.self_host_us) or 0
            spent[row.name] += round(us / (trace.steps or 1))
    return spent


def _most_grown(old: Counter[str], new: Counter[str]) -> tuple[str | None, int]:
    grown = (new - old).most_common(1)
    return grown[0] if grown else (None, 0)


def _quoted(line: Line) -> str:
    return f"{line.place} (`{line.text}`)" if line.text else line.place


def in_growth(after: TraceSummary, a_step: float) -> Change:
    """`a_step` is by how much the memory held has grown in a step."""
    lines = [line for line in after.lines or () if line.line is not None]
    growing = max(lines, key=lambda line: line.growth_bytes or 0, default=None)
    if growing and (growth := growing.growth_bytes or 0) > _LEAST_SHARE * a_step:
        return Change(
            f"{_quoted(growing)} keeps {size(growth)} more in each step.",
            "Keep only what is needed of it, such as a number or a detached summary.",
            growing.place,
        )
    return Change("", _NOT_IN_TENSORS)


def in_memory(before: TraceSummary | None, after: TraceSummary, rise: int) -> Change:
    lines = [line for line in after.lines or () if line.line is not None]
    role, more = _most_grown(_roles(before), _roles(after)) if before else (None, 0)
    if role is None or more < _LEAST_SHARE * rise:
        return Change("It is not in tensors." if before else "", _NOT_IN_TENSORS)
    remedy = "Look at what the script creates or unfreezes at that step."
    if role == "before":
        return Change(f"{size(min(more, rise))} of it is in tensors outside the model.", remedy)
    said = f"At the peak, {size(more)} more is {role}"
    old = Counter({line.place: line.peak_bytes or 0 for line in (before and before.lines) or ()})
    place, held = _most_grown(old, Counter({line.place: line.peak_bytes or 0 for line in lines}))
    if held >= _LEAST_SHARE * rise:
        maker = next(line for line in lines if line.place == place)
        return Change(f"{said}, made by {_quoted(maker)}.", remedy, place)
    return Change(f"{said}.", remedy)


def _roles(trace: TraceSummary) -> Counter[str]:
    return Counter(trace.peaks[0].by_role if trace.peaks else None)
