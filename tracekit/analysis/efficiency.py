"""Achieved FLOP/s and bytes/s, against the device's peaks."""

from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from tracekit.analysis.arithmetic.calls import ELEMENT_WISE
from tracekit.analysis.attribution import microseconds
from tracekit.analysis.hardware import Peaks, runs_tf32
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, sum_by
from tracekit.trace.table import Trace

if TYPE_CHECKING:
    from tracekit.analysis.arithmetic.counting import Counted


class Efficiency(Struct, rename={"kind": "class"}):
    """Calls of one operator on equal inputs. `clock` says whose time it is: device or host.

    `share_of_peak` is of the FLOP/s if compute-bound, and of the bytes/s if memory-bound.
    """

    name: str
    input_shapes: str
    dtype: str
    kind: str
    calls: int
    time_us: float
    clock: str
    flops: int
    bytes: int
    flops_per_s: float
    bytes_per_s: float
    bound: str | None
    share_of_peak: float | None


def launched(trace: Trace, rows: Array, times: Array) -> Array:
    """A time of each device event, summed for each of the host rows with all that is inside it."""
    totals: Array = arrays.subtree_sums(trace.by_operator(times), trace.host.last)[rows]
    return totals


def tf32_time(trace: Trace, rows: Array, gpu: str) -> Array:
    """For how long each host row's kernels would have rounded float32 to TF32."""
    rounds = trace.named(trace.device, lambda name: runs_tf32(gpu, name))
    if not rounds.any():
        return np.zeros(len(rows), np.int64)
    return launched(trace, rows, np.where(rounds, trace.device.duration, 0))


def only_model(gpus: list[str]) -> str:
    """GPUs of several models have no one peak."""
    return gpus[0] if len(gpus) == 1 else ""


def efficiency(trace: Trace, counted: "Counted", gpus: list[str], peaks: Peaks) -> list[Efficiency]:
    """Costliest first. Where there is device work, calls that launched none are left out."""
    rows, on_device, gpu = counted.rows, len(trace.device) > 0, only_model(gpus)
    time = launched(trace, rows, trace.device.duration) if on_device else trace.host.duration[rows]
    calls, total, in_tf32 = (
        sum_by(counted.place, values, len(counted.distinct))
        for values in (time > 0, time, tf32_time(trace, rows, gpu))
    )
    result = []
    for index in arrays.largest(total):
        entry = counted.distinct[index]
        if not (work := entry.work) or not work.bytes:
            continue
        flops, moved = work.kernel_flops * int(calls[index]), work.bytes * int(calls[index])
        seconds = int(total[index]) / 1e9
        most_flops = peaks.flops_per_s(gpu, work.dtype, tf32=in_tf32[index] > 0)
        most_bytes = peaks.bytes_per_s(gpu)
        bound = share = None
        if most_flops and most_bytes:
            least_time, bound = max((flops / most_flops, "compute"), (moved / most_bytes, "memory"))
            share = least_time / seconds
        elif most_bytes and work.kind == ELEMENT_WISE and not flops:  # as on integers
            bound, share = "memory", moved / most_bytes / seconds
        elif most_flops and peaks.tflops:
            share = flops / most_flops / seconds
        result.append(
            Efficiency(
                name=entry.name,
                input_shapes=entry.input_shapes,
                dtype=work.dtype,
                kind=work.kind,
                calls=int(calls[index]),
                time_us=microseconds(total[index]),
                clock="device" if on_device else "host",
                flops=flops,
                bytes=moved,
                flops_per_s=flops / seconds,
                bytes_per_s=moved / seconds,
                bound=bound,
                share_of_peak=share,
            )
        )
    return result
