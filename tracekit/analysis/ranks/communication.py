"""One rank's communication: its collectives, sorted into series, and its sends and receives."""

import re
from math import prod
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from tracekit.analysis.arithmetic.calls import item_bytes
from tracekit.analysis.attribution import Attribution
from tracekit.analysis.kernel_names import KernelClass, short_name
from tracekit.analysis.steps import Steps
from tracekit.analysis.timing import median
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, Intervals, at
from tracekit.trace.table import Trace

WORLD = ""
"""The group of a collective that names none, where that can only be all ranks."""

_GROUP_KEYS = ("Process Group Name", "Process Group Ranks")
_BACKENDS = ("nccl:", "gloo:", "xccl:")
_KERNEL_NAME = re.compile(r"nccl\w*?Kernel_([A-Za-z]+)")
# Kernels that run several kinds of call, so that only the span around their launch tells which.
_ANY_PURPOSE = ("SendRecv", "Generic")
_SEND_OR_RECEIVE = re.compile(r"(?i)(\w+:|hcom_)?(batch_?|i)?(send|recv|receive)")
_GATHERS = re.compile(r"(?i)gather")
_LARGEST_SIZE = 1 << 62


class Series(NamedTuple):
    """Collectives that every member calls in the same order. `step` is -1 outside steps."""

    group: str
    name: str
    step: int


class Calls(Struct, frozen=True):
    """One series' collectives in the order of their launches. A size of -1 is unknown.
    `exposed` is the time in each during which the rank computed nothing."""

    start: Array
    end: Array
    bytes: Array
    exposed: Array


class Communication(Struct, frozen=True):
    """`left_out` counts the calls that are in no series, and `ungrouped_ns` is the time in those
    of them whose group is unknown. `world_assumed`: nothing says which groups there are.

    The exposed times are those in steady steps during which the rank computed nothing.
    `work_before_exchange` counts what it launches in a step before its first send or receive,
    and `time_before_exchange` is how long that takes.
    """

    series: dict[Series, Calls]
    left_out: int
    ungrouped_ns: int
    world_assumed: bool
    exposed_collective_ns: int
    exposed_send_receive_ns: int
    work_before_exchange: float | None = None
    time_before_exchange: float = 0


class _Description(NamedTuple):
    name: str
    group: str | None
    bytes: int
    is_send_or_receive: bool


def communication(events: Attribution, compared: Steps) -> Communication:
    """From collective kernels, and from gloo's spans on the host."""
    trace, host, device = events.trace, events.trace.host, events.trace.device
    every_kernel = np.flatnonzero(events.kernel_class == KernelClass.COLLECTIVE)
    kernels = every_kernel[device.launch[every_kernel] >= 0]
    spans = np.flatnonzero(events.starting("gloo:"))
    caller = np.append(device.launch[kernels], spans)
    name, start, end, detail = (
        np.append(getattr(device, column)[kernels], getattr(host, column)[spans])
        for column in ("name", "start", "end", "detail")
    )
    described = _descriptions(events, name, detail, caller)
    paired = np.array([one.is_send_or_receive for one in described], bool)
    ungrouped = ~paired & np.array([one.group is None for one in described], bool)
    size = np.array([one.bytes for one in described], np.int64)
    step = events.steps.at_time(host.start[caller])
    step[step >= events.steps.whole] = -1

    order, steps = np.lexsort((start, host.start[caller])), step.tolist()
    series: dict[Series, list[int]] = {}
    for row in order[~(paired | ungrouped)[order]].tolist():
        key = Series(described[row].group or WORLD, described[row].name, steps[row])
        series.setdefault(key, []).append(row)
    steady = compared.steady_at(host.start[caller]) >= 0
    computing = _computing(events) if len(caller) else (start, end)

    def exposed(rows: Array) -> int:
        return arrays.length(arrays.without(arrays.union(start[rows], end[rows]), computing))

    alone = end - start - arrays.covered(computing, start, end)
    work, time = _before(events, compared, host.start[caller[steady & paired]])
    return Communication(
        series={
            key: Calls(start[rows], end[rows], size[rows], alone[rows])
            for key, rows in series.items()
        },
        left_out=len(every_kernel) - len(kernels) + int((paired | ungrouped).sum()),
        ungrouped_ns=arrays.length(arrays.union(start[ungrouped], end[ungrouped])),
        world_assumed=not trace.groups and trace.world_size != 2,
        exposed_collective_ns=exposed(steady & ~paired),
        exposed_send_receive_ns=exposed(steady & paired),
        work_before_exchange=work,
        time_before_exchange=time,
    )


def _before(events: Attribution, steps: Steps, times: Array) -> tuple[float | None, float]:
    """The kernels, or else operators, that the usual step launches before the first such time,
    and how long they take."""
    if not len(times):
        return None, 0
    host, device, times = events.trace.host, events.trace.device, np.sort(times)
    work = events.launch_time[events.is_compute] if len(device) else host.start[events.activities]
    step, first = np.unique(steps.steady_at(times), return_index=True)
    began = steps.start[steps.steady][step] if len(steps) else np.zeros(1, np.int64)
    order = np.argsort(work)
    since, until = np.searchsorted(work[order], [began, times[first]])
    if not len(device):
        return median(until - since), median(times[first] - began)
    spent = np.append(0, np.cumsum(device.duration[events.is_compute][order]))
    return median(until - since), median(spent[until] - spent[since])


def _computing(events: Attribution) -> Intervals:
    host, device = events.trace.host, events.trace.device
    if len(device):
        return arrays.union(device.start[events.is_compute], device.end[events.is_compute])
    operators = arrays.union(host.start[events.activities], host.end[events.activities])
    # A mark or an autograd node stays open while its thread waits in a receive.
    waits = np.flatnonzero(events.starting("gloo:") & (host.parent >= 0))
    waits = waits[host.last[waits] == waits]
    return arrays.without(operators, arrays.union(host.start[waits], host.end[waits]))


def _descriptions(
    events: Attribution, name: Array, detail: Array, caller: Array
) -> list[_Description]:
    """Each call's, from its own arguments and those of the backend's span around its launch."""
    trace, host = events.trace, events.trace.host
    is_backend, span = events.starting(_BACKENDS), caller.copy()
    spans = {trace.names[index] for index in arrays.distinct(host.name[is_backend]).tolist()}
    while len(inside := np.flatnonzero(~at(is_backend, span, True))):
        span[inside] = host.parent[span[inside]]
    # NCCL runs an all-to-all as sends and receives. Without a span, the other spans tell which.
    only_exchanges = any("all_to_all" in text for text in spans) and not any(
        _SEND_OR_RECEIVE.match(text) or text == "nccl:coalesced" for text in spans
    )
    columns = name, detail, at(host.name, span, -1), at(host.detail, span, -1)
    keys = list(zip(*(column.tolist() for column in columns), strict=True))
    described = {}
    for key in set(keys):
        own_name, own_detail, span_name, span_detail = key
        arguments = trace.detail(own_detail)
        function = _function(trace.names[own_name])
        label = str(arguments.get("Collective name") or function)
        if label in _ANY_PURPOSE and span_name >= 0:
            label = trace.names[span_name].partition(":")[2]
        paired = bool(_SEND_OR_RECEIVE.match(label))
        if label == "SendRecv":
            paired = not only_exchanges
        elif label == "coalesced":
            paired = function == "SendRecv"
        size = _size(trace, label, arguments, trace.detail(span_detail))
        described[key] = _Description(label, _group(trace, arguments), size, paired)
    return [described[key] for key in keys]


def _function(name: str) -> str:
    if kernel := _KERNEL_NAME.search(name):
        return kernel[1]
    if name.startswith("hcom_"):  # The rest numbers the call.
        return name.partition("__")[0]
    return short_name(name).removeprefix("gloo:")


def _group(trace: Trace, arguments: dict[str, Any]) -> str | None:
    """None if there is more than one group that the collective could belong to."""
    members = str(arguments.get("Process Group Ranks", ""))
    listed = re.findall(r"\d+", members)
    if listed and "..." not in members and str(trace.rank) not in listed:
        return None  # It is numbered within a replica that is a job of its own.
    if named := " ".join(str(arguments[key]) for key in _GROUP_KEYS if key in arguments):
        return named
    if trace.world_size and isinstance(size := arguments.get("Group size"), int):
        return WORLD if size == trace.world_size else None
    sizes = [len(group) for group in trace.groups if len(group) > 1]
    return WORLD if sizes in ([], [trace.world_size]) else None


def _size(trace: Trace, label: str, arguments: dict[str, Any], span: dict[str, Any]) -> int:
    """The larger of input and output, or -1. A span gives the input alone."""
    counts = [arguments.get(key) for key in ("In msg nelems", "Out msg nelems")]
    count = max((n for n in counts if isinstance(n, int)), default=0)
    size = count * item_bytes(str(arguments.get("dtype")))
    if size <= 0:
        try:
            size = int(prod(span["Input Dims"][0])) * item_bytes(span["Input type"][0])
        except (KeyError, IndexError, TypeError, ValueError):
            return -1
        if _GATHERS.search(label):
            members = arguments.get("Group size", trace.world_size)
            size *= members if isinstance(members, int) else 0
    return size if 0 < size < _LARGEST_SIZE else -1
