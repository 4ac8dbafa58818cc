"""What ties the host's calls to device work: launches, blocking calls and a full launch queue."""

import numpy as np

from tracekit.analysis.gpus import Gpus
from tracekit.analysis.idle import BLOCKING_CALL, SHORT_GAP_NS
from tracekit.analysis.replay.links import NO_LINKS, Links, Reason, joined, links
from tracekit.analysis.replay.points import among
from tracekit.analysis.replay.streams import TOLERANCE_NS, Streams
from tracekit.analysis.timing import median
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Kind

# CUDA lets the host run about this many launches ahead of a GPU.
QUEUE_LIMIT = 1024
# A queue is seen to be full if this many launches stall at its greatest depth, each taking this
# many times as long as the quick ones.
_FEWEST_STALLS = 8
_STALL_FACTOR = 3
# Launches that did not stall are held to the limit at this many places along the queue.
_CHECKS_PER_QUEUE = 64
# A pause this long is taken for a wait if the device's work ends in this last share of it.
_LONG_PAUSE_NS = 1_000_000
_PROMPT_SHARE = 0.05
# At the end of a step, where waits are the rule, this much may be left of it.
_MOST_LEFT_OF_STEP = 0.75
# A call that only queues its work returns well within this time.
_SLOW_CALL_NS = 100_000
_WHOLE_DEVICE = r"(Device|Ctx|Context)Synchronize|SynchronizeDevice|Free"
_FOR_EVENT = r"Event"


def launch_links(streams: Streams) -> Links:
    """Work follows its call's return, or its start if the work began before that."""
    host, device, points = streams.trace.host, streams.trace.device, streams.points
    rows = np.flatnonzero(device.launch >= 0)
    rows = rows[~host.detached[device.launch[rows]]]
    call = device.launch[rows]
    began_inside = streams.start[rows] < host.end[call]
    began_inside |= streams.end[rows] <= host.end[call]
    source = np.where(began_inside, points.enter[call], points.leave[call])
    # A kernel's call can be slow to load it. A copy's may just as well be waiting for its turn.
    preparing = began_inside & (device.kind[rows] != Kind.COPY)
    during = np.where(preparing, _returns(streams, call), points.begin(rows))
    return links(Reason.LAUNCH, source, points.begin(rows), during=during)


def blocking_links(streams: Streams) -> Links:
    """Every call that can block is linked, since one that did not wait may do so after a change."""
    trace, host, device = streams.trace, streams.trace.host, streams.trace.device
    calls = streams.calls(BLOCKING_CALL)
    copies = _blocking_copies(streams, calls)
    if not len(calls):
        return joined([_blocked(streams, copies, device.launch[copies]), _unseen_waits(streams)])
    calls = calls[~among(calls, device.launch[copies])]
    whole = trace.named(host, _WHOLE_DEVICE)[calls]
    stated, told = _stated(streams, calls[~whole])
    return joined(
        [
            _blocked(streams, copies, device.launch[copies]),
            _whole_device(streams, calls[whole]),
            stated,
            _guessed(streams, calls[~whole][~told]),
        ]
    )


def _returns(streams: Streams, calls: Array) -> Array:
    """The point at which each call stops waiting: a runtime's call waits through its driver's."""
    host = streams.trace.host
    inner, duration = host.last[calls], host.end[calls] - host.start[calls]
    mostly_inner = 2 * (host.end[inner] - host.start[inner]) > duration
    points: Array = streams.points.leave[np.where(mostly_inner, inner, calls)]
    return points


def _blocked(streams: Streams, work: Array, calls: Array, *, inferred: bool = False) -> Links:
    if not len(work):
        return NO_LINKS
    host = streams.trace.host
    work, calls = work[work >= 0], calls[work >= 0]
    possible = streams.end[work] <= host.end[calls] + TOLERANCE_NS
    possible &= streams.issued[work] < host.end[calls]
    source, target = streams.points.finish(work[possible]), _returns(streams, calls[possible])
    return links(Reason.BLOCKING_CALL, source, target, inferred=inferred)


def _blocking_copies(streams: Streams, blocking: Array) -> Array:
    """The copies that their calls wait for: all to or from pageable memory, if they end in time."""
    trace, device = streams.trace, streams.trace.device
    waits = trace.named(device, "Pageable", starting="Memcpy") | among(device.launch, blocking)
    began, returned = at(trace.host.start, device.launch, 0), at(trace.host.end, device.launch, 0)
    # Not every vendor says which memory is pageable. But a call that outlasts its copy waited.
    waits |= (
        (device.kind == Kind.COPY) & (streams.end <= returned) & (returned - began > _SLOW_CALL_NS)
    )
    rows = np.flatnonzero(waits & (device.launch >= 0))
    call = device.launch[rows]
    inside = (streams.start[rows] < trace.host.end[call]) & ~trace.host.detached[call]
    return rows[inside]


def _whole_device(streams: Streams, calls: Array) -> Links:
    """Another GPU's streams are linked only where they had ended, as the call names no device."""
    if not len(calls):
        return NO_LINKS
    tracks = np.array(list(streams.rows), np.int64)
    calls, tracks = np.repeat(calls, len(tracks)), np.tile(tracks, len(calls))
    return _blocked(streams, streams.last_issued(tracks, streams.trace.host.start[calls]), calls)


def _stated(streams: Streams, calls: Array) -> tuple[Links, Array]:
    """The links that `cuda_sync` events give, and which of the calls have one."""
    host, table = streams.trace.host, streams.trace.markers
    if not (table.kind == Kind.SYNC).any():
        return NO_LINKS, np.zeros(len(calls), bool)
    on_stream, on_event = (
        rows[among(table.launch[rows], calls)]
        for rows in (streams.markers("Stream Sync"), streams.markers("Event Sync"))
    )
    on_event = on_event[table.wait_stream[on_event] >= 0]
    track, recorded = streams.stated(on_event)
    told = table.launch[np.append(on_stream, on_event)]
    place, work = streams.awaited(
        np.append(table.track[on_stream], track),
        np.append(host.start[table.launch[on_stream]], recorded),
    )
    return _blocked(streams, work, told[place]), among(calls, told)


def _guessed(streams: Streams, calls: Array) -> Links:
    """A bare call waits for the work launched last, and for whatever ended as it returned."""
    if not len(calls):
        return NO_LINKS
    host = streams.trace.host
    start, end = host.start[calls], host.end[calls]
    for_event = streams.trace.named(host, _FOR_EVENT)[calls]
    latest = streams.latest_launch(np.where(for_event, streams.latest_record(start), start))
    ended = streams.last_ended(end)
    ended_at = at(streams.end, ended, -1)
    unexplained = end - np.maximum(at(streams.end, latest, 0), start) > SHORT_GAP_NS
    unexplained |= at(streams.end, latest, 0) > end + TOLERANCE_NS
    ended[~unexplained | (ended_at <= start) | (at(streams.issued, ended, 0) >= start)] = -1
    return _blocked(streams, np.append(latest, ended), np.tile(calls, 2), inferred=True)


def _unseen_waits(streams: Streams) -> Links:
    """A trace with no blocking call may have lost them, as sampled ones do. What gives one away is
    a long pause that ends just after the last work launched before it, or that ends a step."""
    points, host = streams.points, streams.trace.host
    pause = np.flatnonzero(np.diff(points.time[: points.first_on_device]) > _LONG_PAUSE_NS) + 1
    pause = pause[~among(pause, points.lane_starts)]
    pause = pause[at(host.kind, points.owner[pause], Kind.STEP) == Kind.STEP]
    if not len(pause):
        return NO_LINKS
    began, ended = points.time[pause - 1], points.time[pause]
    issued = streams.in_order
    count = np.searchsorted(streams.issued[issued], ended)
    ends = streams.end[issued]
    last_to_end = np.where(ends == np.maximum.accumulate(ends), np.arange(len(ends)), 0)
    work = at(issued[np.maximum.accumulate(last_to_end)], count - 1, -1)
    left = (ended - at(streams.end, work, -1)) / (ended - began)
    ends_step = among(pause, points.leave[host.kind == Kind.STEP])
    waited = (left >= 0) & (left < _PROMPT_SHARE)
    waited |= ends_step & (left > -_PROMPT_SHARE) & (left < _MOST_LEFT_OF_STEP)
    waited &= work >= 0
    return links(Reason.BLOCKING_CALL, points.finish(work[waited]), pause[waited], inferred=True)


def queue_links(streams: Streams, gpus: Gpus) -> list[Links]:
    """A launch cannot return while its GPU's queue is full."""
    host, launch, points = streams.trace.host, streams.trace.device.launch, streams.points
    found = []
    for own in gpus.rows:
        rows = streams.in_order[own[streams.in_order]]
        rows = rows[np.append(launch[rows][1:] != launch[rows][:-1], True)[: len(rows)]]
        rows = rows[~host.detached[launch[rows]]]
        calls, done = launch[rows], rows[np.argsort(streams.end[rows], kind="stable")]
        finished = np.searchsorted(streams.end[done], host.end[calls], "right")
        depth = np.arange(1, len(rows) + 1) - finished
        if depth.max(initial=0) < _FEWEST_STALLS and len(rows) <= QUEUE_LIMIT:
            continue
        stalled = _stalled(depth, host.end[calls] - host.start[calls])
        limit = max(int(depth.max(initial=0)), 1 if stalled.any() else QUEUE_LIMIT)
        checked = np.arange(limit, len(rows), max(limit // _CHECKS_PER_QUEUE, 1))
        if not (len(checked) or stalled.any()):
            continue
        checked = checked[~stalled[checked]]
        work = at(done, np.append(checked - limit, finished[stalled] - 1), -1)
        calls = np.append(calls[checked], calls[stalled])
        earlier = (work >= 0) & (streams.issued[work] < host.start[calls])
        ends = points.finish(work[earlier]), _returns(streams, calls[earlier])
        found.append(links(Reason.FULL_QUEUE, *ends))
    return found


def _stalled(depth: Array, duration: Array) -> Array:
    """Which launches waited for room. A queue's entries differ in size, so its depth varies."""
    none = np.zeros(len(depth), bool)
    if depth.max(initial=0) < _FEWEST_STALLS:
        return none
    deep = depth > 0.75 * depth.max()
    if deep.all():
        return none
    stalled: Array = deep & (duration > _STALL_FACTOR * median(duration[~deep]))
    # Now and then any call is slow. At a real limit, much of the time goes to waiting.
    waiting = duration[stalled].sum() > duration[deep].sum() / 2
    return stalled if waiting and stalled.sum() >= _FEWEST_STALLS else none
