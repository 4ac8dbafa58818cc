"""The critical path, by cause and by what lies on it."""

from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.sections.view import View
from tracekit.report.units import percent, time
from tracekit.summary import TraceSummary
from tracekit.summary.critical_path import Part, shown_name
from tracekit.wording import module_name

_ROWS = 10


def critical_path(trace: TraceSummary, view: View) -> list[Block]:
    if (path := trace.critical_path) is None:
        return []

    def parts(title: str, rows: list[Part] | None, *, kinds: bool = False) -> list[Block]:
        return table(
            view.first(rows or [], _ROWS),
            {
                title: shown_name,
                "kind": lambda part: part.kind if kinds else None,
                "on the path": lambda part: time(part.us),
                "share": lambda part: percent(part.us / path.total_us),
            },
            labels=2,
        )

    named = {m.path: module_name(m.path, m.parent, m.kind) for m in trace.modules}
    modules = [Part(named.get(p.name, p.name), p.kind, p.us) for p in path.by_module or ()]
    causes = [Part(name, "cause", us) for name, us in path.by_cause_us.items() if us]
    blocks: list[Block] = [
        Paragraph(f"Critical path, over the {time(path.total_us)} recorded:", apart=True),
        *parts("cause", sorted(causes, key=lambda part: -part.us)),
        *parts("event, by its own time", path.top, kinds=True),
        *parts("operator, with its kernels", path.by_operator if trace.device.total_us else None),
        *parts("phase", path.by_phase),
        *parts("module, without its children", modules),
        *parts("line", path.by_line),
    ]
    if path.note:
        blocks.append(Paragraph(str(path.note), apart=True))
    return blocks
