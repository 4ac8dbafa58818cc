"""Faults on the device's side."""

import re

import numpy as np

from tracekit.analysis import waste
from tracekit.analysis.findings.advice import advice
from tracekit.analysis.findings.evidence import Evidence, Finding
from tracekit.analysis.kernel_names import KernelClass, short_name
from tracekit.analysis.replay.changes import CHANGES, WITH_TENSOR_CORES
from tracekit.analysis.replay.points import GLOO_PREFIX, POINT_TO_POINT
from tracekit.analysis.timing import median
from tracekit.trace import arrays
from tracekit.trace.kinds import DATA_LOADER_PREFIX
from tracekit.wording import shortened

_FIRST_WITH_TENSOR_CORES = (7, 0)
_FIRST_WITH_TF32 = (8, 0)
_PAGEABLE_SHARE = 0.03
_PLAIN_SHARE = 0.1
# GPUs take turns if two of them work at once for less than this share of the time.
_TOGETHER_SHARE = 0.1
# Ranks on CPUs share their cores with gloo, so some waiting is usual there.
_GLOO_SHARE = 0.3
# Less communication than this beside no compute is usual.
EXPOSED_SHARE = 0.1
RULE_OUT_A_STRAGGLER = "Summarize all ranks together to rule out a straggler. "
FOR_PIPELINES = "Even out the ranks' work, and in a pipeline use more micro-batches."


def pageable_copy(evidence: Evidence) -> Finding | None:
    events, trace, device = evidence.events, evidence.events.trace, evidence.events.trace.device
    if not trace.named(device, starting=("Memcpy HtoD", "Memcpy DtoH")).any():
        return None
    slow = waste.pageable_copies(events)
    if not evidence.could_take(slow, _PAGEABLE_SHARE):
        return None
    if evidence.share(lost := evidence.alone(slow, ~slow)) < _PAGEABLE_SHARE:
        return None
    inward = trace.named(device, "HtoD", starting="Memcpy")
    if device.duration[slow & inward].sum() < device.duration[slow & ~inward].sum():
        remedy = "Copy the results into a tensor made once with pin_memory=True"
    elif (
        events.starting(DATA_LOADER_PREFIX).any() and not events.starting("aten::pin_memory").any()
    ):
        remedy = f"Pin the host tensors ({advice('pinned-memory')} or .pin_memory())"
    else:
        remedy = "Pin these host tensors with .pin_memory()"
    # A blocking copy's operator waits for the stream, or on ROCm makes a call that does.
    blocks = trace.api_calls("StreamSynchronize|MemcpyWithStream")
    if np.isin(device.operator[slow], trace.host.operator[blocks]).any():
        remedy += " and copy with non_blocking=True"
    pageable = trace.named(device, "Pageable", starting="Memcpy")
    what = "Copies of pageable" if (slow & pageable).any() else "Pageable or blocking copies of"
    message = f"{what} host memory hold the device up for {evidence.amount(lost)}."
    return evidence.finding("pageable-copy", "pinned-copies", message, f"{remedy}.", least=0.01)


def exposed_communication(evidence: Evidence) -> Finding | None:
    events = evidence.events
    if not evidence.device.exposed_communication_us:
        return _waiting_for_gloo(evidence)
    device, collectives = events.trace.device, events.kernel_class == KernelClass.COLLECTIVE
    if not evidence.could_take(collectives, EXPOSED_SHARE):
        return None
    if evidence.share(lost := evidence.alone(collectives, events.is_compute)) < EXPOSED_SHARE:
        return None
    longest = arrays.sum_by(device.name[collectives], device.duration[collectives], 1).argmax()
    return evidence.finding(
        "exposed-communication",
        "free-communication",
        f"Collectives run with no compute beside them for {evidence.amount(lost)}; "
        f"{evidence.device.communication_overlap or 0:.0%} of their time is overlapped.",
        _communication_remedy(evidence, events.trace.names[longest]),
    )


def _waiting_for_gloo(evidence: Evidence) -> Finding | None:
    events, host, replayer = evidence.events, evidence.events.trace.host, evidence.replayer
    spans = events.starting(GLOO_PREFIX)
    if not spans.any():
        return None
    before, after = replayer.before, replayer.after(CHANGES["free-communication"].make(replayer))
    # The first step may wait for other ranks' profilers to start, so go by the median one.
    if not len(before.steps) or median(after.steps) > (1 - _GLOO_SHARE) * median(before.steps):
        return None
    longest = arrays.sum_by(host.name[spans], host.duration[spans], 1).argmax()
    name = events.trace.names[longest]
    message = f"The host waits for other ranks and their data, most in {shortened(name, 48)}."
    remedy = _communication_remedy(evidence, name)
    return evidence.finding("exposed-communication", "free-communication", message, remedy)


def _communication_remedy(evidence: Evidence, longest: str) -> str:
    events = evidence.events
    if re.search("(?i)deep_?ep|all_?to_?all|dispatch|combine", longest):
        remedy = "Balance the experts' load, or compute one micro-batch while another is exchanged."
    elif re.search(POINT_TO_POINT, longest):
        remedy = FOR_PIPELINES
    elif not evidence.trains:
        remedy = "Split the model over fewer ranks, or keep each group on its fastest links."
    elif events.starting(("FSDP::", "FullyShardedDataParallel")).any():
        remedy = (
            "Prefetch further ahead, reduce gradients in bf16, or give each rank a larger batch."
        )
    elif events.starting(("DistributedDataParallel", "torch.distributed.ddp")).any():
        remedy = "Tune DDP's bucket_cap_mb, or accumulate more batches under no_sync()."
    else:
        remedy = "Start collectives early with async_op=True, or give each rank a larger batch."
    return RULE_OUT_A_STRAGGLER + remedy


def no_tensor_cores(evidence: Evidence) -> Finding | None:
    events, trace, device = evidence.events, evidence.events.trace, evidence.events.trace.device
    capabilities = [gpu.capability for gpu in trace.gpus.values() if gpu.capability]
    if capabilities and max(capabilities) < _FIRST_WITH_TENSOR_CORES:
        return None
    if any(re.search("GTX|AMD", name) for name in evidence.device.names):
        return None
    if not evidence.could_take(products := waste.products(events), _PLAIN_SHARE):
        return None
    if not evidence.could_take(plain := waste.without_tensor_cores(events), _PLAIN_SHARE):
        return None
    spent = evidence.alone(plain, np.zeros(len(device), bool))
    if evidence.share(spent * (1 - WITH_TENSOR_CORES)) < _PLAIN_SHARE:
        return None
    name = trace.names[arrays.sum_by(device.name[plain], device.duration[plain], 1).argmax()]
    kernels = [trace.names[name] for name in arrays.distinct(device.name[products]).tolist()]
    return evidence.waste(
        "no-tensor-cores",
        "tensor-cores",
        f"Matrix products and convolutions run without Tensor Cores for {evidence.amount(spent)}, "
        f"most in {shortened(short_name(name), 48)}.",
        _tensor_core_remedy(name, kernels, max(capabilities, default=_FIRST_WITH_TF32)),
    )


def _tensor_core_remedy(slowest: str, kernels: list[str], capability: tuple[int, int]) -> str:
    half = re.compile(r"(?i)[fb]p?16|bf16|half|hgemm|h884|h1688|h16816")
    if re.search("dgemm|double|f64", slowest):
        return "Compute in float32 or less, if float64 is not needed."
    if half.search(slowest):
        return "Make the matrices' sizes and the channel counts multiples of 8."
    remedy = f"Use {advice('autocast')}"
    if any(map(half.search, kernels)):
        remedy = "Bring these under autocast, as other products already are"
    has_tf32 = any(
        "tf32" in name and not re.search("conv|[fd]prop|[dw]grad", name) for name in kernels
    )
    if capability >= _FIRST_WITH_TF32 and not has_tf32:
        remedy += f", or call {advice('tf32')}"
    return f"{remedy}."


def gpus_take_turns(evidence: Evidence) -> Finding | None:
    gpus, any_busy = evidence.gaps.gpus, arrays.length(evidence.events.busy)
    if gpus.count < 2 or sum(map(arrays.length, gpus.busy)) > (1 + _TOGETHER_SHARE) * any_busy:
        return None
    return evidence.finding(
        "gpus-take-turns",
        "parallel-gpus",
        f"The {gpus.count} GPUs take turns: while one works, the others wait.",
        "Pipeline micro-batches through them (torch.distributed.pipelining), or give each GPU a "
        "process and a share of the batch (DDP, FSDP).",
        least=0.1,
    )
