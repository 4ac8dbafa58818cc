"""A step's share of the peak FLOP/s, by the convention of model FLOPs utilization (MFU)."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import DATA, OPTIMIZER, Attribution
from tracekit.analysis.efficiency import only_model, tf32_time
from tracekit.analysis.hardware import Peaks
from tracekit.analysis.kernel_names import KernelClass
from tracekit.analysis.module_tree import recomputed_operators as recomputed_operators
from tracekit.analysis.timing import median
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at

if TYPE_CHECKING:  # The formulas are imported only for a trace with shapes.
    from tracekit.analysis.arithmetic.counting import Counted

# Work of unknown size that takes less of the time than this cannot move the figure by more.
_NEGLIGIBLE_SHARE = 0.02
_WITHOUT_PRODUCTS = (KernelClass.REDUCTION, KernelClass.ELEMENT_WISE)


class Utilization(Struct, kw_only=True):
    """`step_flops` is twice a step's MACs, forward and backward, without recomputation.

    It is None if `uncounted_share` of the compute time, which may hold products, is too much to
    ignore. The peak is that of all GPUs in use, for the `dtype` that did most of the MACs.
    """

    step_flops: int | None
    step_us: float
    flops_per_s: float | None = None
    dtype: str | None = None
    peak_flops_per_s: float | None = None
    share_of_peak: float | None = None
    uncounted_share: float


def utilization(
    events: Attribution,
    counted: "Counted",
    gpus: list[str],
    peaks: Peaks,
    unprofiled_step_us: float | None = None,
) -> Utilization | None:
    """None if the trace has no whole step."""
    trace, steps = events.trace, events.steps
    if not steps.count:
        return None
    from tracekit.analysis.arithmetic.counting import passes

    forward, backward = passes(events)
    step = steps.steady_at(trace.host.start[counted.rows])
    in_model = (forward | backward)[counted.rows] & (step >= 0)
    wanted = in_model & ~recomputed_operators(events)[counted.rows]
    macs = np.where(wanted, np.nan_to_num(counted.each(lambda work: work.macs)), 0)
    per_step = np.bincount(step + 1, macs, steps.count + 1)[1:]
    # The step's time is a median, so it goes with the median's FLOPs.
    flops = round(2 * median(per_step))
    step_us = unprofiled_step_us or events.median_step_us or 0.0
    hidden = _uncounted_share(events, counted, in_model)
    if hidden > _NEGLIGIBLE_SHARE or not step_us:
        return Utilization(step_flops=None, step_us=step_us, uncounted_share=hidden)

    gpu = only_model(gpus)
    dtype, in_tf32 = _main_type(counted, macs, tf32_time(trace, counted.rows, gpu) > 0)
    peak = peaks.flops_per_s(gpu, dtype or "", in_tf32)
    if peak:
        peak *= max(len(arrays.distinct(_gpu_numbers(events)[events.is_compute])), 1)
    rate = flops / (step_us / 1e6)
    return Utilization(
        step_flops=flops,
        step_us=step_us,
        flops_per_s=rate,
        dtype="tf32" if in_tf32 else dtype,
        peak_flops_per_s=peak,
        share_of_peak=rate / peak if peak else None,
        uncounted_share=hidden,
    )


def _gpu_numbers(events: Attribution) -> Array:
    numbers: dict[int | str, int] = {}
    of_track = [numbers.setdefault(process, len(numbers)) for process, _ in events.trace.tracks]
    return np.array(of_track, np.int64).take(events.trace.device.track)


def _uncounted_share(events: Attribution, counted: "Counted", in_model: Array) -> float:
    """`in_model` selects from the counted rows."""
    host, device = events.trace.host, events.trace.device
    if not counted.is_unknown.any():
        return 0.0
    known, unknown = np.zeros((2, len(host)), bool)
    known[counted.rows], unknown[counted.rows] = ~counted.is_unknown, counted.is_unknown
    if len(device):
        # Kernels with no operator have no phase either, and may well be the model's.
        counts = events.is_compute & (events.steps.steady_at(events.launch_time) >= 0)
        counts &= ~np.isin(events.device_phase, (OPTIMIZER, DATA))
        unseen = at(host.within(unknown) & ~host.within(known), events.trace.issuer, True)
        unseen &= counts & ~np.isin(events.kernel_class, _WITHOUT_PRODUCTS)
        part, whole = device.duration[unseen].sum(), device.duration[counts].sum()
    else:
        # On the CPU, compiled code leaves its products to torch's operators.
        from tracekit.analysis.arithmetic.counting import COMPILED_REGION

        compiled = np.array([entry.name == COMPILED_REGION for entry in counted.distinct], bool)
        unknown[counted.rows[compiled[counted.place] | ~in_model]] = False
        part = host.duration[host.outermost(unknown)].sum()
        whole = events.steps.duration[events.steps.steady].sum()
    return float(part / whole) if whole else 0.0


def _main_type(counted: "Counted", macs: Array, on_tf32_kernels: Array) -> tuple[str | None, bool]:
    """The type that did most of the MACs, and whether that was float32 rounded to TF32."""
    totals: Counter[tuple[str | None, bool]] = Counter()
    for tf32, rows in ((False, ~on_tf32_kernels), (True, on_tf32_kernels)):
        sums = np.bincount(counted.place[rows], macs[rows], minlength=1)
        for place in arrays.largest(sums):
            if work := counted.distinct[place].work:
                totals[work.dtype, tf32 and work.dtype == "float"] += int(sums[place])
    return totals.most_common(1)[0][0] if totals else (None, False)
