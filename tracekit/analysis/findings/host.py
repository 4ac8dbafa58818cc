"""Faults on the host's side."""

import re
from collections import Counter
from functools import partial

import numpy as np

from tracekit.analysis import waste
from tracekit.analysis.attribution import DATA, Attribution
from tracekit.analysis.findings.advice import advice, loading_advice
from tracekit.analysis.findings.blame import Blame, of_calls, of_loading
from tracekit.analysis.findings.evidence import NOTICEABLE_NS, Evidence, Finding
from tracekit.analysis.host_time import communicating, pauses
from tracekit.analysis.idle import CAUSES
from tracekit.analysis.peak import calling_operator
from tracekit.analysis.replay.causes import LONG_PAUSE_NS, Cause
from tracekit.analysis.replay.changes import (
    SETTING_UP_NS,
    host_stalls,
    is_first_step_cold,
    setting_up_time,
    short_pauses,
    unblocking,
)
from tracekit.analysis.timing import median
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, Intervals
from tracekit.trace.kinds import Kind
from tracekit.wording import commonest, counted, duration, shortened

_SHORT_KERNEL_NS = 50_000
_LAUNCH_GAP_NS = 500_000
# With fewer, there are hardly any launches to merge.
_FEWEST_KERNELS = 16
_MANY_KERNELS = 40
_MANY_OPERATORS = 100
_LAUNCH_GAPS_SHARE = 0.3
# From here on, a report's first sentence calls the step bound by launching.
_MOSTLY_LAUNCHING = 0.5
# Under the profiler, a small model's usual Python reaches a third of the time.
_MOSTLY_PYTHON = 0.5
_COLD_SHARE = 0.2
_LOADING_SHARE = 0.15
_STALLED_SHARE = 0.25
_MOST_STEPS = 0.75
_REGION = "Torch-Compiled Region: "
_SYNC_REMEDIES = {
    r"item|_local_scalar_dense|is_nonzero|equal|allclose": "read values (.item(), print, `if x:`) "
    "only every so many steps",
    r"::(nonzero|index|masked_select|where|_?unique)": "replace nonzero and boolean masks with "
    "torch.where(mask, a, b), whose shape is fixed",
    r"::(to|_to_copy|copy_)$|Memcpy": "copy less often, or pinned and with non_blocking=True",
    r"Synchronize": "remove the calls of synchronize()",
}


def data_loading(evidence: Evidence) -> Finding | None:
    events, host = evidence.events, evidence.events.trace.host
    rows = host.outermost(events.phase == DATA)
    if (host.end[rows] - host.start[rows]).sum() < _LOADING_SHARE * evidence.steady_ns:
        return None
    # A loader on a thread of its own holds nobody up.
    working = host.track[events.activities[events.inferred_phase[events.activities] != DATA]]
    rows = rows[np.isin(host.track[rows], working, kind="table")]
    lost = evidence.exposed(*arrays.union(host.start[rows], host.end[rows]))
    if lost.whole < 2 * NOTICEABLE_NS * max(len(rows), 1) or evidence.share(lost) < _LOADING_SHARE:
        return None
    in_workers = evidence.has_loader_workers
    environment = evidence.case.environment if evidence.case else None
    remedy = loading_advice(None if in_workers else 0, environment)
    who = "The device sits idle" if len(events.trace.device) else "The loop waits"
    message = f"{who} for {evidence.amount(lost)} while batches load."
    blame = partial(of_loading, evidence.case.loading if evidence.case else [], in_workers)
    return evidence.finding("data-loading", "no-data-loading", message, remedy, blame=blame)


def outside_operators(evidence: Evidence) -> Finding | None:
    """Long pauses in nearly every step. Short ones are Python's usual cost, and the profiler's."""
    events, steps = evidence.events, evidence.events.steps
    if not (steps.count and events.trace.has_operators):
        return None
    if _long_silences(events) < _STALLED_SHARE * evidence.steady_ns:
        return None
    found = pauses(events)
    # While gloo works, the pause is a wait for other ranks.
    start = found.start + arrays.covered(communicating(events), found.start, found.end)
    long = found.end - start >= LONG_PAUSE_NS
    start, end = start[long], found.end[long]
    lost = evidence.exposed(start, end)
    if evidence.share(lost) < _STALLED_SHARE or not _in_most_steps(evidence, start):
        return None
    if evidence.timing and lost.steady > evidence.timing.step_us.median * 1000 * evidence.steps:
        return None  # Only the profiler can have caused them.
    during = arrays.sum_by(found.during[long], end - start, len(events.phase_names) + 1).argmax()
    if during <= DATA:
        where = f"in the {events.phase_names[during]} phase"
        remedy = "Look there for Python loops, NumPy, logging or sleeps."
    else:
        where = "outside the model"
        remedy = (
            "If that is your own data loading, move it to a DataLoader's workers. Otherwise look "
            "for logging, saving or a wait for another thread."
        )
        if evidence.lines is None:
            remedy += " `with tracekit.phase(NAME):` around a suspect gives it a row."
    _, stalls = _stalls(evidence, in_operators=False)
    lost = evidence.exposed(*arrays.union(*stalls))
    if evidence.share(lost) < _STALLED_SHARE:  # The graph shows them to be waits.
        return None
    message = f"No operator runs for {evidence.amount(lost)}, mostly {where}."
    return evidence.finding("outside-operators", "no-long-pauses", message, remedy)


def _long_silences(events: Attribution) -> int:
    """At least as much as the long pauses take, and much quicker to find."""
    host, rows = events.trace.host, events.phase_openers
    opens, closes = arrays.union(host.start[rows], host.end[rows])
    silences = np.append(opens, events.steps.end.max()) - np.append(events.steps.start[0], closes)
    return int(silences[silences >= LONG_PAUSE_NS].sum())


def _in_most_steps(evidence: Evidence, times: Array) -> bool:
    steps = evidence.events.steps
    return len(set(steps.at_time(times).tolist()) - {-1}) >= _MOST_STEPS * steps.whole


def _stalls(evidence: Evidence, *, in_operators: bool) -> tuple[Array, Intervals]:
    """The host row of each, and its start and end."""
    points = evidence.replayer.graph.points
    pieces, time = host_stalls(evidence.replayer, in_operators=in_operators)
    return points.owner[pieces], (points.time[pieces] - time, points.time[pieces])


def stalling_host(evidence: Evidence) -> Finding | None:
    """For a device that mostly idles, where no other rule has found the reason."""
    events, trace = evidence.events, evidence.events.trace
    if not (events.steps.count and trace.has_operators and len(trace.device) >= _FEWEST_KERNELS):
        return None
    if 2 * arrays.length(events.busy) > events.extent[1] - events.extent[0]:
        return None
    rows, (start, end) = _stalls(evidence, in_operators=True)
    lost = evidence.exposed(*arrays.union(start, end))
    if evidence.share(lost) < _STALLED_SHARE or not _in_most_steps(evidence, start):
        return None
    inside = arrays.at(trace.host.kind, rows, Kind.STEP) != Kind.STEP
    by_name = arrays.sum_by(trace.host.name[rows[inside]], (end - start)[inside], 1)
    notable = [n for n in arrays.largest(by_name, 2) if by_name[n] >= (end - start).sum() / 10]
    where = " and ".join(shortened(trace.names[name], 48) for name in notable)
    return evidence.finding(
        "host-stalls",
        "no-host-stalls",
        f"The device idles for {evidence.amount(lost)} while the host goes a millisecond or more "
        f"without launching{f', above all in {where}' if where else ''}.",
        "Move work on the CPU to the device or to another process, and look for Python loops and "
        "for threads that hold the GIL. If events were cut from this trace, read the whole one.",
        least=_STALLED_SHARE,
    )


def has_many_calls(evidence: Evidence) -> bool:
    """Of operators, on a CPU."""
    events, many = evidence.events, _MANY_OPERATORS * evidence.steps
    return not len(events.trace.device) and len(events.activities) >= many


def python_overhead(evidence: Evidence) -> Finding | None:
    """On a GPU, this is part of being bound by launches."""
    events, replayer = evidence.events, evidence.replayer
    if not has_many_calls(evidence):
        return None
    paused = replayer.graph.work().sum(where=short_pauses(replayer))
    if paused < _MOSTLY_PYTHON * evidence.steady_ns:
        return None
    calls = f"{len(events.activities) // evidence.steps:,} calls of operators"
    return evidence.finding(
        "python-overhead",
        "no-interpreter",
        f"More time goes to the Python between {calls}{' a step' * bool(len(events.steps))} than "
        "to the operators themselves.",
        "Do more in each call: replace loops by operations on whole tensors, use a larger batch, "
        f"or {advice('compile')}.",
        least=_MOSTLY_PYTHON,
        blame=partial(of_calls, evidence.lines, events.activities),
    )


def launch_bound(evidence: Evidence) -> Finding | None:
    trace = evidence.events.trace
    kernels = trace.device.duration[trace.device.kind == Kind.KERNEL]
    if len(kernels) < _FEWEST_KERNELS:
        return None
    typical = median(kernels)
    many_short = len(kernels) >= _MANY_KERNELS and typical <= _SHORT_KERNEL_NS
    share = _share_in_short_gaps(evidence) if many_short else 0
    is_plain = share >= _LAUNCH_GAPS_SHARE
    if not is_plain and (share := _share_launching(evidence)) < _MOSTLY_LAUNCHING:
        return None
    if trace.api_calls("GraphLaunch").any():
        graphs = "or more of the step inside the CUDA graphs that it already uses"
    elif evidence.events.starting((_REGION, "CompiledFunction")).any():
        graphs = 'or mode="reduce-overhead" for torch.compile'
    else:
        graphs = f"{advice('cuda-graphs')} or CUDA graphs"
    found = evidence.finding(
        "launch-bound",
        "cuda-graphs",
        f"half of its {counted(len(kernels), 'kernel')} take {duration(typical / 1000)} or less.",
        f"Launch fewer, larger kernels: a bigger batch, {graphs}.",
    )
    if not found or not (is_plain or found.share >= _MOSTLY_LAUNCHING):
        return None
    # The replay also finds the waiting that lies in longer gaps.
    waiting = f"The device waits for launches {max(share, found.share):.0%} of the time"
    found.message = f"{waiting}: {found.message}"
    return found


def _share_launching(evidence: Evidence) -> float:
    """Of the critical path, for kernels that are few or far apart. Setting up is no launching."""
    events, replayer = evidence.events, evidence.replayer
    first, last = events.extent
    if arrays.length(events.busy) > (1 - _MOSTLY_LAUNCHING) * (last - first):
        return 0
    totals = replayer.path().totals(cause=Cause.LAUNCHING)
    return float((totals.by_cause.sum() - setting_up_time(replayer, totals)) / max(last - first, 1))


def _share_in_short_gaps(evidence: Evidence) -> float:
    events, gaps = evidence.events, evidence.gaps
    start, end = gaps.waiting_for_host
    start, end = start[end - start < _LAUNCH_GAP_NS], end[end - start < _LAUNCH_GAP_NS]
    loading = arrays.covered(events.phase_intervals[DATA], start, end)
    lost = evidence.in_gaps(start, end - start - loading)
    if evidence.timing and lost.steady:  # The profiler slows the host, so go by the timed step.
        unprofiled = evidence.timing.step_us.median * 1000 * evidence.steps
        busy = evidence.on_device(lambda *window: gaps.gpus.time(None, *window).mean(axis=0))
        idle_share = 1 - busy.steady / unprofiled if unprofiled else 0
        lost *= min(idle_share / evidence.share(lost), 1)
    return evidence.share(lost)


def host_sync(evidence: Evidence) -> Finding | None:
    events, gaps, host = evidence.events, evidence.gaps, evidence.events.trace.host
    if not gaps.by_cause[:, CAUSES.index("synchronisation")].any():
        return None
    # One explicit wait a step is how steps are timed.
    explicit = host.operator[gaps.syncs] < 0
    too_many = explicit.sum() > (events.steps.whole or 1) + 1
    blamed = (gaps.sync_cost > 0) & (~explicit | too_many)
    syncs, cost = gaps.syncs[blamed], gaps.sync_cost[blamed]
    lost = evidence.on_host(host.start[syncs], cost)
    if evidence.share(lost) < 0.03:
        return None
    worst = syncs[arrays.largest(cost, 20)].tolist()
    callers = [calling_operator(events, row) or events.trace.names[host.name[row]] for row in worst]
    remedies = [
        remedy
        for pattern, remedy in _SYNC_REMEDIES.items()
        if any(re.search(pattern, caller) for caller in callers)
    ]
    remedy = "; ".join(remedies) or "call those operators less often, as each reads a value back"
    calls = np.zeros(len(host), bool)
    calls[syncs] = True
    return evidence.finding(
        "host-sync",
        "no-sync",
        f"The host stops for the device {counted(len(syncs), 'time')} "
        f"({commonest(callers)}), which then idles for {evidence.amount(lost)}.",
        f"Let the host run ahead: {remedy}.",
        narrowed=unblocking(evidence.replayer, calls | (host.operator >= 0)),
    )


def recompilation(evidence: Evidence) -> Finding | None:
    events, trace, host = evidence.events, evidence.events.trace, evidence.events.trace.host
    rows = events.compile_rows
    if not len(rows):
        return None
    # A region's second number counts how often its function has been compiled before.
    regions = trace.named(host, r"\d+/\d", starting=_REGION).any()
    repeated = trace.named(host, r"\d+/[1-9]", starting=_REGION).any()
    late = events.steps.at_time(host.start[rows]) > 0
    if not repeated and (regions or not late.any()):
        return None
    rows = np.flatnonzero(waste.repeated_compilation(events))
    lost = arrays.length(arrays.union(host.start[rows], host.end[rows]))
    noted = evidence.case.compilation if evidence.case else None
    remedy = (
        "Pad inputs to fixed shapes or pass dynamic=True, and pass changing numbers as tensors."
    )
    if noted and noted.recompilations:
        (place, guard), _ = Counter((r.place, r.guard) for r in noted.recompilations).most_common(
            1
        )[0]
        blamed = Blame(place, f" At {place}, this guard fails: {guard}.")
    else:
        blamed, remedy = None, f"Run with TORCH_LOGS=recompiles to see which guard fails. {remedy}"
    return evidence.finding(
        "recompilation",
        "no-recompilation",
        f"torch.compile keeps compiling after its first call, for {duration(lost / 1000)} in all.",
        remedy,
        blame=lambda found: blamed or found,
        of_a_step=False,  # Compiling is no part of a steady step.
    )


def cold_start(evidence: Evidence) -> Finding | None:
    """A recording with timings was warmed up, and one that compiles says so elsewhere."""
    events, host, steps = evidence.events, evidence.events.trace.host, evidence.events.steps
    if evidence.timing or len(events.compile_rows):
        return None
    if is_first_step_cold(events):
        usual = duration(median(events.step_time[1 : steps.whole]) / 1000)
        first = duration(events.step_time[0] / 1000)
        message = f"The first step takes {first}, and the others {usual}."
    elif steps.whole < 2:
        rows = np.flatnonzero(evidence.replayer.setting_up & (host.duration > SETTING_UP_NS))
        if not len(rows):
            return None
        slowest = rows[arrays.largest(host.end[rows] - host.start[rows], 3)].tolist()
        names = commonest(events.trace.names[host.name[row]] for row in slowest)
        message = f"The recording holds work that is done only once, in {names}."
    else:
        return None
    return evidence.finding(
        "cold-start",
        "warm-start",
        message,
        "Run a few steps before profiling, as `tracekit record` and schedule(warmup=3) do.",
        least=_COLD_SHARE,
        of_a_step=False,
    )
