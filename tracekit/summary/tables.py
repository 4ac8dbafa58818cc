"""A summary's figures as flat tables, for CSV and for pandas."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from tracekit.analysis.device import Step
from tracekit.analysis.efficiency import Efficiency
from tracekit.analysis.findings import Finding
from tracekit.analysis.idle import HostActivity
from tracekit.analysis.kernels import Kernel
from tracekit.analysis.lines.line import Line
from tracekit.analysis.memory import Failure, Memory
from tracekit.analysis.modules import Module
from tracekit.analysis.operator_table import Operator
from tracekit.analysis.peak import Block
from tracekit.analysis.serving import Stage
from tracekit.analysis.snapshot.model import FailedAllocation, Layout
from tracekit.store.case import Cost
from tracekit.store.history import Level, Mark, Stall
from tracekit.summary import Summary, TraceSummary
from tracekit.summary.critical_path import Part
from tracekit.summary.history import History
from tracekit.summary.scenarios import CaseRow
from tracekit.trace.arrays import Array

Row = dict[str, Any]


def _flat(value: Any, prefix: str = "", without: tuple[str, ...] = ()) -> Row:
    """Nested values get dotted names. Lists are left out: they are tables of their own."""
    row: Row = {}
    for key, inner in (msgspec.to_builtins(value) or {}).items():
        if isinstance(inner, dict) and key not in without:
            row |= _flat(inner, f"{prefix}{key}.", without)
        elif not isinstance(inner, list) and key not in without:
            row[prefix + key] = inner
    return row


def _listed(values: Iterable[Any] | None, *without: str) -> Iterator[Row]:
    return (_flat(value, without=without) for value in values or ())


def _keyed(name: str, values: dict[str, Any]) -> Iterator[Row]:
    return ({name: key} | _flat(value) for key, value in values.items())


def _overview(trace: TraceSummary) -> Iterator[Row]:
    yield {
        "scenario": trace.scenario,
        **{f"params.{name}": value for name, value in trace.params.items()},
        "rank": trace.rank,
        "trigger": trace.trigger,
        "steps": trace.steps,
        "recorded_us": trace.recorded_us,
        **_flat(trace.timing),
        **_flat(trace.backward_forward, "backward_forward."),
        "peak_allocated_bytes": trace.headline.peak_bytes,
        **_flat(trace.headline, "headline."),
        **_flat(trace.critical_path, "critical_path.", ("note", "sentence_by_cause_us")),
        **_flat(trace.loop, "loop.", ("traced", "timed")),
        **_flat(trace.history and trace.history.steady, "steady."),
        **_flat(trace.history and trace.history.spent, "spent."),
        **_flat(trace.history and trace.history.generation, "generation."),
        **_flat(trace.device, "device.", ("by_device", "class_us")),
        **_flat(trace.graphs, "graphs."),
        **_flat(trace.utilization, "utilization."),
        **_flat(trace.model, without=("modules", "uncounted_operators")),
    }


def _samples(trace: TraceSummary) -> Iterator[Row]:
    for process, timing in enumerate(trace.timing.processes if trace.timing else ()):
        for phase, samples in ({"step": timing.step_us} | timing.phase_us).items():
            for sample, time in enumerate(samples):
                yield {"process": process, "phase": phase, "sample": sample, "time_us": time}


def _path(trace: TraceSummary) -> Iterator[Row]:
    if path := trace.critical_path:
        causes = [Part(name, "cause", us) for name, us in path.by_cause_us.items()]
        splits = {"cause": causes, "event": path.top, "operator": path.by_operator}
        splits |= {
            "phase": path.by_phase,
            "module": path.by_module or [],
            "line": path.by_line or [],
        }
        for by, parts in splits.items():
            yield from ({"by": by} | row for row in _listed(parts))


def _history(trace: TraceSummary) -> Iterator[Row]:
    if (run := _own_history(trace)) is None:
        return
    curves = zip(run.step_us, run.data_us, run.allocated_bytes, strict=False)
    for index, (step_us, data_us, held) in enumerate(curves):
        step = index * run.steps_an_entry
        yield {
            "step": step,
            "steps": min(run.steps_an_entry, run.steps - step),
            "step_us": step_us,
            "data_us": data_us,
            "allocated_bytes": held,
        }


def _own_history(trace: TraceSummary) -> History | None:
    """A run's further traces have the same one."""
    return None if trace.trigger else trace.history


def _of_history(field: str) -> Callable[[TraceSummary], Iterator[Row]]:
    return lambda trace: _listed(getattr(_own_history(trace), field, None))


def _of_memory(field: str) -> Callable[[TraceSummary], Iterator[Row]]:
    return lambda trace: (
        {"device": device} | row
        for device, memory in trace.memory.items()
        for row in _listed(getattr(memory, field))
    )


def _layouts(trace: TraceSummary) -> Iterator[Row]:
    for name, device in (trace.snapshot or {}).items():
        for moment, layout in {"peak": device.at_peak, "dump": device.at_dump}.items():
            if layout:
                yield {"device": name, "moment": moment} | _flat(layout)


def _failed_allocations(trace: TraceSummary) -> Iterator[Row]:
    for name, device in (trace.snapshot or {}).items():
        yield from ({"device": name} | row for row in _listed(device.failures))


_OF_TRACES: dict[str, Callable[[TraceSummary], Iterable[Row]]] = {
    "operators": lambda trace: map(msgspec.to_builtins, trace.operators),
    "operators_by_shape": lambda trace: map(msgspec.to_builtins, trace.operators_by_shape or []),
    "traces": _overview,
    "samples": _samples,
    "history": _history,
    "levels": _of_history("levels"),
    "marks": _of_history("marks"),
    "stalls": _of_history("stalls"),
    "phases": lambda trace: _keyed("phase", trace.phases),
    "serving": lambda trace: _listed(trace.serving.stages if trace.serving else ()),
    "steps": lambda trace: _listed(trace.per_step),
    "modules": lambda trace: _listed(trace.modules),
    "folded_modules": lambda trace: _listed(trace.folded_modules),
    "lines": lambda trace: _listed(trace.lines),
    "kernels": lambda trace: _listed(trace.kernels, "operators"),
    "idle": lambda trace: _listed(trace.device.host_while_idle),
    "memory": lambda trace: _keyed("device", trace.memory),
    "blocks": _of_memory("largest_blocks"),
    "out_of_memory": _of_memory("out_of_memory"),
    "fragmentation": _layouts,
    "failed_allocations": _failed_allocations,
    "efficiency": lambda trace: _listed(trace.efficiency),
    "cost": lambda trace: _keyed("path", trace.model.modules if trace.model else {}),
    "path": _path,
    "findings": lambda trace: _listed(trace.findings),
    "warnings": lambda trace: ({"warning": warning} for warning in trace.warnings),
}
_IN_COLUMNS = ("operators", "operators_by_shape")
_OF_JOBS = {"ranks": "per_rank", "collectives": "collectives"}
_ADDED_COLUMNS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("memory", "blocks", "out_of_memory", "failed_allocations"), ("device",)),
    "fragmentation": ("device", "moment"),
    "samples": ("process", "phase", "sample", "time_us"),
    "history": ("step", "steps", "step_us", "data_us", "allocated_bytes"),
    "cost": ("path",),
    "path": ("by",),
    "warnings": ("warning",),
}
TABLES = (*_OF_TRACES, "speedups", *_OF_JOBS)


def table(summary: Summary, name: str) -> list[Row]:
    return list(rows(summary, name))


def rows(summary: Summary, name: str) -> Iterator[Row]:
    """One of `TABLES`. Rows start with the trace, or the number of the job, they belong to."""
    if name in _OF_JOBS:
        return (
            {"job": number} | row
            for number, job in enumerate(summary.jobs)
            for row in _listed(getattr(job, _OF_JOBS[name]))
        )
    if name == "speedups":
        return (
            {"trace": case.path, "scenario": scenario.scenario} | _flat(case, without=("path",))
            for scenario in summary.scenarios
            for case in scenario.cases
        )
    return (
        {"trace": trace.path, "label": trace.label} | row
        for trace in summary.traces
        for row in _OF_TRACES[name](trace)
    )


def in_columns(summary: Summary, name: str) -> list[dict[str, Array]]:
    """An operator table, which may be very long, in a part for each trace and with no row made.

    Any other table has no parts, and nor has an empty one.
    """
    if name not in _IN_COLUMNS:
        return []
    found = [(trace, table) for trace in summary.traces if (table := getattr(trace, name))]
    fields = list(Operator.__struct_fields__)
    if not any("input_shapes" in table.columns for _, table in found):
        fields.remove("input_shapes")
    parts = []
    for trace, table in found:
        alike = {"trace": trace.path, "label": trace.label} | dict.fromkeys(fields)
        repeated = {n: np.broadcast_to(np.array(v, object), len(table)) for n, v in alike.items()}
        parts.append(repeated | table.columns)
    return parts


def columns(name: str) -> list[str]:
    """The columns of a table that has no rows, so that code written for it still runs."""
    from tracekit.analysis.ranks.collectives import Collective
    from tracekit.analysis.ranks.job import Rank

    kinds: dict[str, type[msgspec.Struct]] = {
        "operators": Operator,
        "operators_by_shape": Operator,
        "serving": Stage,
        "levels": Level,
        "marks": Mark,
        "stalls": Stall,
        "steps": Step,
        "modules": Module,
        "folded_modules": Module,
        "lines": Line,
        "kernels": Kernel,
        "idle": HostActivity,
        "memory": Memory,
        "blocks": Block,
        "out_of_memory": Failure,
        "fragmentation": Layout,
        "failed_allocations": FailedAllocation,
        "efficiency": Efficiency,
        "cost": Cost,
        "path": Part,
        "findings": Finding,
        "speedups": CaseRow,
        "ranks": Rank,
        "collectives": Collective,
    }
    fields = msgspec.structs.fields(kinds[name]) if name in kinds else ()
    plain = [f.encode_name for f in fields if not re.match(r"(list|dict)\[", str(f.type))]
    owner = ["job"] if name in _OF_JOBS else ["trace", "label"]
    return [*owner, *_ADDED_COLUMNS.get(name, ()), *plain]
