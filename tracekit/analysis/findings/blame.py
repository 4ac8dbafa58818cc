"""The line of the user's code that a finding is about."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracekit.analysis.allocator import ledgers
from tracekit.analysis.idle import Gaps
from tracekit.analysis.lines.causes import LineMap, quote
from tracekit.analysis.lines.growth import growth
from tracekit.analysis.replay.graph import Change, Graph
from tracekit.store.lines import Loading
from tracekit.trace.arrays import Array, largest

_WORTH_NAMING = 0.2
_MOST = 0.5
_NEARLY_ALL = 0.8
_FEWEST_SAMPLES = 5


class Blame(NamedTuple):
    """`sentence` follows the finding's message."""

    line: str | None = None
    sentence: str = ""
    keeps_graph: bool = False


def of_change(lines: LineMap | None, gaps: Gaps, graph: Graph, change: Change) -> Blame:
    """The line with the largest part of what the change takes away."""
    if lines is None:
        return Blame()
    device, points = graph.events.trace.device, graph.points
    saved = np.maximum(1 - change.factor, 0)
    on_device = saved[points.first_on_device + 1 :: 2] * device.duration
    cost = lines.sums(lines.of_device, on_device)
    unblocked = np.isin(gaps.syncs, points.owner[change.unblocked])
    cost += lines.sums(lines.of_host[gaps.syncs[unblocked]], gaps.sync_cost[unblocked])
    for lane in points.threads.values():
        pieces = lane.start + 1 + np.flatnonzero(saved[lane][1:])
        owner, start, end = points.owner[pieces], points.time[pieces - 1], points.time[pieces]
        pause = ~lines.have_one_line(owner)
        cost += lines.during(start[pause], end[pause])
        cost += lines.sums(lines.of_host[owner[~pause]], ((end - start) * saved[pieces])[~pause])
    return _largest(lines, cost)


def _largest(lines: LineMap, cost: Array) -> Blame:
    line = int(cost[:-1].argmax())
    share = cost[line] / max(cost.sum(), 1)
    if share < _WORTH_NAMING:
        return Blame()
    return Blame(lines.label(line), f" {_part(share)} at {lines.quoted(line)}.")


def _part(share: float) -> str:
    if share >= _NEARLY_ALL:
        return "This happens"
    return f"The largest part, {share:.0%}, is"


def of_calls(lines: LineMap | None, rows: Array, by_time: Blame) -> Blame:
    """The one or two lines that make most of these calls. The profiler's marks of modules swell
    the pauses on other lines, so a count says more than the time."""
    if lines is None:
        return by_time
    shares = lines.sums(lines.of_host[rows], np.ones(len(rows)))[:-1] / max(len(rows), 1)
    named = [line for line in largest(shares, 2) if shares[line] >= _WORTH_NAMING]
    if (share := shares[named].sum()) < _MOST:
        return by_time
    where = " and ".join(map(lines.quoted, named))
    return Blame(lines.label(named[0]), f" Of those calls, {share:.0%} come from {where}.")


def of_loading(loading: Sequence[Loading], in_workers: bool, followed: Blame) -> Blame:
    """The trace has the lines of a loader without workers, but only samples say what they call."""
    rows = [row for row in loading if row.samples >= _FEWEST_SAMPLES and row.share >= _WORTH_NAMING]
    if not in_workers and followed.line:
        within = next((row.within for row in rows if row.place in (followed.line, None)), None)
        inside = f" Most of that line's time is in {within}." if within else ""
        return Blame(followed.line, followed.sentence + inside)
    if not rows or not ((row := rows[0]).place or row.within):
        return Blame()
    parts = [f"in {row.within}"] if row.within else []
    parts += [f"at {quote(row.place, row.text, row.function)}"] if row.place else []
    spend = "The workers spend {} of their" if in_workers else "Loading spends {} of its"
    return Blame(row.place, f" {spend.format(f'{row.share:.0%}')} time {', '.join(parts)}.")


def of_growth(lines: LineMap | None, device: str) -> Blame:
    """Where one call makes nearly all that is kept, its line says more than those inside it.

    A model's `forward` makes the tensors, but the line that called it keeps them.
    """
    if lines is None:
        return Blame()
    ledger = next(one for one in ledgers(lines.events.trace) if one.device == device)
    grown = growth(lines, ledger)
    if grown is None or not grown.bytes.any():
        return Blame()
    keeps_graph = bool(grown.in_graphs.sum() > grown.bytes.sum() / 2)
    own = _largest(lines, lines.sums(lines.of_place, grown.bytes))
    holds = lines.with_callees(grown.bytes) >= _NEARLY_ALL * grown.bytes.sum()
    callers = [place for place in np.flatnonzero(holds).tolist() if not _runs_loop(lines, place)]
    line = int(lines.of_place[callers[0]]) if callers else -1
    if line < 0 or lines.label(line) == own.line:
        return own._replace(keeps_graph=keeps_graph)
    inside = f", most at {own.line}" if own.line else ""
    sentence = f" It is made under {lines.quoted(line)}{inside}."
    return Blame(lines.label(line), sentence, keeps_graph)


def _runs_loop(lines: LineMap, place: int) -> bool:
    """Whether nearly the whole of the steps passes under this place, as under `main()`."""
    pieces = lines.pieces
    time = np.bincount(pieces.place + 1, pieces.end - pieces.start, len(lines.of_place) + 1)[1:]
    return bool(lines.with_callees(time)[place] >= 0.99 * time.sum())
