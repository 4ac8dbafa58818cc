"""Tables in columns as pandas DataFrames: the events, and the operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tracekit.analysis.attribution import NO_PHASE
from tracekit.store.discover import Source
from tracekit.store.files import displayable
from tracekit.summary.trace import Analysed
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Kind
from tracekit.trace.table import Trace

_KINDS = [kind.name.lower() for kind in Kind]

Columns = dict[str, Any]
"""One trace's arrays, `Labels` and `Integers`. Pandas' own types cost too much for each file."""


class Labels(NamedTuple):
    """Texts may repeat, and code -1 is missing."""

    texts: Sequence[str | None]
    codes: Array


class Integers(NamedTuple):
    values: Array
    unknown: Array


def event_columns(analysed: Analysed) -> Columns:
    """Host events, then device work, then Python frames and module marks.

    `parent` is a row of these columns: the enclosing span, or for device work its launch.
    """
    trace, events, tree = analysed.trace, analysed.events, analysed.tree
    host, device, frames = tables = trace.host, trace.device, trace.frames
    first_frame = len(host) + len(device)

    def joined(of_host: Array, of_device: Array, of_frames: Array | int) -> Array:
        return np.concatenate([of_host, of_device, np.broadcast_to(of_frames, len(frames))])

    name, track, start, end = (
        joined(*(getattr(table, column) for table in tables))
        for column in ("name", "track", "start", "end")
    )
    parent = joined(
        host.parent, trace.issuer, np.where(frames.parent < 0, -1, frames.parent + first_frame)
    )
    module = tree.of_host if tree else np.full(len(host), -1)
    step = joined(
        events.steps.at_time(host.start), events.device_step, events.steps.at_time(frames.start)
    )
    detail = joined(host.detail, device.detail, -1)
    shapes = [detail.get("Input Dims") for detail in trace.details or ()]
    return {
        "name": Labels(trace.names, name),
        "kind": Labels(_KINDS, joined(host.kind, device.kind, Kind.FRAME)),
        **_places(trace, track),
        "start_us": start / 1000,
        "duration_us": (end - start) / 1000,
        "self_us": np.concatenate([host.self_time, device.duration, np.full(len(frames), np.nan)])
        / 1000,
        "parent": Integers(parent, parent < 0),
        "step": Labels(events.steps.numbers, step),
        "phase": Labels(events.phase_names, joined(events.phase, events.device_phase, NO_PHASE)),
        "module": Labels(
            tree.paths if tree else [], joined(module, at(module, trace.issuer, -1), -1)
        ),
        "input_shapes": Labels([None if s is None else str(s) for s in shapes], detail),
    }


def allocation_columns(analysed: Analysed) -> Columns:
    """The memory events. A free has negative `bytes`."""
    trace, memory = analysed.trace, analysed.trace.memory
    return {
        "device": Labels(trace.memory_devices, memory.device),
        **_places(trace, memory.track),
        "time_us": memory.start / 1000,
        "bytes": memory.size,
        "address": Integers(memory.address, memory.address == 0),
        "allocated_bytes": Integers(memory.allocated, memory.allocated < 0),
        "reserved_bytes": Integers(memory.reserved, memory.reserved <= 0),
        "out_of_memory": memory.failed,
    }


def _places(trace: Trace, track: Array) -> Columns:
    return {
        column: Labels([str(place[side]) for place in trace.tracks], track)
        for side, column in enumerate(("process", "thread"))
    }


def stacked(sources: list[Source], traces: list[Columns]) -> pd.DataFrame:
    """The rows of each trace after those of the one before."""
    sizes = [len(columns["thread"].codes) for columns in traces]
    paths = [displayable(source.path) for source in sources]
    joined = {"trace": _categorical([Labels(paths, np.repeat(np.arange(len(paths)), sizes))])}
    for name, first in traces[0].items():
        parts = [columns[name] for columns in traces]
        if isinstance(first, Labels):
            joined[name] = _categorical(parts)
        elif isinstance(first, Integers):
            values = np.concatenate([part.values for part in parts], dtype=np.int64)
            if name == "parent":
                values += np.repeat(np.cumsum(sizes) - sizes, sizes)
            unknown = np.concatenate([part.unknown for part in parts])
            joined[name] = pd.arrays.IntegerArray(values, unknown)
        else:
            joined[name] = np.concatenate(parts)
    return pd.DataFrame(joined, copy=False)


def joined_parts(parts: list[dict[str, Array]]) -> pd.DataFrame:
    """What `tables.in_columns` gives. An unknown time is NaN."""
    columns = {
        name: np.concatenate(
            [part[name].astype(float) if name.endswith("_us") else part[name] for part in parts]
        )
        for name in parts[0]
    }
    return pd.DataFrame(columns, copy=False)


def _categorical(parts: list[Labels]) -> Any:
    texts = [text for part in parts for text in part.texts]
    numbers, distinct = pd.factorize(np.array(texts, object))
    own = np.split(numbers, np.cumsum([len(part.texts) for part in parts[:-1]], dtype=int))
    codes = [at(found, part.codes, -1) for found, part in zip(own, parts, strict=True)]
    return pd.Categorical.from_codes(np.concatenate(codes), pd.Index(distinct))
