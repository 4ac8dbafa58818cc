"""Changes that multiply the time of chosen events."""

import re
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from tracekit.analysis.kernel_names import short_name
from tracekit.analysis.module_tree import forward_operators
from tracekit.analysis.replay.graph import Change, Graph
from tracekit.analysis.replay.points import of_owners
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Kind

Side = Literal["both", "host", "device"]
# Backward work under this share of what is scaled, such as adding gradients up, is worth no word.
_NOTABLE_BACKWARD = 0.1


class Scale(Struct, frozen=True):
    pattern: str
    factor: float
    side: Side = "both"


class Matched(NamedTuple):
    """`names` have the costliest first. `rows` masks the host's matches, and `pieces` all that is
    scaled."""

    change: Change
    names: list[str]
    events: int
    rows: Array
    pieces: Array


def scaled(pieces: Array, factor: float | Array) -> Change:
    """A change to the pieces of a mask. An array has a factor for each of those."""
    factors = np.ones(len(pieces), np.float32)
    factors[pieces] = factor
    return Change(factors)


def own_pieces(graph: Graph, rows: Array) -> Array:
    """The pieces that are the own time of the host rows of a mask."""
    first, pieces = graph.points.first_on_device, np.zeros(len(graph.points), bool)
    of_owners(np.append(rows, False), graph.points.owner, pieces[:first])
    return pieces


def host_pieces(graph: Graph, rows: Array) -> Array:
    """The pieces inside the host rows of a mask, and what autograd's thread does for them."""
    points, threads = graph.points, graph.threads
    pieces = own_pieces(graph, graph.events.trace.host.within(rows))
    for track in threads.autograd:
        lane, caller = points.threads[track], points.threads[threads.caller]
        if pieces[caller].any():
            ends = points.time[lane]
            middle = (ends + np.append(ends[0], ends[:-1])) // 2
            around = np.searchsorted(points.time[caller], middle, "right")
            pieces[lane] |= np.append(pieces[caller], False)[around]
    return pieces


def device_pieces(graph: Graph, rows: Array) -> Array:
    """The runs of the device rows of a mask."""
    pieces = np.zeros(len(graph.points), bool)
    pieces[graph.points.first_on_device + 1 :: 2] = rows
    return pieces


def launched_in(graph: Graph, pieces: Array) -> Array:
    """Which device rows were launched during these pieces."""
    return at(pieces[graph.points.leave], graph.events.trace.device.launch, False)


def matching(graph: Graph, scale: Scale) -> Matched:
    trace, search = graph.events.trace, re.compile(scale.pattern).search
    host, device = trace.host, trace.device
    on_host = trace.named(host, search)
    if scale.side != "host":  # `Kernel` is not meant for `cudaLaunchKernel`.
        on_host &= host.kind != Kind.RUNTIME
    on_device = trace.named(device, lambda name: search(name) or search(short_name(name)))
    on_device &= scale.side != "host"
    pieces = host_pieces(graph, on_host)
    launched = launched_in(graph, pieces)
    if trace.grafted:  # A graph's operators take no time, so nothing is launched during them.
        launched |= at(host.within(on_host), trace.issuer, False)
    work = device_pieces(graph, on_device | launched)
    chosen = {"both": pieces | work, "host": pieces, "device": work}[scale.side]
    name = np.append(host.name[on_host], device.name[on_device])
    time = np.bincount(name, np.append(host.duration[on_host], device.duration[on_device]) + 1)
    names = [trace.names[n] for n in np.argsort(-time, kind="stable")[: np.count_nonzero(time)]]
    return Matched(scaled(chosen, scale.factor), names, len(name), on_host, chosen)


def backward_left_out(graph: Graph, scale: Scale, found: Matched) -> tuple[Side, int] | None:
    """Where, and for how long, the matched operators' backward nodes work without being scaled."""
    events, trace = graph.events, graph.events.trace
    if not (found.rows.any() and events.is_node.any()):
        return None
    nodes = at(trace.host.within(found.rows), forward_operators(events), False)
    work, on_device = graph.work(), np.arange(len(graph.points)) >= graph.points.first_on_device
    sides: dict[Side, tuple[Array, Array]] = {
        "device": (device_pieces(graph, at(nodes, trace.issuer, False)), on_device),
        "host": (own_pieces(graph, nodes), ~on_device),
    }
    for side, (backward, here) in sides.items():
        time = int(work.sum(where=backward & ~found.pieces))
        is_notable = time > _NOTABLE_BACKWARD * work.sum(where=found.pieces & here)
        if is_notable and scale.side in (side, "both"):
            return side, time
    return None
