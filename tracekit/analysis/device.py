"""Where the device's time goes."""

from typing import Any

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import Attribution, microseconds
from tracekit.analysis.gpus import Gpus
from tracekit.analysis.idle import Gaps, HostActivity, host_activities
from tracekit.analysis.kernel_names import KernelClass
from tracekit.analysis.lines.causes import LineMap
from tracekit.analysis.operators import graph_launches
from tracekit.analysis.timing import median
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at, sum_by

_Figures = dict[str, Any]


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
    """The span runs from the end of the earlier steps' device work to the end of this one's.
    `time_us` is the step's time, on the host and the device together."""

    number: str
    time_us: float
    host_us: float
    stub: bool
    compiling: bool = False


class Extremes(Struct):
    median: float
    max: float


class Device(Breakdown, kw_only=True):
    """All None when the trace has no device work.

    With several GPUs, times along the clock are those of the mean one, and `by_device` has each.
    The amounts of work are sums over all: `total_us`, and its parts by class, with no operator,
    and `opaque_us`, which has no operator or is replayed by a graph with no known capture.
    """

    count: int | None = None
    total_us: float | None = None
    busy_us: float | None = None
    unattributed_us: float | None = None
    opaque_us: float | None = None
    names: list[str] = []
    class_us: dict[str, float] | None = None
    idle_by_cause_us: dict[str, float] | None = None
    host_while_idle: list[HostActivity] = []
    launch_delay_us: Extremes | None = None
    queue_depth: Extremes | None = None
    by_device: dict[str, Breakdown] = {}
    outside_steps: Breakdown | None = None

    @property
    def needs_kernels(self) -> bool:
        """Whether the operator table explains less than half of the work."""
        return (self.opaque_us or 0) > (self.total_us or 0) / 2


def device_time(
    events: Attribution, gaps: Gaps, lines: LineMap | None = None, *, in_detail: bool = True
) -> tuple[Device, list[Step]]:
    """`in_detail` adds the device's time in each step, why it waits, and how launches queue."""
    no_figures: list[_Figures] = [{}] * len(events.steps)
    if not len(events.trace.device):
        return Device(), _steps(events, no_figures)
    start, end = events.busy[0][:1], events.busy[1][-1:]
    if not in_detail:
        whole = _times(events, gaps.gpus, start, end)
        return _overall(events, gaps.gpus, whole), _steps(events, no_figures)
    times = _times(events, gaps.gpus, *map(np.append, events.step_windows, (start, end)))
    in_steps, whole = times[..., :-1], times[..., -1:]
    summary = _overall(events, gaps.gpus, whole)
    summary.idle_by_cause_us = gaps.mean_by_cause_us()
    summary.host_while_idle = host_activities(events, gaps, lines)
    summary.launch_delay_us, summary.queue_depth = _launch_figures(events, gaps.gpus)
    if len(events.steps):
        outside = whole - in_steps.sum(axis=2, keepdims=True)
        summary.outside_steps = Breakdown(**_mean_gpu(outside)[0])
    return summary, _steps(events, _mean_gpu(in_steps))


def _overall(events: Attribution, gpus: Gpus, times: Array) -> Device:
    trace, duration = events.trace, events.trace.device.duration
    by_class = sum_by(events.kernel_class, duration, len(KernelClass))
    no_operator = trace.device.operator < 0
    replayed = at(graph_launches(trace), trace.issuer, False)
    models = filter(None, map(trace.gpu, gpus.ids))
    return Device(
        **_mean_gpu(times)[0],
        count=gpus.count,
        total_us=microseconds(duration.sum()),
        busy_us=microseconds(sum(map(arrays.length, gpus.busy)) / gpus.count),
        unattributed_us=microseconds(duration[no_operator].sum()),
        opaque_us=microseconds(duration[no_operator | replayed].sum()),
        names=list(dict.fromkeys(model.name for model in models if model.name)),
        class_us={
            KernelClass(k).label: microseconds(by_class[k]) for k in arrays.largest(by_class)
        },
        by_device={
            str(number): Breakdown(**_mean_gpu(times[:, [index]])[0])
            for index, number in enumerate(gpus.ids)
            if gpus.count > 1
        },
    )


def _steps(events: Attribution, figures: list[_Figures]) -> list[Step]:
    steps = events.steps
    times = zip(events.step_time.tolist(), steps.duration.tolist(), strict=True)
    return [
        Step(
            number=steps.numbers[index],
            time_us=microseconds(time),
            host_us=microseconds(on_host),
            stub=index >= steps.whole,
            compiling=index < steps.first,
            **figures[index],
        )
        for index, (time, on_host) in enumerate(times)
    ]


def _times(events: Attribution, gpus: Gpus, start: Array, end: Array) -> Array:
    """The nanoseconds of `Breakdown`'s times, in its order, by GPU and by window."""
    communicating = events.kernel_class == KernelClass.COLLECTIVE
    busy, compute = gpus.time(None, start, end), gpus.time(events.is_compute, start, end)
    communication, either = np.zeros_like(busy), compute
    if communicating.any():
        communication = gpus.time(communicating, start, end)
        either = gpus.time(events.is_compute | communicating, start, end)
    span = np.broadcast_to(end - start, busy.shape)
    return np.array([span, compute, either - compute, busy - either, span - busy, communication])


def _mean_gpu(times: Array) -> list[_Figures]:
    """The fields of a `Breakdown` for each window."""
    figures = []
    for means in times.mean(axis=1).T.tolist():
        _, _, exposed, _, _, communication = means
        overlap = (communication - exposed) / communication if communication else None
        values = [*map(microseconds, means), overlap]
        figures.append(dict(zip(Breakdown.__struct_fields__, values, strict=True)))
    return figures


def _launch_figures(events: Attribution, gpus: Gpus) -> tuple[Extremes | None, Extremes | None]:
    """The wait from a launch's return to its work's start, and the work queued at each launch."""
    device = events.trace.device
    launched = device.launch >= 0
    if not launched.any():
        return None, None
    delay = np.maximum(device.start[launched] - events.trace.host.end[device.launch[launched]], 0)
    depths = []
    for own in gpus.rows:
        rows = own & launched
        launches, starts = np.sort(events.launch_time[rows]), np.sort(device.start[rows])
        depths.append(np.arange(len(starts)) - np.searchsorted(starts, launches, "right"))
    queued = np.maximum(np.concatenate(depths), 0)
    return (
        Extremes(microseconds(median(delay)), microseconds(delay.max())),
        Extremes(median(queued), int(queued.max())),
    )
