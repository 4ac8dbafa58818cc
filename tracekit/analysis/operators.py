"""The operator table, with calls and host times as `key_averages()` defines them."""

import json
from collections.abc import Sequence

import numpy as np

from tracekit.analysis.operator_table import OperatorTable
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at, sum_by
from tracekit.trace.kinds import Kind
from tracekit.trace.table import HostEvents, Trace

_KIND_LABELS = ("annotation", "annotation", "operator", "runtime")
_TIMES = ("self_host_us", "total_host_us", "self_device_us", "total_device_us")
_ALL_STEPS = "ProfilerStep*"


def operators(
    trace: Trace, *, by_shape: bool = False, without: Array | None = None
) -> OperatorTable:
    """A row for each name and kind, costliest first. `by_shape` needs the trace's details.

    `without` masks whole subtrees of host rows, which then count nowhere.
    """
    host, device = trace.host, trace.device
    if not len(host):
        return OperatorTable()
    names, name = table_names(trace)
    duration, work = host.duration, device.duration
    if without is not None:
        name = np.where(without, len(names), name)
        left_out = arrays.subtree_sums(np.where(without, host.self_time, 0), host.last)
        duration = np.maximum(duration - left_out, 0)
        work = np.where(at(without, device.launch, False), 0, work)
    key = name * np.int64(len(_KIND_LABELS)) + host.kind
    shapes: list[str | None] = [None]
    if by_shape:
        shapes, shape = _shapes(trace)
        key = key * len(shapes) + shape

    repeats = folded_rows(host, name)
    if (key[repeats] != key[repeats - 1]).any():
        survives = np.ones(len(host), bool)
        survives[repeats] = False
        key = key[arrays.nearest(host.parent, survives)]
    keys, group = _groups(key)
    del key

    calls = np.bincount(group) - np.bincount(group[repeats], minlength=len(keys))
    times = [
        sum_by(group, host.new_self_time(), len(keys)),
        _host_totals(host, duration, group, repeats),
    ]
    if len(device):
        owner = at(group, device.operator, len(keys))
        own = sum_by(owner, device.duration, len(keys) + 1)[:-1]
        times += [own, _once(host, group, *_device_totals(trace, work), len(keys))]
    order = np.lexsort((-times[0], -times[2 if len(device) else 0]))
    order = order[keys[order] < len(names) * len(_KIND_LABELS) * len(shapes)]
    name_and_kind, shape = np.divmod(keys[order], len(shapes))
    name, kind = np.divmod(name_and_kind, len(_KIND_LABELS))
    columns = {"name": _pick(names, name), "kind": _pick(_KIND_LABELS, kind), "calls": calls[order]}
    columns |= {title: time[order] / 1000 for title, time in zip(_TIMES, times, strict=False)}
    if shape.any():
        columns["input_shapes"] = _pick(shapes, shape)
    return OperatorTable(columns)


def graph_launches(trace: Trace) -> Array:
    """Which host rows replay a CUDA or HIP graph."""
    return trace.api_calls("GraphLaunch")


def _launchers(trace: Trace) -> Array:
    """The innermost host row whose total holds each device event: a graph launch, or else the
    operator or annotation around the launch call."""
    host = trace.host
    holds = (host.kind != Kind.RUNTIME) | graph_launches(trace)
    rows = trace.issuer.copy()
    while len(calls := np.flatnonzero(~at(holds, rows, True))):
        rows[calls] = host.parent[rows[calls]]
    return rows


def _waiting_annotations(trace: Trace, name: Array) -> Array:
    """For work that autograd's thread launched, the annotation or step that called `backward`.

    That is the one open at the time on the thread of the forward pass. Other work gets -1.
    """
    host, launch = trace.host, trace.device.launch
    found = np.full(len(launch), -1)
    forward = (host.sequence >= 0) & ~(in_node := host.within(host.in_backward))
    if not (in_node.any() and forward.any()):
        return found
    caller = np.bincount(host.track[forward]).argmax()
    work = np.flatnonzero(at(in_node & (host.track != caller), launch, False))
    found[work] = host.containing(np.full(len(work), caller), host.start[launch[work]])
    # A name that is open on autograd's thread too has this work in its total already.
    on_both = np.zeros(len(trace.names) + 1, bool)
    on_both[name[np.isin(host.track, arrays.distinct(host.track[launch[work]]))]] = True
    barred = host.within((on_both[name] | (host.kind > Kind.ANNOTATION)) & (host.track == caller))
    while len(rows := np.flatnonzero(at(barred, found, False))):
        found[rows] = host.parent[found[rows]]
    return found


def total_holders(trace: Trace) -> tuple[Array, Array]:
    """Pairs of a device row and a host row whose total holds it, as its ancestors' totals do."""
    holders = np.append(_launchers(trace), _waiting_annotations(trace, table_names(trace)[1]))
    return np.tile(np.arange(len(trace.device)), 2)[holders >= 0], holders[holders >= 0]


def _host_totals(host: HostEvents, duration: Array, group: Array, repeats: Array) -> Array:
    """Torch counts a call inside another of its name twice. So do we, while that fits the trace."""
    duration[repeats] = 0
    totals = sum_by(group, duration, 0)
    impossible = totals > host.end.max() - host.start.min()
    if impossible.any():
        rows = np.flatnonzero(impossible[group] & (duration > 0))
        once = _once(host, group, rows, duration[rows], len(totals))
        return np.where(impossible, once, totals)
    return totals


def _device_totals(trace: Trace, duration: Array) -> tuple[Array, Array]:
    """The host rows whose total holds any device work, and those totals."""
    work, holder = total_holders(trace)
    order = np.argsort(holder, kind="stable")
    holder, running = holder[order], np.append(0, np.cumsum(duration[work[order]]))
    # A row's descendants follow it, so it holds work if the next holder is among them.
    count, last = len(trace.host), trace.host.last
    next_holder = np.full(count, count, np.int32)
    next_holder[holder] = holder
    rows = np.flatnonzero(np.minimum.accumulate(next_holder[::-1])[::-1] <= last)
    first, after = np.searchsorted(holder, rows), np.searchsorted(holder, last[rows], "right")
    return rows, running[after] - running[first]


def _once(host: HostEvents, group: Array, rows: Array, totals: Array, count: int) -> Array:
    """Each group's sum of the rows' totals, but for rows that lie inside another of the group."""
    order = np.argsort(group[rows], kind="stable")
    rows, totals = rows[order], totals[order]
    # With each group's row numbers lifted above the last one's, one running maximum serves all.
    lift = group[rows] * np.int64(len(host))
    reach = np.maximum.accumulate(lift + host.last[rows])
    outermost = lift + rows > np.append(-1, reach)[:-1]
    return sum_by(group[rows[outermost]], totals[outermost], count)


def table_names(trace: Trace, steps_as: str = _ALL_STEPS) -> tuple[list[str], Array]:
    """The names, with one for all steps added last, and each host row's place among them."""
    host = trace.host
    return [*trace.names, steps_as], np.where(host.kind == Kind.STEP, len(trace.names), host.name)


def folded_rows(host: HostEvents, name: Array) -> Array:
    """Torch folds an only child into a parent of the same name, so it is no call of its own."""
    rows = np.flatnonzero(name == at(name, host.parent, -1))
    above = host.parent[rows]
    folded: Array = rows[(above == rows - 1) & (host.last[above] == host.last[rows])]
    return folded


def _pick(texts: Sequence[str | None], indices: Array) -> Array:
    return np.fromiter(texts, object, len(texts)).take(indices)


def _groups(key: Array) -> tuple[Array, Array]:
    """The distinct keys, and each row's place among them."""
    if int(key.max()) > 8 * len(key) + 1024:
        return np.unique(key, return_inverse=True)
    present = np.bincount(key) > 0
    return np.flatnonzero(present), (np.cumsum(present, dtype=np.int32) - 1).take(key)


def _shapes(trace: Trace) -> tuple[list[str | None], Array]:
    """The distinct input shapes as text, and each host row's place among them."""
    texts = [detail.get("Input Dims") for detail in trace.details or ()]
    texts = [None if dims is None else json.dumps(dims) for dims in texts]
    shapes = [None, *sorted({text for text in texts if text is not None})]
    place = {text: index for index, text in enumerate(shapes)}
    return shapes, at(np.array([place[text] for text in texts], np.int64), trace.host.detail, 0)
