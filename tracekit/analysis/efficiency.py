"""Achieved FLOP/s and bytes/s, against the device's peaks."""

import json

import numpy as np
from msgspec import Struct

from tracekit.analysis.arithmetic import Work, formula, work_of
from tracekit.analysis.attribution import microseconds
from tracekit.analysis.hardware import Peaks
from tracekit.analysis.kernel_names import uses_tensor_cores
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at, sum_by
from tracekit.trace.table import Trace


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


class Counted(Struct, frozen=True):
    """The host rows that have a formula, none inside another, and each one's place in `kinds`."""

    rows: Array
    kind: Array
    kinds: list[tuple[str, str, Work] | None]

    def flops(self, host_rows: int) -> Array:
        """Each host row's FLOPs, NaN where they could not be counted."""
        each = np.array([kind[2].flops if kind else np.nan for kind in self.kinds], float)
        return np.bincount(self.rows, each[self.kind], host_rows)

    def uncounted(self, trace: Trace) -> dict[str, int]:
        """Calls that lack a formula or arguments, by operator."""
        missing = np.array([kind is None for kind in self.kinds], bool)[self.kind]
        calls = np.bincount(trace.host.name[self.rows[missing]])
        return {trace.names[name]: int(calls[name]) for name in arrays.largest(calls)}


def count_work(trace: Trace) -> Counted | None:
    """None if the trace has no shapes."""
    host = trace.host
    wanted = trace.named(host, formula, starting="aten::")
    # Autocast calls an operator again from inside itself, with the types that really run.
    rows = np.flatnonzero(wanted)
    outer = at(arrays.nearest(host.parent, wanted), host.parent[rows], -1)
    wanted[outer[at(host.name, outer, -1) == host.name[rows]]] = False
    rows = host.outermost(wanted)
    key = arrays.combine(host.name[rows], host.detail[rows].astype(np.int64))
    _, first, call = np.unique(key, return_index=True, return_inverse=True)
    kinds: dict[tuple[str, str, Work] | None, int] = {}
    numbers, has_shapes = [], False
    for row in rows[first].tolist():
        name, detail = trace.names[host.name[row]], trace.detail(host.detail[row])
        has_shapes |= "Input Dims" in detail
        work = work_of(name, detail)
        kind = (name, json.dumps(detail["Input Dims"]), work) if work else None
        numbers.append(kinds.setdefault(kind, len(kinds)))
    return Counted(rows, np.array(numbers)[call], list(kinds)) if has_shapes else None


def efficiency(trace: Trace, counted: Counted, gpus: list[str], peaks: Peaks) -> list[Efficiency]:
    """Costliest first. Where there is device work, calls that launched none are left out."""
    host, device = trace.host, trace.device
    rows, count = counted.rows, len(counted.kinds)

    def launched(time: Array) -> Array:
        return arrays.subtree_sums(trace.by_operator(time), host.last)[rows]

    time = launched(device.duration) if len(device) else host.duration[rows]
    on_tensor_cores = launched(device.duration * trace.named(device, uses_tensor_cores))
    calls, total, accelerated = (
        sum_by(counted.kind, values, count) for values in (time > 0, time, on_tensor_cores)
    )
    gpu = gpus[0] if len(gpus) == 1 else ""
    result = []
    for index in arrays.largest(total):
        if not (kind := counted.kinds[index]):
            continue
        name, shapes, work = kind
        flops, moved = work.flops * int(calls[index]), work.bytes * int(calls[index])
        seconds = int(total[index]) / 1e9
        most_flops, most_bytes = peaks.rates(gpu, work.dtype, accelerated[index] > 0)
        bound = share = None
        if most_flops and most_bytes:
            least_time, bound = max((flops / most_flops, "compute"), (moved / most_bytes, "memory"))
            share = least_time / seconds
        elif most_flops and peaks.tflops:
            share = flops / most_flops / seconds
        result.append(
            Efficiency(
                name=name,
                input_shapes=shapes,
                dtype=work.dtype,
                kind=work.kind,
                calls=int(calls[index]),
                time_us=microseconds(total[index]),
                clock="device" if len(device) else "host",
                flops=flops,
                bytes=moved,
                flops_per_s=flops / seconds,
                bytes_per_s=moved / seconds,
                bound=bound,
                share_of_peak=share,
            )
        )
    return result
