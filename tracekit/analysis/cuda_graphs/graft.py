"""Puts copies of captured operators into the event table, inside the launches that replay them.

The copies take no time, so nothing about the host changes, and every analysis of operators,
shapes and modules then sees a graph's kernels as it sees any others.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tracekit.analysis.cuda_graphs.capture import Caller, Node
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Kind
from tracekit.trace.table import Details, Grafted, HostEvents, Trace

# Stands for a launch that no operator of its own surrounds.
_BARE = "(graph node)"


class _Row(NamedTuple):
    caller: Caller
    parent: int
    node: Node


@dataclass
class Template:
    """The rows to put into each of `launches`, whose device rows are a row each of `work`.

    `issuer` has the place among the rows for each column of `work`, or -1.
    """

    launches: Array
    work: Array
    rows: list[_Row] = field(default_factory=list)
    issuer: list[int] = field(default_factory=list)


def template(launches: Array, work: Array, nodes: list[Node | None]) -> Template:
    made = Template(launches, work, issuer=[-1] * len(nodes))
    paired = [(node.callers, column, node) for column, node in enumerate(nodes) if node]
    places: dict[tuple[int, int], int] = {}
    # Sorted by their rows in the capture, each operator's descendants follow it.
    for callers, column, node in sorted(paired, key=lambda each: [c.row for c in each[0]]):
        place = -1
        for caller in callers:
            if (place, caller.row) not in places:
                places[place, caller.row] = len(made.rows)
                made.rows.append(_Row(caller, place, node))
            place = places[place, caller.row]
        if place < 0 or not node.operator or made.rows[place].node.modules != node.modules:
            made.rows.append(_Row(Caller(-1, _BARE, Kind.RUNTIME, None), place, node))
            place = len(made.rows) - 1
        made.issuer[column] = place
    return made


def graft(trace: Trace, templates: list[Template], written_down: Array) -> Trace:
    """`written_down` are the host rows of the trace's own captures."""
    rows = [row for made in templates for row in made.rows]
    host, count = trace.host, len(trace.host)
    added = np.zeros(count, np.int64)
    for made in templates:
        added[made.launches] = len(made.rows)
    moved = (np.arange(count) + np.cumsum(added) - added).astype(np.int32)

    source = np.full(count + int(added.sum()), -1)  # Each new row's place in `rows`.
    issuer, first = at(moved, trace.device.launch, -1), 0
    for made in templates:
        inside = moved[made.launches][:, None] + 1
        source[inside + np.arange(len(made.rows))] = first + np.arange(len(made.rows))
        issuer[made.work] = inside + np.array(made.issuer)
        first += len(made.rows)
    new = np.flatnonzero(source >= 0)
    source = source[new]

    def of_new(values: list[Any]) -> Array:
        column: Array = np.array(values)[source]
        return column

    names = sorted({*trace.names, *(row.caller.name for row in rows)})
    number = {name: index for index, name in enumerate(names)}
    renamed = np.array([number[name] for name in trace.names], np.int32)
    texts = list(trace.details.texts) if trace.details else []
    captured = dict.fromkeys(row.caller.detail for row in rows if row.caller.detail)
    detail = {text: len(texts) + index for index, text in enumerate(captured)}

    launch = np.repeat(moved, added)
    columns = host.columns() | {"name": renamed[host.name], "parent": at(moved, host.parent, -1)}
    columns = {name: np.repeat(column, added + 1) for name, column in columns.items()}
    columns["name"][new] = of_new([number[row.caller.name] for row in rows])
    columns["kind"][new] = of_new([row.caller.kind for row in rows])
    columns["detail"][new] = of_new([detail.get(row.caller.detail or b"", -1) for row in rows])
    columns["parent"][new] = launch + 1 + of_new([row.parent for row in rows])
    columns["end"][new] = columns["start"][new]
    columns["sequence"][new] = -1
    grown = HostEvents(**columns)

    chains = {chain: n for n, chain in enumerate(dict.fromkeys(row.node.modules for row in rows))}
    grafted = Grafted(
        rows=new,
        phase=of_new([row.node.phase for row in rows]),
        recomputed=of_new([row.node.recomputed for row in rows]),
        chain=of_new([chains[row.node.modules] for row in rows]),
        module_chains=list(chains),
        issuer=issuer,
        written_down=moved[written_down],
    )
    return replace(
        _renumbered(trace, renamed, moved, at(grown.operator, issuer, -1)),
        names=names,
        host=grown,
        details=Details([*texts, *captured]),
        grafted=grafted,
    )


def _renumbered(trace: Trace, renamed: Array, moved: Array, operator: Array) -> Trace:
    """All but the host's table, with the new numbers of names and of host rows."""

    def table(old: Any, *host_rows: str, **columns: Array) -> Any:
        columns |= {name: at(moved, getattr(old, name), -1) for name in host_rows}
        return replace(old, name=at(renamed, old.name, -1), **columns)

    return replace(
        trace,
        device=table(trace.device, "launch", operator=operator),
        markers=table(trace.markers, "launch", "wait_launch"),
        frames=table(trace.frames),
        memory=table(trace.memory),
        flows=(moved[trace.flows[0]], moved[trace.flows[1]]),
    )
