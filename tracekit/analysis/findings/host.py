"""Faults on the host's side."""

import re

import numpy as np

from tracekit.analysis.attribution import DATA, OPTIMIZER
from tracekit.analysis.findings.evidence import Evidence, Finding
from tracekit.analysis.idle import CAUSES
from tracekit.analysis.peak import calling_operator
from tracekit.analysis.timing import median
from tracekit.trace import arrays
from tracekit.trace.kinds import DATA_LOADER_PREFIX, RUNTIME_PREFIXES, Kind
from tracekit.wording import commonest, counted, duration

# Below this much a step, a host cost is mostly the profiler's own.
_NOTICEABLE_NS = 500_000
_SHORT_KERNEL_NS = 50_000
_LAUNCH_GAP_NS = 500_000
_MANY_KERNELS = 40
_REGION = "Torch-Compiled Region: "
_COMPILING = ("(dynamo_timed)", "compile_inner", "entire_frame_compile")


def data_loading(evidence: Evidence) -> Finding | None:
    events, host = evidence.events, evidence.events.trace.host
    rows = host.outermost(events.phase == DATA)
    # A loader on a thread of its own holds nobody up.
    working = host.track[events.activities[events.inferred_phase[events.activities] != DATA]]
    rows = rows[np.isin(host.track[rows], working, kind="table")]
    lost = evidence.exposed(arrays.union(host.start[rows], host.end[rows]))
    if lost < 2 * _NOTICEABLE_NS * max(len(rows), 1):
        return None
    if events.starting(f"{DATA_LOADER_PREFIX}#_MultiProcessing").any():
        remedy = "Raise num_workers, set persistent_workers=True, or make each sample cheaper."
    else:
        remedy = "Load in the background: DataLoader(num_workers=4, persistent_workers=True)."
    who = "The device sits idle" if len(events.trace.device) else "The loop waits"
    message = f"{who} for {evidence.amount(lost)} while batches load."
    return evidence.finding("data-loading", lost, 0.15, message, remedy)


def launch_bound(evidence: Evidence) -> Finding | None:
    events, gaps, device = evidence.events, evidence.gaps, evidence.events.trace.device
    kernels = device.duration[device.kind == Kind.KERNEL]
    if len(kernels) < _MANY_KERNELS or (typical := median(kernels)) > _SHORT_KERNEL_NS:
        return None
    start, end = gaps.waiting_for_host
    short = end - start < _LAUNCH_GAP_NS
    loading = arrays.covered(events.phase_intervals[DATA], start[short], end[short])
    lost = float((end - start)[short].sum() - loading.sum())
    if evidence.timing:  # The profiler slows the host, so go by the unprofiled step.
        unprofiled = evidence.timing.step_us.median * 1000 * evidence.steps
        idle_share = 1 - arrays.length(events.busy) / unprofiled if unprofiled else 0
        lost = min(lost, idle_share * evidence.recorded_ns)
    graphs = 'torch.compile(mode="reduce-overhead") or CUDA graphs'
    if events.trace.named(events.trace.host, "GraphLaunch", starting=RUNTIME_PREFIXES).any():
        graphs = "or more of the step inside the CUDA graphs that it already uses"
    return evidence.finding(
        "launch-bound",
        lost,
        0.3,
        f"The device waits for launches {lost / evidence.recorded_ns:.0%} of the time: half of its "
        f"{counted(len(kernels), 'kernel')} take {duration(typical / 1000)} or less.",
        f"Launch fewer, larger kernels: a bigger batch, {graphs}.",
    )


def host_sync(evidence: Evidence) -> Finding | None:
    events, gaps, host = evidence.events, evidence.gaps, evidence.events.trace.host
    if not gaps.by_cause[:, CAUSES.index("synchronisation")].any():
        return None
    # One explicit wait a step is how steps are timed.
    explicit = host.operator[gaps.syncs] < 0
    blamed = (gaps.sync_cost > 0) & (~explicit | (explicit.sum() > evidence.steps + 1))
    lost = int(gaps.sync_cost[blamed].sum())
    worst = gaps.syncs[arrays.largest(gaps.sync_cost * blamed, 20)].tolist()
    callers = [calling_operator(events, row) or events.trace.names[host.name[row]] for row in worst]
    return evidence.finding(
        "host-sync",
        lost,
        0.03,
        f"The host stops for the device {counted(int(blamed.sum()), 'time')} "
        f"({commonest(callers)}), which then idles for {evidence.amount(lost)}.",
        "Keep values on the device: call .item(), .cpu() and print rarely, avoid nonzero and "
        "boolean masks, and copy with non_blocking=True.",
    )


def optimizer_heavy(evidence: Evidence) -> Finding | None:
    events, trace = evidence.events, evidence.events.trace
    inside = events.inferred_phase == OPTIMIZER
    rows = trace.host.outermost(inside)
    used = {trace.names[name] for name in arrays.distinct(trace.host.name[inside]).tolist()}
    if not len(rows) or any(re.search("(?i)fused|Compiled|triton_", name) for name in used):
        return None
    batched = any(name.startswith("aten::_foreach") for name in used)
    kernels = arrays.at(inside, trace.device.launch, False) & events.is_compute
    spent = evidence.exposed(arrays.union(trace.host.start[rows], trace.host.end[rows]))
    spent += int(trace.device.duration[kernels].sum())
    if spent < _NOTICEABLE_NS * evidence.steps:
        return None
    return evidence.finding(
        "optimizer-heavy",
        spent,
        (0.3 if len(trace.device) else 0.5) if batched else 0.25,
        f"The optimizer takes {evidence.amount(spent)}"
        + ("." if batched else ", updating one tensor at a time."),
        "Pass fused=True to the optimizer, or take fewer optimizer steps with a larger batch.",
    )


def recompilation(evidence: Evidence) -> Finding | None:
    events, trace, host = evidence.events, evidence.events.trace, evidence.events.trace.host
    rows = host.outermost(trace.named(host, lambda name: name.endswith(_COMPILING)))
    if not len(rows):
        return None
    # A region's second number counts how often its function has been compiled before.
    regions = trace.named(host, r"\d+/\d", starting=_REGION).any()
    repeated = trace.named(host, r"\d+/[1-9]", starting=_REGION).any()
    late = events.steps.at_time(host.start[rows]) > 0
    if not repeated and (regions or not late.any()):
        return None
    rows = rows[late] if late.any() else rows
    lost = arrays.length(arrays.union(host.start[rows], host.end[rows]))
    return evidence.finding(
        "recompilation",
        lost,
        0.02,
        f"torch.compile keeps compiling after its first call, for {evidence.amount(lost)}.",
        "Run with TORCH_LOGS=recompiles to see which guard fails. Pad inputs to fixed shapes or "
        "pass dynamic=True, and pass changing numbers as tensors.",
    )
