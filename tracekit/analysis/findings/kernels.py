"""Work that better kernels, or none, would spare."""

import numpy as np

from tracekit.analysis import waste
from tracekit.analysis.findings.advice import advice
from tracekit.analysis.findings.evidence import Evidence, Finding
from tracekit.analysis.kernel_names import KernelClass, short_name
from tracekit.analysis.module_tree import recomputed_operators
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at
from tracekit.wording import counted, duration, shortened, size

# Plain waste of this share of the kernels' time is told of, even while something else hides it.
_WASTED_SHARE = 0.1
_LEAST_SHARE = 0.05
# Remedies that change how the model is written must promise more.
_WORTH_A_REWRITE = 0.1
# Checkpointing saves little if it spares this share of the peak, or if without it the peak would
# still leave this share of the GPU free.
_LITTLE_MEMORY = 0.1
_AMPLE_ROOM = 0.5


def _wasted(
    evidence: Evidence, id: str, change: str, rows: Array, what: str, remedy: str
) -> Finding | None:
    """`what` says what the device rows are."""
    events = evidence.events
    if not rows.any():
        return None
    time = events.trace.device.duration
    spent, compute = int(time[rows].sum()), int(time[events.is_compute].sum())
    if spent < _LEAST_SHARE * compute:
        return None
    message = f"{what} {duration(spent / 1000)} of the kernels' {duration(compute / 1000)}."
    if spent >= _WASTED_SHARE * compute:
        return evidence.waste(id, change, message, remedy)
    return evidence.finding(id, change, message, remedy, least=_LEAST_SHARE)


def layout_transposes(evidence: Evidence) -> Finding | None:
    rows = waste.layout_transposes(evidence.events)
    return _wasted(
        evidence,
        "layout-transposes",
        "channels-last",
        rows,
        "Turning tensors from NCHW to NHWC and back for convolutions takes",
        f"Convert the model and its inputs with {advice('channels-last')}.",
    )


def misaligned_products(evidence: Evidence) -> Finding | None:
    trace, rows = evidence.events.trace, waste.misaligned_products(evidence.events)
    if not rows.any():
        return None
    slowest = arrays.sum_by(trace.device.name[rows], trace.device.duration[rows], 1).argmax()
    name = shortened(short_name(trace.names[slowest]), 56)
    return _wasted(
        evidence,
        "misaligned-products",
        "aligned-products",
        rows,
        f"Products of misaligned matrices, such as {name}, take",
        "Pad the layers' sizes, and the vocabulary's, to multiples of 8. `--by-shape` shows them.",
    )


def slow_attention(evidence: Evidence) -> Finding | None:
    events = evidence.events
    if waste.unfused_attention(events) is None:
        return None
    if waste.takes_math_path(events):
        message = "scaled_dot_product_attention falls back on plain operators."
        remedy = (
            "Call it inside torch.nn.attention.sdpa_kernel(SDPBackend.FLASH_ATTENTION) to be told "
            "why. Usual causes are the dtype, a mask, the head size and inputs that are not 4-D."
        )
    else:
        message = "Attention is computed by hand, with its whole matrix of scores in memory."
        remedy = "Use torch.nn.functional.scaled_dot_product_attention."
    least = _WORTH_A_REWRITE
    return evidence.finding("slow-attention", "fused-attention", message, remedy, least=least)


def unfused_kernels(evidence: Evidence) -> Finding | None:
    events = evidence.events
    if not evidence.could_take(events.kernel_class == KernelClass.ELEMENT_WISE, _WORTH_A_REWRITE):
        return None
    if not evidence.could_take((run := waste.element_wise_runs(events)) >= 0, _WORTH_A_REWRITE):
        return None
    spent = evidence.alone(run >= 0, np.zeros(len(run), bool))
    if evidence.share(spent) < _WORTH_A_REWRITE:
        return None
    runs = counted(len(arrays.distinct(run[run >= 0])), "run")
    message = f"Small element-wise kernels, in {runs}, take {evidence.amount(spent)}."
    remedy = f"Fuse them with {advice('compile')}."
    if events.starting(("Torch-Compiled Region", "CompiledFunction")).any():
        remedy = "Bring them into the compiled region: TORCH_LOGS=graph_breaks shows where it ends."
    least = _WORTH_A_REWRITE
    return evidence.finding("unfused-kernels", "fused-element-wise", message, remedy, least=least)


def needless_checkpointing(evidence: Evidence) -> Finding | None:
    events, trace, memory = evidence.events, evidence.events.trace, evidence.events.trace.memory
    if not evidence.memory or not (redone := recomputed_operators(events)).any():
        return None
    device = max(evidence.memory, key=lambda name: (name != "cpu", _peak(evidence, name)))
    rows = np.flatnonzero((memory.device == trace.memory_devices.index(device)) & ~memory.failed)
    rows = rows[at(redone, trace.host.containing(memory.track[rows], memory.start[rows]), False)]
    # What recomputing leaves allocated is at least what would otherwise be kept from forward.
    step = events.steps.at_time(memory.start[rows]) + 1
    kept, peak = int(arrays.sum_by(step, memory.size[rows], 1).max()), _peak(evidence, device)
    gpu = None if device == "cpu" else trace.gpus.get(int(device.rpartition(":")[2]))
    if kept <= 0:
        return None
    if gpu and gpu.memory_bytes and peak + kept <= _AMPLE_ROOM * gpu.memory_bytes:
        saves = f"{size(kept)}, while {size(gpu.memory_bytes - peak)} of the GPU stay free"
    elif kept <= _LITTLE_MEMORY * peak:
        saves = f"{size(kept)} of a peak of {size(peak)}"
    else:
        return None
    return evidence.finding(
        "needless-checkpointing",
        "no-checkpointing",
        f"Checkpointing runs the forward pass again to save at most {saves}.",
        f"{advice('no-checkpointing')}, or keep it for the blocks with the largest activations.",
        least=_WORTH_A_REWRITE,
    )


def _peak(evidence: Evidence, device: str) -> int:
    return evidence.memory[device].peak_allocated_bytes or 0
