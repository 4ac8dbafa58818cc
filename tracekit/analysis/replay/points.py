"""The graph's nodes: the start and end of every event, in order along each thread and stream."""

from itertools import pairwise

import numpy as np

from tracekit.trace.arrays import BLOCK, Array, at, blocks
from tracekit.trace.kinds import Kind
from tracekit.trace.table import Trace

ORIGIN = 0
GLOO_PREFIX = "gloo:"
POINT_TO_POINT = r"(?i)send|recv"


class Points:
    """A lane is a thread or a stream, and a piece is the time from one of its points to the next.

    A piece has the number of the point that ends it. Its `owner` is the host row whose own time it
    is, -1 outside any, or `len(host)` plus a device row. A device event owns two pieces: the gap
    before it, and its run. `enter` and `leave` are the points of each host row.

    Point 0 is time 0, in a lane of its own. Threads come next, and streams from `first_on_device`.
    """

    def __init__(self, trace: Trace) -> None:
        host, device = trace.host, trace.device
        attached = len(host) - int(host.detached.sum())
        self.host_rows = len(host)
        self.time = np.zeros(1 + 2 * attached + 2 * len(device), np.int64)
        self.owner = np.full(len(self.time), -1, np.int32)
        self.enter, self.leave = np.zeros((2, len(host)), np.int32)
        self.threads = self._walk_threads(trace, attached)
        self._place_transfers(trace)
        self.first_on_device = len(self.time) - 2 * len(device)
        self.streams = self._walk_streams(trace)
        self.lanes = [slice(0, 1), *self.threads.values(), *self.streams.values()]
        self.lane_starts = np.array([lane.start for lane in self.lanes])

    def __len__(self) -> int:
        return len(self.time)

    def begin(self, device_rows: Array) -> Array:
        points: Array = self.first_on_device + 2 * device_rows
        return points

    def finish(self, device_rows: Array) -> Array:
        return self.begin(device_rows) + 1

    def lane_of(self, points: Array) -> Array:
        return np.searchsorted(self.lane_starts, points, "right") - 1

    def _walk_threads(self, trace: Trace, count: int) -> dict[int, slice]:
        """Rows are in order of entry, so a row's place follows from how many closed before it."""
        host, rows = trace.host, np.arange(count, dtype=np.int32)
        last, enter, leave = host.last[:count], self.enter[:count], self.leave[:count]
        closed = np.bincount(last + 1, minlength=count + 1)[:count]
        enter[:] = 1 + rows + np.cumsum(closed, out=closed)
        leave[:] = enter + 2 * (last - rows) + 1
        for block in blocks(count):
            enters, leaves = enter[block].astype(np.intp), leave[block].astype(np.intp)
            self.time[enters], self.time[leaves] = host.start[block], host.end[block]
            self.owner[enters], self.owner[leaves] = host.parent[block], rows[block]
        lanes = {
            track: slice(1 + 2 * own.start, 1 + 2 * own.stop)
            for track, own in _runs(host.track[:count]).items()
        }
        for lane in lanes.values():  # A span that another one crosses ends where that one begins.
            backwards = self.time[lane][::-1]
            np.minimum.accumulate(backwards, out=backwards)
        return lanes

    def _place_transfers(self, trace: Trace) -> None:
        """gloo's sends and receives outlast their calls. Give each the pause in which it ends."""
        host = trace.host
        if not host.detached.any():
            return
        rows = np.flatnonzero(host.detached & trace.named(host, starting=GLOO_PREFIX))
        piece = np.zeros(len(rows), np.int64)
        for track, lane in self.threads.items():
            own = host.track[rows] == track
            found = lane.start + np.searchsorted(self.time[lane], host.end[rows[own]])
            piece[own] = np.where((found > lane.start) & (found < lane.stop), found, ORIGIN)
        in_pause = (piece != ORIGIN) & (at(host.kind, self.owner[piece], 0) < Kind.OPERATOR)
        order = np.argsort(-host.end[rows[in_pause]], kind="stable")
        piece, latest = np.unique(piece[in_pause][order], return_index=True)
        rows = rows[in_pause][order][latest]
        start = np.maximum(host.start[rows], self.time[piece - 1])
        places = np.repeat(piece, 2)
        self.time = np.insert(self.time, places, np.c_[start, host.end[rows]].ravel())
        self.owner = np.insert(self.owner, places, np.c_[self.owner[piece], rows].ravel())
        for points in (self.enter, self.leave):
            points += np.searchsorted(places, points, "right").astype(np.int32)
        self.enter[rows] = piece + 2 * np.arange(len(rows))
        self.leave[rows] = self.enter[rows] + 1
        for track, lane in self.threads.items():
            before, through = np.searchsorted(places, [lane.start, lane.stop]).tolist()
            self.threads[track] = slice(lane.start + before, lane.stop + through)

    def _walk_streams(self, trace: Trace) -> dict[int, slice]:
        device, first = trace.device, self.first_on_device
        self.time[first::2], self.time[first + 1 :: 2] = device.start, device.end
        self.owner[first::2] = self.owner[first + 1 :: 2] = len(trace.host) + np.arange(len(device))
        lanes = {
            track: slice(first + 2 * own.start, first + 2 * own.stop)
            for track, own in _runs(device.track).items()
        }
        for lane in lanes.values():  # Where neighbours overlap, the time is the earlier one's.
            np.maximum.accumulate(self.time[lane], out=self.time[lane])
        return lanes


def among(rows: Array, wanted: Array) -> Array:
    """As `np.isin`, whose other method would first spend time on importing masked arrays."""
    if len(rows) * len(wanted) <= BLOCK:  # Setting a table up would take longer.
        found: Array = (rows[:, None] == wanted).any(axis=1)
        return found
    return np.isin(rows, wanted, kind="table")


def of_owners(values: Array, owner: Array, out: Array) -> None:
    """Look up each piece's host row in `values`, whose last entry is for those with none."""
    for block in blocks(len(out)):
        out[block] = values.take(owner[block])


def _runs(track: Array) -> dict[int, slice]:
    """The rows of each track, in a table that is sorted by it."""
    edges = [0, *((track[1:] != track[:-1]).nonzero()[0] + 1).tolist(), len(track)]
    return {int(track[first]): slice(first, stop) for first, stop in pairwise(edges) if stop}
