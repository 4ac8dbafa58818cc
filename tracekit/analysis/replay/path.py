"""The critical path: back from the recording's end, always along what was waited for."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from tracekit.analysis.replay.causes import Cause
from tracekit.analysis.replay.graph import Graph
from tracekit.analysis.replay.links import Links, Reason
from tracekit.analysis.replay.points import ORIGIN
from tracekit.analysis.replay.solver import Solution
from tracekit.trace.arrays import Array, at, blocks

BEFORE_WORK = "(before device work)"
NO_EVENT = "(no event)"


class Segments(Struct, frozen=True):
    """The path in order of time, with no gaps. Each lies on the thread or stream `track`.

    It is a host row's own time, or a device row's run or the wait just before that; the other row
    is -1. Between the outermost host events both are. `cause` is a `Cause`.
    """

    start: Array
    end: Array
    track: Array
    host_row: Array
    device_row: Array
    cause: Array


class Totals(Struct, frozen=True):
    """Time on a path. `outside` is the host's outside any row, and `unseen` what no event covers.

    `by_device_row` is each one's run, and `before_device_row` the wait just before it.
    """

    by_cause: Array
    by_host_row: Array
    by_device_row: Array
    before_device_row: Array
    outside: int
    unseen: int

    @property
    def on_host(self) -> int:
        return int(self.by_host_row.sum()) + self.outside

    def by_label(self, launch: Array, label: Array, count: int) -> Array:
        """The time of each label, given that of each host row or -1. Work has its launch's."""
        totals = np.zeros(count + 1, np.int64)
        np.add.at(totals, label, self.by_host_row)
        np.add.at(totals, at(label, launch, -1), self.by_device_row)
        return totals[:-1]


class Path:
    """Its times add up to the trace's extent. What no event covers goes to the origin's piece.

    With a solution, it is the path of that replay, which must have kept all points and links.
    It is held as runs along lanes, since it may pass through every event of the trace.
    """

    def __init__(self, graph: Graph, causes: Array, solution: Solution | None = None) -> None:
        self.graph, self.causes, self._solution = graph, causes, solution
        self.start, self.end = graph.events.extent
        last = _last_point(graph, self.end)
        if solution:
            ends = np.array([last, *(lane.stop - 1 for lane in graph.points.streams.values())])
            times = solution.time(ends)
            last, self.end = int(ends[times.argmax()]), int(times.max())
        # The loop's own work stays on the path, and only its wait for a batch counts as data.
        holds = (solution.holds if solution else graph.holds) & (
            graph.links.reason != Reason.LOADER
        )
        self._hops = _walk(graph.links[holds], last)
        sizes = np.append(self._hops.source[1:], last)[: len(self._hops)] - self._hops.target + 1
        self._opens = np.append(0, np.cumsum(sizes))

    def _backwards(self) -> Iterator[tuple[Array, Array, Array]]:
        """In blocks from the end: pieces, the time in each, and when each ended as recorded."""
        hops, opens, later = self._hops, self._opens, self.end
        waiting = np.array([ORIGIN]), np.array([self.end])
        for block in reversed(list(blocks(int(opens[-1])))):
            first, last = np.searchsorted(opens, [block.start, block.stop - 1], "right") - 1
            runs, edges = slice(first, last + 1), opens[first : last + 2]
            sizes = np.diff(edges.clip(block.start, block.stop))
            pieces = np.arange(block.start, block.stop)
            pieces += np.repeat(hops.target[runs] - edges[:-1], sizes)
            recorded = self.graph.points.time.take(pieces)
            reached = self._solution.time(pieces) if self._solution else recorded
            time = np.append(reached[1:], later)
            time -= reached
            if time.min() < 0 or reached[0] < self.start:
                # Two clocks can disagree on an order, and the path must not go back for that.
                reached = np.minimum.accumulate(reached.clip(self.start, later)[::-1])[::-1]
                time = np.diff(reached, append=later)
            entered = edges[:-1] >= block.start
            pieces[edges[:-1][entered] - block.start] = hops.during[runs][entered]
            # A block's first piece begins in the block before it, so it is left for that one.
            yield np.append(pieces[1:], waiting[0]), time, np.append(recorded[1:], waiting[1])
            waiting, later = (pieces[:1], recorded[:1]), int(reached[0])
        yield waiting[0], np.array([later - self.start]), waiting[1]

    def totals(self, since: int | None = None, cause: Cause | None = None) -> Totals:
        """Of what was recorded after that time, and of that cause alone."""
        points, first = self.graph.points, self.graph.points.first_on_device
        by_cause, unseen = np.zeros(len(Cause), np.int64), 0
        by_row = np.zeros(points.host_rows + 1, np.int64)
        on_device = np.zeros(len(points) - first, np.int64)
        for pieces, time, recorded in self._backwards():
            causes = self.causes.take(pieces)
            if cause is not None:
                time[causes != cause] = 0
            if since is not None:
                time[recorded <= since] = 0
            np.add.at(by_cause, causes, time)
            unseen += int(time[pieces == ORIGIN].sum())
            if (work := pieces >= first).any():
                np.add.at(on_device, pieces[work] - first, time[work])
                pieces, time = pieces[~work], time[~work]
            np.add.at(by_row, points.owner.take(pieces), time)
        outside = int(by_row[-1]) - unseen
        return Totals(by_cause, by_row[:-1], on_device[1::2], on_device[::2], outside, unseen)

    def segments(self) -> Segments:
        points, parts = self.graph.points, list(self._backwards())[::-1]
        pieces, time = (np.concatenate([part[column] for part in parts]) for column in (0, 1))
        pieces, time = pieces[time > 0], time[time > 0]
        owner, tracks = points.owner[pieces], np.array([-1, *points.threads, *points.streams])
        end = self.start + np.cumsum(time)
        return Segments(
            start=end - time,
            end=end,
            track=tracks[points.lane_of(pieces)],
            host_row=np.where(owner < points.host_rows, owner, -1),
            device_row=np.where(owner < points.host_rows, -1, owner - points.host_rows),
            cause=self.causes[pieces],
        )


def _last_point(graph: Graph, end: int) -> int:
    """The last point by that time. Of equally late ones, the lead thread's."""
    time, lead = graph.points.time, graph.points.threads.get(graph.threads.lead)
    found = [
        (int(time[point]), lane == lead, point)
        for lane in graph.working_lanes
        if (point := lane.start + int(np.searchsorted(time[lane], end, "right")) - 1) >= lane.start
    ]
    return max(found)[2] if found else ORIGIN


def _walk(holding: Links, last: int) -> Links:
    """The links by which the path changes lanes on its way to that point."""
    previous = (np.searchsorted(holding.target, holding.source, "right") - 1).tolist()
    link, taken = int(np.searchsorted(holding.target, last, "right")) - 1, []
    while holding.target[link] != ORIGIN:  # Once for each change of lane, not for each event.
        taken.append(link)
        link = previous[link]
    return holding[np.array(taken[::-1], np.int64)]
