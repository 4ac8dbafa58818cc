"""Which phase each host event belongs to, leaving users' marks aside.

Autograd nodes, the optimizer and the loader say what they are. Every other operator is placed by
the landmarks before and after it: one of those three, or a sign that the model is running.
"""

import numpy as np
from msgspec import Struct

from tracekit.analysis.module_calls import ModuleCalls
from tracekit.analysis.steps import Steps
from tracekit.trace import arrays
from tracekit.trace.arrays import NEVER, Array, at
from tracekit.trace.kinds import DATA_LOADER_PREFIX, OPTIMIZER_PREFIX, Kind
from tracekit.trace.table import Trace

PHASES = ("forward", "backward", "optimizer", "data", "other")
FORWARD, BACKWARD, OPTIMIZER, DATA, OTHER = range(len(PHASES))
NO_PHASE = -1

OPTIMIZER_STEP = f"{OPTIMIZER_PREFIX}step"
# The engine runs these as its last act, outside any node.
_FINAL_CALLBACKS = ("torch.distributed.ddp.reducer::", "FSDP::root_post_backward_callback")
# A model under no_grad builds no graph, but nothing else calls these.
_LAYERS = frozenset(
    f"aten::{name}"
    for name in (
        *("linear", "embedding", "embedding_bag", "scaled_dot_product_attention", "lstm", "gru"),
        *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
        *(f"{kind}_norm" for kind in ("batch", "layer", "group", "rms")),
    )
)
_MAKERS_OF_INPUT = frozenset(
    f"aten::{name}" for name in ("rand", "randn", "randint", "randperm", "ones", "zeros", "arange")
)
_COMPILED = ("Torch-Compiled Region", "## Call CompiledFxGraph")
_READS = ("aten::item", "aten::is_nonzero", "aten::_local_scalar_dense", "aten::to")
_SETS_DATA = "aten::_has_compatible_shallow_copy_type"  # All that `weight.data = new` leaves.


class Signs(Struct, frozen=True):
    """What the rule reads. `is_node` and `compiling` are masks of host rows."""

    trace: Trace
    steps: Steps
    calls: ModuleCalls | None
    is_node: Array
    compiling: Array


def infer_phases(signs: Signs) -> Array:
    """Each host row's phase. Steps and users' annotations have none."""
    trace, host = signs.trace, signs.trace.host
    phase = np.full(len(host), NO_PHASE, np.int16)
    phase[host.kind == Kind.RUNTIME] = OTHER
    phase[host.operator >= 0] = FORWARD
    is_node = signs.is_node & ~signs.compiling
    builds = builds_graph(trace, is_node) if is_node.any() else np.zeros(len(host), bool)
    optimizers = trace.named(host, starting=OPTIMIZER_PREFIX)
    closures = _closures(trace, optimizers, is_node, builds)
    optimizers[closures] = False
    for says_so, named_phase in (
        (trace.named(host, starting=DATA_LOADER_PREFIX), DATA),
        (optimizers, OPTIMIZER),
        (is_node | trace.named(host, starting=_FINAL_CALLBACKS), BACKWARD),
        (signs.compiling, OTHER),
    ):
        if says_so.any():
            phase[host.within(says_so)] = named_phase
    phase[host.detached] = NO_PHASE
    rows = _unplaced(trace, phase)
    if is_node.any():
        placed = _in_training(signs, phase, rows, builds, closures)
    else:
        placed = _in_inference(signs, rows)
    _spread(trace, phase, rows[placed != FORWARD], placed[placed != FORWARD])
    return phase


def builds_graph(trace: Trace, is_node: Array) -> Array:
    """Which host rows make an autograd node.

    With gradients on, every operator carries the number that the next node will get. Only the
    last one with each number made that node.
    """
    host = trace.host
    rows = np.flatnonzero((host.sequence >= 0) & ~is_node)
    number, track = host.sequence[rows], host.track[rows]
    last_of_thread = np.append(track[1:] != track[:-1], True)[: len(rows)]
    made = np.append(number[1:] > number[:-1], False)[: len(rows)]
    made[last_of_thread] = arrays.lookup(host.sequence[is_node], number[last_of_thread]) >= 0
    builds = np.zeros(len(host), bool)
    builds[rows[made]] = True
    return builds


def _holding(trace: Trace, rows: Array, wanted: Array) -> Array:
    """Which of the rows are wanted, or have a wanted row inside."""
    found = wanted.nonzero()[0]
    if not len(found):
        return np.zeros(len(rows), bool)
    found = np.concatenate([found, [NEVER]])
    holds: Array = found[found.searchsorted(rows)] <= trace.host.last[rows]
    return holds


def _closures(trace: Trace, optimizers: Array, is_node: Array, builds: Array) -> Array:
    """The rows of `Optimizer.step` that run the model, as in L-BFGS and Lightning."""
    rows = np.flatnonzero(optimizers & (trace.host.operator < 0))
    runs_model = builds | trace.named(trace.host, starting="[pl][")
    return rows[_holding(trace, rows, runs_model | is_node)]


def _unplaced(trace: Trace, phase: Array) -> Array:
    """The outermost operators that have no phase of their own, nor hold anything that has."""
    host = trace.host
    unplaced = (phase == FORWARD) & (host.kind == Kind.OPERATOR)
    placed = (phase != FORWARD) & (phase != NO_PHASE) & (host.kind != Kind.RUNTIME)
    rows = host.outermost(unplaced)
    if not _holding(trace, rows, placed).any():
        return rows
    # Before 2022, annotations were written as operators.
    rows = np.flatnonzero(unplaced)
    unplaced[rows[_holding(trace, rows, placed)]] = False
    return host.outermost(unplaced)


def _spread(trace: Trace, phase: Array, rows: Array, placed: Array) -> None:
    """Give each of the rows its phase, with all that lies inside it."""
    sizes = trace.host.last[rows] - rows + 1
    phase[arrays.ranges(rows, sizes)] = np.repeat(placed, sizes)


def _in_a_call(signs: Signs, rows: Array) -> Array:
    if signs.calls is None:
        return np.zeros(len(rows), bool)
    host, spans = signs.trace.host, signs.calls.spans
    top = np.flatnonzero(spans.parent < 0)
    call = arrays.latest_before(
        spans.track[top], spans.start[top], host.track[rows], host.start[rows]
    )
    inside: Array = host.start[rows] < at(spans.end[top], call, -1)
    return inside


def _in_inference(signs: Signs, rows: Array) -> Array:
    """With no backward pass, all is forward but what comes before a step's first module call."""
    start, steps = signs.trace.host.start[rows], signs.steps
    called, step = _in_a_call(signs, rows), steps.at_time(start) + 1
    first_call = np.full(len(steps) + 1, NEVER)
    np.minimum.at(first_call, step[called], start[called])
    early = (start < first_call[step]) & (first_call[step] != NEVER)
    return np.where(early, OTHER, FORWARD)


def _runs_model(signs: Signs, rows: Array, builds: Array) -> Array:
    """Which of the rows are surely part of a forward pass."""
    trace, host = signs.trace, signs.trace.host
    found = _in_a_call(signs, rows) | _holding(
        trace,
        rows,
        builds | trace.named(host, _is_layer, starting=("aten::", "fbgemm::", "Compiled")),
    )
    announced = trace.named(host, _announces_forward) & (host.kind == Kind.ANNOTATION)
    if announced.any():
        found |= host.within(announced)[rows]
    return found


def _is_layer(name: str) -> bool:
    is_embedding_table = "embedding" in name and "lookup" in name  # FBGEMM's
    return name in _LAYERS or name == "CompiledFunction" or is_embedding_table


def _is_in_place(name: str) -> bool:
    return name.endswith("_") or name.startswith(("aten::_foreach_", _SETS_DATA))


def _announces_forward(name: str) -> bool:
    """Such as `DistributedDataParallel.forward`, or a user's "## forward ##"."""
    name = name.lower()
    return "forward" in name and "backward" not in name


def _in_training(signs: Signs, phase: Array, rows: Array, builds: Array, closures: Array) -> Array:
    trace, host = signs.trace, signs.trace.host
    runs_model = _runs_model(signs, rows, builds)

    def tracks_of(wanted: Array) -> Array:
        return np.bincount(host.track[wanted], minlength=len(trace.tracks)) > 0

    backward = host.outermost(phase == BACKWARD)
    updates = host.outermost(trace.named(host, starting=OPTIMIZER_STEP) & (phase == OPTIMIZER))
    # Without a sign of the model anywhere, any thread may be the one that runs it.
    leads = tracks_of(
        rows[runs_model] if runs_model.any() else rows[~tracks_of(backward)[host.track[rows]]]
    )
    leads |= tracks_of(np.concatenate([updates, closures, np.flatnonzero(host.kind == Kind.STEP)]))
    if not leads.any():
        leads = tracks_of(rows)
    loads = host.outermost(phase == DATA)
    landmarks = {
        FORWARD: host.start[rows[runs_model]],
        BACKWARD: host.start[backward],
        OPTIMIZER: np.append(host.start[updates], host.end[closures] - 1),
        DATA: host.start[loads[leads[host.track[loads]]]],
    }
    # What autograd's own thread does between nodes is backward. Other threads only assist.
    placed = np.where(tracks_of(backward)[host.track[rows]], BACKWARD, OTHER)
    led = np.flatnonzero(leads[host.track[rows]])
    led = led[np.argsort(host.start[rows[led]], kind="stable")]
    placed[led] = _between(signs, rows[led], landmarks)
    placed[runs_model] = FORWARD
    # Dynamo looks a compiled function up just before it runs it.
    lookups = np.flatnonzero(trace.named(host, starting="TorchDynamo Cache Lookup")[rows[:-1]])
    placed[lookups] = placed[lookups + 1]
    return placed


def _between(signs: Signs, rows: Array, landmarks: dict[int, Array]) -> Array:
    """The phases of operators in order of time, from the landmarks on either side of each."""
    trace, start, steps = signs.trace, signs.trace.host.start[rows], signs.steps
    time = np.concatenate(list(landmarks.values()))
    kind = np.repeat(list(landmarks), [len(times) for times in landmarks.values()])
    order = np.argsort(time, kind="stable")
    time = np.concatenate([[-1], time[order], [NEVER]])
    kind = np.concatenate([[NO_PHASE], kind[order], [NO_PHASE]])
    gap = np.searchsorted(time, start, "right") - 1
    before, after = kind[gap], kind[gap + 1]
    step = steps.at_time(start)
    step_began, step_goes_on = (
        steps.at_time(time[gap]) != step,
        steps.at_time(time[gap + 1]) == step,
    )

    callback = trace.host.start[trace.named(trace.host, starting=_FINAL_CALLBACKS)]
    next_is_callback = arrays.lookup(callback, time[gap + 1]) >= 0
    finishing = (before == BACKWARD) & next_is_callback
    by_hand = (before == BACKWARD) & (len(landmarks[OPTIMIZER]) == 0)
    updating = (before != FORWARD) & (before != DATA)
    if (updating & (after != OPTIMIZER)).any():
        updating &= (after == OPTIMIZER) | _updates_weights(trace, rows, gap, by_hand)
    if updating.any():
        updating &= ~_reads_back(trace, rows)
    # A backward pass had a forward pass, even if nothing shows where that began.
    forward = np.where(
        before == FORWARD, ~step_began | (after != FORWARD), (after == BACKWARD) & step_goes_on
    )
    placed = np.where(updating, OPTIMIZER, OTHER)
    placed[forward], placed[finishing] = FORWARD, BACKWARD
    return placed


def _reads_back(trace: Trace, rows: Array) -> Array:
    """Which of the rows wait for a value from the device, and so for all that was queued."""
    waits = _launches(trace, "Memcpy DtoH")
    waits |= trace.api_calls("Synchronize")
    reads: Array = _called(trace, rows, *_READS) & _holding(trace, rows, waits)
    return reads


def _launches(trace: Trace, work: str) -> Array:
    """Which host rows launch device work whose name starts so."""
    found = np.zeros(len(trace.host), bool)
    launches = trace.device.launch[trace.named(trace.device, starting=work)]
    found[launches[launches >= 0]] = True
    return found


def _called(trace: Trace, rows: Array, *names: str) -> Array:
    called: Array = trace.named(trace.host, names.__contains__, starting=names)[rows]
    return called


def _averages(trace: Trace, rows: Array, gap: Array) -> Array:
    """Which of the rows end one of several weighted sums, as in an average of each weight."""
    scaled = np.append(False, _called(trace, rows, "aten::mul"))[:-1]
    sums = (scaled & _called(trace, rows, "aten::add")) | _called(trace, rows, "aten::lerp")
    repeated: Array = sums & (np.bincount(gap, sums)[gap] > 1)
    return repeated


def _updates_weights(trace: Trace, rows: Array, gap: Array, by_hand: Array) -> Array:
    """Between two landmarks: up to the last in-place operator before the next input is made.

    Where weights may be updated `by_hand`, the subtraction in `w = w - g` counts as well, and so
    does compiled code, since a compiled optimizer loses its annotation.
    """
    makes_input = _called(trace, rows, *_MAKERS_OF_INPUT)
    makes_input |= _holding(trace, rows, _launches(trace, "Memcpy HtoD"))
    position, gaps = np.arange(len(rows)), int(gap.max(initial=0)) + 1
    first_input = np.full(gaps, len(rows))
    np.minimum.at(first_input, gap[makes_input], position[makes_input])
    early = position < first_input[gap]
    writes = trace.named(trace.host, _is_in_place, starting="aten::")[rows]
    compiled = _holding(trace, rows, trace.named(trace.host, starting=_COMPILED))
    writes |= by_hand & (compiled | _called(trace, rows, "aten::sub", "aten::add"))
    writes |= _averages(trace, rows, gap)
    last_write = np.full(gaps, -1)
    np.maximum.at(last_write, gap[early & writes], position[early & writes])
    updates: Array = position <= last_write[gap]
    return updates
