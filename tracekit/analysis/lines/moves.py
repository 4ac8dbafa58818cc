"""When each thread came to which place in the user's code, from a recording or from stacks."""

import re
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tracekit.store.lines import LineLog
from tracekit.trace import arrays
from tracekit.trace.arrays import NEVER, Array, at
from tracekit.trace.kinds import Kind
from tracekit.trace.table import Trace

_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.+)")
_DAMAGED = "The trace's lines are damaged: left out. Record again."


class Site(NamedTuple):
    """A line of the user's code. In a trace with stacks, the line on which a function starts."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Moves(Struct, frozen=True):
    """A place is one of `sites` as reached from the earlier place in `callers`. -1 is none.

    The moves are ordered by `track` and `time`. With `by_function` they come from stacks.
    `kernels` has the name of each place that is a compiled kernel, and its line's share of it.
    """

    sites: list[Site]
    callers: list[int]
    track: Array
    time: Array
    place: Array
    by_function: bool = False
    kernels: dict[int, tuple[str, float]] = {}

    def place_at(self, track: Array, time: Array) -> Array:
        return at(self.place, self.latest(track, time), -1)

    def latest(self, track: Array, time: Array) -> Array:
        """The last move on each track up to each time, or -1."""
        found = np.full(len(time), -1)
        for one in arrays.distinct(self.track).tolist():
            own, asked = slice(*np.searchsorted(self.track, [one, one + 1])), track == one
            latest = np.searchsorted(self.time[own], time[asked], "right") - 1
            found[asked] = np.where(latest >= 0, own.start + latest, -1)
        return found


def find_moves(trace: Trace) -> Moves | None:
    if trace.line_log is None:
        return _from_stacks(trace) if len(trace.frames) else None
    try:
        return _from_log(trace, msgspec.convert(trace.line_log, LineLog))
    except (ValueError, IndexError, OverflowError):
        trace.warnings.append(_DAMAGED)
        return None


def _from_log(trace: Trace, log: LineLog) -> Moves | None:
    sites = [Site(log.files[place.file], place.line, place.function) for place in log.places]
    callers = [place.caller for place in log.places]
    if not all(-1 <= caller < place for place, caller in enumerate(callers)):
        raise ValueError
    host = trace.host
    tracks = {trace.tracks[track][1]: track for track in arrays.distinct(host.track).tolist()}
    parts = []
    for moves in log.threads:
        if moves.thread not in tracks or not moves.places:
            continue
        time = np.cumsum([moves.after_ns[0] - trace.origin_ns, *moves.after_ns[1:]], dtype=np.int64)
        place = np.array(moves.places, np.int32)
        if len(time) != len(place) or place.min() < -1 or place.max() >= len(sites):
            raise ValueError
        own = tracks[moves.thread]
        operators = host.start[(host.track == own) & (host.kind == Kind.OPERATOR)]
        _date_samples(time, place, np.array(moves.sampled, np.int64), np.sort(operators))
        parts.append((np.full(len(time), own), time, place))
    if not parts:
        return None
    track, time, place = map(np.concatenate, zip(*parts, strict=True))
    kernels = {n: (p.kernel, p.share) for n, p in enumerate(log.places) if p.kernel}
    return replace(_ordered(sites, callers, track, time, place), kernels=kernels)


def _date_samples(time: Array, place: Array, sampled: Array, operators: Array) -> None:
    """Code is sampled only while it runs no operator, so the first of those shows when it was
    left. Without one, the middle between two samples is the best guess."""
    left = sampled[sampled + 1 < len(time)]
    left = left[place[left] != place[left + 1]]
    seen, next_seen = time[left], time[left + 1]
    first = np.append(operators, NEVER)[np.searchsorted(operators, seen)]
    guess = np.where(np.isin(left + 1, sampled), (seen + next_seen) // 2, next_seen)
    time[left + 1] = np.where(first < next_seen, first, guess)


def _from_stacks(trace: Trace) -> Moves | None:
    from tracekit.analysis.lines.files import is_own, is_well_known, shared_names

    frames, found = trace.frames, {}
    for name in frames.distinct_names.tolist():
        parts = _FRAME.fullmatch(trace.names[name])
        if parts and is_own(parts[1]) and not is_well_known(parts[1]):
            found[name] = Site(parts[1], int(parts[2]), parts[3])
    if not found:
        return None
    names = shared_names(site.file for site in found.values())
    sites = [site._replace(file=names[site.file]) for site in found.values()]
    place_of_name = np.full(len(trace.names), -1, np.int32)
    place_of_name[list(found)] = np.arange(len(sites))
    place = place_of_name[frames.name]
    rows = np.flatnonzero(place >= 0)
    caller = at(place, at(arrays.nearest(frames.parent, place >= 0), frames.parent[rows], -1), -1)
    # At one time, inner frames end before outer ones, and those before any begins.
    ending = rows[frames.end[rows] > frames.start[rows]]
    track = np.append(frames.track[ending][::-1], frames.track[ending])
    time = np.append(frames.end[ending][::-1], frames.start[ending])
    moved_to = np.append(caller[np.searchsorted(rows, ending)][::-1], place[ending])
    return replace(_ordered(sites, [-1] * len(sites), track, time, moved_to), by_function=True)


def _ordered(
    sites: list[Site], callers: list[int], track: Array, time: Array, place: Array
) -> Moves:
    order = np.argsort(arrays.combine(track, time), kind="stable")
    return Moves(sites, callers, track[order], time[order], place[order])
