"""Links device work to the calls that launched it, and weeds out impossible device times."""

import numpy as np

from tracekit.trace import arrays
from tracekit.trace.arrays import Array
from tracekit.trace.decode import Columns
from tracekit.trace.kinds import Kind
from tracekit.trace.merge import keep
from tracekit.trace.nesting import Warn, sort_spans
from tracekit.trace.table import Trace
from tracekit.wording import counted

_LAUNCH = r"Launch(Cooperative)?Kernel|GraphLaunch|Enqueue(Cooperative)?KernelLaunch"
_FAR_NS = 10 * 10**9
_OVERLAP_NS = 100_000
CLOCK_SKEW_NS = 1_000_000


def drop_misplaced(device: Columns, host: Columns, warn: Warn) -> None:
    """Drop events whose timestamp was lost: those dated 0, and stray work far from the host's."""
    dated = host["start"] > 0
    times = host["start"][dated] if dated.any() else device["start"][device["start"] > 0]
    if not len(times):
        return
    first, last = int(times.min()), int(host["end"].max(initial=times.max()))
    what = "lay far outside the recording: left out"
    if (lost := ~dated & (host["end"] < first - _FAR_NS)).any():
        warn("span", what, host["name"][lost])
        keep(host, ~lost)
    slack, start = max(_FAR_NS, 10 * (last - first)), device["start"]
    stray = (start < first - slack) | (start > last + slack)
    # If most of the work is out there, it is the device's clock that is off.
    if stray.sum() * 2 > len(stray):
        stray[:] = False
    _drop(device, stray | ((start <= 0) & (first > _FAR_NS)), what, warn)


def drop_overruns(device: Columns, host: Columns, window_end: int | None, warn: Warn) -> None:
    """Drop work that swallows later launches on its stream, or outlasts the recording.

    The table is sorted. Neighbours may overlap a little, and one graph's branches freely.
    """
    start, end, track = device["start"], device["end"], device["track"]
    if not len(start):
        return
    launch = device["correlation"]
    overrun = np.zeros(len(start), bool)
    overrun[:-1] = (
        (track[:-1] == track[1:])
        & ((launch[:-1] != launch[1:]) | (launch[1:] == 0))
        & (end[:-1] - end[1:] > np.maximum(_OVERLAP_NS, (end - start)[:-1] // 2))
    )
    if window_end is not None or len(host["start"]):
        horizon = max(window_end or 0, int(start.max()), int(host["end"].max(initial=0)))
        recorded = horizon - int(host["start"].min(initial=start.min()))
        # Kineto keeps nothing that passes its end marker. Without one, only the absurd is dropped.
        overrun |= end - horizon > (
            recorded if window_end is not None else max(10 * recorded, 10**9)
        )
    what = "ran over later work on the same stream or past the end of the recording: left out"
    _drop(device, overrun, what, warn)
    if len(device["start"]) and (device["start"] == device["end"]).all():
        _drop(device, np.ones(len(device["start"]), bool), "all lasted 0: left out", warn)


def _drop(device: Columns, rows: Array, what: str, warn: Warn) -> None:
    if rows.any():
        warn("device event", what, device["name"][rows])
        keep(device, ~rows)


def find_launches(device: Columns, host: Columns) -> Array:
    """The host row of each event's launch. Where ids repeat, the latest call before the event."""
    calls = np.flatnonzero((host["kind"] == Kind.RUNTIME) & (host["correlation"] != 0))
    ids, wanted = host["correlation"][calls], device["correlation"]
    found = arrays.lookup(ids, wanted)
    in_order = np.sort(ids, kind="stable")
    if (in_order[1:] == in_order[:-1]).any():
        timely = arrays.latest_before(ids, host["start"][calls], wanted, device["start"])
        found = np.where(timely >= 0, timely, found)
    return arrays.at(calls, found, -1).astype(np.int32)


def link_markers(markers: Columns, host: Columns) -> None:
    """Sort the table, and give it the host rows that its correlation ids stand for."""
    if not len(markers["start"]):
        return
    sort_spans(markers, markers["track"], "kind", "correlation", "name")
    markers["launch"] = markers["wait_launch"] = np.full(len(markers["start"]), -1, np.int32)
    if (markers["kind"] == Kind.SYNC).any():
        markers["launch"] = find_launches(markers, host)
        recorded = find_launches(markers | {"correlation": markers["wait_correlation"]}, host)
        # Kineto can name a later record of the same event, which no wait can have been for.
        in_time = arrays.at(host["start"], recorded, 0) <= markers["end"]
        markers["wait_launch"] = np.where(in_time, recorded, -1)


def launch_warnings(trace: Trace, answered: Array, counters: bool) -> list[str]:
    """`answered` are the host rows whose device work was written, usable or not."""
    host, device = trace.host, trace.device
    warnings = []
    launches = trace.api_calls(_LAUNCH) & (host.kind == Kind.RUNTIME)
    launches &= ~arrays.at(launches, host.parent, False)  # a runtime call's own driver call
    rows = np.flatnonzero(launches)
    has_work = np.zeros(len(host) + 1, bool)
    has_work[answered] = True
    missing = rows[~(has_work[rows] | has_work[host.last[rows]])]
    if len(missing) and len(missing := missing[~_in_capture(trace, missing)]):
        cause = (
            "hardware counters were collected in their place"
            if counters
            else "device tracing failed; check that CUPTI, ROCm or PTI tracing works and is not in "
            "use"
            if not len(device)
            else "they ran after the recording ended, or the profiler's buffer overflowed"
        )
        effect = "is too low" if len(device) else "is unknown"
        warnings.append(
            f"{len(missing):,} of {counted(len(rows), 'launch')} have no kernel: {cause}. "
            f"Device time {effect}."
        )
    early = int((arrays.at(host.start, device.launch, 0) - device.start > CLOCK_SKEW_NS).sum())
    if early:
        warnings.append(
            f"{counted(early, 'device event')} started over 1 ms before the launch: the device's "
            "clock is off. Durations hold, but launch delays and idle causes do not."
        )
    return warnings


def _in_capture(trace: Trace, rows: Array) -> Array:
    """Launches during graph capture are only written down, not run."""
    host = trace.host
    begins, ends = (
        np.sort(host.start[trace.api_calls(f"Stream{edge}Capture")]) for edge in ("Begin", "End")
    )
    time = host.start[rows]
    inside: Array = np.searchsorted(begins, time) > np.searchsorted(ends, time)
    return inside
