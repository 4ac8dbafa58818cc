"""The named changes. Their ids are stable: users type them, and findings refer to them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tracekit.analysis import waste
from tracekit.analysis.attribution import DATA, OPTIMIZER, Attribution
from tracekit.analysis.gpus import Gpus
from tracekit.analysis.module_tree import recomputed_operators
from tracekit.analysis.replay.causes import LONG_PAUSE_NS, Cause
from tracekit.analysis.replay.graph import Change
from tracekit.analysis.replay.links import Reason
from tracekit.analysis.replay.path import Totals
from tracekit.analysis.replay.points import of_owners
from tracekit.analysis.replay.replayer import Replayer
from tracekit.analysis.replay.scaling import device_pieces, launched_in, own_pieces, scaled
from tracekit.analysis.timing import median
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import OPTIMIZER_PREFIX, Kind

NO_STRAGGLER = "no-straggler"
# A pause up to this long is Python's way from one operator to the next, and no work of its own.
SHORT_PAUSE_NS = 500_000
# The factors below are assumptions about kernels that the trace does not hold.
# Against plain float32, the data sheets give Tensor Cores at least four times the rate.
WITH_TENSOR_CORES = 0.25
# A pageable copy moves its bytes twice: into a pinned buffer, and from there over the bus.
_PINNED = 0.5
# Misaligned operands are loaded in at least twice as many pieces.
_ALIGNED = 0.5
# Adam's operators pass over a parameter's worth of memory 18 times, and one fused kernel 7 times.
_FUSED_OPTIMIZER = 7 / 18
# A call that sets something up takes at least this long, and a cold step this many later ones.
SETTING_UP_NS = 1_000_000
_COLD_FACTOR = 3


class NamedChange(NamedTuple):
    """`make` gives a change that changes nothing if the trace has nothing for it."""

    description: str
    make: Callable[[Replayer], Change]


def _without(cause: Cause) -> Callable[[Replayer], Change]:
    return lambda replayer: scaled(replayer.causes == cause, 0)


def _of_kernels(find: Callable[..., Array], factor: float) -> Callable[[Replayer], Change]:
    return lambda replayer: scaled(device_pieces(replayer.graph, find(replayer.events)), factor)


def of_rows(replayer: Replayer, rows: Array, factor: float) -> Change:
    """Multiplies these host rows' own time, and the work that they launch themselves."""
    pieces = own_pieces(replayer.graph, rows)
    pieces |= device_pieces(replayer.graph, launched_in(replayer.graph, pieces))
    return scaled(pieces & (replayer.causes != Cause.COMMUNICATION), factor)


def unblocking(replayer: Replayer, calls: Array | None = None) -> Change:
    """The host does not wait in the host rows of that mask, or in any."""
    graph = replayer.graph
    points = graph.links.target[graph.links.reason == Reason.BLOCKING_CALL]
    if calls is not None:
        points = points[
            at(graph.events.trace.host.within(calls), graph.points.owner[points], False)
        ]
    return Change(np.ones(len(graph.points), np.float32), points)


def short_pauses(replayer: Replayer) -> Array:
    pauses: Array = replayer.causes == Cause.PYTHON
    pieces, time = replayer.graph.long_pieces
    pauses[pieces[time >= SHORT_PAUSE_NS]] = False
    return pauses


def host_stalls(replayer: Replayer, *, in_operators: bool) -> tuple[Array, Array]:
    """The long pieces in which the host neither launches, loads nor waits, and their times."""
    graph, events = replayer.graph, replayer.events
    pieces, time = graph.long_pieces
    wanted = (time >= LONG_PAUSE_NS) & (pieces < graph.points.first_on_device)
    pieces, time = pieces[wanted], time[wanted]
    causes, rows = replayer.causes[pieces], graph.points.owner[pieces]
    wanted = causes == Cause.PYTHON
    if in_operators:
        unseen = (causes == Cause.UNKNOWN) & (rows < 0) & graph.threads.on_autograd(pieces)
        is_operator = at(events.trace.host.kind, rows, Kind.STEP) == Kind.OPERATOR
        wanted |= unseen | (is_operator & (causes != Cause.COMMUNICATION) & (causes != Cause.DATA))
    wanted &= ~at(events.compiling, rows, False)
    return pieces[wanted], time[wanted]


def _without_stalls(replayer: Replayer, *, in_operators: bool) -> Change:
    change = _nothing(replayer)
    beside_gpu = len(replayer.events.trace.device) > 0
    change.factor[host_stalls(replayer, in_operators=in_operators and beside_gpu)[0]] = 0
    return change


def _cuda_graphs(replayer: Replayer) -> Change:
    pieces = (replayer.causes == Cause.LAUNCHING) | short_pauses(replayer)
    pieces[replayer.graph.points.first_on_device :] = False
    return scaled(pieces & bool(len(replayer.events.trace.device)), 0)


def _pinned_copies(replayer: Replayer) -> Change:
    host, device = replayer.events.trace.host, replayer.events.trace.device
    slow = waste.pageable_copies(replayer.events)
    calls = np.zeros(len(host) + 1, bool)
    calls[device.launch[slow]] = calls[device.operator[slow]] = True
    return scaled(device_pieces(replayer.graph, slow), _PINNED) * unblocking(replayer, calls[:-1])


def _channels_last(replayer: Replayer) -> Change:
    events, graph = replayer.events, replayer.graph
    transposes, launch = waste.layout_transposes(events), events.trace.device.launch
    calls = np.zeros(len(events.trace.host) + 1, bool)
    calls[launch[transposes]] = True
    calls[launch[~transposes]] = False  # A graph's launch has other kernels too.
    return scaled(device_pieces(graph, transposes) | own_pieces(graph, calls[:-1]), 0)


def _fused_element_wise(replayer: Replayer) -> Change:
    """A fused run takes as long as its longest kernel, and at least as two average ones."""
    run, duration = waste.element_wise_runs(replayer.events), replayer.events.trace.device.duration
    own, duration = run[run >= 0], duration[run >= 0]
    total, longest = np.bincount(own, duration), np.zeros(own.max(initial=0) + 1, np.int64)
    np.maximum.at(longest, own, duration)
    factor = np.maximum(longest[own] / np.maximum(total[own], 1), 2 / np.bincount(own)[own])
    return scaled(device_pieces(replayer.graph, run >= 0), factor)


def fused_update(replayer: Replayer, rows: Array | None = None) -> Change:
    """`rows` are the host rows of the update, if not those of the optimizer."""
    events = replayer.events
    if rows is None:
        rows = events.trace.host.within(events.starting(OPTIMIZER_PREFIX))
        rows &= events.inferred_phase == OPTIMIZER
    return of_rows(replayer, rows, _FUSED_OPTIMIZER)


def _parallel_gpus(replayer: Replayer) -> Change:
    """Their work overlaps so well that it all takes as long as the busiest one's."""
    events = replayer.events
    busiest = max(map(arrays.length, Gpus(events.trace).busy), default=0)
    every = np.ones(len(events.trace.device), bool)
    return scaled(device_pieces(replayer.graph, every), busiest / (arrays.length(events.busy) or 1))


def is_first_step_cold(events: Attribution) -> bool:
    time = events.step_time[: events.steps.whole]
    return len(time) > 1 and bool(time[0] >= _COLD_FACTOR * time[1:].max())


def setting_up_time(replayer: Replayer, totals: Totals) -> int:
    """A path's time in long calls that do once-only work."""
    long = (totals.by_host_row > SETTING_UP_NS) & (replayer.events.trace.host.kind == Kind.RUNTIME)
    return int(totals.by_host_row[long & replayer.setting_up].sum()) if long.any() else 0


def _warm_start(replayer: Replayer) -> Change:
    """Long set-up calls go. If the first step's host work still stands out, it shrinks to fit."""
    events, graph = replayer.events, replayer.graph
    points, steps, work = graph.points, events.steps, graph.work()
    change = scaled(own_pieces(graph, replayer.setting_up) & (work > SETTING_UP_NS), 0)
    if not is_first_step_cold(events):
        return change
    own = (replayer.causes != Cause.COMMUNICATION) & (change.factor > 0)
    own[points.first_on_device :] = False
    step = np.where(own, steps.at_time(points.time - 1), -1)
    first, *later = arrays.sum_by(step + 1, work, len(steps) + 1)[1 : steps.whole + 1]
    if first > _COLD_FACTOR * max(later):
        change.factor[step == 0] = median(later) / first
    return change


def _no_data_loading(replayer: Replayer) -> Change:
    return scaled(own_pieces(replayer.graph, replayer.events.phase == DATA), 0)


def _no_recompilation(replayer: Replayer) -> Change:
    rows = waste.repeated_compilation(replayer.events)
    return of_rows(replayer, replayer.events.trace.host.within(rows), 0)


def _no_checkpointing(replayer: Replayer) -> Change:
    return of_rows(replayer, recomputed_operators(replayer.events), 0)


def _fused_attention(replayer: Replayer) -> Change:
    """A fused kernel does the products, but never puts their scores in memory. Both do as much
    arithmetic, so each is taken to be as quick as the quicker one."""
    events, points, host = replayer.events, replayer.graph.points, replayer.events.trace.host
    if (found := waste.unfused_attention(events)) is None:
        return _nothing(replayer)
    change, count = of_rows(replayer, found.between, 0), len(found.first)
    # On a CPU, freeing the scores takes time in the pauses.
    start, end = points.leave[found.first], points.enter[found.second]
    pieces = arrays.ranges(start + 1, end - start)
    change.factor[pieces[replayer.causes[pieces] == Cause.PYTHON]] = 0

    forward = np.append(found.first, found.second)
    backward, place = waste.backward_products(events, forward)
    time, device = host.duration, events.trace.device
    if len(device):
        time = arrays.subtree_sums(events.trace.by_operator(device.duration), host.last)
    quickest = np.minimum(time[found.first], time[found.second])
    # Backward works the scores out again, which is one more product.
    attention = place % count
    products = np.bincount(attention, minlength=count) + 1
    spent = arrays.sum_by(attention, time[backward], count)
    factors = np.append(
        np.tile(quickest, 2) / np.maximum(time[forward], 1),
        np.minimum(products * quickest / np.maximum(spent, 1), 1)[attention],
    )
    return change * _of_operators(replayer, np.append(forward, backward), factors)


def _of_operators(replayer: Replayer, rows: Array, factors: Array) -> Change:
    """Multiplies each one's kernels, or on a CPU its own time."""
    graph, trace = replayer.graph, replayer.events.trace
    sizes = trace.host.last[rows] - rows + 1
    of_row, change = np.ones(len(trace.host) + 1, np.float32), _nothing(replayer)
    of_row[arrays.ranges(rows, sizes)] = np.repeat(factors, sizes)
    if len(trace.device):
        change.factor[graph.points.first_on_device + 1 :: 2] = of_row[trace.device.launch]
    else:
        of_owners(of_row, graph.points.owner, change.factor)
    return change


def _nothing(replayer: Replayer) -> Change:
    return Change(np.ones(len(replayer.graph.points), np.float32))


CHANGES = {
    "no-data-loading": NamedChange("Batches are ready when asked for.", _no_data_loading),
    "no-sync": NamedChange("The host never waits for the device.", unblocking),
    "no-launch-cost": NamedChange(
        "Dispatching operators and launching their work take no time.", _without(Cause.LAUNCHING)
    ),
    "no-python": NamedChange("No time passes outside operators.", _without(Cause.PYTHON)),
    "free-communication": NamedChange(
        "Collectives, sends and receives take no time.", _without(Cause.COMMUNICATION)
    ),
    NO_STRAGGLER: NamedChange("No rank waits for the job's straggler.", _nothing),
    "cuda-graphs": NamedChange(
        "Launching, and the Python between operators, take no time.", _cuda_graphs
    ),
    "no-interpreter": NamedChange(
        "The short pauses between operators take no time.",
        lambda replayer: scaled(short_pauses(replayer), 0),
    ),
    "no-long-pauses": NamedChange(
        "The long pauses between operators take no time.",
        partial(_without_stalls, in_operators=False),
    ),
    "no-host-stalls": NamedChange(
        "The host never goes long without an event, in an operator or between two.",
        partial(_without_stalls, in_operators=True),
    ),
    "pinned-copies": NamedChange(
        "Pageable copies take half the time, and do not block.", _pinned_copies
    ),
    "tensor-cores": NamedChange(
        "Products without Tensor Cores take a quarter of the time.",
        _of_kernels(waste.without_tensor_cores, WITH_TENSOR_CORES),
    ),
    "channels-last": NamedChange("Convolutions need no layout transposes.", _channels_last),
    "aligned-products": NamedChange(
        "Misaligned matrix products take half the time.",
        _of_kernels(waste.misaligned_products, _ALIGNED),
    ),
    "fused-attention": NamedChange("Attention never puts its scores in memory.", _fused_attention),
    "fused-element-wise": NamedChange(
        "Each run of small element-wise kernels is one kernel.", _fused_element_wise
    ),
    "fused-optimizer": NamedChange("The optimizer takes 7/18 of its time.", fused_update),
    "no-checkpointing": NamedChange("Backward recomputes nothing.", _no_checkpointing),
    "no-recompilation": NamedChange("torch.compile compiles only once.", _no_recompilation),
    "parallel-gpus": NamedChange("One process's GPUs work at the same time.", _parallel_gpus),
    "warm-start": NamedChange("Once-only set-up was done before the recording.", _warm_start),
}
