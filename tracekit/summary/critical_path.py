"""The critical path as it is shown: its split, its largest parts, and what bounds it."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import NODE_PREFIX, microseconds
from tracekit.analysis.host_time import BETWEEN_OPERATORS
from tracekit.analysis.kernel_names import short_name
from tracekit.analysis.lines.causes import LineMap
from tracekit.analysis.module_tree import ModuleTree
from tracekit.analysis.replay.causes import Cause
from tracekit.analysis.replay.changes import setting_up_time
from tracekit.analysis.replay.graph import Graph
from tracekit.analysis.replay.links import Reason
from tracekit.analysis.replay.path import BEFORE_WORK, NO_EVENT, Path, Totals
from tracekit.analysis.replay.replayer import Replayer
from tracekit.store.notes import Note
from tracekit.trace.arrays import Array, at, covered, distinct, largest, union
from tracekit.trace.kinds import Kind
from tracekit.trace.table import Trace
from tracekit.wording import counted, shortened

MOST_PARTS = 30
_KINDS: dict[int, str] = {
    Kind.ANNOTATION: "annotation",
    Kind.OPERATOR: "operator",
    Kind.RUNTIME: "runtime",
    Kind.KERNEL: "kernel",
    Kind.COPY: "copy",
    Kind.MEMSET: "copy",
}
_CAUSES = {
    Cause.COMPUTE: "compute on the CPU",
    Cause.COMMUNICATION: "communication",
    Cause.COPIES: "copies",
    Cause.LAUNCHING: "the host launching work",
    Cause.DATA: "data loading",
    Cause.PYTHON: "Python outside operators",
    Cause.UNKNOWN: "something that the trace does not show",
}
_KERNELS = "the device's kernels"
_WAITS = {
    Reason.STREAM_WAIT: "between streams",
    Reason.BLOCKING_CALL: "of the host for the device",
    Reason.THREAD: "between threads",
    Reason.LOADER: "for the DataLoader's workers",
}
# A second cause, or a single event, is worth naming from this share on.
_NOTABLE_SHARE = 0.15
_MOST_NAMED = int(1 / _NOTABLE_SHARE)
_LONGEST_NAME = 48


class Part(Struct, gc=False):
    """`kind` is kernel, copy, operator, annotation, runtime or gap; or module, phase or line."""

    name: str
    kind: str
    us: float


class CriticalPath(Struct, kw_only=True):
    """`by_cause_us` adds up to `total_us`, which is the recorded time.

    `top` has the events with most time of their own on the path. In the other lists, the largest
    operators, modules and lines also get the time of the work that they launch. `bound_by`
    and `sentence` leave out steps that compile, a wait for work from before the recording, and the
    profiler's cost where that is known. `sentence_by_cause_us` is then the split that they go by,
    and `sentence_path` says of which path.
    """

    total_us: float
    by_cause_us: dict[str, float]
    bound_by: str
    sentence: str
    top: list[Part]
    by_operator: list[Part]
    by_phase: list[Part]
    by_module: list[Part] | None
    by_line: list[Part] | None
    inferred_waits: int
    note: Note | None
    sentence_path: str | None = None
    sentence_by_cause_us: dict[str, float] | None = None


def critical_path(
    replayer: Replayer, tree: ModuleTree | None, lines: LineMap | None, *, parts: bool = True
) -> CriticalPath | None:
    """Without `parts`, it is not split by operator, phase, module or line."""
    events, path = replayer.events, replayer.path()
    trace, host, totals = events.trace, events.trace.host, path.totals()
    if not totals.by_cause.any():
        return None
    by_line = _by_line(path, lines) if lines and parts else None
    by_module = _by_module(path, totals, tree) if tree and parts else None
    # Taking the profiler's cost out spares long pauses, and so would swell the waits among them.
    unprofiled = None if _waiting_share(replayer) else replayer.unprofiled_path()
    since, part = _steady_part(replayer)
    path = unprofiled or path
    steady = path.totals(since) if unprofiled or since else totals
    if not steady.by_cause.any():
        steady, since, part = totals, None, ""
    top = _events(trace, totals, MOST_PARTS)
    title = f"{'unprofiled ' if unprofiled else ''}critical path{part}"
    largest_parts = top if steady is totals else _events(trace, steady, _MOST_NAMED)
    cause, sentence = _bound(replayer, path, steady, largest_parts, since, title)

    def split(kind: str, label: Array, names: Sequence[str]) -> list[Part]:
        """The largest parts, given each host row's index into `names`, or -1."""
        time = totals.by_label(trace.issuer, label, len(names))
        return [Part(names[i], kind, microseconds(time[i])) for i in largest(time, MOST_PARTS)]

    return CriticalPath(
        total_us=microseconds(totals.by_cause.sum()),
        by_cause_us=_by_cause(totals),
        bound_by=cause.label,
        sentence=sentence,
        top=top,
        by_operator=split("operator", at(host.name, host.operator, -1), trace.names)
        if parts
        else [],
        by_phase=split("phase", events.phase, events.phase_names) if parts else [],
        by_module=by_module,
        by_line=by_line,
        inferred_waits=sum(replayer.graph.inferred_waits.values()),
        note=inference_note(replayer.graph),
        sentence_path=None if steady is totals else title,
        sentence_by_cause_us=None if steady is totals else _by_cause(steady),
    )


def _by_cause(totals: Totals) -> dict[str, float]:
    return {each.label: microseconds(totals.by_cause[each]) for each in Cause}


def _waiting_share(replayer: Replayer) -> float:
    return replayer.timing.waiting_share if replayer.timing else 0


def _steady_part(replayer: Replayer) -> tuple[int | None, str]:
    """From when on the path tells of a usual step, and how to say so."""
    steps, device, points = (
        replayer.events.steps,
        replayer.events.trace.device,
        replayer.graph.points,
    )
    if steps.first:
        return int(steps.start[steps.first]), " after compiling"
    if len(steps) and len(device):
        row = device.start.argmin()
        first = int(points.begin(np.array(row)))
        if replayer.causes[first] == Cause.UNKNOWN and device.launch[row] >= 0:
            return int(points.time[first]), " once earlier work is done"
    return None, ""


def _by_module(path: Path, totals: Totals, tree: ModuleTree) -> list[Part]:
    """A call is no host row, so its Python is the own time of the row around it, if any."""
    trace, calls = path.graph.events.trace, tree.calls
    time = np.append(totals.by_label(trace.issuer, tree.of_host, len(tree.paths)), 0)
    holds_calls = np.zeros(len(trace.host) + 1, bool)
    around = trace.host.containing(calls.track, calls.start)
    holds_calls[around] = holds_calls[at(trace.host.parent, around, -1)] = True
    on = path.segments()
    pauses = holds_calls[on.host_row] & (on.device_row < 0)
    for track in distinct(calls.track).tolist():
        own, rows = pauses & (on.track == track), np.flatnonzero(calls.track == track)
        start, end, call = on.start[own], on.end[own], (calls.start[rows], calls.end[rows])
        np.subtract.at(
            time, at(tree.of_host, on.host_row[own], -1), covered(union(*call), start, end)
        )
        inside = covered(union(start, end), *call)
        np.add.at(time, calls.name[rows], inside)
        np.subtract.at(time, at(calls.name, calls.parent[rows], -1), inside)
    modules = largest(time[:-1], MOST_PARTS)
    return [Part(tree.paths[one], "module", microseconds(time[one])) for one in modules]


def _by_line(path: Path, lines: LineMap) -> list[Part]:
    """An operator or a kernel has one line. A pause may pass through many."""
    on = path.segments()
    pause = (on.device_row < 0) & ~lines.have_one_line(on.host_row)
    line = at(lines.of_host, on.host_row, -1)
    line = np.where(on.device_row < 0, line, at(lines.of_device, on.device_row, -1))
    time = lines.during(on.start[pause], on.end[pause])
    np.add.at(time, line[~pause], (on.end - on.start)[~pause])
    rows = largest(time[:-1], MOST_PARTS)
    return [Part(str(lines.sites[row]), "line", microseconds(time[row])) for row in rows]


def _events(trace: Trace, totals: Totals, most: int) -> list[Part]:
    """The events with most time of their own, by name."""
    parts, in_steps = [], 0
    for table, time in ((trace.host, totals.by_host_row), (trace.device, totals.by_device_row)):
        steps = np.flatnonzero(table.kind == Kind.STEP)
        by_name = np.zeros(len(trace.names), np.int64)
        np.add.at(by_name, table.name, time)
        np.subtract.at(by_name, table.name[steps], time[steps])
        in_steps += int(time[steps].sum())
        kind = np.zeros(len(trace.names), np.int8)
        kind.put(table.name, table.kind)
        for name in largest(by_name, most):
            us = microseconds(int(by_name[name]))
            parts.append(Part(trace.names[name], _KINDS[int(kind[name])], us))
    gaps = {
        BETWEEN_OPERATORS: totals.outside + in_steps,
        BEFORE_WORK: int(totals.before_device_row.sum()),
        NO_EVENT: totals.unseen,
    }
    parts += [Part(name, "gap", microseconds(gap)) for name, gap in gaps.items() if gap]
    return sorted(parts, key=lambda part: -part.us)[:most]


def _bound(
    replayer: Replayer, path: Path, totals: Totals, top: list[Part], since: int | None, title: str
) -> tuple[Cause, str]:
    """What takes most of the time, and a sentence that says so."""
    events, whole = path.graph.events, totals.by_cause.sum()
    shares = totals.by_cause / whole
    first, second = (Cause(c) for c in np.argsort(-shares, kind="stable")[:2].tolist())

    def called(cause: Cause) -> str:
        half = totals.by_cause[cause] / 2
        if cause == Cause.COMPUTE and totals.by_device_row[events.is_compute].sum() > half:
            return _KERNELS
        if cause == Cause.PYTHON and totals.by_host_row[events.compiling].sum() > half:
            return "compiling"
        if cause == Cause.LAUNCHING and setting_up_time(replayer, totals) > half:
            return "the host setting up and launching work"
        if cause == Cause.UNKNOWN and path.totals(since, cause).on_host > half:
            return "host time that the trace does not explain"
        return _CAUSES[cause]

    def notable(among: list[Part]) -> list[Part]:
        """Names in ## are those of generated wrappers, which mean nothing to the reader."""
        parts = (part for part in among if part.kind != "gap")
        return [p for p in parts if p.us * 1000 >= _NOTABLE_SHARE * whole and p.name[:2] != "##"]

    subject = "The step" if len(events.steps) else "The recording"
    # A wait for a core is traced as whatever was running, so one cause may hold them all.
    waiting = _waiting_share(replayer)
    if waiting and shares[first] - waiting < shares[second] and called(first) != _KERNELS:
        hidden = f"waits for a free core {waiting:.0%} of the time, which hides what bounds it"
        return Cause.UNKNOWN, f"{subject} {hidden}."
    verb = "is bound by" if shares[first] >= 0.5 else "spends most on"
    sentence = f"{subject} {verb} {called(first)}: {shares[first]:.0%} of the {title}"
    if first not in (Cause.DATA, Cause.PYTHON, Cause.UNKNOWN) and notable(top):
        for part in notable(_events(events.trace, path.totals(since, first), _MOST_NAMED))[:1]:
            name = shortened(shown_name(part), _LONGEST_NAME)
            share = f"{part.us * 1000 / whole:.0%}"
            amount = "all" if share == f"{shares[first]:.0%}" else f"with {share}"
            sentence += f", {amount} in {name}"
    if shares[second] - waiting >= _NOTABLE_SHARE:
        sentence += f". Another {shares[second]:.0%} goes to {called(second)}"
    return first, f"{sentence}."


def shown_name(part: Part) -> str:
    return short_name(part.name) if part.kind == "kernel" else part.name.removeprefix(NODE_PREFIX)


def inference_note(graph: Graph) -> Note | None:
    inferred = graph.inferred_waits
    if not inferred:
        return None
    which = " and ".join(f"{counted(count, 'wait')} {_WAITS[r]}" for r, count in inferred.items())
    stated = (graph.events.trace.markers.kind == Kind.SYNC).any()
    return Note(
        id="inferred-waits",
        message=f"Inferred from the order and times of events: {which}.",
        remedy=None
        if stated or set(inferred) <= {Reason.THREAD, Reason.LOADER}
        else "On CUDA, `tracekit record` or enable_cuda_sync_events=True records them.",
    )
