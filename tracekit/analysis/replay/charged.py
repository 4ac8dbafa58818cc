"""Changes to all that the table of lines, or that of modules, charges to one of its rows."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import BACKWARD
from tracekit.analysis.kernel_names import KernelClass
from tracekit.analysis.lines.causes import LineMap
from tracekit.analysis.module_calls import compiled_backward_calls
from tracekit.analysis.module_tree import ModuleTree
from tracekit.analysis.replay.graph import Change, Graph
from tracekit.analysis.replay.scaling import device_pieces
from tracekit.trace.arrays import Array, Intervals, at, covered, distinct, union, without
from tracekit.trace.kinds import Kind
from tracekit.wording import module_name

LINE = re.compile(r"(.+):(\d{1,9})")


class Charged(Struct, frozen=True):
    """The `time` of each thread, a mask of `device` rows, and how many `events` those hold."""

    time: dict[int, Intervals]
    device: Array
    events: int

    @property
    def is_empty(self) -> bool:
        return not self.device.any() and not any(len(start) for start, _ in self.time.values())


def lines_named(lines: LineMap, label: str) -> list[int]:
    """Those with this FILE:N. Failing that, one of the two paths may be the end of the other."""
    if not (parts := LINE.fullmatch(label)):
        return []
    file = parts[1].replace("\\", "/").removeprefix("./")
    files = {site.file for site in lines.sites}
    if file not in files:
        within = [one for one in files if f"/{file}".endswith(f"/{one.removeprefix('…/')}")]
        files = {max(within, key=len)} if within else {f for f in files if f.endswith(f"/{file}")}
    else:
        files = {file}
    sites = enumerate(lines.sites)
    return [line for line, site in sites if site.file in files and site.line == int(parts[2])]


def modules_named(tree: ModuleTree, classes: Mapping[str, str], name: str) -> list[int]:
    """Those with this path, or else of this class, or else whose path ends so. `*` is any index."""
    is_meant = re.compile(re.escape(name).replace(r"\*", r"(?:\d+|\*)")).fullmatch
    by_path, by_class, by_end = [], [], []
    roots: list[str] = []
    for module, (path, parent) in enumerate(zip(tree.paths, tree.parent, strict=True)):
        above, parts = tree.paths[parent] if parent >= 0 else None, path.split(".")
        roots.append(roots[parent] if parent >= 0 else path)
        shown = module_name(path, above, None), module_name(path, above, classes.get(path))
        if any(map(is_meant, (path, f"{roots[module]}.{path}", *shown))):
            by_path.append(module)
        # The profiler's stacks name a module by its class and a number.
        if name == classes.get(path, re.sub(r"_\d+$", "", parts[-1])):
            by_class.append(module)
        if any(is_meant(".".join(parts[first:])) for first in range(1, len(parts))):
            by_end.append(module)
    return by_path or by_class or by_end


def of_lines(graph: Graph, lines: LineMap, chosen: list[int]) -> Charged:
    """An operator has one line, wherever it runs. A pause may pass through many."""
    host, points, passing = graph.events.trace.host, graph.points, lines.pieces
    rows, own = np.isin(lines.of_host, chosen), np.isin(passing.line, chosen)
    on_line = union(passing.start[own], passing.end[own])
    stepping = distinct(host.track[host.kind == Kind.STEP]).tolist()
    followed = {graph.threads.caller, *graph.threads.autograd, *stepping}
    time = {}
    for track, lane in points.threads.items():
        plain = lines.have_one_line(points.owner[lane])
        time[track] = _time_of(graph, lane, plain & at(rows, points.owner[lane], False))
        if track in followed:
            time[track] = _joined(time[track], without(on_line, _time_of(graph, lane, plain)))
    return _charged(graph, time, rows, np.isin(lines.of_device, chosen))


def of_modules(graph: Graph, tree: ModuleTree, chosen: list[int]) -> Charged:
    """With their children. A collective that their gradients set off is not theirs."""
    events, points = graph.events, graph.points
    inside = np.zeros(len(tree.paths), bool)
    inside[chosen] = True
    for module, parent in enumerate(tree.parent):
        inside[module] |= parent >= 0 and inside[parent]
    rows = at(inside, tree.of_host, False)
    in_backward = rows & (events.inferred_phase == BACKWARD)
    calls = [(tree.calls, inside[tree.calls.name])]
    if backward := compiled_backward_calls(events.trace):
        paths = {tree.paths[module] for module in np.flatnonzero(inside).tolist()}
        names = [name for name, path in backward.labels.items() if path in paths]
        calls.append((backward.spans, np.isin(backward.spans.name, names)))
    time = {}
    for track, lane in points.threads.items():
        time[track] = _time_of(graph, lane, at(in_backward, points.owner[lane], False))
        for spans, is_chosen in calls:  # A call is no host row, and lies in another's own time.
            here, own = spans.track == track, (spans.track == track) & is_chosen
            outside_calls = without(time[track], union(spans.start[here], spans.end[here]))
            time[track] = _joined(outside_calls, (spans.start[own], spans.end[own]))
    launched = at(rows, events.trace.issuer, False)
    return _charged(graph, time, rows, launched & (events.kernel_class != KernelClass.COLLECTIVE))


def _charged(graph: Graph, time: dict[int, Intervals], rows: Array, device: Array) -> Charged:
    is_operator = graph.events.trace.host.kind == Kind.OPERATOR
    return Charged(time, device, int((rows & is_operator).sum() + device.sum()))


def _time_of(graph: Graph, lane: slice, pieces: Array) -> Intervals:
    """Of a mask of a lane's pieces. Its first piece leads up to the lane, and has no length."""
    time = graph.points.time[lane]
    return union(time[:-1][pieces[1:]], time[1:][pieces[1:]])


def _joined(one: Intervals, other: Intervals) -> Intervals:
    return union(np.append(one[0], other[0]), np.append(one[1], other[1]))


def scaled_together(graph: Graph, parts: Sequence[tuple[Charged, float]]) -> Change:
    """Each piece gets the mean of its moments' factors, so lines that share a pause add up."""
    points, factors = graph.points, np.ones(len(graph.points), np.float32)
    for charged, factor in parts:
        factors[device_pieces(graph, charged.device)] *= factor
    for track, lane in points.threads.items():
        end = points.time[lane]
        # What follows a wait is a piece's work. The wait is left to the replay.
        start = np.maximum(end - graph.recorded(lane), np.append(end[0], end[:-1]))
        start = np.minimum(start, end - 1)
        edges = np.concatenate([start, end, *(e for part, _ in parts for e in part.time[track])])
        edges.sort()
        weighted = np.diff(edges).astype(np.float64)
        for charged, factor in parts:
            weighted[covered(charged.time[track], edges[:-1], edges[1:]) > 0] *= factor
        until = np.append(0, np.cumsum(weighted))
        spent = until[edges.searchsorted(end)] - until[edges.searchsorted(start)]
        factors[lane] = spent / (end - start)
    return Change(factors)
