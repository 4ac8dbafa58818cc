"""What each piece of the graph is spent on."""

import numpy as np

from tracekit.analysis.attribution import DATA
from tracekit.analysis.kernel_names import KernelClass
from tracekit.analysis.replay.graph import LONGEST_LATENCY_NS, Graph
from tracekit.analysis.replay.links import Reason
from tracekit.analysis.replay.points import GLOO_PREFIX, ORIGIN, POINT_TO_POINT, of_owners
from tracekit.analysis.replay.threads import WAKING_NS
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Code, Kind

# A pause this long is work or a sleep of its own, and no way from one operator to the next.
LONG_PAUSE_NS = 1_000_000
# Dispatch takes microseconds, and in an operator that wraps Python a millisecond or two. One that
# is silent for this long between its launches does something else, or its calls were not recorded.
_LONGEST_DISPATCH_NS = 5_000_000


class Cause(Code):
    COMPUTE = 0
    COMMUNICATION = 1
    COPIES = 2
    LAUNCHING = 3
    DATA = 4
    PYTHON = 5
    UNKNOWN = 6

    @property
    def label(self) -> str:
        return self.name.lower()


def piece_causes(graph: Graph) -> Array:
    events, points = graph.events, graph.points
    trace, first = events.trace, points.first_on_device
    launches = trace.api_calls("Launch")
    drives_device = bool(len(trace.device) or (launches & (trace.host.kind == Kind.RUNTIME)).any())
    causes = np.empty(len(points), np.int8)
    of_owners(_row_causes(graph, drives_device), points.owner, causes[:first])
    causes[first::2] = Cause.LAUNCHING
    runs = causes[first + 1 :: 2]
    runs[:] = Cause.COPIES
    runs[events.kernel_class == KernelClass.COLLECTIVE] = Cause.COMMUNICATION
    runs[events.is_compute] = Cause.COMPUTE
    for track, lane in points.threads.items():
        if graph.threads.gloo[track] and track != graph.threads.caller:
            causes[lane] = Cause.COMMUNICATION
        elif drives_device and track in graph.threads.autograd:  # The engine runs no Python.
            causes[lane][points.owner[lane] < 0] = Cause.LAUNCHING
    long, time = graph.long_pieces
    launching = causes[long] == Cause.LAUNCHING
    causes[long[launching & (long >= first)]] = Cause.UNKNOWN
    if (on_host := launching & (long < first)).any():
        rows = points.owner[long[on_host]]
        causes[long[on_host]] = _long_launching(graph, rows, time[on_host], launches)
    causes[_waits_for_stages(graph)] = Cause.UNKNOWN
    if graph.threads.gloo.any():
        links = graph.links
        woken = links[graph.holds & (links.reason == Reason.THREAD) & (graph.delay < WAKING_NS)]
        by_collective = causes[woken.source] == Cause.COMMUNICATION
        causes[woken.target[by_collective & (woken.during == woken.target)]] = Cause.COMMUNICATION
    causes[ORIGIN] = Cause.UNKNOWN
    return causes


def _row_causes(graph: Graph, drives_device: bool) -> Array:
    """The cause of each host row's own time, and last that of the time outside any."""
    events, host = graph.events, graph.events.trace.host
    # With runtime calls alone, the pauses hold operators that were not recorded.
    outside = Cause.PYTHON if (host.kind != Kind.RUNTIME).any() else Cause.UNKNOWN
    operator = Cause.LAUNCHING if drives_device else Cause.COMPUTE
    causes = np.array([outside, outside, operator, Cause.LAUNCHING], np.int8).take(host.kind)
    communicates = events.starting(GLOO_PREFIX if drives_device else (GLOO_PREFIX, "c10d::"))
    if communicates.any():
        causes[host.within(communicates)] = Cause.COMMUNICATION
    causes[events.phase == DATA] = Cause.DATA
    if len(events.compile_rows):
        causes[events.compiling] = Cause.PYTHON
    return np.append(causes, np.int8(outside))


def _long_launching(graph: Graph, rows: Array, time: Array, launches: Array) -> Array:
    """What takes long is no mere dispatch: the CPU computes, stages a copy or just waits."""
    trace, host = graph.events.trace, graph.events.trace.host
    launches = np.append(launches, False)
    launches[trace.device.launch] = True
    calls = np.flatnonzero(launches[:-1])
    launching = np.append(calls, len(host))[np.searchsorted(calls, rows)] <= host.last[rows]
    kind = at(host.kind, rows, Kind.STEP)
    copies, waits = (
        trace.api_calls(pattern)[rows] & (kind == Kind.RUNTIME)
        for pattern in ("Memcpy", "Synchronize|Wait|Finish")
    )
    silent = (kind == Kind.OPERATOR) & (time > _LONGEST_DISPATCH_NS)
    return np.select(
        [(kind == Kind.OPERATOR) & ~launching, copies, waits | silent | (rows < 0)],
        [Cause.COMPUTE, Cause.COPIES, Cause.UNKNOWN],
        Cause.LAUNCHING,
    )


def _waits_for_stages(graph: Graph) -> Array:
    """A stage's pause that waits for its device, and then goes on, waits for the other stages."""
    links, trace = graph.links, graph.events.trace
    late = (links.reason == Reason.BLOCKING_CALL) & graph.holds & (graph.delay > LONGEST_LATENCY_NS)
    if not late.any() or not trace.named(trace.device, POINT_TO_POINT).any():
        return np.zeros(0, np.int64)
    kind = at(trace.host.kind, graph.points.owner[links.target[late]], Kind.STEP)
    pauses: Array = links.target[late][kind == Kind.STEP]
    return pauses
