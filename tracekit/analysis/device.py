"""Where the device's time goes."""

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import Attribution, microseconds
from tracekit.analysis.idle import CAUSES, Gaps, HostActivity, host_activities
from tracekit.analysis.kernel_names import KernelClass
from tracekit.analysis.timing import median
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, covered, sum_by


class Breakdown(Struct, kw_only=True):
    """Compute, the two exposed times and idle time add up to the span."""

    span_us: float | None = None
    compute_us: float | None = None
    exposed_communication_us: float | None = None
    exposed_copy_us: float | None = None
    idle_us: float | None = None
    communication_us: float | None = None
    communication_overlap: float | None = None


class Step(Breakdown, kw_only=True):
    """The span runs from the end of the earlier steps' device work to the end of this one's."""

    number: str
    host_us: float
    stub: bool


class Extremes(Struct):
    median: float
    max: float


class Device(Breakdown, kw_only=True):
    """All None when the trace has no device work. `by_device` is filled if there are several."""

    total_us: float | None = None
    busy_us: float | None = None
    unattributed_us: float | None = None
    names: list[str] = []
    class_us: dict[str, float] | None = None
    idle_by_cause_us: dict[str, float] | None = None
    host_while_idle: list[HostActivity] = []
    launch_delay_us: Extremes | None = None
    queue_depth: Extremes | None = None
    by_device: dict[str, Breakdown] = {}


def device_time(events: Attribution, gaps: Gaps) -> tuple[Device, list[Step]]:
    trace, device, steps = events.trace, events.trace.device, events.steps
    figures: list[dict[str, float | None]] = [{}] * (len(steps) + 1)
    if len(device):
        start, end = _step_windows(events)
        start, end = np.append(start, events.busy[0][0]), np.append(end, events.busy[1][-1])
        figures = _breakdowns(events, np.ones(len(device), bool), start, end)
    by_step = [
        Step(number=number, host_us=microseconds(time), stub=index >= steps.whole, **figures[index])
        for index, (number, time) in enumerate(
            zip(steps.numbers, steps.end - steps.start, strict=True)
        )
    ]
    if not len(device):
        return Device(), by_step
    duration = device.duration
    by_class = sum_by(events.kernel_class, duration, len(KernelClass))
    delay, depth = _launch_figures(events)
    used = _devices(events)
    gpus = [trace.gpus.get(number) for number in used if isinstance(number, int)]
    whole = Device(
        **figures[-1],
        total_us=microseconds(duration.sum()),
        busy_us=microseconds(arrays.length(events.busy)),
        unattributed_us=microseconds(duration[device.operator < 0].sum()),
        names=list(dict.fromkeys(gpu.name for gpu in gpus if gpu and gpu.name)),
        class_us={
            KernelClass(k).label: microseconds(by_class[k]) for k in arrays.largest(by_class)
        },
        idle_by_cause_us=dict(
            zip(CAUSES, map(microseconds, gaps.by_cause.sum(axis=0)), strict=True)
        ),
        host_while_idle=host_activities(events, gaps),
        launch_delay_us=delay,
        queue_depth=depth,
        by_device={
            str(number): Breakdown(**_breakdowns(events, rows, start[-1:], end[-1:])[0])
            for number, rows in used.items()
            if len(used) > 1
        },
    )
    return whole, by_step


def _devices(events: Attribution) -> dict[int | str, Array]:
    """Which device events each device ran."""
    track = events.trace.device.track
    process = [process for process, _ in events.trace.tracks]
    used = dict.fromkeys(process[index] for index in arrays.distinct(track).tolist())
    return {number: np.array([p == number for p in process])[track] for number in used}


def _step_windows(events: Attribution) -> tuple[Array, Array]:
    device, step = events.trace.device, events.device_step
    in_step = step >= 0
    first = device.start[in_step].min() if in_step.any() else 0
    ends = np.full(len(events.steps), first)
    np.maximum.at(ends, step[in_step], device.end[in_step])
    edges = np.maximum.accumulate(np.append(first, ends))
    return edges[:-1], edges[1:]


def _breakdowns(
    events: Attribution, rows: Array, start: Array, end: Array
) -> list[dict[str, float | None]]:
    """The fields of a `Breakdown` for each window, from the chosen device events."""
    device = events.trace.device

    def time_of(wanted: Array) -> Array:
        return covered(arrays.union(device.start[wanted], device.end[wanted]), start, end)

    computing = rows & events.is_compute
    communicating = rows & (events.kernel_class == KernelClass.COLLECTIVE)
    compute, communication, busy = time_of(computing), time_of(communicating), time_of(rows)
    either = time_of(computing | communicating) if communication.any() else compute
    columns = {
        "span_us": end - start,
        "compute_us": compute,
        "exposed_communication_us": either - compute,
        "exposed_copy_us": busy - either,
        "idle_us": end - start - busy,
        "communication_us": communication,
    }
    hidden = (communication - either + compute).tolist()
    return [
        {name: microseconds(column[index]) for name, column in columns.items()}
        | {"communication_overlap": hidden[index] / time if time else None}
        for index, time in enumerate(communication.tolist())
    ]


def _launch_figures(events: Attribution) -> tuple[Extremes | None, Extremes | None]:
    """The wait from a launch's return to its work's start, and the work queued at each launch."""
    device = events.trace.device
    rows = np.flatnonzero(device.launch >= 0)
    if not len(rows):
        return None, None
    started = device.start[rows]
    delay = np.maximum(started - events.trace.host.end[device.launch[rows]], 0)
    launched = np.sort(events.launch_time[rows])
    queued = np.arange(len(rows)) - np.searchsorted(np.sort(started), launched, "right")
    queued = np.maximum(queued, 0)
    return (
        Extremes(microseconds(median(delay)), microseconds(delay.max())),
        Extremes(median(queued), int(queued.max())),
    )
