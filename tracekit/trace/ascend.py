"""Reads torch_npu's `trace_view.json`, in which a span's process says what it is."""

import re

import numpy as np

from tracekit.trace import arrays
from tracekit.trace.arrays import Array
from tracekit.trace.decode import Columns
from tracekit.trace.kinds import Kind
from tracekit.trace.merge import Merged, Process, keep, take_out

_HARDWARE = "Ascend Hardware"
_COMMUNICATION = ("Communication", "HCCL")
# A stream that waits or signals does no work. A collective is listed whole under Communication.
_NO_WORK = (
    r"(?i)(event|notify|capture|model)[_ ]?(wait|record|reset)|profiling_|mem_(wait|write)_value"
    r"|place_holder|hcom_"
)
_BLOCKING = r"AscendCL@aclrt(Synchronize|Memcpy$)"


def sort_out(merged: Merged) -> None:
    """Move the device's work out of the host's table, and drop the summaries of it."""
    hardware = [process for process, name in merged.process_names.items() if name == _HARDWARE]
    if not hardware:
        return
    host = merged.tables["host"]
    spans = take_out(host, np.isin(host["track"], merged.uncategorised))
    names = np.array([merged.process_names.get(p, "") for p, _ in merged.tracks], object)
    process = names[spans["track"]]

    def named(pattern: str) -> Array:
        matches = np.array([bool(re.match(pattern, name)) for name in merged.names], bool)
        return matches.take(spans["name"])

    work = (process == _HARDWARE) & ~named(_NO_WORK)
    collectives = np.isin(process, _COMMUNICATION) & named("hcom_")
    for track in arrays.distinct(spans["track"][collectives]).tolist():
        merged.tracks[track] = hardware[0], f"communication {merged.tracks[track][1]}"
    blocking = _onto_own_thread(merged, spans, (process == "CANN") & named(_BLOCKING))
    spans["kind"] = np.select(
        [blocking, named("(?i)memcpy|sdma|pcie_dma"), named("(?i)memset")],
        [Kind.RUNTIME, Kind.COPY, Kind.MEMSET],
        Kind.KERNEL,
    ).astype(np.uint8)
    for table, rows in ((merged.tables["device"], work | collectives), (host, blocking)):
        for name, column in table.items():
            table[name] = np.append(column, spans[name][rows])
    merged.uncategorised.clear()


def _onto_own_thread(merged: Merged, spans: Columns, calls: Array) -> Array:
    """CANN's calls are listed apart from the operators that made them, under the same thread id."""
    used = arrays.distinct(merged.tables["host"]["track"]).tolist()
    by_thread: dict[Process, int] = {merged.tracks[track][1]: track for track in used}
    own = np.array([by_thread.get(thread, -1) for _, thread in merged.tracks])[spans["track"]]
    moved: Array = calls & (own >= 0)
    spans["track"][moved] = own[moved]
    return moved


def flow_launches(device: Columns, host: Columns, points: Columns) -> Array:
    """Each device event's operator, or -1: a flow leads from the start of one to the other's."""
    starts, ends = dict(points), dict(points)
    keep(starts, points["kind"] == Kind.LAUNCH_FLOW)
    keep(ends, points["kind"] == Kind.WORK_FLOW)
    end = arrays.latest_before(ends["track"], ends["start"], device["track"], device["start"])
    end[arrays.at(ends["start"], end, 0) != device["start"]] = -1
    start = arrays.at(arrays.lookup(starts["id"], ends["id"]), end, -1)
    operators = np.flatnonzero(host["kind"] == Kind.OPERATOR)
    operator = arrays.latest_before(
        host["track"][operators], host["start"][operators], starts["track"], starts["start"]
    )
    return arrays.at(arrays.at(operators, operator, -1), start, -1).astype(np.int32)
