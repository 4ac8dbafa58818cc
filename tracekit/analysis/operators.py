"""The operator table, as `key_averages()` defines it."""

import json
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from msgspec import Struct

from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at, sum_by
from tracekit.trace.kinds import Kind
from tracekit.trace.table import HostEvents, Trace

_KIND_LABELS = ("annotation", "annotation", "operator", "runtime")
_ALL_STEPS = "ProfilerStep*"


class Operator(Struct, gc=False, omit_defaults=True):
    """Device times are None when the trace has no device work."""

    name: str
    kind: str
    calls: int
    self_host_us: float
    total_host_us: float
    self_device_us: float | None
    total_device_us: float | None
    input_shapes: str | None = None


def operators(trace: Trace, *, by_shape: bool = False) -> list[Operator]:
    """A row for each name and kind, costliest first. `by_shape` needs the trace's details."""
    host, device = trace.host, trace.device
    if not len(host):
        return []
    names, name = table_names(trace)
    key = name * np.int64(len(_KIND_LABELS)) + host.kind
    shapes: list[str | None] = [None]
    if by_shape:
        shapes, shape = _shapes(trace)
        key = key * len(shapes) + shape

    repeats = folded_rows(host, name)
    if (key[repeats] != key[repeats - 1]).any():
        survives = np.ones(len(host), bool)
        survives[repeats] = False
        key = key[arrays.nearest(host.parent, survives)]
    keys, group = _groups(key)

    def surviving(values: Array) -> Array:
        return sum_by(group, values, len(keys)) - sum_by(group[repeats], values[repeats], len(keys))

    calls = np.bincount(group) - np.bincount(group[repeats], minlength=len(keys))
    times = [sum_by(group, host.self_time, len(keys)), surviving(host.duration)]
    if len(device):
        own = trace.by_operator(device.duration)
        times += [sum_by(group, own, len(keys)), surviving(arrays.subtree_sums(own, host.last))]
    order = np.lexsort((-times[0], -times[2 if len(device) else 0]))
    name_and_kind, shape = np.divmod(keys[order], len(shapes))
    name, kind = np.divmod(name_and_kind, len(_KIND_LABELS))
    columns: list[Any] = [(column[order] / 1000).tolist() for column in times]
    return list(
        map(
            Operator,
            _pick(names, name),
            _pick(_KIND_LABELS, kind),
            calls[order].tolist(),
            *columns,
            *([] if len(device) else [repeat(None), repeat(None)]),
            _pick(shapes, shape),
        )
    )


def table_names(trace: Trace, steps_as: str = _ALL_STEPS) -> tuple[list[str], Array]:
    """The names, with one for all steps added last, and each host row's place among them."""
    host = trace.host
    return [*trace.names, steps_as], np.where(host.kind == Kind.STEP, len(trace.names), host.name)


def folded_rows(host: HostEvents, name: Array) -> Array:
    """Torch folds an only child into a parent of the same name, so it is no call of its own."""
    rows = np.flatnonzero(name == at(name, host.parent, -1))
    above = host.parent[rows]
    folded: Array = rows[(above == rows - 1) & (host.last[above] == host.last[rows])]
    return folded


def _pick(values: Sequence[Any], indices: Array) -> list[Any]:
    return [values[index] for index in indices.tolist()]


def _groups(key: Array) -> tuple[Array, Array]:
    """The distinct keys, and each row's place among them."""
    if int(key.max()) > 8 * len(key) + 1024:
        return np.unique(key, return_inverse=True)
    present = np.bincount(key) > 0
    return np.flatnonzero(present), (np.cumsum(present) - 1).take(key)


def _shapes(trace: Trace) -> tuple[list[str | None], Array]:
    """The distinct input shapes as text, and each host row's place among them."""
    texts = [detail.get("Input Dims") for detail in trace.details or ()]
    texts = [None if dims is None else json.dumps(dims) for dims in texts]
    shapes = [None, *sorted({text for text in texts if text is not None})]
    place = {text: index for index, text in enumerate(shapes)}
    return shapes, at(np.array([place[text] for text in texts], np.int64), trace.host.detail, 0)
