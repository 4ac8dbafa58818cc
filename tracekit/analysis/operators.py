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
from tracekit.trace.table import Trace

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
    names = [*trace.names, _ALL_STEPS]
    name = np.where(host.kind == Kind.STEP, len(trace.names), host.name)
    key = name * np.int64(len(_KIND_LABELS)) + host.kind
    shapes: list[str | None] = [None]
    if by_shape:
        shapes, shape = _shapes(trace)
        key = key * len(shapes) + shape

    # Torch folds an only child into a parent of the same name.
    repeats = np.flatnonzero(name == at(name, host.parent, -1))
    above = host.parent[repeats]
    repeats = repeats[(above == repeats - 1) & (host.last[above] == host.last[repeats])]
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
        own = sum_by(device.operator + 1, device.duration, len(host) + 1)[1:]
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
