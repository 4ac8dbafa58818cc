"""Puts host spans into per-thread trees, and deals with those that do not fit one."""

from collections.abc import Callable

import numpy as np

from tracekit.trace import arrays
from tracekit.trace.arrays import Array
from tracekit.trace.decode import Columns
from tracekit.trace.kinds import DATA_LOADER_PREFIX, OPTIMIZER_PREFIX, Kind
from tracekit.trace.merge import keep

Warn = Callable[[str, str, Array], None]
"""Takes a noun, what happened, and the names of the events that it happened to."""

# Times rounded to whole microseconds let a child overrun its parent by this much.
_ROUNDING_NS = 2000
_RUNAWAY_NS = 1_000_000
_MOST_ROUNDS = 4


def sort_spans(table: Columns, lane: Array, *tie_breaks: str) -> None:
    """Order by lane, start and longer first, then by columns that do not depend on file order."""
    if len(lane) < 2:
        return
    key = arrays.combine(lane, table["start"])
    order = np.argsort(key, kind="stable")
    key = key.take(order)
    same = key[1:] == key[:-1]
    if same.any():
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        rows = order[tied]
        last_first = [table[name][rows] for name in reversed(tie_breaks)]
        order[tied] = rows[np.lexsort((*last_first, -table["end"][rows], key[tied]))]
    keep(table, order)


def nest_frames(frames: Columns) -> None:
    sort_spans(frames, frames["track"], "name")
    frames["parent"] = arrays.parents(frames["track"], frames["start"], frames["end"])


def nest_host(host: Columns, names: list[str], warn: Warn) -> Array:
    """Sort the table, add its `parent` and `detached` columns, and return each subtree's end."""
    _adopt_stray_calls(host)
    host["detached"] = ~host.pop("finished") & (host["kind"] != Kind.STEP)
    if host["detached"].any():
        what = "never finished, and took no self time here"
        warn("span", what, host["name"][host["detached"]])
    for remaining in reversed(range(_MOST_ROUNDS)):
        after_all_tracks = host["track"].max(initial=0) + 1
        lane = np.where(host["detached"], host["track"] + after_all_tracks, host["track"])
        sort_spans(host, lane, "kind", "external_id", "name")
        attached = slice(len(host["start"]) - int(host["detached"].sum()))
        parent = np.full(len(host["start"]), -1, np.int32)
        parent[attached] = arrays.parents(*(host[c][attached] for c in ("track", "start", "end")))
        last = arrays.last_descendants(parent)
        cut_off, culprit = _crossings(host, last)
        if not (remaining and _resolve(host, names, cut_off, culprit, warn)):
            break
    operators = (host["kind"][cut_off] == Kind.OPERATOR) & (host["kind"][culprit] == Kind.OPERATOR)
    if operators.any():
        what = "outlasted an enclosing operator, so self times around there are doubtful"
        warn("operator", what, host["name"][arrays.distinct(culprit[operators])])
    host["parent"] = parent
    return last


def _adopt_stray_calls(host: Columns) -> None:
    """Some runtime calls are written under another id for their thread; their operator has the
    right one. An id that merely repeats the correlation is no reference to an operator."""
    is_call = host["kind"] == Kind.RUNTIME
    has_spans = np.bincount(host["track"], ~is_call) > 0
    if has_spans[host["track"][is_call]].all():
        return
    stray = np.flatnonzero(~has_spans[host["track"]])
    stray = stray[(host["external_id"][stray] != 0)]
    stray = stray[host["external_id"][stray] != host["correlation"][stray]]
    if not len(stray):
        return
    spans = np.flatnonzero(~is_call)
    owner = arrays.at(
        spans, arrays.lookup(host["external_id"][spans], host["external_id"][stray]), -1
    )
    start = host["start"][stray]
    inside = (owner >= 0) & (host["start"][owner] <= start) & (start <= host["end"][owner])
    host["track"][stray[inside]] = host["track"][owner[inside]]


def _crossings(host: Columns, last: Array) -> tuple[Array, Array]:
    """Pairs of rows in which the second starts inside the first and outlasts it."""
    follower = last + 1
    cut_off = np.flatnonzero(np.append(host["start"], arrays.NEVER).take(follower) < host["end"])
    culprit = follower[cut_off]
    crossing = (
        (host["track"][cut_off] == host["track"][culprit])
        & ~host["detached"][culprit]
        & (host["end"][culprit] - host["end"][cut_off] > _ROUNDING_NS)
        & (host["end"][cut_off] - host["start"][culprit] > _ROUNDING_NS)
    )
    return cut_off[crossing], culprit[crossing]


def _resolve(host: Columns, names: list[str], cut_off: Array, culprit: Array, warn: Warn) -> bool:
    """Detach, cut or drop the spans that cannot be where they are. Say whether there were any."""
    if not len(culprit):
        return _drop(host, _nodes_across_steps(host), warn)
    outer, inner = host["kind"][cut_off], host["kind"][culprit]
    asynchronous = culprit[(outer == Kind.OPERATOR) & (inner == Kind.ANNOTATION)]
    host["detached"][asynchronous] = True

    # A user's annotation may well span steps, but torch's own belong to one.
    overrun = host["end"][culprit] - host["end"][cut_off]
    far = (outer == Kind.STEP) & (overrun * 20 > host["end"][cut_off] - host["start"][cut_off])
    own = (OPTIMIZER_PREFIX, DATA_LOADER_PREFIX)
    far[far] = [names[name].startswith(own) for name in host["name"][culprit[far]].tolist()]
    if far.any():
        warn("span", "ran far into the next step: cut at the boundary", host["name"][culprit[far]])
        host["end"][culprit[far]] = host["end"][cut_off[far]]

    in_work = (inner == Kind.OPERATOR) | (inner == Kind.RUNTIME)
    outer_time = host["end"][cut_off] - host["start"][cut_off]
    runaway = (outer == Kind.OPERATOR) & (overrun > np.maximum(outer_time, _RUNAWAY_NS))
    # The likeliest culprits go first: what they seem to cross may be sound without them.
    suspects = (
        culprit[in_work & ((outer == Kind.STEP) | runaway)],
        _nodes_across_steps(host),
        cut_off[(outer == Kind.OPERATOR) & (inner == Kind.STEP)],
    )
    suspect = arrays.distinct(next((rows for rows in suspects if len(rows)), suspects[0]))
    return _drop(host, suspect, warn) or bool(len(asynchronous) or far.any())


def _drop(host: Columns, rows: Array, warn: Warn) -> bool:
    if len(rows):
        what = "ran across a step boundary or far past the operator around it: left out"
        warn("operator", what, host["name"][rows])
        keep(host, np.delete(np.arange(len(host["start"])), rows))
    return len(rows) > 0


def _nodes_across_steps(host: Columns) -> Array:
    """On a GPU, autograd has a thread of its own, where no step encloses it."""
    ends = np.sort(host["end"][host["kind"] == Kind.STEP])
    nodes = np.flatnonzero(host["in_backward"])
    before_start = np.searchsorted(ends, host["start"][nodes] + _ROUNDING_NS)
    crossing: Array = nodes[before_start < np.searchsorted(ends, host["end"][nodes] - _ROUNDING_NS)]
    return crossing
