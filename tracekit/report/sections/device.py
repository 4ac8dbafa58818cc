"""What the devices did, and their kernels."""

from collections.abc import Callable, Sequence

from tracekit.analysis.device import Breakdown, Device
from tracekit.analysis.kernel_names import with_telling_ends
from tracekit.analysis.kernels import Kernel
from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.sections.view import View, more, out_of
from tracekit.report.units import count, listed, metric, percent, size, time
from tracekit.summary import TraceSummary

_NOT_RECORDED = "Device time: not recorded."
# What 80 columns leave of a long kernel name, whose middle is cut out.
_KEPT_OF_EACH_END = 16
_TENSOR_CORES = {True: "yes", False: "no", None: None}


def time_line(trace: TraceSummary) -> str | None:
    whole = trace.device
    if whole.total_us is None:
        return None
    if whole.span_us is None:
        return f"Device work around the capture: {time(whole.total_us)}."
    parts = {
        "compute": whole.compute_us,
        "exposed communication": whole.exposed_communication_us or None,
        "exposed copies": whole.exposed_copy_us or None,
        "idle": whole.idle_us,
    }
    which = "Device" if whole.count == 1 else f"The mean of {whole.count} GPUs"
    times = listed({name: time(us) for name, us in parts.items()})
    return f"{which}, over {time(whole.span_us)} in all: {times}.{_unequal_gpus(whole)}"


def device(trace: TraceSummary, view: View) -> list[Block]:
    whole = trace.device
    blocks: list[Block] = [Paragraph(time_line(trace) or _NOT_RECORDED, apart=True)]
    if whole.span_us is None:
        return blocks
    if (overlap := whole.communication_overlap) is not None:
        blocks.append(Paragraph(f"{percent(overlap)} of communication is overlapped."))
    if causes := {n: time(t) for n, t in (whole.idle_by_cause_us or {}).items() if t}:
        blocks.append(Paragraph(f"Idle by cause: {listed(causes).replace('gpus', 'GPUs')}."))
    if (delay := whole.launch_delay_us) and (depth := whole.queue_depth):
        blocks.append(
            Paragraph(
                f"Launch delay: median {time(delay.median)}, at most {time(delay.max)}. "
                f"Queue depth: median {depth.median:.0f}, at most {depth.max:.0f}."
            )
        )
    columns: dict[str, Callable[..., str | None]] = {
        "span": lambda row: time(row[1].span_us),
        "compute": lambda row: time(row[1].compute_us),
        "exposed comm": lambda row: time(row[1].exposed_communication_us),
        "exposed copy": lambda row: time(row[1].exposed_copy_us),
        "idle": lambda row: time(row[1].idle_us),
        "overlap": lambda row: percent(row[1].communication_overlap),
    }
    steps: list[tuple[str, Breakdown]] = [
        (f"{step.number} (stub)" if step.stub else step.number, step)
        for step in trace.per_step
        if step.span_us or not step.stub
    ]
    shown = list(view.first(steps))
    if whole.outside_steps and whole.outside_steps.span_us:
        shown.append(("outside", whole.outside_steps))
    blocks += table(shown, {"step": lambda row: row[0]} | columns)
    blocks += table(whole.by_device.items(), {"device": lambda row: row[0]} | columns)
    return blocks + table(
        whole.host_while_idle,
        {
            "host, while the device waits": lambda row: row.name,
            "phase": lambda row: row.phase,
            "line": lambda row: row.line,
            "idle": lambda row: time(row.idle_us),
        },
        labels=3,
    )


def _unequal_gpus(whole: Device) -> str:
    """A mean can hide a GPU that does little."""
    idle = {name: (gpu.idle_us or 0) / (gpu.span_us or 1) for name, gpu in whole.by_device.items()}
    if len(set(map(percent, idle.values()))) < 2:
        return ""
    least, most = min(idle, key=idle.__getitem__), max(idle, key=idle.__getitem__)
    text = f" GPU {least} is idle {percent(idle[least])} of the time, and GPU {most} "
    return f"{text}{percent(idle[most])}."


def top_kernels(trace: TraceSummary, view: View, most: int) -> list[Block]:
    """Only where the operators explain too little."""
    if not trace.device.needs_kernels:
        return []
    rows = [row for row in trace.kernels if row.kind != "copy"]
    shown = view.first(rows, most)
    return _kernel_table(out_of("kernel", shown, rows), shown)


def _kernel_table(title: str, rows: Sequence[Kernel]) -> list[Block]:
    labels = with_telling_ends([row.short_name for row in rows], _KEPT_OF_EACH_END)
    label = {row.name: text for row, text in zip(rows, labels, strict=True)}
    return table(
        rows,
        {
            title: lambda row: label[row.name],
            "class": lambda row: row.kind,
            "calls": lambda row: count(row.calls),
            "time": lambda row: time(row.total_us),
            "occup.": lambda row: percent(row.occupancy),
            "TC": lambda row: _TENSOR_CORES[row.tensor_cores],
        },
    )


def kernels(trace: TraceSummary, view: View) -> list[Block]:
    if not (classes := {n: time(t) for n, t in (trace.device.class_us or {}).items()}):
        return [] if "device" in view.show else [Paragraph(_NOT_RECORDED, apart=True)]
    title = "By class" if trace.device.count == 1 else "By class, on all GPUs"
    rows = [row for row in trace.kernels if row.kind != "copy"]
    shown = view.first(rows)
    blocks: list[Block] = [Paragraph(f"{title}: {listed(classes)}.", apart=True)]
    blocks += _kernel_table("kernel", shown) + more(shown, rows)
    return blocks + table(
        [row for row in trace.kernels if row.kind == "copy"],
        {
            "copy": lambda row: row.short_name,
            "calls": lambda row: count(row.calls),
            "time": lambda row: time(row.total_us),
            "size": lambda row: size(row.bytes),
            "bandwidth": lambda row: metric(row.bytes_per_s, "B/s"),
        },
    )
