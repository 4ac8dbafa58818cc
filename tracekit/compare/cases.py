"""The comparison of one case: its verdict, and the explanation from its traces."""

from dataclasses import dataclass, replace

from msgspec.structs import asdict

from tracekit.compare import statistics
from tracekit.compare.changes import Reading, differences, time_changes
from tracekit.compare.costs import Costs
from tracekit.compare.lines import line_changes
from tracekit.compare.loops import mismatch
from tracekit.compare.memory import memory_changes
from tracekit.compare.model import Basis, CaseComparison, CaseSide, Change, ModuleChange
from tracekit.compare.shapes import drew_alike
from tracekit.compare.sides import Measured
from tracekit.compare.statistics import Estimate, Process
from tracekit.store.names import displayable
from tracekit.wording import counted

_WORTH_TELLING = 0.02


@dataclass(frozen=True)
class Standard:
    """What every case of a comparison is held to."""

    confidence: float
    tolerance: float
    interleaved: bool


def compare_case(before: Measured, after: Measured, standard: Standard) -> CaseComparison:
    found, basis = _step_times(before, after, standard)
    other_loop = mismatch(before.loop, after.loop)
    if found and other_loop:
        found = replace(found, interval=None)
    interval = found.interval if found else None
    verdict = statistics.verdict(interval, standard.tolerance)

    def readings(section: str) -> tuple[Reading, Reading]:
        if not (before.steps and after.steps):
            return Reading(steps=before.steps or 1), Reading(steps=after.steps or 1)
        if not found or basis != "unprofiled":
            return Reading(), Reading()
        quickest = not _is_of_means(found, standard)
        return (
            _reading(before, getattr(before.costs, section), found.before_us, quickest),
            _reading(after, getattr(after.costs, section), found.after_us, quickest),
        )

    def changes(section: str) -> list[Change]:
        if before.memory.snapshot or after.memory.snapshot:
            return []
        old, new = getattr(before.costs, section), getattr(after.costs, section)
        return time_changes(old, new, readings(section))

    remedy = None
    memory_only = bool(before.memory.snapshot and after.memory.snapshot)
    if verdict == "inconclusive" and not memory_only:
        remedy = other_loop or _remedy(before, after, found, standard)
    labels = dict.fromkeys(side.identity.label for side in (before, after))
    return CaseComparison(
        label=" → ".join(labels),
        scenario=after.identity.scenario,
        params=after.identity.params,
        rank=after.identity.rank,
        ratio=found.ratio if found else None,
        interval=interval,
        spread=("measured" if found.degrees else "assumed") if found and interval else None,
        same_loop=other_loop is None,
        verdict=verdict,
        basis=basis,
        remedy=remedy,
        before=_side(before, found.before_us if found else None),
        after=_side(after, found.after_us if found else None),
        differences=list(differences(before.machine, after.machine)),
        notes=_notes(before, after, found, standard),
        phases=changes("phases"),
        lines=line_changes(before.costs, after.costs, readings("lines")),
        modules=_described(changes("modules"), before, after),
        operators=changes("operators"),
        kernels=changes("kernels"),
        memory=memory_changes(before.memory, after.memory, standard.confidence),
        memory_only=memory_only,
    )


def _described(changes: list[Change], before: Measured, after: Measured) -> list[ModuleChange]:
    """A module is described as it is afterwards, unless it has vanished."""
    known = {module.path: module for module in before.modules + after.modules}
    described = [ModuleChange(**asdict(change)) for change in changes]
    for change in described:
        if module := known.get(change.name):
            change.parent, change.kind = module.parent, module.kind
    return described


def _step_times(
    before: Measured, after: Measured, standard: Standard
) -> tuple[Estimate | None, Basis | None]:
    if before.processes and after.processes:
        samples = _with_luck(before, after), _with_luck(after, before)
        return statistics.estimate(
            *samples, standard.confidence, standard.interleaved
        ), "unprofiled"
    if bool(before.steps) != bool(after.steps) or not (before.profiled_us and after.profiled_us):
        return None, None
    found = Estimate(before.profiled_us, after.profiled_us, None)
    return found, "profiled steps" if before.steps else "whole trace"


def _with_luck(side: Measured, other: Measured) -> list[Process]:
    """Where shapes change, the quickest step is a matter of the draw, unless both drew alike."""
    if side.sizes is None:
        return side.processes
    alike = drew_alike(side.sizes, other.sizes)
    return [p._replace(luck=0.0 if alike else max(p.luck, p.luck_of_draw)) for p in side.processes]


def _is_of_means(found: Estimate, standard: Standard) -> bool:
    return found.uneven and standard.interleaved and found.degrees is not None


def _reading(side: Measured, costs: Costs, step_us: float, quickest: bool) -> Reading:
    """Read a trace as its step time was read, and scale its host times to add up to that time.

    One process was traced, and it may have run several times slower than the rest. With a device,
    host times do not add up to the step, so they stay as traced.
    """
    plain = Reading(quickest)
    traced_us = sum(plain.us(cost, "host") for cost in costs.values())
    if side.costs.kernels or not traced_us:
        return plain
    return Reading(quickest, step_us / traced_us)


def _side(side: Measured, step_us: float | None) -> CaseSide:
    waited = [process.with_waits_us for process in side.processes if process.with_waits_us]
    return CaseSide(
        label=side.identity.label,
        path=side.path and displayable(side.path),
        step_us=step_us,
        process_us=[process.quickest_us for process in side.processes],
        with_waits_us=sum(waited) / len(waited) if waited else None,
        steps=side.steps,
        loop=side.loop.stored,
        captured_in=side.graphs.captured_in if side.graphs else [],
    )


def _remedy(before: Measured, after: Measured, found: Estimate | None, standard: Standard) -> str:
    fewest = min(len(before.processes), len(after.processes))
    if not fewest:
        return (
            "A verdict needs unprofiled timings, and a trace alone has none. Compare the "
            "scripts, or runs from `tracekit record`."
        )
    if found is None or found.degrees is None:
        return (
            "One process on a side can tell only a large change from noise. Time more processes "
            "on both, with --processes 6."
        )
    if found.uneven and not standard.interleaved:
        return "Compare the scripts, which interleaves their processes."
    needed = statistics.processes_to_settle(found, fewest, standard.tolerance, standard.confidence)
    if needed is None:
        return "The processes differ too much for more of them to help. Use a quieter machine."
    return f"About {needed} processes a side should settle it: use --processes {needed}."


def _notes(
    before: Measured, after: Measured, found: Estimate | None, standard: Standard
) -> list[str]:
    notes = []
    if found and found.interval and found.uneven:
        notes.append(
            "Only some steps changed, so the ratio is of mean times, and not of the quickest."
            if _is_of_means(found, standard)
            else "Mean times changed otherwise than the quickest: either only some steps changed, "
            "or one run had a busier machine. The interval covers both."
        )
    if before.identity.params != after.identity.params:
        notes.append(f"The parameters differ: {before.identity.in_full}; {after.identity.in_full}.")
    for name, side, other in (("Before", before, after), ("After", after, before)):
        if side.memory.snapshot:
            if not other.memory.snapshot:
                notes.append(f"{name}: a snapshot counts bytes as requested, before rounding.")
        elif not side.steps:
            notes.append(f"{name}: the trace marks no steps, so whole traces are compared.")
        elif side.costs.left_out > _WORTH_TELLING and not side.processes:
            notes.append(
                f"{name}: {side.costs.left_out:.0%} of the traced time lies outside its "
                f"{counted(side.steps, 'whole step')}, and is left out."
            )
        for what in ("lines", "modules", "kernels"):
            if getattr(other.costs, what) and not getattr(side.costs, what):
                notes.append(f"{name}: the trace has no {what}, so they are not compared.")
        if other.memory.devices and not side.memory.devices:
            notes.append(f"{name}: the trace has no memory events, so memory is not compared.")
        if side.graphs and (side.graphs.unpaired_us or side.graphs.is_capture):
            notes.append(f"{name}: {side.graphs.description}")
        notes += [f"{name}: {warning}" for warning in side.warnings]
    return notes
