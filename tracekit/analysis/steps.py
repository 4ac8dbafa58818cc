"""The steps of the profiler or of a server, as intervals of host time."""

import numpy as np
from msgspec import Struct

from tracekit.analysis.server_steps import server_rows
from tracekit.trace.arrays import NEVER, Array, Intervals, covered, union
from tracekit.trace.kinds import STEP_PREFIX, Kind
from tracekit.trace.table import Trace

_STUB_SHARE = 0.1
# Less compiling than this, such as a cache lookup, leaves a step like the others.
_COMPILING_SHARE = 0.1
# The profiler takes some tens of microseconds to pass from one step to the next.
_BREAK_NS = 1_000_000


class Steps(Struct, frozen=True):
    """`whole` leaves out a last step that the end of the recording cut to a stub. `first` is the
    first step that is not spent compiling. Per-step figures are of the `steady` steps between."""

    numbers: list[str]
    start: Array
    end: Array
    whole: int
    first: int = 0
    of_server: bool = False

    def __len__(self) -> int:
        return len(self.start)

    @property
    def duration(self) -> Array:
        duration: Array = self.end - self.start
        return duration

    @property
    def steady(self) -> slice:
        return slice(self.first, self.whole)

    @property
    def count(self) -> int:
        """How many steps are steady."""
        return self.whole - self.first

    def steady_at(self, time: Array) -> Array:
        """The steady step that holds each time, counted from 0, or -1. A trace that marks no
        steps is one step."""
        if not len(self):
            return np.zeros(len(time), np.int64)
        step = self.at_time(time)
        return np.where((step >= self.first) & (step < self.whole), step - self.first, -1)

    def at_time(self, time: Array) -> Array:
        """The step that holds each time, or -1."""
        step = self.start.searchsorted(time, "right") - 1
        if len(self.start):
            step[time >= self.end.take(step)] = -1
        return step


def is_compilation(name: str) -> bool:
    return name == "dynamo" or name.endswith(
        ("(dynamo_timed)", "compile_inner", "entire_frame_compile")
    )


def compile_rows(trace: Trace) -> Array:
    """The outermost host rows in which `torch.compile` compiles."""
    return trace.host.outermost(trace.named(trace.host, is_compilation) & ~trace.host.detached)


def find_steps(trace: Trace, compiling: Array | None = None) -> Steps:
    """`compiling` are the trace's `compile_rows`, if they are at hand."""
    host = trace.host
    rows = np.flatnonzero(host.kind == Kind.STEP)
    rows = rows[np.argsort(host.start[rows], kind="stable")]
    start, end = host.start[rows], host.end[rows]
    numbers = [trace.names[name].removeprefix(STEP_PREFIX) for name in host.name[rows].tolist()]
    # A server that steps the profiler too leaves one more of its steps open at the end.
    if len(served := server_rows(trace)) >= max(len(rows) - 1, 1):
        return _server_steps(trace, served, Steps(numbers, start, end, len(rows)))
    stub = False
    if len(rows) > 1 and end[-1] - start[-1] < _STUB_SHARE * (end - start)[:-1].min():
        # A short step with as many events as the others is just a quick one.
        work = host.start[host.kind >= Kind.OPERATOR]
        in_last = int(((work >= start[-1]) & (work < end[-1])).sum())
        stub = in_last <= _STUB_SHARE * (len(work) - in_last) / (len(rows) - 1)
    whole = len(rows) - 1 if stub else len(rows)
    compiling = compile_rows(trace) if compiling is None else compiling
    if not len(compiling):
        return Steps(numbers, start, end, whole)
    compiled = covered(union(host.start[compiling], host.end[compiling]), start, end)
    steady = np.flatnonzero((compiled <= _COMPILING_SHARE * (end - start))[:whole])
    return Steps(numbers, start, end, whole, first=int(steady[0]) if len(steady) else 0)


def _server_steps(trace: Trace, rows: Array, profilers: Steps) -> Steps:
    """They keep the profiler's numbers if each lies in a step of its own."""
    start, end = trace.host.start[rows], trace.host.end[rows]
    around = profilers.at_time(start)
    if (np.diff(around, prepend=-1) > 0).all():
        numbers = [profilers.numbers[step] for step in around.tolist()]
    else:
        numbers = list(map(str, range(len(rows))))
    return Steps(numbers, start, end, len(rows), of_server=True)


def step_periods(trace: Trace, steps: Steps, launch_time: Array) -> Intervals:
    """When each step holds up the run. Every step time is the length of one of these.

    A step lasts until the device has done what it launched, which may be long after the host moved
    on, and it begins no sooner than the one before it is done.
    """
    device = trace.device
    if not (len(steps) and len(device)):
        return steps.start, steps.end
    step, done = steps.at_time(launch_time), steps.end.copy()
    in_step = step >= 0
    np.maximum.at(done, step[in_step], device.end[in_step])
    done = np.maximum.accumulate(done)

    # When the work that was queued before each step, and is no step's own, is over.
    free = np.zeros(len(steps) + 1, np.int64)
    outside = ~in_step & (device.launch >= 0)
    np.maximum.at(free, np.searchsorted(steps.start, launch_time[outside]), device.end[outside])
    first_work = device.start[step == 0].min(initial=done[0])
    free[0] = device.end[(device.launch < 0) & (device.start < first_work)].max(initial=free[0])
    if first_work > steps.end[0]:  # It was queued behind work that the trace does not show.
        free[0] = first_work
    first = done.copy()
    np.minimum.at(first, step[in_step], device.start[in_step])
    # Waiting for such work is not the step's time, but the host's own part always is.
    start = np.minimum(np.minimum(free[:-1], first), done - steps.duration)
    return np.maximum(np.maximum(start, steps.start), np.append(0, done[:-1])), done


def step_windows(trace: Trace, steps: Steps, launch_time: Array) -> Intervals:
    """Each step's time on the devices: from the end of earlier work to the end of its own.

    Earlier work is that of earlier steps, and what was launched outside any step before it. The
    first step, or one after a break, answers for no idle time before the host began it.
    """
    device, step = trace.device, steps.at_time(launch_time)
    in_step = step >= 0
    if not in_step.any():
        return steps.start, steps.start
    first = np.full(len(steps), NEVER)
    np.minimum.at(first, step[in_step], device.start[in_step])
    end = np.full(len(steps), first.min())
    np.maximum.at(end, step[in_step], device.end[in_step])
    end = np.maximum.accumulate(end)

    earlier = np.full(len(steps) + 1, device.start.min())
    outside = ~in_step & (device.launch >= 0)
    next_step = np.searchsorted(steps.start, launch_time[outside])
    np.maximum.at(earlier, next_step, device.end[outside])
    queued_before = (device.launch < 0) & (device.start < first.min())
    earlier[0] = device.end[queued_before].max(initial=earlier[0])
    earlier = np.maximum.accumulate(earlier[:-1])

    after_break = np.append(True, steps.start[1:] - steps.end[:-1] > _BREAK_NS)
    start = np.where(after_break, np.maximum(earlier, steps.start), earlier)
    start = np.minimum(start, np.minimum(first, end))
    return np.maximum(start, np.append(start[0], end[:-1])), end
