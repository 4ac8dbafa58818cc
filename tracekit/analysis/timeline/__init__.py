"""A trace's spans laid out in lanes, and any window of them at no more detail than can be drawn."""

from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct

from tracekit.analysis.idle import CAUSES
from tracekit.analysis.search import matcher
from tracekit.analysis.timeline.lanes import MOST_LEVELS, Group, Lanes, depths
from tracekit.analysis.timeline.spans import COLOURS, KINDS, AllSpans
from tracekit.analysis.timeline.waits import waits_between_streams
from tracekit.trace import arrays
from tracekit.trace.arrays import NEVER, Array, at

__all__ = ["MOST_LEVELS", "AllSpans", "Timeline", "depths"]

_MOST_WAITS = 10_000


class Wait(Struct):
    """A stream began work at `until_ns` that had to follow another's, which ended at `since_ns`."""

    awaited_lane: int
    since_ns: int
    lane: int
    until_ns: int


class Layout(Struct):
    """`origin_ns` is text, because JavaScript would round it. The last three lists name the
    numbers in a window's `colour`, `kind` and `cause` columns."""

    groups: list[Group]
    origin_ns: str
    end_ns: int
    spans: int
    too_deep: int
    python_frames: int
    waits: list[Wait]
    colours: list[str]
    kinds: list[str]
    causes: list[str]


class Excerpt(Struct):
    """Spans by lane and start, as columns. Times are nanoseconds, and -1 is none.

    Neighbours shorter than `resolution_ns` are merged into blocks of `count` spans, which are
    `busy` for part of their duration and carry the id and name of their longest. The `link`
    columns lead from device work to its launch, from a host span to the first of the `launched`
    events, from a gap to the work that ends it, from a wait to the work that it is for, and
    from the critical path to the event that it passes through. A block keeps its longest's
    `link_lane`.
    """

    start_ns: int
    end_ns: int
    resolution_ns: int
    spans: int
    names: list[str]
    short_names: list[str]
    details: list[dict[str, Any]]
    columns: dict[str, list[int]]


class Merged(Struct):
    """How many spans of each name a window merges, for the commonest names."""

    names: list[str]
    short_names: list[str]
    counts: list[int]
    left_out: int


class Timeline:
    """Either the Python frames, which can outnumber the rest many times, or all other spans."""

    def __init__(self, spans: AllSpans, *, python: bool) -> None:
        self.spans, self.lanes = spans, Lanes(spans, python=python)
        ends = (int(source.end.max(initial=0)) for source in spans.sources.values())
        self.layout = Layout(
            self.lanes.groups,
            origin_ns=str(spans.events.trace.origin_ns),
            end_ns=max(1, *ends),
            spans=len(self.lanes.id),
            too_deep=self.lanes.too_deep,
            python_frames=int(spans.is_python.sum()),
            waits=[] if python else self._waits(),
            colours=[*COLOURS, *spans.events.phase_names],
            kinds=list(KINDS),
            causes=list(CAUSES),
        )

    def window(self, start: int, end: int, most: int) -> Excerpt:
        """The spans that overlap these times, merged until about `most` blocks are left."""
        rows, resolution, first = self._blocks(start, end, most)
        begins, ends = self.lanes.start[rows], self.lanes.end[rows]
        duration = ends - begins
        count = np.diff(first, append=len(rows))
        longest = np.flatnonzero(duration == np.repeat(np.maximum.reduceat(duration, first), count))
        merged = {
            "start": begins[first],
            "duration": np.maximum.reduceat(ends, first) - begins[first],
            "busy": np.add.reduceat(duration, first),
            "count": count,
        }
        shown = rows[longest[np.searchsorted(longest, first)]]
        return Excerpt(start, end, resolution, len(rows), *self._described(shown, merged))

    def merged(self, most: int, most_names: int) -> Merged:
        """What a search cannot find in the window of `most` blocks over everything."""
        rows, _, first = self._blocks(0, self.layout.end_ns, most)
        count = np.diff(first, append=len(rows))
        calls = np.bincount(
            self.lanes.name[rows[np.repeat(count > 1, count) & self.lanes.counts[rows]]]
        )
        names = arrays.largest(calls, most_names)
        left_out = np.count_nonzero(calls) - len(names)
        return Merged(*self.spans.labelled(names), calls[names].tolist(), int(left_out))

    def search(self, text: str, most: int) -> Excerpt:
        """The longest spans whose name matches. `spans` counts them all."""
        lanes, test = self.lanes, matcher(text)
        present = arrays.distinct(lanes.name)
        matches = np.zeros(len(self.spans.names), bool)
        matches[present] = list(map(test, *self.spans.labelled(present.tolist())))
        found = np.flatnonzero(matches[lanes.name] & lanes.counts)
        longest = np.argsort(lanes.start[found] - lanes.end[found], kind="stable")[:most]
        return self._singly(found[np.sort(longest)], len(found))

    def span(self, id: int, shift: int = 0) -> Excerpt:
        """That span, or the one `shift` places on in its lane. Empty if there is none."""
        lane = self.lanes.lane
        row = int(self._row[id]) if 0 <= id < len(self._row) else -1
        exists = row >= 0 and 0 <= row + shift < len(lane) and lane[row + shift] == lane[row]
        rows = np.array([row + shift] if exists else [], np.int64)
        return self._singly(rows, len(rows))

    @cached_property
    def _row(self) -> Array:
        """Each id's row in the lanes, or -1."""
        row = np.full(len(self.spans), -1, np.int32)
        row[self.lanes.id] = np.arange(len(self.lanes.id))
        return row

    def _waits(self) -> list[Wait]:
        spans, lanes = self.spans, self.lanes
        pairs = waits_between_streams(spans.events, spans.gaps, spans.awaited)
        if not pairs.size:
            return []
        awaited, waiting = self._row[pairs + spans.sources["device"].first_id]
        since, until = lanes.end[awaited], lanes.start[waiting]
        # Work that began soonest after what it waited for is the likeliest to have been held up.
        kept = np.argsort(until - since, kind="stable")[:_MOST_WAITS]
        columns = lanes.lane[awaited], since, lanes.lane[waiting], until
        return [Wait(*row) for row in zip(*(c[kept].tolist() for c in columns), strict=True)]

    def _blocks(self, start: int, end: int, most: int) -> tuple[Array, int, Array]:
        """The rows in these times, the finest power of two that leaves at most `most` blocks of
        them, and the place of the row that begins each block."""
        rows = self.lanes.overlapping(start, end)
        if len(rows) <= most:
            return rows, 0, np.arange(len(rows))
        lane, begins = self.lanes.lane[rows], self.lanes.start[rows]
        duration = self.lanes.end[rows] - begins
        longer = np.maximum(duration[1:], duration[:-1])
        # Two neighbours stay apart below this resolution: one is as long, or a boundary parts them.
        apart_below = np.maximum(longer, begins[1:] ^ begins[:-1])
        apart_below[lane[1:] != lane[:-1]] = NEVER
        needed = int(np.partition(apart_below, len(rows) - 1 - most)[len(rows) - 1 - most])
        resolution = 1 << min(needed, end - start).bit_length()
        return rows, resolution, np.flatnonzero(np.append(True, apart_below >= resolution))

    def _singly(self, rows: Array, total: int) -> Excerpt:
        start = self.lanes.start[rows]
        duration, count = self.lanes.end[rows] - start, np.ones(len(rows), int)
        times = {"start": start, "duration": duration, "busy": duration, "count": count}
        return Excerpt(0, self.layout.end_ns, 0, total, *self._described(rows, times))

    def _described(
        self, rows: Array, times: dict[str, Array]
    ) -> tuple[list[str], list[str], list[dict[str, Any]], dict[str, list[int]]]:
        lanes = self.lanes
        facts = self.spans.facts(lanes.id[rows])
        linked = at(self._row, facts.pop("link"), -1)
        facts["link"] = at(lanes.id, linked, -1)
        for name in ("lane", "start", "end", "name"):
            facts[f"link_{name}"] = at(getattr(lanes, name), linked, -1)
        for name in facts.keys() - {"colour", "kind", "link_lane"}:
            facts[name] = np.where(times["count"] > 1, -1, facts[name])
        facts["name"] = lanes.name[rows]
        names = _renumber(facts, "name", "link_name", "operator", "module", "line")
        details = [self.spans.events.trace.detail(index) for index in _renumber(facts, "detail")]
        columns: dict[str, Array] = {
            "id": lanes.id[rows],
            "lane": lanes.lane[rows],
            **times,
            **facts,
        }
        listed = {name: column.tolist() for name, column in columns.items()}
        return *self.spans.labelled(names), details, listed


def _renumber(columns: dict[str, Array], *names: str) -> list[int]:
    """Make the columns index the list of their distinct values, which is returned."""
    distinct = np.unique(np.concatenate([[-1], *(columns[name] for name in names)]))
    for name in names:
        columns[name] = np.searchsorted(distinct, columns[name]) - 1
    used: list[int] = distinct[1:].tolist()
    return used
