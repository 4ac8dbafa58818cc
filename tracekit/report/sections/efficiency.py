"""Arithmetic and bandwidth against the device's peaks."""

import re

from tracekit.analysis.efficiency import Efficiency
from tracekit.analysis.utilization import Utilization
from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.sections.view import View
from tracekit.report.units import metric, percent, time
from tracekit.summary import TraceSummary
from tracekit.wording import commonest, counted

_TYPE_NAMES = {"float": "float32", "double": "float64", "c10::Half": "float16", "tf32": "TF32"}


def efficiency(trace: TraceSummary, view: View) -> list[Block]:
    if trace.efficiency is None:
        return [Paragraph("Efficiency: no shapes (record_shapes=True records them).", apart=True)]
    shown = view.first(trace.efficiency)
    blocks: list[Block] = []
    if trace.utilization:
        blocks.append(Paragraph(_of_a_step(trace.utilization), apart=True))
    blocks += table(
        shown,
        {
            "operator and inputs": _label,
            "time": lambda row: time(row.time_us),
            "FLOP/s": lambda row: metric(row.flops_per_s),
            "bytes/s": lambda row: metric(row.bytes_per_s),
            "bound": lambda row: row.bound,
            "of peak": lambda row: percent(row.share_of_peak),
        },
    )
    if shown and not any(row.bound for row in shown):
        blocks.append(
            Paragraph("The device's peaks are unknown: give --peak-tflops and --peak-gbps.")
        )
    if missing := trace.efficiency_uncounted:
        calls = counted(sum(missing.values()), "call")
        blocks.append(
            Paragraph(
                f"Not counted, for lack of arguments or a formula: {calls} ({commonest(missing)})."
            )
        )
    return blocks


def _label(row: Efficiency) -> str:
    """A run of equal shapes, such as a normalization's weights, is written once."""
    shapes = row.input_shapes[1:-1].replace(" ", "").replace(",[]", "")
    shapes = re.sub(r"(\[[\d,]+\])(?:,\1){2,}", lambda run: f"{run[0].count('[')}×{run[1]}", shapes)
    return f"{row.name.removeprefix('aten::')} {shapes}"


def _of_a_step(step: Utilization) -> str:
    if step.step_flops is None:
        return (
            f"A step's share of the peak FLOP/s is unknown: {percent(step.uncounted_share)} of its "
            "compute time is in work that cannot be counted."
        )
    sentence = (
        f"A step does {metric(step.step_flops, 'FLOPs')} of model arithmetic in "
        f"{time(step.step_us)}: {metric(step.flops_per_s, 'FLOP/s')}"
    )
    if step.share_of_peak is None:
        return f"{sentence}."
    dtype = _TYPE_NAMES.get(step.dtype or "", (step.dtype or "").removeprefix("c10::").lower())
    peak = f"{metric(step.peak_flops_per_s, 'FLOP/s')} {dtype}".rstrip()
    return f"{sentence}, or {step.share_of_peak:.1%} of the {peak} peak (MFU)."
