"""The peak, and what was alive at it."""

from tracekit.analysis.peak import Place
from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.sections.view import View
from tracekit.report.units import listed, size, time
from tracekit.summary import TraceSummary
from tracekit.summary.headline import Peak
from tracekit.wording import role_name


def peak_line(peak: Peak) -> str:
    line = f"Peak allocation on {peak.device}: {size(peak.bytes) or 'unknown'}"
    if peak.above_start:
        return f"{line} above the start (older tensors not counted)."
    extras = {"at the start": peak.start_bytes, "reserved": peak.reserved_bytes}
    aside = ", ".join(
        f"{size(value)} {name}" for name, value in extras.items() if value is not None
    )
    return f"{line} ({aside})." if aside else f"{line}."


def _where(place: Place) -> str:
    return listed(
        {"step": place.step, "phase": place.phase, "in": place.operator, "of": place.module}
        | {"at": place.line}
    )


def memory(trace: TraceSummary, view: View) -> list[Block]:
    blocks: list[Block] = []
    for peak in trace.peaks:
        name, used = peak.device, trace.memory[peak.device]
        when = (
            f"at {time(used.peak.time_us)} ({_where(used.peak)})" if used.peak else "at the start"
        )
        roles = (peak.by_role or {}).items()
        alive = listed({role_name(role): size(held or None) for role, held in roles})
        blocks.append(Paragraph(f"{name} peaks {when}{alive and ': '}{alive}.", apart=True))
        for failure in used.out_of_memory:
            sizes = {
                "allocated": size(failure.allocated_bytes),
                "reserved": size(failure.reserved_bytes),
            }
            asked = listed({"asked for": size(failure.requested_bytes)} | sizes)
            moment = f"{time(failure.time_us)} ({_where(failure)})"
            blocks.append(Paragraph(f"Out of memory at {moment}: {asked}."))
        if used.step_end_bytes:
            levels = ", ".join(str(size(level)) for level in used.step_end_bytes[-20:])
            blocks.append(Paragraph(f"Allocated at the ends of the last steps: {levels}."))
        blocks += table(
            view.first(used.largest_blocks),
            {
                "alive at the peak": lambda row: row.name or row.operator or "-",
                "module": lambda row: row.module,
                "line": lambda row: row.line,
                "role": lambda row: row.role,
                "size": lambda row: size(row.bytes),
            },
            labels=3,
        )
    return blocks
