"""Why each GPU waits."""

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import NODE_PREFIX, Attribution, microseconds
from tracekit.analysis.gpus import Gpus
from tracekit.analysis.host_time import BETWEEN_OPERATORS
from tracekit.analysis.lines.causes import LineMap
from tracekit.trace import arrays
from tracekit.trace.arrays import NEVER, Array, Intervals, at, covered, sum_by
from tracekit.trace.kinds import Kind
from tracekit.trace.launches import CLOCK_SKEW_NS

CAUSES = ("host", "synchronisation", "stream_wait", "kernel_gaps", "unknown", "other_gpus")

BLOCKING_CALL = (
    r"^(cu|cuda|hip)((Device|Stream|Event|Ctx)Synchronize|Memcpy(WithStream|[DH]to[DH])?|Free)"
    r"(_v\d|_pts[zd])?$"
    r"|^ze\w+Synchronize$|^(ur|pi)(Events?Wait|QueueFinish)$"
    r"|^AscendCL@aclrt(Synchronize|Memcpy$)"
)
SHORT_GAP_NS = 30_000
_MOST_ACTIVITIES = 10


class HostActivity(Struct):
    """What the host was doing while the device waited for it, and the line with most of that."""

    name: str
    phase: str | None
    idle_us: float
    line: str | None = None


class Gaps(Struct, frozen=True):
    """The times between each GPU's work, each split over `CAUSES` in a row of `by_cause`.

    `gpu` indexes `gpus.ids`. A gap's synchronisation share comes first in it, and the host's ends
    at `issued`. `syncs` are the host rows of blocking calls, and `sync_cost` the idle time that
    each caused on the mean GPU.
    """

    gpus: Gpus
    gpu: Array
    start: Array
    issued: Array
    end: Array
    by_cause: Array
    syncs: Array
    sync_cost: Array

    @property
    def host_share(self) -> Array:
        return self.by_cause[:, CAUSES.index("host")]

    @property
    def waiting_for_host(self) -> Intervals:
        """Those of different GPUs may overlap."""
        waited = self.host_share > 0
        return (self.issued - self.host_share)[waited], self.issued[waited]

    def mean_by_cause_us(self) -> dict[str, float]:
        means = self.by_cause.sum(axis=0) / self.gpus.count
        found = dict(zip(CAUSES, map(microseconds, means), strict=True))
        if self.gpus.count == 1:
            del found["other_gpus"]
        return found


def find_gaps(events: Attribution) -> Gaps:
    gpus, host = Gpus(events.trace), events.trace.host
    syncs, lead = blocking_calls(events)
    cost = np.zeros(len(syncs), np.int64)
    parts = [np.zeros((4 + len(CAUSES), 0), np.int64)]
    for gpu, (own, busy) in enumerate(zip(gpus.rows, gpus.busy, strict=True)):
        start, end = np.append(events.busy[0][0], busy[1]), np.append(busy[0], events.busy[1][-1])
        start, end = start[end > start], end[end > start]
        rows = np.flatnonzero(own)
        issued, following = _issued(events, rows, start, end)
        late, queued = issued - start, end - issued
        if gpus.count > 1:
            late -= covered(_others_turn(events, syncs), start, issued)
            queued -= covered(events.busy, issued, end)
        # The last call to block before the late launch is the one to blame.
        launch = at(events.launch_time, following, NEVER)
        blamed = np.searchsorted(host.end[syncs], np.minimum(launch, end), "right") - 1
        blamed = np.maximum.accumulate(blamed)
        from_sync = _lost_lead(late, blamed, lead)
        cost += sum_by(blamed + 1, from_sync, len(syncs) + 1)[1:]
        holdups = _holdups(events, rows, following, start, issued, end)
        by_cause = [late - from_sync, from_sync, *(np.where(h, queued, 0) for h in holdups)]
        by_cause.append(end - start - late - queued)
        parts.append(np.array([np.full(len(start), gpu), start, issued, end, *by_cause]))
    table = parts[1] if gpus.count == 1 else np.hstack(parts)
    places, start, issued, end = table[:4]
    return Gaps(gpus, places, start, issued, end, table[4:].T, syncs, cost // max(gpus.count, 1))


def _issued(events: Attribution, rows: Array, start: Array, end: Array) -> tuple[Array, Array]:
    """For each gap between these device rows: until when nothing was queued, and the next work."""
    host, device = events.trace.host, events.trace.device
    rows = rows[np.argsort(device.start[rows], kind="stable")]
    launch, begins = device.launch[rows], device.start[rows]
    issued = np.minimum(at(host.end, launch, NEVER), begins)
    # A copy's call may block until its turn comes. Preparing it takes no longer than making it.
    prepared = events.launch_time[rows] + device.duration[rows]
    issued = np.where(device.kind[rows] == Kind.COPY, np.minimum(issued, prepared), issued)
    issued[launch < 0] = NEVER
    earliest = np.minimum.accumulate(issued[::-1])[::-1]
    place = np.searchsorted(begins, end)
    following = np.append(rows, -1)[place]
    issued = np.minimum(np.append(earliest, NEVER)[place], end)
    late = (issued > start) & (at(device.launch, following, 0) >= 0)
    # A free GPU starts on new work at once, as far as its clock and the host's can tell.
    issued = np.where(end - issued <= CLOCK_SKEW_NS, end, issued)
    return np.where(late, issued, start), following


def _others_turn(events: Attribution, syncs: Array) -> Intervals:
    """When some GPU works, and the host is not busy either: it is blocked or has run ahead."""
    host, rows = events.trace.host, events.activities
    blocked = arrays.union(host.start[syncs], host.end[syncs])
    working = arrays.without(arrays.union(host.start[rows], host.end[rows]), blocked)
    return arrays.without(events.busy, working)


def _lost_lead(late: Array, blamed: Array, lead: Array) -> Array:
    """Blocking threw away the host's lead, which would have hidden that much of the later gaps."""
    earlier = np.cumsum(late) - late
    earlier -= earlier[np.searchsorted(blamed, blamed)]
    lost: Array = np.clip(at(lead, blamed, 0) - earlier, 0, late)
    return lost


def _holdups(
    events: Attribution, rows: Array, following: Array, start: Array, issued: Array, end: Array
) -> tuple[Array, Array, Array]:
    """Which gaps' queued work waited for another stream, for a moment, and for something unseen."""
    device = events.trace.device
    preceding = at(rows, arrays.lookup(device.end[rows], start), -1)
    was_queued = issued == start
    handed_over = at(device.track, following, -1) != at(device.track, preceding, -1)
    stream_wait = was_queued & handed_over & (at(device.launch, following, -1) >= 0)
    short = was_queued & ~stream_wait & (end - start <= SHORT_GAP_NS)
    return stream_wait, short, ~(stream_wait | short)


def blocking_calls(events: Attribution) -> tuple[Array, Array]:
    """The calls that waited for the device in order of their ends, and how long each waited."""
    trace, host = events.trace, events.trace.host
    blocking = trace.api_calls(BLOCKING_CALL)
    blocking &= host.kind == Kind.RUNTIME
    # An "asynchronous" copy into pageable memory returns only when it is done.
    read_back = trace.device.launch[trace.named(trace.device, r"^Memcpy DtoH.*Pageable")]
    blocking[read_back[read_back >= 0]] = True
    rows = host.outermost(blocking)  # a runtime's call waits through its driver's
    rows = rows[np.argsort(host.end[rows], kind="stable")]
    waited = covered(events.busy, host.start[rows], host.end[rows])
    rows = rows[waited > 0]
    return rows, host.end[rows] - host.start[rows]


def launching_activities(events: Attribution) -> tuple[Array, Array, Array]:
    """What the threads that launch work do: host rows, with starts and ends that never overlap."""
    trace, host = events.trace, events.trace.host
    launches = trace.device.launch
    launching = np.bincount(host.track[launches[launches >= 0]], minlength=len(trace.tracks)) > 0
    rows = events.activities[launching[host.track[events.activities]]]
    rows = rows[np.argsort(host.start[rows], kind="stable")]
    # Where threads overlap, the time goes to the one that began first.
    end = np.maximum.accumulate(host.end[rows])
    return rows, np.maximum(host.start[rows], np.append(0, end)[:-1]), end


def idle_by_line(lines: LineMap, gaps: Gaps, but: Intervals | None = None) -> Array:
    """How long the mean GPU waited for the host while each line ran, and last while none did."""
    idle, waited = np.zeros(len(lines.sites) + 1, np.int64), gaps.host_share
    for gpu in range(gaps.gpus.count):
        own = (gaps.gpu == gpu) & (waited > 0)
        waits = gaps.issued[own] - waited[own], gaps.issued[own]
        idle += lines.during(*(arrays.without(waits, but) if but else waits))
    return idle // max(gaps.gpus.count, 1)


def host_activities(events: Attribution, gaps: Gaps, lines: LineMap | None) -> list[HostActivity]:
    """What the host did while the mean GPU waited for it."""
    trace, host, phases = events.trace, events.trace.host, events.phase_names
    rows, start, end = launching_activities(events)
    waited, sharing = gaps.host_share, gaps.gpus.count
    during = np.zeros(len(rows), np.int64)
    for gpu in range(gaps.gpus.count):
        own = (gaps.gpu == gpu) & (waited > 0)
        during += covered((gaps.issued[own] - waited[own], gaps.issued[own]), start, end)
    pairs = host.name[rows].astype(np.int64) * len(phases) + events.phase[rows]
    keys, activity = np.unique(pairs, return_inverse=True)  # Only the pairs that occur.
    idle = sum_by(activity, during, len(keys))
    found = []
    for key in arrays.largest(idle, _MOST_ACTIVITIES):
        name, phase = divmod(int(keys[key]), len(phases))
        label = trace.names[name].removeprefix(NODE_PREFIX)
        found.append(HostActivity(label, phases[phase], microseconds(idle[key] / sharing)))
        if lines:
            own = activity == key
            found[-1].line = lines.label(lines.costliest(lines.of_host[rows[own]], during[own])[0])
    if between := int(waited.sum() - idle.sum()):
        found.append(HostActivity(BETWEEN_OPERATORS, None, microseconds(between / sharing)))
        if lines and (cost := idle_by_line(lines, gaps, (start, end))[:-1]).any():
            found[-1].line = lines.label(int(cost.argmax()))
    return sorted(found, key=lambda activity: -activity.idle_us)
