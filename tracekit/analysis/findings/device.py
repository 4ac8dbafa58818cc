"""Faults on the device's side."""

import re

import numpy as np

from tracekit.analysis.findings.evidence import Evidence, Finding
from tracekit.analysis.kernel_names import KernelClass, short_name, uses_tensor_cores
from tracekit.trace import arrays
from tracekit.wording import shortened

_FIRST_WITH_TENSOR_CORES = (7, 0)
# Against plain float32, the data sheets give Tensor Cores at least four times the rate.
_TENSOR_CORE_GAIN = 0.75


def pageable_copy(evidence: Evidence) -> Finding | None:
    events, device = evidence.events, evidence.events.trace.device
    pageable = events.trace.named(device, "^Memcpy.*Pageable")
    # Reading a number back is a matter of synchronisation, not of bandwidth.
    pageable &= device.duration > 20_000
    if not pageable.any():
        return None
    others = arrays.union(device.start[~pageable], device.end[~pageable])
    start, end = arrays.union(device.start[pageable], device.end[pageable])
    lost = int((end - start - arrays.covered(others, start, end)).sum())
    return evidence.finding(
        "pageable-copy",
        lost,
        0.03,
        f"Copies of pageable host memory hold the device up for {evidence.amount(lost)}.",
        "Pin the host tensors (DataLoader(pin_memory=True) or .pin_memory()) and copy with "
        "non_blocking=True.",
    )


def exposed_communication(evidence: Evidence) -> Finding | None:
    lost = (evidence.device.exposed_communication_us or 0) * 1000
    return evidence.finding(
        "exposed-communication",
        lost,
        0.1,
        f"Collectives run with no compute beside them for {evidence.amount(lost)}; "
        f"{evidence.device.communication_overlap or 0:.0%} of their time is overlapped.",
        "Summarize all ranks together to rule out a straggler. Then overlap more (async_op=True, "
        "DDP's bucket_cap_mb, FSDP prefetch) or send less (no_sync() while accumulating, bf16).",
    )


def no_tensor_cores(evidence: Evidence) -> Finding | None:
    events, trace, device = evidence.events, evidence.events.trace, evidence.events.trace.device
    capabilities = [gpu.capability for gpu in trace.gpus.values() if gpu.capability]
    if capabilities and max(capabilities) < _FIRST_WITH_TENSOR_CORES:
        return None
    if any(re.search("GTX|AMD", name) for name in evidence.device.names):
        return None
    products = np.isin(events.kernel_class, (KernelClass.MATRIX_PRODUCT, KernelClass.CONVOLUTION))
    # Matrix-vector products are bound by memory, and gain nothing.
    plain = products & trace.named(
        device, lambda name: uses_tensor_cores(name) is False and not re.search("gemv|gemmSN", name)
    )
    by_name = arrays.sum_by(device.name[plain], device.duration[plain], 0)
    if not by_name.any():
        return None
    spent = arrays.length(arrays.union(device.start[plain], device.end[plain]))
    return evidence.finding(
        "no-tensor-cores",
        spent * _TENSOR_CORE_GAIN,
        0.1,
        f"Matrix products and convolutions run without Tensor Cores for {evidence.amount(spent)}, "
        f"most in {shortened(short_name(trace.names[by_name.argmax()]), 48)}.",
        'Use torch.autocast, or from Ampere on torch.set_float32_matmul_precision("high").',
    )
