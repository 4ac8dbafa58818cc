"""Time by operator and by module."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from tracekit.analysis.modules import Module
from tracekit.analysis.operator_table import COMPILED_CODE, Operator, OperatorTable
from tracekit.analysis.server_steps import batch_of
from tracekit.report.blocks import Block, Paragraph, table, table_of
from tracekit.report.sections.view import View, more, out_of
from tracekit.report.units import count, each, metric, size, time
from tracekit.summary import TraceSummary
from tracekit.wording import module_class, module_name

_Columns = dict[str, Callable[[Module], str | None]]


def _is_wrapper(name: str) -> bool:
    """Steps and compiled graphs, which are nothing that a user called."""
    return name.startswith(("ProfilerStep", *COMPILED_CODE)) or bool(batch_of(name))


def operators(trace: TraceSummary, view: View) -> list[Block]:
    rows = trace.operators_by_shape or trace.operators
    shown = view.first(rows)
    return _operator_table("operator", shown) + more(shown, rows) + _unattributed(trace)


def top_operators(trace: TraceSummary, view: View, most: int) -> list[Block]:
    rows = trace.operators_by_shape or trace.operators
    called = (row for row in trace.operators_without_compiling or rows if not _is_wrapper(row.name))
    limit = most if view.top is None else view.top
    shown = (list(islice(called, limit)) or rows[:limit]) if limit else rows
    blocks = _operator_table(out_of("operator", shown, rows), shown)
    if len(shown) < len(rows):
        field = f"self_{trace.headline.clock}_us"
        if own := sum(getattr(row, field) for row in rows.compiled_code):
            blocks.append(Paragraph(f"Compiled code, which has no operator: {time(own)}."))
    return blocks + _unattributed(trace)


def _operator_table(title: str, rows: Sequence[Operator]) -> list[Block]:
    """Column by column, since `--show operators` may ask for a million rows."""

    def cells(field: str, write: Callable[[Any], str | None]) -> list[str | None]:
        if not isinstance(rows, OperatorTable):
            return [write(getattr(row, field)) for row in rows]
        if (column := rows.columns.get(field)) is None:
            return []
        return list(map(write, column)) if column.dtype == object else each(column, write)

    columns = {
        title: cells("name", str),
        "input shapes": cells("input_shapes", lambda shapes: shapes and shapes.replace(" ", "")),
        "calls": cells("calls", count),
        "self host": cells("self_host_us", time),
        "total host": cells("total_host_us", time),
        "self dev": cells("self_device_us", time),
        "total dev": cells("total_device_us", time),
    }
    return table_of(columns, labels=2)


def _unattributed(trace: TraceSummary) -> list[Block]:
    if not trace.device.unattributed_us:
        return []
    part = f"{time(trace.device.unattributed_us)} of {time(trace.device.total_us)}"
    return [Paragraph(f"Device time with no operator or no launch: {part}.")]


def modules(trace: TraceSummary, view: View) -> list[Block]:
    rows = trace.modules if view.unfold else trace.folded_modules
    if not rows:
        return [Paragraph(str(trace.missing["modules"]), apart=True)]
    shown = view.first(rows)
    columns: _Columns = {"module": _in_tree}
    for clock in dict.fromkeys([trace.headline.clock, "host"]):
        columns |= _module_times(shown, clock)
    columns["fwd FLOPs"] = lambda row: metric(row.forward_flops)
    columns["retained"] = lambda row: size(row.retained_bytes)
    return table(shown, columns) + more(shown, rows)


def top_modules(trace: TraceSummary, view: View, most: int) -> list[Block]:
    """The costliest of those that have no children."""
    rows, clock = trace.folded_modules, trace.headline.clock
    parents = {row.parent for row in rows}
    leaves = [row for row in rows if row.path not in parents]
    shown = view.first(sorted(leaves, key=lambda row: -row.time_us(clock)), most)
    columns: _Columns = {
        out_of("module", shown, rows): lambda row: module_name(row.path, row.parent, row.kind),
        "calls": lambda row: count(row.calls or None),
    }
    return table(shown, columns | _module_times(shown, clock))


def _module_times(rows: Sequence[Module], clock: str) -> _Columns:
    def cell(field: str) -> Callable[[Module], str | None]:
        return lambda row: time(getattr(row, field))

    short = "dev" if clock == "device" else "host"
    stages = {"fwd": "forward", "bwd": "backward", "redo": "recompute"}
    fields = {f"{title} {short}": f"{stage}_{clock}_us" for title, stage in stages.items()}
    return {t: cell(f) for t, f in fields.items() if any(getattr(row, f) for row in rows)}


def _in_tree(module: Module) -> str:
    name = module.path.removeprefix(f"{module.parent}.")
    return "  " * min(module.depth, 12) + name + module_class(module.path, module.kind)
