"""The sections of one trace's report, by the names that `--show` takes."""

from collections.abc import Callable

from tracekit.report.blocks import Block, Paragraph
from tracekit.report.sections import (
    compiled,
    critical_path,
    device,
    efficiency,
    findings,
    history,
    lines,
    memory,
    operators,
    overview,
    snapshot,
)
from tracekit.report.sections.view import View
from tracekit.summary import TraceSummary

_Sections = tuple[tuple[str, Callable[[TraceSummary, View], list[Block]]], ...]

_OF_THE_RUN: _Sections = (
    ("findings", findings.findings),
    ("history", history.history),
    ("memory", history.out_of_memory),
)
_OF_TRACED_STEPS: _Sections = (
    ("path", critical_path.critical_path),
    ("phases", overview.phases),
    ("lines", lines.lines),
    ("lines", compiled.compiled),
    ("operators", operators.operators),
    ("modules", operators.modules),
    ("device", device.device),
    ("kernels", device.kernels),
    ("memory", memory.memory),
    ("efficiency", efficiency.efficiency),
)
_WITH_TOTALS = {"phases", "lines", "operators", "modules", "device", "kernels", "efficiency"}


def in_full(trace: TraceSummary, view: View) -> list[Block]:
    """The trace's overview, and the sections that are asked for."""

    def asked(sections: _Sections) -> list[Block]:
        chosen = (section for name, section in sections if name in view.show)
        return [block for section in chosen for block in section(trace, view)]

    if trace.snapshot:
        return snapshot.snapshot(trace, view) + findings.findings(trace, view)
    if not trace.traced:
        return [Paragraph("No step has been traced."), *asked(_OF_THE_RUN)]
    blocks = overview.overview(trace, view) + asked(_OF_THE_RUN)
    if view.show & _WITH_TOTALS:
        label = f"Times below are totals over {overview.extent(trace)}, unless they say a step."
        blocks.append(Paragraph(label, apart=True))
    return blocks + asked(_OF_TRACED_STEPS)
