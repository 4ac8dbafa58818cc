"""Why the device waits."""

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import NODE_PREFIX, PHASES, Attribution, microseconds
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, Intervals, at, covered, sum_by
from tracekit.trace.kinds import RUNTIME_PREFIXES, Kind

CAUSES = ("host", "synchronisation", "stream_wait", "kernel_gaps", "unknown")
BETWEEN_OPERATORS = "(between operators)"

_BLOCKING_CALL = (
    r"^(cu|cuda|hip)((Device|Stream|Event|Ctx)Synchronize|Memcpy(WithStream|[DH]to[DH])?|Free)"
    r"(_v\d|_pts[zd])?$"
)
_SHORT_GAP_NS = 30_000
_MOST_ACTIVITIES = 10


class HostActivity(Struct):
    """What the host was doing while the device waited for it."""

    name: str
    phase: str | None
    idle_us: float


class Gaps(Struct, frozen=True):
    """The times between device work, each split over `CAUSES` in a row of `by_cause`.

    A gap's synchronisation share comes first in it. `syncs` are the host rows of blocking calls,
    and `sync_cost` the idle time that each caused.
    """

    start: Array
    end: Array
    by_cause: Array
    syncs: Array
    sync_cost: Array

    @property
    def waiting_for_host(self) -> Intervals:
        waited = self.by_cause[:, CAUSES.index("host")]
        return (self.end - waited)[waited > 0], self.end[waited > 0]


def find_gaps(events: Attribution) -> Gaps:
    device = events.trace.device
    start, end = events.busy[1][:-1], events.busy[0][1:]
    following = arrays.lookup(device.start, end)
    preceding = arrays.lookup(device.end, start)
    launch = device.launch[following]
    length = end - start
    late = (launch >= 0) & (at(events.trace.host.end, launch, 0) > start)
    syncs, lead = blocking_calls(events)
    # A late launch ends the gap, so the last call to block before that launch is the one to blame.
    blamed = (
        np.searchsorted(events.trace.host.end[syncs], events.launch_time[following], "right") - 1
    )
    blamed = np.maximum.accumulate(blamed)
    # Blocking threw away the host's lead, which would have hidden that much of the later gaps.
    late_time = length * late
    earlier = np.cumsum(late_time) - late_time
    earlier -= earlier[np.searchsorted(blamed, blamed)]
    from_sync = np.clip(at(lead, blamed, 0) - earlier, 0, late_time)
    queued = ~late & (launch >= 0)
    handed_over = device.track[following] != device.track[preceding]
    stream_wait = queued & handed_over
    short = ~late & ~stream_wait & (length <= _SHORT_GAP_NS)
    unknown = ~(late | stream_wait | short)
    by_cause = [
        late_time - from_sync,
        from_sync,
        *(length * m for m in (stream_wait, short, unknown)),
    ]
    cost = sum_by(blamed + 1, from_sync, len(syncs) + 1)[1:]
    return Gaps(start, end, np.stack(by_cause, axis=1), syncs, cost)


def blocking_calls(events: Attribution) -> tuple[Array, Array]:
    """The calls that waited for the device in order of their ends, and how long each waited."""
    trace, host = events.trace, events.trace.host
    blocking = trace.named(host, _BLOCKING_CALL, starting=RUNTIME_PREFIXES) & (
        host.kind == Kind.RUNTIME
    )
    # An "asynchronous" copy into pageable memory returns only when it is done.
    read_back = trace.device.launch[trace.named(trace.device, r"^Memcpy DtoH.*Pageable")]
    blocking[read_back[read_back >= 0]] = True
    rows = np.flatnonzero(blocking)
    rows = rows[np.argsort(host.end[rows], kind="stable")]
    waited = covered(events.busy, host.start[rows], host.end[rows])
    rows = rows[waited > 0]
    return rows, host.end[rows] - host.start[rows]


def host_activities(events: Attribution, gaps: Gaps) -> list[HostActivity]:
    trace, host = events.trace, events.trace.host
    launches = trace.device.launch
    launching = np.bincount(host.track[launches[launches >= 0]], minlength=len(trace.tracks)) > 0
    rows = events.activities[launching[host.track[events.activities]]]
    rows = rows[np.argsort(host.start[rows], kind="stable")]
    # Where threads overlap, the time goes to the one that began first.
    end = np.maximum.accumulate(host.end[rows])
    start = np.maximum(host.start[rows], np.append(0, end)[:-1])
    waiting = gaps.waiting_for_host
    key = host.name[rows].astype(np.int64) * len(PHASES) + events.inferred_phase[rows]
    idle = sum_by(key, covered(waiting, start, end), 0)
    found = [
        HostActivity(
            trace.names[key // len(PHASES)].removeprefix(NODE_PREFIX),
            PHASES[key % len(PHASES)],
            microseconds(idle[key]),
        )
        for key in arrays.largest(idle, _MOST_ACTIVITIES)
    ]
    if between := arrays.length(waiting) - int(idle.sum()):
        found.append(HostActivity(BETWEEN_OPERATORS, None, microseconds(between)))
    return sorted(found, key=lambda activity: -activity.idle_us)
