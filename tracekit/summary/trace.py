"""The summary of one trace: what `summarize --format json` lists under `traces`."""

import posixpath
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from tracekit.analysis.attribution import Attribution, microseconds
from tracekit.analysis.cuda_graphs.model import Graphs
from tracekit.analysis.device import Device, Step, device_time
from tracekit.analysis.efficiency import Efficiency, efficiency
from tracekit.analysis.findings import Evidence, Finding, findings
from tracekit.analysis.findings.starvation import sifted
from tracekit.analysis.findings.unchecked import Unchecked, unchecked
from tracekit.analysis.hardware import Peaks
from tracekit.analysis.host_time import host_time
from tracekit.analysis.idle import Gaps, find_gaps
from tracekit.analysis.kernels import Kernel, kernels
from tracekit.analysis.lines.causes import LineMap, find_lines
from tracekit.analysis.lines.compiled import Compiled, compiled
from tracekit.analysis.lines.line import Line
from tracekit.analysis.memory import Memory, memory_use
from tracekit.analysis.module_calls import module_classes
from tracekit.analysis.module_tree import ModuleTree, find_modules
from tracekit.analysis.modules import Module, fold, modules, with_kinds
from tracekit.analysis.operator_table import OperatorTable
from tracekit.analysis.operators import operators
from tracekit.analysis.phases import Phase, Ratio, backward_forward, phases
from tracekit.analysis.replay.replayer import Replayer
from tracekit.analysis.serving import Serving, serving
from tracekit.analysis.snapshot.model import SnapshotDevice
from tracekit.analysis.timing import StepTiming, case_timing
from tracekit.analysis.utilization import Utilization, utilization
from tracekit.store.case import Environment, ModelCost
from tracekit.store.discover import Source
from tracekit.store.files import displayable
from tracekit.store.lines import Loading
from tracekit.store.notes import Note
from tracekit.store.out_of_memory import OutOfMemory
from tracekit.summary.critical_path import CriticalPath, critical_path
from tracekit.summary.headline import Headline, Peak, headline, peaks
from tracekit.summary.history import History
from tracekit.summary.loop import MeasuredLoop, measured_loop
from tracekit.summary.missing import missing
from tracekit.trace.helpers import in_thread
from tracekit.trace.table import Trace
from tracekit.wording import counted, duration, size

if TYPE_CHECKING:
    from tracekit.analysis.arithmetic.counting import Counted

_T = TypeVar("_T")
# With fewer host events, a second thread saves under 10 ms.
_WORTH_A_THREAD = 100_000


class Options(Struct, frozen=True):
    """`details` adds what needs shapes and kernel arguments, such as efficiency.

    `sort` is a field of `Operator`, and `match` a regular expression for operators' names.
    `depth` leaves out what will not be shown. A "screen", the default report, has neither the parts
    of the critical path nor why the device waits. A "row" among many traces has no critical path,
    and no table of phases, operators or kernels.
    """

    details: bool = True
    by_shape: bool = False
    depth: Literal["row", "screen", "full"] = "full"
    sort: str | None = None
    match: str | None = None
    peaks: Peaks = Peaks()


class TraceSummary(Struct, kw_only=True):
    """Times are microseconds, summed over the recorded steps. What was not recorded is None.

    `trigger` says why a further trace of a run was taken. An entry that is not `traced` holds
    only a history, or only a failed allocation.
    """

    path: str
    label: str
    run: str | None
    script: str | None
    scenario: str | None
    params: dict[str, Any]
    rank: int | None
    world_size: int | None
    environment: Environment | None
    headline: Headline
    critical_path: CriticalPath | None
    peaks: list[Peak]
    missing: dict[str, Note]
    loop: MeasuredLoop | None
    steps: int | None
    whole_steps: int | None
    steady_steps: int | None
    compiling_steps: list[str]
    recorded_us: float
    timing: StepTiming | None
    backward_forward: Ratio
    phases: dict[str, Phase]
    serving: Serving | None
    device: Device
    per_step: list[Step]
    memory: dict[str, Memory]
    model: ModelCost | None
    findings: list[Finding]
    unchecked: list[Unchecked]
    warnings: list[str]
    operators: OperatorTable
    operators_by_shape: OperatorTable | None
    operators_without_compiling: OperatorTable | None = None
    kernels: list[Kernel]
    modules: list[Module]
    folded_modules: list[Module]
    utilization: Utilization | None
    efficiency: list[Efficiency] | None
    efficiency_uncounted: dict[str, int] | None
    lines: list[Line] | None = None
    loading: list[Loading] = []
    compilation: Compiled | None = None
    graphs: Graphs | None = None
    snapshot: dict[str, SnapshotDevice] | None = None
    history: History | None = None
    trigger: str | None = None
    out_of_memory: OutOfMemory | None = None
    traced: bool = True

    @property
    def is_capture(self) -> bool:
        return bool(self.graphs and self.graphs.is_capture)

    @property
    def captured_in(self) -> tuple[str, ...]:
        return tuple(self.graphs.captured_in) if self.graphs else ()


class Analysed:
    """A trace with the intermediate results that its summary and its viewers share."""

    def __init__(self, source: Source, trace: Trace) -> None:
        self.source = source
        self.graphs: Graphs | None = None
        if trace.api_calls("GraphLaunch|BeginCapture").any():
            from tracekit.summary.graphs import explained

            trace, self.graphs = explained(trace, source.captures)
        self.trace = trace
        self.events = Attribution(trace)

    @cached_property
    def tree(self) -> ModuleTree | None:
        return find_modules(self.events)

    @cached_property
    def lines(self) -> LineMap | None:
        return find_lines(self.events, self.source.case.source if self.source.case else ())

    @cached_property
    def classes(self) -> dict[str, str]:
        """Of the modules, by path."""
        case = self.source.case
        stored = {unquote(path): kind for path, kind in case.classes.items()} if case else {}
        return stored or module_classes(self.trace)

    def summary(self, options: Options) -> TraceSummary:
        summary = self._summary(options)
        if self.trace.snapshot:
            from tracekit.summary.snapshot import as_snapshot

            return as_snapshot(summary, self.trace, self.trace.snapshot)
        if self.graphs:
            from tracekit.summary.graphs import as_capture, without_hidden_phases

            return as_capture(summary) if summary.is_capture else without_hidden_phases(summary)
        return summary

    def _summary(self, options: Options) -> TraceSummary:
        events, case = self.events, self.source.case
        timing = case_timing(case)
        summary, gaps = self._figures(options, timing)
        replayer, path = Replayer(events, timing), None
        if options.depth != "row":
            path = critical_path(replayer, self.tree, self.lines, parts=options.depth == "full")
        evidence = Evidence(
            events=events,
            gaps=gaps,
            device=summary.device,
            memory=summary.memory,
            timing=timing,
            variables=case.environment.variables if case else {},
            replayer=replayer,
            lines=self.lines,
            case=case,
        )
        found, spoilt = sifted(evidence, findings(evidence))
        return replace(
            summary, critical_path=path, findings=found, unchecked=unchecked(evidence) + spoilt
        )

    def _figures(self, options: Options, timing: StepTiming | None) -> tuple[TraceSummary, Gaps]:
        """All that needs no dependency graph. That comes later, or their memory would add up."""
        trace, events, case = self.trace, self.events, self.source.case
        # Numpy lets go of the interpreter's lock, so two threads can share a large trace's work.
        start = in_thread if len(trace.host) >= _WORTH_A_THREAD else _at_once
        tables = start(partial(self._tables, options))
        by_phase, ratio = self._phases(timing, is_row=options.depth == "row")
        gaps = find_gaps(events)
        device, per_step = device_time(events, gaps, self.lines, in_detail=options.depth == "full")
        memory = memory_use(events, self.tree, case, self.lines)
        timed_us = timing.step_us.median if timing else None
        work = self._work() if options.details else None
        has_shapes = work is not None or not options.details  # Unread shapes are not missing.
        by_module = self._modules(work)
        shown_peaks = peaks(memory)
        by_operator, by_shape, by_kernel = tables()
        summary = TraceSummary(
            path=displayable(self.source.path),
            label=label(self.source),
            run=self.source.run and displayable(self.source.run),
            script=case.script if case else None,
            scenario=case.scenario if case else None,
            params=case.params if case else {},
            trigger=case.trigger.kind if case and case.trigger else None,
            out_of_memory=case.out_of_memory if case else None,
            traced=not (self.source.is_untraced or (case and case.out_of_memory)),
            rank=trace.rank,
            world_size=trace.world_size,
            environment=case.environment if case else None,
            headline=headline(events, timing, ratio, shown_peaks),
            critical_path=None,
            peaks=shown_peaks,
            missing=missing(
                events, has_timing=bool(timing), has_memory=bool(memory), has_shapes=has_shapes
            ),
            loop=measured_loop(case.loop if case else None),
            steps=len(events.steps) or None,
            whole_steps=events.steps.whole or None,
            steady_steps=events.steps.count or None,
            compiling_steps=events.steps.numbers[: events.steps.first],
            recorded_us=microseconds(events.extent[1] - events.extent[0]),
            timing=timing,
            backward_forward=ratio,
            phases=by_phase,
            serving=serving(events),
            device=device,
            graphs=self.graphs,
            per_step=per_step,
            memory=memory,
            model=case.model if case else None,
            findings=[],
            unchecked=[],
            warnings=self._warnings(per_step, memory),
            operators=by_operator,
            operators_by_shape=by_shape,
            operators_without_compiling=self._without_compiling(options),
            kernels=by_kernel,
            modules=by_module,
            folded_modules=fold(by_module),
            utilization=(
                utilization(events, work, device.names, options.peaks, timed_us) if work else None
            ),
            efficiency=efficiency(trace, work, device.names, options.peaks) if work else None,
            efficiency_uncounted=work.unknown_calls() if work else None,
            lines=self._lines(gaps, shown_peaks[0].device if shown_peaks else None),
            loading=case.loading if case else [],
            compilation=compiled(self.lines, case.compilation if case else None),
        )
        return summary, gaps

    def _tables(self, options: Options) -> tuple[OperatorTable, OperatorTable | None, list[Kernel]]:
        """Of operators, of those by shape, and of kernels. None of them needs phases."""
        if options.depth == "row":
            return OperatorTable(), None, []
        return (
            _selected(operators(self.trace), options),
            _selected(operators(self.trace, by_shape=True), options) if options.by_shape else None,
            kernels(self.events, details=options.details),
        )

    def _phases(self, timing: StepTiming | None, *, is_row: bool) -> tuple[dict[str, Phase], Ratio]:
        """All that needs the host's time piece by piece, which is too large to keep."""
        events, spent = self.events, None if is_row else host_time(self.events)
        wall = {name: spread.mean for name, spread in timing.phase_us.items()} if timing else {}
        return phases(events, spent) if spent else {}, backward_forward(events, spent, wall)

    def _work(self) -> "Counted | None":
        from tracekit.analysis.arithmetic.counting import count_work

        return count_work(self.events)

    def _lines(self, gaps: Gaps, device: str | None) -> list[Line] | None:
        if self.lines is None:
            return None
        from tracekit.analysis.lines.table import line_table

        return line_table(self.lines, gaps, device)

    def _without_compiling(self, options: Options) -> OperatorTable | None:
        """The compiler calls operators too, on fake tensors. None if nothing compiles."""
        if not len(self.events.compile_rows):
            return None
        rows = operators(self.trace, by_shape=options.by_shape, without=self.events.compiling)
        return _selected(rows, options)

    def _modules(self, work: "Counted | None") -> list[Module]:
        if self.tree is None:
            return []
        case = self.source.case
        stored = case.model.modules if case and case.model else {}
        costs = {unquote(path): cost for path, cost in stored.items()}
        flops = work.flops(len(self.trace.host)) if work else None
        return with_kinds(modules(self.events, self.tree, costs, flops), self.classes)

    def _warnings(self, per_step: list[Step], memory: dict[str, Memory]) -> list[str]:
        case = self.source.case
        warnings = list(dict.fromkeys([*self.trace.warnings, *(case.warnings if case else ())]))
        if per_step and (last := per_step[-1]).stub:
            warnings.append(
                f"The last step ({last.number}) is a stub of {duration(last.host_us)}, cut off "
                "when the recording stopped. Per-step figures leave it out."
            )
        for device, used in memory.items():
            if used.out_of_memory:
                first = used.out_of_memory[0]
                warnings.append(
                    f"{device} ran out of memory {counted(used.out_of_memory_events, 'time')}, "
                    f"first asking for {size(first.requested_bytes)}"
                    + (f" in {first.operator}." if first.operator else ".")
                )
            if used.baseline_bytes is None and used.growth_bytes is not None:
                warnings.append(
                    f"The memory events of {device} have no totals, so its peak leaves out what "
                    "was held before the recording."
                )
        return warnings


def _at_once(function: Callable[[], _T]) -> Callable[[], _T]:
    result = function()
    return lambda: result


def label(source: Source) -> str:
    """A case's scenario and axis values, or a bare trace's file name."""
    if (case := source.case) and case.trigger:
        step = case.loop.traced[0] if case.loop and case.loop.traced else case.trigger.step
        return f"{case.scenario} at step {step:,} ({case.trigger.kind})"
    if case:
        return " ".join([case.scenario, *(f"{a}={case.params.get(a)}" for a in case.axes)])
    return displayable(posixpath.basename(source.path))


def _selected(rows: OperatorTable, options: Options) -> OperatorTable:
    if options.match:
        rows = rows.matching(options.match)
    return rows.sorted_by(options.sort) if options.sort else rows
