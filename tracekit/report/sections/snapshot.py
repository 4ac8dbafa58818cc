"""A memory snapshot: its peak by line, its fragmentation and its failed allocations."""

from collections.abc import Sequence

from tracekit.analysis.lines.line import Line
from tracekit.analysis.snapshot.model import FailedAllocation, SnapshotDevice
from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.sections.memory import peak_line
from tracekit.report.sections.view import View, more
from tracekit.report.units import listed, percent, size, time
from tracekit.summary import TraceSummary
from tracekit.summary.headline import Peak

_CAUSES = {
    "fragmentation": "Enough was free, but in pieces: set "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "full": "The device was full.",
    None: "",
}


def short_snapshot(trace: TraceSummary, view: View, rows: int) -> list[Block]:
    """The fullest device, and the first failure on any."""
    devices, blocks = trace.snapshot or {}, _opening(trace, trace.peaks[:1])
    failures = [(failure, name) for name, one in devices.items() for failure in one.failures]
    if failures:
        blocks += _failure(*failures[0]) + more(failures[:1], failures, "--show memory")
    for peak in trace.peaks[:1]:
        device = devices[peak.device]
        blocks += _lines(device, peak, view.first(device.lines, rows + 2)) + _fragmentation(device)
    return blocks


def snapshot(trace: TraceSummary, view: View) -> list[Block]:
    blocks = _opening(trace, trace.peaks)
    for peak in trace.peaks:
        device = (trace.snapshot or {})[peak.device]
        for failure in view.first(device.failures):
            blocks += _failure(failure, peak.device)
        blocks += _lines(device, peak, view.first(device.lines)) + _fragmentation(device)
        blocks += table(
            trace.memory[peak.device].largest_blocks if "memory" in view.show else [],
            {"largest blocks": lambda b: b.name or f"({b.role})", "size": lambda b: size(b.bytes)},
        )
    return blocks


def _opening(trace: TraceSummary, peaks: list[Peak]) -> list[Block]:
    entries = sum(device.entries for device in (trace.snapshot or {}).values())
    history = f"{entries:,} entries of history" if entries else "no history"
    of = f" of {len(trace.peaks)} devices" if trace.peaks[1:] else ""
    said = [f"A memory snapshot{of} with {history}. Sizes are as requested."]
    return [Paragraph(line) for line in (*said, *map(peak_line, peaks))]


def _lines(device: SnapshotDevice, peak: Peak, shown: Sequence[Line]) -> list[Block]:
    blocks = table(
        shown,
        {
            f"line, on {peak.device}": lambda row: row.place,
            "function": lambda row: row.function,
            "at the peak": lambda row: size(row.peak_bytes),
            "share": lambda row: percent((row.peak_bytes or 0) / (peak.bytes or 1)),
        },
        labels=2,
    )
    rest = {
        "held before the history began": device.before_bytes,
        "allocated with no line of yours, as in a backward pass": device.no_line_bytes,
    }
    blocks += more(shown, device.lines, "--show lines")
    return blocks + [Paragraph(f"{size(held)} was {how}.") for how, held in rest.items() if held]


def _fragmentation(device: SnapshotDevice) -> list[Block]:
    moments = {"the peak": device.at_peak, "the dump": device.at_dump}
    return table(
        [(name, layout) for name, layout in moments.items() if layout],
        {
            "at": lambda row: row[0],
            "reserved": lambda row: size(row[1].reserved_bytes),
            "requested": lambda row: size(row[1].requested_bytes),
            "free": lambda row: size(row[1].free_bytes),
            "fragmented": lambda row: size(row[1].fragmented_bytes),
            "largest free": lambda row: size(row[1].largest_free_bytes),
        },
    )


def _failure(failure: FailedAllocation, device: str) -> list[Block]:
    layout = failure.layout
    when = "" if failure.time_us is None else f" at {time(failure.time_us)}"
    where = f" in {failure.file}:{failure.line}" if failure.file else ""
    sizes = {
        "asked for": failure.requested_bytes,
        "free on the device": failure.device_free_bytes,
        "free in the allocator": layout.free_bytes if layout else None,
        "largest piece": layout.largest_free_bytes if layout else None,
    }
    told = listed({name: size(value) for name, value in sizes.items()})
    text = f"Out of memory on {device}{when}{where}: {told}. {_CAUSES[failure.cause]}"
    blocks: list[Block] = [Paragraph(text.strip(), apart=True)]
    if held := ", ".join(f"{row.place} {size(row.peak_bytes)}" for row in failure.alive):
        blocks.append(Paragraph(f"Most was held by {held}."))
    return blocks
