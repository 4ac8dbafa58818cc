"""The order in which work was issued to each stream, and the waits of one stream for another."""

from functools import cached_property

import numpy as np

from tracekit.analysis.attribution import Attribution
from tracekit.analysis.idle import SHORT_GAP_NS
from tracekit.analysis.replay.links import NO_LINKS, Links, Reason, joined, links
from tracekit.analysis.replay.points import Points, among
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Kind

# How far the device's clock and the host's may disagree on which of two things came first.
TOLERANCE_NS = 5_000
_WAIT_CALL = r"StreamWaitEvent|QueueExtSubmitBarrier|EnqueueEventsWait"
_RECORD_CALL = r"EventRecord|RecordEvent"
# A wait is followed through this many streams that only pass it on, and this many waits on each.
_MOST_RELAYS = 3
_MOST_PENDING = 8


class Streams:
    """`issued` is when the host had issued each device row and all before it on its stream, or -1.

    `start` and `end` are the rows' times with overlaps on one stream taken out. `in_order` has the
    launched rows in the order of their issue.
    """

    def __init__(self, events: Attribution, points: Points) -> None:
        trace, first = events.trace, points.first_on_device
        self.events, self.trace, self.points = events, trace, points
        self.track = trace.device.track
        self.start, self.end = points.time[first::2], points.time[first + 1 :: 2]
        self.rows = {
            track: slice((lane.start - first) // 2, (lane.stop - first) // 2)
            for track, lane in points.streams.items()
        }
        self.issued = events.launch_time.copy()
        for own in self.rows.values():
            np.maximum.accumulate(self.issued[own], out=self.issued[own])
        launched = np.flatnonzero(trace.device.launch >= 0)
        self.in_order = launched[np.argsort(self.issued[launched], kind="stable")]
        self._issue_times = self.issued[self.in_order]

    @cached_property
    def records(self) -> Array:
        return np.sort(self.trace.host.start[self.calls(_RECORD_CALL)])

    def calls(self, pattern: str) -> Array:
        """The outermost runtime calls with such a name."""
        host = self.trace.host
        named = self.trace.api_calls(pattern)
        return host.outermost(named & (host.kind == Kind.RUNTIME) & ~host.detached)

    def last_issued(self, track: Array, time: Array) -> Array:
        """The last row that was issued to each stream before each time."""
        found = np.full(len(track), -1)
        for stream in arrays.distinct(track[track >= 0]).tolist():
            if own := self.rows.get(stream):
                asked = track == stream
                before = np.searchsorted(self.issued[own], time[asked])
                found[asked] = np.where(before > 0, own.start + before - 1, -1)
        return found

    def first_issued(self, track: Array, time: Array) -> Array:
        """The first row that was issued to each stream from each time on."""
        last = self.last_issued(track, time)
        row = np.where(last >= 0, last + 1, np.searchsorted(self.track, track))
        return np.where(np.append(self.track, -1)[row] == track, row, -1)

    def latest_launch(self, time: Array) -> Array:
        """The last row that was issued to any stream before each time."""
        return at(self.in_order, np.searchsorted(self._issue_times, time) - 1, -1)

    def latest_record(self, time: Array) -> Array:
        """When an event was last recorded, or the time itself if the trace shows none."""
        found = at(self.records, np.searchsorted(self.records, time, "right") - 1, -1)
        return np.where(found >= 0, found, time)

    def last_ended(self, time: Array) -> Array:
        """The row that was last to end by each time, on any stream."""
        order = np.argsort(self.end, kind="stable")
        return at(order, np.searchsorted(self.end[order], time, "right") - 1, -1)

    def awaited(self, track: Array, time: Array) -> tuple[Array, Array]:
        """What a wait for each stream at each time waits for: its place in the list, and a row.

        That is the stream's last work, and whatever the stream itself has waited for since.
        """
        waiting, when, on, recorded = self._waits
        places, found = np.arange(len(track)), []
        if not len(track):
            return places, places
        for _ in range(_MOST_RELAYS):
            last = self.last_issued(track, time)
            found.append((places[last >= 0], last[last >= 0]))
            newest = arrays.latest_before(waiting, when, track, time - 1)
            pending = (newest[:, None] - np.arange(_MOST_PENDING)).clip(-1)
            since = at(self.issued, last, -1)[:, None]
            own = np.append(waiting, -2)[pending] == track[:, None]
            asked, back = np.nonzero(own & (np.append(when, -1)[pending] > since))
            if not len(asked):
                break
            relay = pending[asked, back]
            places, track, time = places[asked], on[relay], recorded[relay]
        return np.concatenate([p for p, _ in found]), np.concatenate([r for _, r in found])

    def stated(self, markers: Array) -> tuple[Array, Array]:
        """The stream whose event each marker waits for or -1, and when it was recorded."""
        trace, table = self.trace, self.trace.markers
        if not len(markers):
            return markers, markers
        tracks = {place: track for track, place in enumerate(trace.tracks)}
        own, other = table.track[markers], table.wait_stream[markers]
        _, first, which = np.unique(
            arrays.combine(own, other), return_index=True, return_inverse=True
        )
        pairs = zip(own[first].tolist(), other[first].tolist(), strict=True)
        found = [tracks.get((trace.tracks[track][0], stream), -1) for track, stream in pairs]
        track = np.where(other >= 0, np.array(found, np.int64)[which], -1)
        called, record = trace.host.start[table.launch[markers]], table.wait_launch[markers]
        recorded = np.where(record >= 0, trace.host.start[record], self.latest_record(called))
        return track, np.minimum(recorded, called)

    def markers(self, name: str) -> Array:
        """The `cuda_sync` events of this name whose call is known."""
        table = self.trace.markers
        named = self.trace.named(table, starting=name)
        return np.flatnonzero(named & (table.kind == Kind.SYNC) & (table.launch >= 0))

    @cached_property
    def _waits(self) -> tuple[Array, Array, Array, Array]:
        """By stream and time: who waits and when, for which stream, as it was at what time."""
        table, rows = self.trace.markers, self.markers("Stream Wait Event")
        when = self.trace.host.start[table.launch[rows]]
        order = np.lexsort((when, table.track[rows]))
        return table.track[rows][order], when[order], *self.stated(rows[order])

    def wait_links(self) -> Links:
        """Those that the trace states, those that its calls suggest, and those that times show."""
        if len(self.rows) < 2:
            return NO_LINKS
        waiting, when, on, recorded = self._waits
        place, source = self.awaited(on, recorded)
        stated = self._wait(source, self.first_issued(waiting, when)[place], inferred=False)
        known = joined([stated, self._wait(*self._from_calls(), inferred=True)])
        return joined([known, self._wait(*self._from_times(known), inferred=True)])

    def _wait(self, source: Array, target: Array, *, inferred: bool) -> Links:
        """Only work that was issued first, and did end first, can have been waited for."""
        if not len(source):
            return NO_LINKS
        both = (source >= 0) & (target >= 0)
        source, target = source[both], target[both]
        first, then = self.issued[source], self.issued[target]
        earlier = (first < then) | ((first == then) & (self.start[source] < self.start[target]))
        possible = earlier & (self.end[source] <= self.start[target] + TOLERANCE_NS)
        possible &= self.track[source] != self.track[target]
        ends = self.points.finish(source[possible]), self.points.begin(target[possible])
        return links(Reason.STREAM_WAIT, *ends, inferred=inferred)

    def _from_calls(self) -> tuple[Array, Array]:
        """A bare call names no stream. The one that waits is taken to be the next that its thread
        launches on, and the awaited one the last other that got work before an event's record."""
        host, device, table = self.trace.host, self.trace.device, self.trace.markers
        calls = self.calls(_WAIT_CALL)
        if (markers := self.markers("Stream Wait Event")).size:
            told = markers[table.wait_stream[markers] >= 0]
            calls = calls[~among(calls, table.launch[told])]
        if not len(calls) or not len(self.in_order):
            return calls[:0], calls[:0]
        by_call = np.argsort(device.launch, kind="stable")
        target = np.append(by_call, -1)[np.searchsorted(device.launch[by_call], calls)]
        launch, around = at(device.launch, target, -1), host.parent[calls]
        # After its kernel, a collective makes the stream of its callbacks wait, and no other.
        for_callback = at(self.events.starting("nccl:"), around, False)
        for_callback &= launch > host.last[around]
        wanted = (target >= 0) & (host.track[launch] == host.track[calls]) & ~for_callback
        calls, target = calls[wanted], target[wanted]
        # Several waits before one launch are for as many turns of other streams.
        turns_back = np.searchsorted(launch[wanted], launch[wanted], "right") - 1
        turns_back -= np.arange(len(calls))
        recorded, source = self.latest_record(host.start[calls]), np.full(len(calls), -1)
        tracks = self.track[self.in_order]
        for stream in arrays.distinct(self.track[target]).tolist():
            own, others = self.track[target] == stream, self.in_order[tracks != stream]
            latest = np.searchsorted(self.issued[others], recorded[own]) - 1
            turn_ends = np.flatnonzero(np.diff(self.track[others]))
            turn = np.searchsorted(turn_ends, latest) - turns_back[own]
            earlier = at(turn_ends, np.where(turns_back[own] > 0, turn, -1).clip(-1), -1)
            source[own] = at(others, np.where(turns_back[own] > 0, earlier, latest), -1)
        return source, target

    def _from_times(self, known: Links) -> tuple[Array, Array]:
        """Work that was issued, had its stream to itself, yet began only as other work ended."""
        host, device, points = self.trace.host, self.trace.device, self.points
        ready = np.minimum(at(host.end, device.launch, 0), self.start)
        follows = np.flatnonzero(self.track[1:] == self.track[:-1]) + 1
        ready[follows] = np.maximum(ready[follows], self.end[follows - 1])
        waiting = (known.target - points.first_on_device) // 2
        np.maximum.at(ready, waiting, points.time[known.source])
        target = np.flatnonzero(self.start - ready > SHORT_GAP_NS)
        source = self.last_ended(self.start[target]) if len(target) else target
        just_ended = self.start[target] - at(self.end, source, -SHORT_GAP_NS) < SHORT_GAP_NS
        return source[just_ended], target[just_ended]
