"""One process's dependency graph, weighted so that an unchanged replay gives the recorded times."""

from functools import cached_property

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import Attribution
from tracekit.analysis.gpus import Gpus
from tracekit.analysis.replay.calls import blocking_links, launch_links, queue_links
from tracekit.analysis.replay.links import Links, Reason, joined, links
from tracekit.analysis.replay.loader import loader_links
from tracekit.analysis.replay.points import ORIGIN, Points, among
from tracekit.analysis.replay.solver import Network
from tracekit.analysis.replay.streams import Streams
from tracekit.analysis.replay.threads import Threads
from tracekit.analysis.timing import median
from tracekit.trace.arrays import Array, blocks

# Drivers and devices pass work on in microseconds, and at worst in this time.
LONGEST_LATENCY_NS = 200_000
_NEVER = np.iinfo(np.int64).max // 2


class Change(Struct, frozen=True):
    """`factor` multiplies each piece's time. Calls that end at `unblocked` points never wait."""

    factor: Array
    unblocked: Array = np.zeros(0, np.int64)

    @property
    def is_empty(self) -> bool:
        return not len(self.unblocked) and not (self.factor != 1).any()

    def __mul__(self, other: "Change") -> "Change":
        return Change(self.factor * other.factor, np.append(self.unblocked, other.unblocked))


class Outline(Struct, frozen=True):
    """The `points` that a replay needs. The other arrays hold places among them."""

    points: Array
    lane_starts: Array
    source: Array
    target: Array
    wanted: Array


class Graph:
    """`links` are sorted by target. `holds` marks those that held their target up when recorded.
    `issued` is as in `Streams`.

    Of all that a point waited for, the last to be ready is taken to have held it up, and gets the
    whole recorded delay. The others get the delay that is usual for their kind in this trace.
    """

    def __init__(self, events: Attribution) -> None:
        self.events = events
        self.points = points = Points(events.trace)
        self.threads = Threads(events, points)
        starts = points.lane_starts
        parts = [links(Reason.START, starts * 0, starts, during=starts * 0), *self.threads.links()]
        parts.append(loader_links(events, points))
        self.issued = np.zeros(0, np.int64)
        if len(events.trace.device):
            streams = Streams(events, points)
            self.issued = streams.issued
            parts += [launch_links(streams), streams.wait_links(), blocking_links(streams)]
            parts += queue_links(streams, Gpus(events.trace))
        every = joined(parts)
        self.links = every[np.argsort(every.target, kind="stable")]
        self._weigh(self.links)

    def _weigh(self, links: Links) -> None:
        time, target = self.points.time, links.target
        opens = np.append(True, target[1:] != target[:-1])
        first, group = np.flatnonzero(opens), np.cumsum(opens) - 1
        self._waiting = target[first].astype(np.int64)
        lane_starts = np.searchsorted(self._waiting, self.points.lane_starts)
        elapsed = time[target] - time[links.source]
        own = time[self._waiting] - time[self._waiting - 1]
        own[lane_starts] = _NEVER

        nearest = np.minimum.reduceat(elapsed, first)
        # The delay from a call's start to its work is of another kind than that from its end.
        is_start = np.zeros(len(time), bool)
        is_start[self.points.enter] = True
        from_start = (links.reason == Reason.LAUNCH) & is_start[links.source]
        kinds = np.where(from_start, len(Reason), links.reason)
        usual = _usual(kinds, elapsed, (elapsed == nearest[group]) & (elapsed < own[group]))
        own_usual = _usual(links.reason[first], own, own <= nearest)
        own_usual[Reason.THREAD] = 0
        # If every call of a kind waited, others have to tell what it takes when it need not.
        own_usual[Reason.BLOCKING_CALL] = (
            own_usual[Reason.BLOCKING_CALL] or usual[Reason.BLOCKING_CALL]
        )
        if (links.reason == Reason.FULL_QUEUE).any():
            own_usual[Reason.FULL_QUEUE] = self._quick_launch()
        usual, own_usual = usual[kinds], own_usual[links.reason[first]]

        slack, own_slack = elapsed - usual, own - own_usual
        least = np.minimum.reduceat(slack, first)
        self.holds = (slack == least[group]) & (slack < own_slack[group])
        self.delay = np.where(self.holds, elapsed, np.minimum(usual, elapsed))
        self._own = np.where(least < own_slack, np.minimum(own_usual, own), own)
        self._own[lane_starts] = 0
        # The workers' pace spans the loop's own work, so it is never the nearest wait.
        paced = links.reason == Reason.LOADER
        self.holds[paced], self.delay[paced], self._own[group[paced]] = True, elapsed[paced], 0

    def _quick_launch(self) -> int:
        """How long a launch takes that finds room in the queue."""
        host, calls = self.events.trace.host, self.events.trace.device.launch
        stalled = self.points.owner[self.links.target[self.links.reason == Reason.FULL_QUEUE]]
        calls = calls[(calls >= 0) & ~among(calls, stalled)]
        return round(median(host.end[calls] - host.start[calls]))

    def work(self, block: slice | None = None) -> Array:
        """Each piece's time without its waiting: of all pieces, or of those in a block."""
        block = block or slice(0, len(self.points))
        time = self.points.time
        work = time[block].copy()
        work[1:] -= time[block.start : block.stop - 1]
        work[0] -= time[block.start - 1]
        own = slice(*np.searchsorted(self._waiting, [block.start, block.stop]))
        work[self._waiting[own] - block.start] = self._own[own]
        return work

    def recorded(self, block: slice) -> Array:
        """The time that leads up to each point: its piece's, or its holding link's."""
        time, target = self.work(block), self.links.target
        own = np.arange(*np.searchsorted(target, np.array([block.start, block.stop], np.int32)))
        own = own[self.holds[own]]
        time[target[own] - block.start] = self.delay[own]
        return time

    @cached_property
    def long_pieces(self) -> tuple[Array, Array]:
        """The few whose recorded time is more than a latency, and that time."""
        pieces, times = [], []
        for block in blocks(len(self.points)):
            long = np.flatnonzero((time := self.recorded(block)) > LONGEST_LATENCY_NS)
            pieces.append(block.start + long)
            times.append(time[long])
        return np.concatenate(pieces), np.concatenate(times)

    def outline(self, wanted: Array) -> Outline:
        """Of the wanted points, and those that links join."""
        kept = np.zeros(len(self.points), bool)
        kept[wanted] = kept[self.links.source] = kept[self.links.target] = True
        points = np.flatnonzero(kept).astype(np.int32)
        each = self.points.lane_starts, self.links.source, self.links.target, wanted
        place = np.cumsum(kept, dtype=np.int32)
        return Outline(points, *(place[own] - 1 for own in each))

    def network(self, outline: Outline, change: Change | None, speed: Array | None) -> Network:
        """`speed` multiplies each piece's time as well as the change."""
        factors = [f for f in (speed, change.factor if change else None) if f is not None]
        sums, total = np.empty(len(outline.points), np.int64), 0
        for block in blocks(len(self.points)):
            work = self.work(block)
            for factor in factors:
                work = np.rint(work * factor[block]).astype(np.int64)
            work[0] += total
            total = np.cumsum(work, out=work)[-1]
            own = slice(*outline.points.searchsorted(np.array([block.start, block.stop], np.int32)))
            sums[own] = work.take(outline.points[own] - block.start)
        links, delay = self.links, self.delay
        for factor in factors:
            scaled = np.rint(delay * factor[links.during]).astype(np.int64)
            delay = np.where(delay > 0, scaled, delay)
        columns = outline.source, outline.target, delay, self.holds
        if change and len(change.unblocked):
            kept = (links.reason != Reason.BLOCKING_CALL) | ~among(links.target, change.unblocked)
            return Network(sums, outline.lane_starts, *(column[kept] for column in columns))
        return Network(sums, outline.lane_starts, *columns)

    @cached_property
    def working_lanes(self) -> list[slice]:
        """Those that the run's end waits for."""
        points = self.points
        return [*(points.threads[t] for t in self.threads.working), *points.streams.values()]

    @cached_property
    def inferred_waits(self) -> dict[Reason, int]:
        """How many points wait for something that the trace does not state."""
        inferred = self.links.inferred
        if not inferred.any():
            return {}
        is_first = np.diff(self.links.target[inferred], prepend=ORIGIN) > 0
        reasons = self.links.reason[inferred][is_first]
        return {Reason(r): int(n) for r, n in enumerate(np.bincount(reasons).tolist()) if n}


def _usual(kinds: Array, elapsed: Array, telling: Array) -> Array:
    """For each kind, the median of its telling entries. Long ones waited for something unseen."""
    usual = np.zeros(len(Reason) + 1, np.int64)
    telling = telling & (elapsed <= LONGEST_LATENCY_NS) & (kinds != Reason.START)
    for kind in np.flatnonzero(np.bincount(kinds[telling])).tolist():
        usual[kind] = max(median(elapsed[telling & (kinds == kind)]), 0)
    return usual
