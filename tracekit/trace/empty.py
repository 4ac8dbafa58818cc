"""Tables with no rows, and a trace of them for what is read from another kind of file."""

from functools import cache
from typing import TypeVar, cast

import numpy as np

from tracekit.trace.table import (
    Details,
    DeviceEvents,
    HostEvents,
    Markers,
    MemoryEvents,
    Spans,
    Table,
    Trace,
)

_Table = TypeVar("_Table", bound=Table)
_TYPES: dict[str, type] = {
    "kind": np.uint8,
    **dict.fromkeys(("detached", "in_backward", "failed"), bool),
    **dict.fromkeys(("start", "end", "size", "address", "allocated", "reserved"), np.int64),
}


def empty_trace(path: str) -> Trace:
    return Trace(
        path=path,
        names=[],
        tracks=[(0, 0)],
        host=empty_table(HostEvents),
        device=empty_table(DeviceEvents),
        track_names={},
        frames=empty_table(Spans),
        markers=empty_table(Markers),
        memory=empty_table(MemoryEvents),
        memory_devices=[],
        flows=(np.empty(0, np.int64), np.empty(0, np.int64)),
        details=Details([]),
        origin_ns=0,
        rank=None,
        world_size=None,
        groups=[],
        gpus={},
        asked_for_memory=False,
    )


def empty_table(kind: type[_Table]) -> _Table:
    return cast(_Table, _empty_table(kind))


@cache
def _empty_table(kind: type[Table]) -> Table:
    return kind(*(np.empty(0, _TYPES.get(name, np.int32)) for name in kind.__struct_fields__))
