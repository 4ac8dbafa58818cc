"""The event table. Times are nanoseconds after `Trace.origin_ns`, and row -1 means "none"."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec import Struct, structs

from tracekit.trace import arrays
from tracekit.trace.arrays import Array
from tracekit.trace.kinds import RUNTIME_PREFIXES, Kind
from tracekit.trace.schema import DETAIL_FIELDS

if TYPE_CHECKING:
    from tracekit.trace.snapshot.history import Snapshot

_LAST_LETTER = "\U0010ffff"
# Comparing a column with so many names in turn is quicker than looking each row up.
_FEW_NAMES = 3
_Test = str | Callable[[str], Any] | None


class Table(Struct, frozen=True, eq=False, dict=True):
    """Columns of equal length. `name` and `track` index `Trace.names` and `Trace.tracks`."""

    name: Array
    track: Array
    start: Array

    def __post_init__(self) -> None:
        for column in structs.astuple(self):
            column.setflags(write=False)

    def __len__(self) -> int:
        return len(self.start)

    @cached_property
    def distinct_names(self) -> Array:
        return arrays.distinct(self.name)

    def has_name(self, names: list[int]) -> Array:
        """Which rows have one of these names."""
        if not names:
            return np.zeros(len(self.name), bool)
        if len(names) > _FEW_NAMES:
            chosen = np.zeros(self.distinct_names[-1] + 1, bool)
            chosen[names] = True
            return chosen.take(self.name)
        first, *others = names
        rows: Array = self.name == first
        for name in others:
            rows |= self.name == name
        return rows

    def columns(self) -> dict[str, Array]:
        return structs.asdict(self)


class Spans(Table, frozen=True):
    """Nested spans, ordered by track and start so that a row's descendants follow it."""

    end: Array
    parent: Array

    @property
    def duration(self) -> Array:
        duration: Array = self.end - self.start
        return duration

    @cached_property
    def last(self) -> Array:
        """The row of each span's last descendant."""
        return arrays.last_descendants(self.parent)

    @property
    def outside_children(self) -> Array:
        """Each span's duration less its children's."""
        own = np.zeros(len(self) + 1, np.int64)  # The last is for the rows with no parent.
        for block in arrays.blocks(len(self)):
            duration = self.end[block] - self.start[block]
            own[block] += duration
            np.subtract.at(own, self.parent[block].astype(np.intp), duration)
        return own[:-1]

    def within(self, wanted: Array) -> Array:
        """Which rows are wanted or lie inside one that is."""
        rows = self.outermost(wanted)
        if not len(rows):
            return np.zeros(len(self), bool)
        # The rows fall into runs that lie outside and inside in turn.
        edges = np.zeros(2 * len(rows) + 2, np.int64)
        edges[1:-1:2], edges[2:-1:2], edges[-1] = rows, self.last.take(rows) + 1, len(self)
        is_inside = np.zeros(len(edges) - 1, bool)
        is_inside[1::2] = True
        return is_inside.repeat(edges[1:] - edges[:-1])

    def outermost(self, wanted: Array) -> Array:
        """The wanted rows that lie inside no other wanted row."""
        rows = wanted.nonzero()[0]
        if len(rows) < 2:
            return rows
        is_outermost = np.ones(len(rows), bool)
        is_outermost[1:] = rows[1:] > np.maximum.accumulate(self.last.take(rows[:-1]))
        return rows[is_outermost]

    def containing(self, track: Array, time: Array) -> Array:
        """The innermost span that is open on each track at each time."""
        rows = np.full(len(time), -1)
        for one in arrays.distinct(track[track >= 0]).tolist():
            first, after = np.searchsorted(self.track, np.array([one, one + 1], self.track.dtype))
            asked = track == one
            begun = np.searchsorted(self.start[first:after], time[asked], "right")
            rows[asked] = np.where(begun > 0, first + begun - 1, -1)
        closed = np.flatnonzero(arrays.at(self.end, rows, arrays.NEVER) <= time)
        while len(closed):
            rows[closed] = self.parent[rows[closed]]
            closed = closed[(rows[closed] >= 0) & (self.end[rows[closed]] <= time[closed])]
        return rows


class HostEvents(Spans, frozen=True):
    """Steps, annotations, operators and runtime calls.

    `detached` spans are asynchronous: they come last, with no parent, children or self time.
    `in_backward` is torch's own flag on autograd nodes. `detail` indexes `Trace.details`.
    """

    kind: Array
    detached: Array
    sequence: Array
    in_backward: Array
    detail: Array

    @cached_property
    def self_time(self) -> Array:
        return self.new_self_time()

    def new_self_time(self) -> Array:
        """A copy to change, which is not kept."""
        own = self.outside_children
        np.maximum(own, 0, out=own)
        own[self.detached] = 0
        return own

    @cached_property
    def operator(self) -> Array:
        """The row of the innermost operator that each event is, or lies in."""
        return arrays.nearest(self.parent, self.kind == Kind.OPERATOR)

    def containing(self, track: Array, time: Array) -> Array:
        attached = slice(len(self) - int(self.detached.sum()))
        columns = {name: getattr(self, name)[attached] for name in Spans.__struct_fields__}
        return Spans(**columns).containing(track, time)


class DeviceEvents(Table, frozen=True):
    """Kernels, copies and memsets, by stream and start. `launch` and `operator` are host rows."""

    end: Array
    kind: Array
    launch: Array
    operator: Array
    detail: Array

    @property
    def duration(self) -> Array:
        duration: Array = self.end - self.start
        return duration


class Markers(Table, frozen=True):
    """Spans that are no work, by track and start: waits, annotations' device twins, overhead.

    `launch` is the host row of the call that a wait belongs to. A wait for a CUDA event has the
    stream of that event in `wait_stream`, and the host row that recorded it in `wait_launch`.
    """

    end: Array
    kind: Array
    launch: Array
    wait_stream: Array
    wait_launch: Array


class MemoryEvents(Table, frozen=True):
    """Allocations and frees by device and time. `device` indexes `Trace.memory_devices`.

    `allocated` and `reserved` are the allocator's totals after the event, -1 where not written.
    `failed` marks an out-of-memory event, whose `size` is the request that was refused.
    """

    device: Array
    size: Array
    address: Array
    allocated: Array
    reserved: Array
    failed: Array


class Details(Sequence[dict[str, Any]]):
    """The distinct shapes, sizes and collective arguments, each decoded when it is asked for."""

    def __init__(self, texts: list[bytes]) -> None:
        self.texts = texts

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: Any) -> Any:
        try:
            values = msgspec.json.decode(self.texts[index].decode(errors="replace"))
        except msgspec.DecodeError:  # a number past any range
            return {}
        found = {k: v for k, v in zip(DETAIL_FIELDS, values, strict=True) if v is not None}
        if "Input dims" in found:
            found["Input Dims"] = found.pop("Input dims")
        return found


class Grafted(Struct, frozen=True, eq=False):
    """The host `rows` that are copies of captured operators, inside the launch of a CUDA graph.

    They last no time, so their phase and module are told here: `chain` indexes `module_chains`.
    `written_down` are the host rows of the trace's own captures, whose work did not run there.
    """

    rows: Array
    phase: Array
    recomputed: Array
    chain: Array
    module_chains: list[tuple[str, ...]]
    issuer: Array
    written_down: Array


class Gpu(Struct, frozen=True):
    """A device as the trace describes it. `capability` is such as (9, 0)."""

    name: str | None
    memory_bytes: int | None
    capability: tuple[int, int] | None


class Trace(Struct, frozen=True, eq=False, kw_only=True, dict=True):
    """One process's events.

    `tracks` holds (process, thread) for the host and (device, stream) for device work. `frames`
    are Python frames and module marks, which nest apart from operators. `flows` pairs the host
    rows of forward operators and their autograd nodes. `origin_ns` is on the recording host's
    epoch clock. `details` is None unless it was asked for. `groups` has the members of each process
    group that the trace lists. `snapshot` is set where the file is a memory snapshot.
    """

    path: str
    names: list[str]
    tracks: list[tuple[int | str, int | str]]
    host: HostEvents
    device: DeviceEvents
    track_names: dict[int, str]
    frames: Spans
    markers: Markers
    memory: MemoryEvents
    memory_devices: list[str]
    flows: tuple[Array, Array]
    details: Details | None
    origin_ns: int
    rank: int | None
    world_size: int | None
    groups: list[tuple[int, ...]]
    gpus: dict[int, Gpu]
    asked_for_memory: bool
    line_log: Any = None  # What tracekit's recorder noted of the user's lines, as it is written.
    warnings: list[str] = []
    snapshot: "Snapshot | None" = None
    grafted: Grafted | None = None

    @property
    def issuer(self) -> Array:
        """The host row that each device event works for: its launch, or a captured operator."""
        return self.grafted.issuer if self.grafted else self.device.launch

    @property
    def has_operators(self) -> bool:
        """Whether the host's own were recorded."""
        is_operator = self.host.kind == Kind.OPERATOR
        if self.grafted:
            is_operator[self.grafted.rows] = False
        return bool(is_operator.any())

    def gpu(self, process: int | str) -> Gpu | None:
        """The device on whose tracks that process id stands.

        ROCm can number its tracks otherwise than its devices. Among equal ones that is no matter.
        """
        if isinstance(process, int) and process in self.gpus:
            return self.gpus[process]
        models = set(self.gpus.values())
        return models.pop() if len(models) == 1 else None

    def by_operator(self, values: Array) -> Array:
        """A value of each device event, summed for the host row of its operator."""
        return arrays.sum_by(self.device.operator + 1, values, len(self.host) + 1)[1:]

    def detail(self, index: int) -> dict[str, Any]:
        """The arguments that a row's `detail` refers to, under Kineto's own keys."""
        found: dict[str, Any] = self.details[index] if self.details and index >= 0 else {}
        return found

    def named(
        self, table: Table, test: _Test = None, *, starting: str | tuple[str, ...] = ""
    ) -> Array:
        """Which rows have a name that starts so, and that the test or regular expression accepts.

        Names are sorted, so a prefix narrows the search without looking at each.
        """
        return table.has_name(self._names_in(table, test, starting))

    def api_calls(self, pattern: str) -> Array:
        """Which host rows are named as a device API's call is, with a match of the pattern."""
        return self.host.has_name(
            [n for n in self._api_names if _has_match(pattern, self.names[n])]
        )

    def _names_in(self, table: Table, test: _Test, starting: str | tuple[str, ...]) -> list[int]:
        if isinstance(test, str):
            test = partial(_has_match, test) if table is self.device else re.compile(test).search
        used, found = self._used_names(table), list[int]()
        for prefix in (starting,) if isinstance(starting, str) else starting:
            first = bisect_left(used, prefix)
            if first < len(used) and used[first].startswith(prefix):
                after = bisect_left(used, prefix + _LAST_LETTER, first)
                numbers = table.distinct_names.data[first:after]
                found += compress(numbers, map(test, used[first:after])) if test else numbers
        return found

    @cached_property
    def _api_names(self) -> list[int]:
        """Operators can start with the same letters, but have a namespace."""
        return self._names_in(self.host, lambda name: "::" not in name, RUNTIME_PREFIXES)

    def _used_names(self, table: Table) -> list[str]:
        if (used := self._names_of.get(table)) is None:
            used = self._names_of[table] = [self.names[n] for n in table.distinct_names.data]
        return used

    @cached_property
    def _names_of(self) -> dict[Table, list[str]]:
        return {}


@lru_cache(maxsize=1 << 14)
def _has_match(pattern: str, name: str) -> bool:
    """Kernels' long names, and those of runtime calls, are the same in file after file."""
    return bool(re.search(pattern, name))
