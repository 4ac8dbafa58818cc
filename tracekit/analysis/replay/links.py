"""Dependencies between lanes."""

import numpy as np
from msgspec import Struct

from tracekit.trace.arrays import Array
from tracekit.trace.kinds import Code


class Reason(Code):
    """Why one point waits for another."""

    LAUNCH = 0
    STREAM_WAIT = 1
    BLOCKING_CALL = 2
    FULL_QUEUE = 3
    THREAD = 4
    LOADER = 5
    START = 6


class Links(Struct, frozen=True):
    """Each `target` point cannot come before its `source` point.

    The time from one to the other changes as the piece `during` does. `inferred` marks those that
    the trace does not state.
    """

    source: Array
    target: Array
    during: Array
    reason: Array
    inferred: Array

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: Array) -> "Links":
        return Links(*(getattr(self, column)[rows] for column in self.__struct_fields__))


def links(
    reason: Reason,
    source: Array,
    target: Array,
    *,
    during: Array | None = None,
    inferred: bool = False,
) -> Links:
    return Links(
        source=source.astype(np.int32),
        target=target.astype(np.int32),
        during=(target if during is None else during).astype(np.int32),
        reason=np.full(len(source), int(reason), np.int8),
        inferred=np.full(len(source), inferred),
    )


NO_LINKS = links(Reason.START, np.zeros(0), np.zeros(0))


def joined(parts: list[Links]) -> Links:
    parts = [part for part in parts if len(part.source)]
    if len(parts) < 2:
        return parts[0] if parts else NO_LINKS
    columns = Links.__struct_fields__
    return Links(*(np.concatenate([getattr(part, name) for part in parts]) for name in columns))
