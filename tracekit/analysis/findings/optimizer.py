"""Time that goes on updating the weights."""

import re

import numpy as np

from tracekit.analysis.attribution import OPTIMIZER
from tracekit.analysis.findings.evidence import NOTICEABLE_NS, Evidence, Finding, Loss
from tracekit.analysis.phase_rule import OPTIMIZER_STEP
from tracekit.analysis.replay.changes import fused_update
from tracekit.trace import arrays
from tracekit.trace.arrays import Array

_FEWER_STEPS = "take fewer optimizer steps with a larger batch"


def optimizer_heavy(evidence: Evidence) -> Finding | None:
    """Either the optimizer or the work around it, whichever is longer and can be made shorter."""
    events = evidence.events
    updating = events.inferred_phase == OPTIMIZER
    if not updating.any():
        return None
    steps, own = events.starting(OPTIMIZER_STEP), events.in_optimizer
    found = (_of_optimizer(evidence, own, steps), _around_optimizer(evidence, updating & ~own))
    return max(filter(None, found), key=lambda finding: finding.share, default=None)


def _time_if_heavy(evidence: Evidence, inside: Array, least_share: float) -> Loss | None:
    """The rows' kernels, and their time on the host that no device work hides."""
    events, host, device = evidence.events, evidence.events.trace.host, evidence.events.trace.device
    rows = host.outermost(inside)
    kernels = arrays.at(inside, device.launch, False) & events.is_compute
    start, end, work = host.start[rows], host.end[rows], device.duration[kernels]
    least = max(NOTICEABLE_NS * evidence.steps, least_share * evidence.steady_ns)
    if (end - start).sum() + work.sum() < least:
        return None
    on_device = evidence.on_host(events.launch_time[kernels], work)
    spent = evidence.exposed(*arrays.union(start, end))
    spent += on_device * (1 / max(evidence.gaps.gpus.count, 1))
    return spent if spent.steady >= least else None


def _of_optimizer(evidence: Evidence, inside: Array, steps: Array) -> Finding | None:
    trace, on_gpu = evidence.events.trace, len(evidence.events.trace.device) > 0
    used = [trace.names[name] for name in arrays.distinct(trace.host.name[inside | steps]).tolist()]
    if not inside.any() or any(re.search("(?i)fused|Compiled|triton_", name) for name in used):
        return None
    batched = any(name.startswith("aten::_foreach") for name in used)
    # A batched optimizer has less to gain, and on a CPU least.
    least_share = (0.3 if on_gpu else 0.5) if batched else 0.25
    if not (spent := _time_if_heavy(evidence, inside, least_share)):
        return None
    from tracekit.remedies.optimizers import TAKES_FOREACH, TAKES_FUSED, foreach, fused

    classes = {found[1] for name in used if (found := re.match(r"Optimizer\.step#(\w+)", name))}
    sparse = any("sparse" in name or "coalesce" in name for name in used)
    if fusable := sorted(set() if sparse else classes & TAKES_FUSED):
        remedy = f"Pass {fused.advice} to {' and '.join(fusable)}"
    elif on_gpu and not (batched or sparse) and (batchable := sorted(classes & TAKES_FOREACH)):
        remedy = f"Pass {foreach.advice} to {' and '.join(batchable)}"
    elif classes and classes <= TAKES_FOREACH and not sparse:
        remedy = "Compile the update with torch.compile(optimizer.step)"
    else:
        remedy = "Train fewer parameters"
    how = "" if batched else ", updating one tensor at a time"
    message = f"The optimizer takes {evidence.amount(spent)}{how}."
    return evidence.finding(
        "optimizer-heavy",
        "fused-optimizer",
        message,
        f"{remedy}, or {_FEWER_STEPS}.",
        narrowed=fused_update(evidence.replayer, inside),
    )


def _around_optimizer(evidence: Evidence, inside: Array) -> Finding | None:
    """Clipping, unscaling, averaging, or an update written by hand."""
    trace, host = evidence.events.trace, evidence.events.trace.host
    if not inside.any() or not (spent := _time_if_heavy(evidence, inside, 0.25)):
        return None
    rows = host.outermost(inside)
    time = host.duration[rows]
    if len(trace.device):
        time = arrays.subtree_sums(trace.by_operator(trace.device.duration), host.last)[rows] + time
    name = trace.names[int(np.argmax(arrays.sum_by(host.name[rows], time, 1)))]
    remedy = "Do this work on fewer of the steps, or on fewer parameters."
    if len(trace.device) and "_foreach" not in name:
        remedy = "Handle all tensors in one call, with the torch._foreach_ functions."
    return evidence.finding(
        "optimizer-heavy",
        "fused-optimizer",
        f"Work on the weights and gradients outside any optimizer takes {evidence.amount(spent)}, "
        f"most in {name}.",
        remedy,
        narrowed=fused_update(evidence.replayer, inside),
    )
