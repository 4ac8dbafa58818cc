"""The little that a job's analysis needs from each rank's trace."""

import re
from math import prod

import numpy as np
from msgspec import Struct

from tracekit.analysis.arithmetic import item_bytes
from tracekit.analysis.attribution import DATA, NO_PHASE, OPTIMIZER, OTHER, Attribution
from tracekit.analysis.idle import BETWEEN_OPERATORS
from tracekit.analysis.kernel_names import KernelClass, short_name
from tracekit.analysis.kernels import NO_OPERATOR
from tracekit.trace.arrays import Array, at, covered, sum_by, union
from tracekit.trace.kinds import Kind

Series = tuple[str, str, int]
"""The process group, the collective's name, and its step or -1."""

_GROUP_KEYS = ("Process Group Name", "Process Group Ranks")
_KERNEL_NAME = re.compile(r"nccl\w*?Kernel_([A-Za-z]+)")


class Calls(Struct, frozen=True):
    """One series' collectives in the order of their launches. A size of -1 is unknown."""

    start: Array
    end: Array
    bytes: Array


class Digest(Struct, frozen=True):
    """Times are nanoseconds after `origin_ns`. The `*_ns` tables are keyed by clock: host, device.

    `recording` is set for tracekit's own cases, whose ranks need no guessing to be grouped.
    """

    path: str
    recording: str | None
    rank: int
    world_size: int | None
    origin_ns: int
    recorded_ns: int
    step_numbers: tuple[str, ...]
    step_ns: Array
    collectives: dict[Series, Calls]
    unlaunched: int
    phase_ns: dict[str, dict[str, int]]
    operator_ns: dict[str, dict[str, int]]


def digest(events: Attribution, path: str, rank: int, recording: str | None) -> Digest:
    trace, steps, device = events.trace, events.steps, events.trace.device
    kernels = np.flatnonzero(events.kernel_class == KernelClass.COLLECTIVE)
    launched = kernels[device.launch[kernels] >= 0]
    work = device.duration * (events.kernel_class != KernelClass.COLLECTIVE)
    host_phase, clock_time, between_operators = _host_clock(events)
    # A collective's own time is waiting, and a step's has the waiting between operators in it.
    own_work = (trace.host.kind != Kind.STEP) & ~events.starting(("gloo:", "nccl:"))
    on_host = _totals(trace.names, trace.host.name, trace.host.self_time * own_work)
    launcher = at(trace.host.name, device.operator, len(trace.names))
    return Digest(
        path=path,
        recording=recording,
        rank=rank,
        world_size=trace.world_size,
        origin_ns=trace.origin_ns,
        recorded_ns=events.extent[1] - events.extent[0],
        step_numbers=tuple(steps.numbers[: steps.whole]),
        step_ns=(steps.end - steps.start)[: steps.whole],
        collectives=_collectives(events, launched),
        unlaunched=len(kernels) - len(launched),
        phase_ns={
            "host": _totals(events.phase_names, host_phase, clock_time),
            "device": _totals(events.phase_names, events.device_phase, work),
        },
        operator_ns={
            "host": on_host | {BETWEEN_OPERATORS: between_operators},
            "device": _totals([*trace.names, NO_OPERATOR], launcher, work),
        },
    )


def _totals(names: list[str], group: Array, time: Array) -> dict[str, int]:
    sums = sum_by(group, time, 0)
    return {names[index]: int(sums[index]) for index in np.flatnonzero(sums).tolist()}


def _host_clock(events: Attribution) -> tuple[Array, Array, int]:
    """Phases and times that cover the host's clock, and the part of that outside any span.

    A rank can lose time in Python as well as in operators. Such a pause goes to its mark, or else
    to the forward or backward work that follows it.
    """
    host = events.trace.host
    rows = events.activities[np.argsort(host.start[events.activities], kind="stable")]
    reach = np.maximum.accumulate(np.append(events.extent[0], host.end[rows]))
    pause = np.maximum(host.start[rows] - reach[:-1], 0)
    around = host.containing(host.track[rows], reach[:-1] + pause // 2)
    marked, phase = at(events.phase, around, NO_PHASE), events.phase[rows]
    following = np.where((phase == DATA) | (phase == OPTIMIZER), OTHER, phase)
    # A pause during gloo's work is waiting for other ranks, and no time that this one lost.
    gloo = events.starting("gloo:")
    lost = pause - covered(union(host.start[gloo], host.end[gloo]), reach[:-1], reach[:-1] + pause)
    return (
        np.append(phase, np.where(marked == NO_PHASE, following, marked)),
        np.append(np.diff(reach) - pause, lost),
        int(lost[at(host.kind, around, Kind.STEP) == Kind.STEP].sum()),
    )


def _collectives(events: Attribution, kernels: Array) -> dict[Series, Calls]:
    """Collective kernels, and gloo's spans on the host."""
    trace, host, device = events.trace, events.trace.host, events.trace.device
    spans = np.flatnonzero(events.starting("gloo:"))
    caller = np.append(device.launch[kernels], spans)
    name, start, end, detail = (
        np.append(getattr(device, column)[kernels], getattr(host, column)[spans])
        for column in ("name", "start", "end", "detail")
    )
    step = events.steps.at_time(host.start[caller])
    step[step >= events.steps.whole] = -1
    described: dict[tuple[int, int], tuple[str, str, int]] = {}
    series: dict[Series, list[tuple[int, int, int]]] = {}
    for row in np.lexsort((start, host.start[caller])).tolist():
        key = name[row], detail[row]
        if key not in described:
            described[key] = _describe(trace.names[name[row]], trace.detail(detail[row]))
        group, label, size = described[key]
        size = size if size >= 0 else _callers_input(events, caller[row])
        series.setdefault((group, label, int(step[row])), []).append((start[row], end[row], size))
    return {key: Calls(*np.array(calls, np.int64).T) for key, calls in series.items()}


def _describe(name: str, detail: dict[str, object]) -> tuple[str, str, int]:
    group = " ".join(str(detail[key]) for key in _GROUP_KEYS if key in detail)
    kernel = _KERNEL_NAME.search(name)
    label = detail.get("Collective name") or (kernel[1] if kernel else short_name(name))
    counts = [
        n for key in ("In msg nelems", "Out msg nelems") if isinstance(n := detail.get(key), int)
    ]
    size = max(counts, default=0) * item_bytes(str(detail.get("dtype")))
    return group, str(label).removeprefix("gloo:"), size if 0 < size < 1 << 62 else -1


def _callers_input(events: Attribution, row: int) -> int:
    """The size of the first tensor given to the launch's `nccl:` or `gloo:` span, or -1."""
    trace = events.trace
    while row >= 0 and not trace.names[trace.host.name[row]].startswith(("nccl:", "gloo:")):
        row = trace.host.parent[row]
    detail = trace.detail(trace.host.detail[row]) if row >= 0 else {}
    try:
        size = int(prod(detail["Input Dims"][0])) * item_bytes(detail["Input type"][0])
    except (KeyError, IndexError, TypeError, ValueError):
        return -1
    return size if 0 < size < 1 << 62 else -1
