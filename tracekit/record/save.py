"""From the file that the profiler exported to a stored case."""

import os
from collections.abc import Callable
from pathlib import Path

from tracekit.errors import FileError, TracekitError
from tracekit.record.cuda_graphs import GraphWatch
from tracekit.record.cut import Cut, copy_steps
from tracekit.record.privacy import identity_replacements
from tracekit.record.ranks import rank_and_size
from tracekit.store.case import Case
from tracekit.store.runs import commit_case
from tracekit.trace.edit.rewrite import Event, copy_events, rewrite, trace_writer
from tracekit.trace.read import read_trace
from tracekit.trace.table import Trace


class NoOperatorsError(TracekitError):
    """There was nothing to record."""


def save_case(
    folder: Path,
    case: Case,
    exported: Path,
    cut: Cut | None = None,
    complete: Callable[[Trace], None] = lambda trace: None,
) -> None:
    """Store the case if its trace reads back. `complete` may add to the case from that trace."""

    def write_traces(trace: Path, plugin_copy: Path) -> Case:
        try:
            _copy(exported, trace, case, cut)
        except FileError as error:
            if error.path != str(exported):
                raise
            raise TracekitError(
                "The profiler's export is missing or damaged. Is the temporary folder full? "
                "Set TMPDIR to one with room."
            ) from error
        complete(_read_back(trace, case, is_region=cut is None or cut.first_step is None))
        case.warnings += GraphWatch.store(trace.parent)
        rewrite(trace, plugin_copy, for_plugin=True)
        return case

    rank, _ = rank_and_size() or (0, 1)
    commit_case(folder, f"rank-{rank}", write_traces)


def save_event(folder: Path, case: Case, event: Event) -> None:
    """Store a case whose trace is one event that the recorder saw for itself."""

    def write_traces(trace: Path, plugin_copy: Path) -> Case:
        with trace_writer(trace) as writer:
            writer.add([event])
        return case

    commit_case(folder, None, write_traces)


def _copy(exported: Path, trace: Path, case: Case, cut: Cut | None) -> None:
    replace = {os.fsencode(old): new.encode() for old, new in identity_replacements().items()}
    with trace_writer(trace, replace) as writer:
        if place := rank_and_size():  # Torch says so only where there is a process group.
            writer.metadata["distributedInfo"] = {"rank": place[0], "world_size": place[1]}
        if cut is None:
            copy_events(exported, writer, lambda event: True)
            return
        held_on_cpu = copy_steps(exported, writer, cut)
        if case.device == "cpu" and case.counts_all_cpu_memory:
            case.held_bytes = held_on_cpu


def _read_back(path: Path, case: Case, is_region: bool) -> Trace:
    try:
        trace = read_trace(path, details=True, processes=1)
    except FileError:
        if not is_region:
            raise
        trace = None
    if trace is None or (is_region and not len(trace.host)):
        raise NoOperatorsError("it ran no torch operator on its main thread")
    if case.device != "cpu" and len(trace.device) == 0:
        case.warnings.append(
            "The trace holds no GPU work. Either the step launches none, or CUPTI could not "
            "start: record with KINETO_LOG_LEVEL=2 to see its messages."
            if case.device.startswith("cuda")
            else f"The trace holds the host's work only, as torch recorded none on {case.device}."
        )
    return trace
