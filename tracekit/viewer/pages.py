"""What the viewer draws, for TensorBoard and the HTML report alike: parts of a summary, bounded in
size, with paths that start at the folder being shown."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from tracekit.analysis.modules import Module
from tracekit.analysis.phases import Phase
from tracekit.analysis.search import matcher
from tracekit.analysis.timing import StepTiming
from tracekit.compare.tuned import Tuning
from tracekit.report.sections.jobs import verdict
from tracekit.store.case import Environment
from tracekit.summary import Options, Summary, TraceSummary
from tracekit.summary.critical_path import shown_name
from tracekit.summary.headline import Headline
from tracekit.viewer.paths import Roots
from tracekit.viewer.runs import RunBrief
from tracekit.viewer.tunings import tuning_page
from tracekit.wording import module_name

if TYPE_CHECKING:
    from tracekit.analysis.ranks.job import Job

OPTIONS = Options(by_shape=True)
SEARCHED_TABLES = ("operators", "operators_by_shape", "kernels", "efficiency")
_SEARCHED_FIELDS = ("name", "short_name", "class", "input_shapes", "dtype")
_MODULE_TABLES = ("modules", "folded_modules")
_OTHER_TABLES = ("operators_without_compiling", "per_step", "lines")
_MOST_COLLECTIVES = 500


class Brief(Struct):
    """A trace's row among others. `history` is the state of its run, if that has one.

    `steady` says that the headline's step is that of the history's steady state.
    """

    path: str
    label: str
    run: str | None
    scenario: str | None
    rank: int | None
    environment: Environment | None
    headline: Headline
    steps: int | None
    recorded_us: float
    busy_us: float | None
    timing: StepTiming | None
    phases: dict[str, Phase]
    trainable_parameters: int | None
    findings: int
    warnings: list[str]
    is_capture: bool
    history: str | None
    steady: bool
    trigger: str | None
    traced: bool
    traced_step: int | None


class TracePage(Struct):
    """`rows` gives the full length of each of the summary's tables, `labels` the shown name of
    each of the critical path's `top`, and `module_names` that of each module's path."""

    summary: TraceSummary
    rows: dict[str, int]
    labels: list[str] = []
    module_names: dict[str, str] = {}


def _moved(roots: Roots, value: Any, *fields: str) -> Any:
    paths = {field: path for field in fields if (path := getattr(value, field))}
    return structs.replace(value, **{field: roots.name(path) for field, path in paths.items()})


def relocated(summary: Summary, roots: Roots) -> Summary:
    def with_rows(owner: Any, field: str) -> Any:
        rows = [_moved(roots, row, "path") for row in getattr(owner, field)]
        return structs.replace(owner, **{field: rows})

    remarks = [_moved(roots, remark, "path") for remark in summary.remarks]
    return structs.replace(
        summary,
        skipped=[_moved(roots, skipped, "path") for skipped in summary.skipped],
        notes=list(map(str, remarks)),
        remarks=remarks,
        scenarios=[_moved(roots, with_rows(one, "cases"), "run") for one in summary.scenarios],
        traces=[_moved(roots, trace, "path", "run") for trace in summary.traces],
        jobs=[with_rows(job, "per_rank") for job in summary.jobs],
    )


def index(summary: Summary, runs: list[RunBrief], tunings: dict[str, Tuning]) -> dict[str, Any]:
    """All that the views of several files need. Jobs keep their longest waits."""
    jobs = [job for job in summary.jobs if len(job.ranks) > 1 or job.missing_ranks]
    return {
        "traces": [_brief(trace) for trace in summary.traces],
        "runs": runs,
        "scenarios": summary.scenarios,
        "jobs": [_short_job(job) for job in sorted(jobs, key=lambda job: len(job.ranks) == 1)],
        "tunings": [tuning_page(name, tuning) for name, tuning in tunings.items()],
        "skipped": [skipped for skipped in summary.skipped if skipped.path not in tunings],
        "remarks": summary.remarks,
    }


def _brief(trace: TraceSummary) -> Brief:
    steady = trace.history.steady if trace.history else None
    derived: dict[str, Any] = {
        "steady": steady is not None and steady.step_us == trace.headline.step_us,
        "busy_us": trace.device.busy_us,
        "timing": trace.timing and structs.replace(trace.timing, processes=[]),
        "trainable_parameters": trace.model and trace.model.trainable_parameters,
        "findings": len(trace.findings),
        "history": trace.history and trace.history.state,
        "traced_step": _traced_step(trace),
    }
    copied = {name: getattr(trace, name) for name in Brief.__struct_fields__ if name not in derived}
    return Brief(**copied | derived)


def _traced_step(trace: TraceSummary) -> int | None:
    if trace.traced:
        return trace.loop.traced[0] if trace.loop and trace.loop.traced else None
    return trace.out_of_memory.step if trace.out_of_memory and trace.trigger else None


def _short_job(job: "Job") -> dict[str, Any]:
    longest = sorted(job.collectives, key=lambda one: -one.longest_wait_us)[:_MOST_COLLECTIVES]
    added = {"collectives": longest, "all_collectives": len(job.collectives)}
    return structs.asdict(job) | added | {"in_words": verdict(job)}


def trace_page(trace: TraceSummary, roots: Roots, most: int) -> TracePage:
    page = shortened(trace, most)
    if trace.graphs:
        files = list(map(roots.name, trace.captured_in))
        page.summary.graphs = structs.replace(trace.graphs, captured_in=files)
    labels = list(map(shown_name, trace.critical_path.top if trace.critical_path else ()))
    modules = (*page.summary.folded_modules, *page.summary.modules)
    names = {one.path: module_name(one.path, one.parent, one.kind) for one in modules}
    return TracePage(_moved(roots, page.summary, "path", "run"), page.rows, labels, names)


def shortened(trace: TraceSummary, most: int) -> TracePage:
    """The summary with the `most` costliest rows of each table, and that many steps."""
    tables = {
        name: rows
        for name in (*SEARCHED_TABLES, *_MODULE_TABLES, *_OTHER_TABLES)
        if (rows := getattr(trace, name)) is not None
    }
    short = {
        name: _costliest_modules(rows, most, trace.headline.clock)
        if name in _MODULE_TABLES
        else rows[:most]
        for name, rows in tables.items()
    }
    model = trace.model and structs.replace(trace.model, modules={})
    summary = structs.replace(trace, **short, model=model)
    return TracePage(summary, {name: len(rows) for name, rows in tables.items()})


def _costliest_modules(rows: list[Module], most: int, clock: str) -> list[Module]:
    """A parent's time includes its children's, so what is kept is still a tree."""
    kept = sorted(range(len(rows)), key=lambda row: -rows[row].time_us(clock))[:most]
    return [rows[row] for row in sorted(kept)]


def matching_rows(trace: TraceSummary, table: str, text: str, most: int) -> dict[str, Any]:
    """The costliest rows of one of `SEARCHED_TABLES` that the search finds."""
    every, test = getattr(trace, table) or [], matcher(text)
    fields = structs.fields(every[0]) if every else ()
    searched = [field.name for field in fields if field.encode_name in _SEARCHED_FIELDS]
    rows = [row for row in every if test(*(getattr(row, name) for name in searched))]
    return {"rows": rows[:most], "total": len(rows)}
