"""What is alive at the peak."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tracekit.analysis.allocator import Ledger
from tracekit.analysis.attribution import (
    BACKWARD,
    DATA,
    FORWARD,
    NO_PHASE,
    NODE_PREFIX,
    OPTIMIZER,
    OTHER,
    Attribution,
    microseconds,
)
from tracekit.analysis.lines.causes import LineMap
from tracekit.analysis.module_tree import ModuleTree
from tracekit.store.case import Resident
from tracekit.trace import arrays
from tracekit.trace.arrays import NEVER, Array, at
from tracekit.trace.kinds import Kind

_MADE = ("gradients", "optimizer", "activations", "data", "retained", "temporaries")
MOST_BLOCKS = 10


class Place(Struct, kw_only=True):
    """Where a memory event happened. `time_us` counts from the trace's first event."""

    time_us: float | None = None
    step: str | None = None
    phase: str | None = None
    operator: str | None = None
    module: str | None = None
    line: str | None = None


class Block(Place, kw_only=True):
    """`name` is that of a parameter, or of what belongs to one."""

    bytes: int
    role: str
    name: str | None = None


def places(
    events: Attribution, tree: ModuleTree | None, lines: LineMap | None, rows: Array
) -> list[dict[str, object]]:
    """The fields of a `Place` for each of the memory events."""
    if not len(rows):  # Finding what holds a time costs a pass over the host's events.
        return []
    trace, host = events.trace, events.trace.host
    time = trace.memory.start[rows]
    inner = host.containing(trace.memory.track[rows], time)
    found: list[dict[str, object]] = []
    steps, owners = events.steps.at_time(time), np.full(len(rows), -1)
    if tree:  # Compiled code allocates in modules' calls that lie inside its own operator.
        call = tree.calls.containing(trace.memory.track[rows], time)
        is_inner = at(tree.calls.start, call, -1) > at(host.start, inner, NEVER)
        owners = np.where(is_inner, at(tree.calls.name, call, -1), at(tree.of_host, inner, -1))
    for row, moment, step, module in zip(inner.tolist(), time, steps, owners, strict=True):
        phase = events.phase[row] if row >= 0 else NO_PHASE
        found.append(
            {
                "time_us": microseconds(moment),
                "step": events.steps.numbers[step] if step >= 0 else None,
                "phase": events.phase_names[phase] if phase != NO_PHASE else "other",
                "operator": calling_operator(events, row),
                "module": tree.paths[module] if tree and module >= 0 else None,
            }
        )
    if lines:
        for place, line in zip(found, lines.of_memory(rows).tolist(), strict=True):
            place["line"] = lines.label(line)
    return found


def calling_operator(events: Attribution, row: int) -> str | None:
    """The operator that user code or a node called, rather than the `aten::empty` deep inside."""
    host, name = events.trace.host, None
    while row >= 0:
        if host.kind[row] == Kind.OPERATOR:
            text = events.trace.names[host.name[row]].removeprefix(NODE_PREFIX)
            if name and name.startswith("aten::") and not text.startswith("aten::"):
                break
            name = text
        row = host.parent[row]
    return name


def composition(
    events: Attribution,
    tree: ModuleTree | None,
    lines: LineMap | None,
    ledger: Ledger,
    resident: Sequence[Resident],
) -> tuple[dict[str, int] | None, list[Block]]:
    """Bytes by role, adding up to the peak, and the largest blocks. None without addresses."""
    peak, address, successor = ledger.peak_position, ledger.address, ledger.successor
    if len(address) and not address.any():
        return None, []
    alive = ledger.alive_at_peak
    freed = np.append(ledger.time, NEVER)[successor[alive]]
    role = _roles(events, tree, ledger.rows[alive], freed)
    size = ledger.size[alive]
    cached = _in_kv_cache(events, tree, ledger.rows[alive], freed)
    made = (*_MADE, "kv_cache") if cached.any() else _MADE
    role[cached] = len(_MADE)

    touched = set(address[: peak + 1].tolist())
    kept = [r for r in resident if r.device == ledger.device and r.address not in touched]
    by_role: dict[str, int] = {"parameters": 0} if resident else {}
    by_role |= dict(zip(made, arrays.sum_by(role, size, len(made)).tolist(), strict=True))
    for storage in kept:
        by_role[storage.role] = by_role.get(storage.role, 0) + storage.bytes
    by_role["before"] = ledger.peak - sum(by_role.values())
    if by_role["before"] < 0:  # The allocator did not count the storages that were listed.
        return composition(events, tree, lines, ledger, ()) if resident else (None, [])

    top = arrays.largest(size, MOST_BLOCKS)
    where = places(events, tree, lines, ledger.rows[alive[top]])
    blocks = [
        Block(bytes=int(size[index]), role=made[role[index]], **place)  # type: ignore[arg-type]
        for index, place in zip(top, where, strict=True)
    ]
    blocks += [Block(bytes=r.bytes, role=r.role, name=r.name) for r in kept]
    return by_role, sorted(blocks, key=lambda block: -block.bytes)[:MOST_BLOCKS]


def _roles(events: Attribution, tree: ModuleTree | None, rows: Array, freed: Array) -> Array:
    """A block's role follows from the phase that made it and from what it outlives."""
    host, memory = events.trace.host, events.trace.memory
    made = memory.start[rows]
    inner = host.containing(memory.track[rows], made)
    phase = at(events.inferred_phase, inner, NO_PHASE)
    activities = events.activities
    outer = at(activities, np.searchsorted(activities, inner, "right") - 1, -1)
    outlives_maker = freed > at(host.end, outer, 0)
    pass_start, pass_end = _backward_passes(events)
    following = np.searchsorted(pass_start, made, "right")
    starts = np.append(pass_start, [NEVER, NEVER])
    next_start, later_start = starts[following], starts[following + 1]
    # Without a backward pass to come, an activation is any result that its operator hands on.
    saved = np.where(next_start < NEVER, freed > next_start, outlives_maker)
    autograd = at(host.sequence, outer, -1) >= 0
    lasting = (freed > later_start) | ((freed == NEVER) & ~autograd & (len(pass_start) > 0))
    recomputed = at(tree.recomputed, inner, False) if tree else np.zeros(len(rows), bool)
    # An input that is kept for backward counts with the activations.
    forward = (phase == FORWARD) | (phase == OTHER)
    updating = at(events.in_optimizer, inner, False)
    tests = [
        (phase == BACKWARD) & ~recomputed & (freed > at(pass_end, following - 1, 0)),
        updating & (freed > np.minimum(next_start, NEVER - 1)) & outlives_maker,
        (forward & saved & ~lasting) | (recomputed & outlives_maker & (freed < NEVER)),
        phase == DATA,
        lasting | (freed == NEVER),
    ]
    return np.select(tests, range(len(tests)), _MADE.index("temporaries"))


def _in_kv_cache(events: Attribution, tree: ModuleTree | None, rows: Array, freed: Array) -> Array:
    """The blocks that layers make with `cat` and keep for the next step, where nothing trains."""
    trace, host, steps = events.trace, events.trace.host, events.steps
    if not (len(steps) and len(rows)) or (events.inferred_phase == BACKWARD).any():
        return np.zeros(len(rows), bool)
    made = trace.memory.start[rows]
    inner = host.containing(trace.memory.track[rows], made)
    joining = host.within(trace.named(host, "^aten::(cat|concat)$", starting="aten::c"))
    cached: Array = at(joining, inner, False) & (freed > at(steps.end, steps.at_time(made), NEVER))
    if tree:
        cached &= at(tree.of_host, inner, -1) >= 0
    # A layer keeps keys and values. One such block alone is more likely a list of results.
    return cached if cached.sum() > 1 else np.zeros(len(rows), bool)


def _backward_passes(events: Attribution) -> tuple[Array, Array]:
    """When each run of autograd nodes starts and ends."""
    host, rows = events.trace.host, events.activities
    rows = rows[np.isin(events.inferred_phase[rows], (FORWARD, BACKWARD, OPTIMIZER))]
    # Threads that neither feed autograd nor update weights, such as pin_memory's, end no pass.
    trains = (host.sequence[rows] >= 0) | (events.inferred_phase[rows] != FORWARD)
    rows = rows[np.isin(host.track[rows], host.track[rows[trains]], kind="table")]
    rows = rows[np.argsort(host.start[rows], kind="stable")]
    edges = np.diff((events.inferred_phase[rows] == BACKWARD).astype(np.int8), prepend=0, append=0)
    return host.start[rows[edges[:-1] == 1]], host.end[rows[edges[1:] == -1]]
