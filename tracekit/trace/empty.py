"""A trace with no events, for what is read from another kind of file."""

from typing import Any

import numpy as np

from tracekit.trace.table import (
    Details,
    DeviceEvents,
    HostEvents,
    Markers,
    MemoryEvents,
    Spans,
    Trace,
)

_FLAGS = ("detached", "in_backward", "failed")


def empty_trace(path: str) -> Trace:
    return Trace(
        path=path,
        names=[],
        tracks=[(0, 0)],
        host=_empty(HostEvents),
        device=_empty(DeviceEvents),
        track_names={},
        frames=_empty(Spans),
        markers=_empty(Markers),
        memory=_empty(MemoryEvents),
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


def _empty(table: Any) -> Any:
    names = table.__struct_fields__
    return table(*(np.empty(0, bool if name in _FLAGS else np.int64) for name in names))
