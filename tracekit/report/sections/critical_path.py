"""The critical path, by cause and by what lies on it."""

from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.sections.view import View
from tracekit.report.units import percent, time
from tracekit.summary import TraceSummary
from tracekit.summary.critical_path import CriticalPath, Part, shown_name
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
    blocks: list[Block] = [
        Paragraph(_caption(trace, path), apart=True),
        *_causes(path),
        *parts("event, by its own time", path.top, kinds=True),
        *parts("operator, with its kernels", path.by_operator if trace.device.total_us else None),
        *parts("phase", path.by_phase),
        *parts("module, without its children", modules),
        *parts("line", path.by_line),
    ]
    if path.note:
        blocks.append(Paragraph(str(path.note), apart=True))
    return blocks


def _caption(trace: TraceSummary, path: CriticalPath) -> str:
    caption = f"Critical path, over the {time(path.total_us)} recorded under the profiler"
    if path.sentence_path:
        caption += f". The report's first sentence goes by the {path.sentence_path}"
    if trace.timing and trace.timing.waiting_share:
        caption += ". A wait for a core counts as whatever was running"
    return f"{caption}:"


def _causes(path: CriticalPath) -> list[Block]:
    traced, told = path.by_cause_us, path.sentence_by_cause_us or {}
    causes = [name for name in traced if traced[name] or told.get(name)]
    title = (path.sentence_path or "").replace("critical path", "share")
    return table(
        sorted(causes, key=lambda name: -traced[name]),
        {
            "cause": str,
            "on the path": lambda name: time(traced[name]),
            "share": lambda name: percent(traced[name] / path.total_us),
            title: lambda name: percent(told[name] / sum(told.values())) if told else None,
        },
    )
