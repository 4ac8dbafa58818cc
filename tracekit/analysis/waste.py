"""Finds the events that a known remedy would speed up or spare, mostly as masks."""

import re
from typing import NamedTuple

import numpy as np

from tracekit.analysis.attribution import BACKWARD, FORWARD, Attribution
from tracekit.analysis.kernel_names import KernelClass, uses_tensor_cores
from tracekit.analysis.operators import graph_launches
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Kind

# A shorter copy reads a number back: a matter of synchronisation, not of bandwidth.
_BULK_COPY_NS = 20_000
_TRANSPOSE = r"(?i)nchwToNhwc|nhwcToNchw|ncdhwToNdhwc|ndhwcToNcdhw|^batched_transpose"
# CUTLASS names the elements that it loads at once. A full load is 16 bytes: 4 floats or 8 halves.
_MISALIGNED = r"(tensorop|wmma).*(align[12]|(?:[bf]f?16|_h\d).*align4)(?!\d)"
_BATCHED_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_PRODUCTS = (*_BATCHED_PRODUCTS, "aten::mm", "aten::addmm", "aten::convolution")
_MATH_ATTENTION = "aten::_scaled_dot_product_attention_math"
# Beyond this, a kernel is no longer small. Fewer in a row than this are not worth a compiler.
_SMALL_KERNEL_NS = 100_000
_SHORTEST_RUN = 4
_SETS_UP = r"Malloc|HostAlloc|Free|Create|Module|Library|Properties|Attribute|PriorityRange|Launch"


def pageable_copies(events: Attribution) -> Array:
    trace, device = events.trace, events.trace.device
    pageable = trace.named(device, "Pageable", starting="Memcpy")
    # ROCm says "Host" of pinned memory too. Only a pinned, non-blocking copy outlasts its call.
    unsaid = trace.named(device, r"\(Host -> Device\)|\(Device -> Host\)", starting="Memcpy")
    unsaid &= at(trace.host.end, device.launch, -1) >= device.start + device.duration // 2
    slow: Array = (pageable | unsaid) & (device.duration > _BULK_COPY_NS)
    return slow


def products(events: Attribution) -> Array:
    """The kernels of matrix products and convolutions."""
    kind = events.kernel_class
    found: Array = (kind == KernelClass.MATRIX_PRODUCT) | (kind == KernelClass.CONVOLUTION)
    return found


def without_tensor_cores(events: Attribution) -> Array:
    """Matrix-vector products are bound by memory, and would gain nothing."""

    def is_plain(name: str) -> bool:
        return uses_tensor_cores(name) is False and not re.search("gemv|gemmSN", name)

    plain: Array = products(events) & events.trace.named(events.trace.device, is_plain)
    return plain


def layout_transposes(events: Attribution) -> Array:
    """The kernels with which cuDNN and MIOpen turn NCHW tensors around for their convolutions."""
    return events.trace.named(events.trace.device, _TRANSPOSE)


def misaligned_products(events: Attribution) -> Array:
    found: Array = events.trace.named(events.trace.device, _MISALIGNED)
    found &= events.kernel_class == KernelClass.MATRIX_PRODUCT
    return found


class Attention(NamedTuple):
    """The host rows of each attention's `first` and `second` product.

    `between` marks those that write and read its whole score matrix, forward and backward.
    """

    first: Array
    second: Array
    between: Array


def unfused_attention(events: Attribution) -> Attention | None:
    """Two batched products with a softmax among what lies between them."""
    trace, host = events.trace, events.trace.host
    softmax = np.flatnonzero(trace.named(host, "softmax$", starting="aten::_softmax"))
    if not len(softmax) or not (batched := events.starting(_BATCHED_PRODUCTS)).any():
        return None
    rows = host.outermost(trace.named(host, lambda name: name in _PRODUCTS, starting=_PRODUCTS))
    after = arrays.distinct(np.searchsorted(rows, softmax))
    first, second = at(rows, after - 1, -1), np.append(rows, -1)[after]
    wanted = at(batched, first, False) & at(batched, second, False)
    wanted &= host.track[first] == host.track[second]
    if not wanted.any():
        return None
    first, second = first[wanted], second[wanted]
    edges = np.zeros(len(host) + 1, np.int32)
    edges[host.last[first] + 1], edges[second] = 1, -1
    found = (np.cumsum(edges[:-1]) > 0) & (host.operator >= 0)
    if not len(trace.device) and (found & trace.named(host, "dropout|bernoulli")).any():
        return None  # On a CPU, attention with dropout has no fused kernel.
    numbers = host.sequence[found & (host.sequence >= 0) & ~events.is_node]
    nodes = events.is_node & (arrays.lookup(numbers, host.sequence) >= 0)
    product = host.within(events.starting(_PRODUCTS))
    return Attention(first, second, (found | host.within(nodes)) & ~product)


def backward_products(events: Attribution, forward: Array) -> tuple[Array, Array]:
    """The products that work out those products' gradients, and each one's place in `forward`."""
    host = events.trace.host
    rows = host.outermost(events.starting(_BATCHED_PRODUCTS))
    number = at(host.sequence, arrays.nearest(host.parent, events.is_node)[rows], -1)
    # Forward operators that a checkpoint runs again inside a node have numbers of their own.
    wanted = (number >= 0) & (host.sequence[rows] < 0)
    place = arrays.lookup(host.sequence[forward], number[wanted])
    return rows[wanted][place >= 0], place[place >= 0]


def takes_math_path(events: Attribution) -> bool:
    """Whether `scaled_dot_product_attention` was called, and found no fused kernel."""
    return bool(events.starting(_MATH_ATTENTION).any())


def element_wise_runs(events: Attribution) -> Array:
    """For each device row, the number of its run of small element-wise kernels, or -1."""
    trace, device = events.trace, events.trace.device
    small = (events.kernel_class == KernelClass.ELEMENT_WISE) & (device.duration < _SMALL_KERNEL_NS)
    if not small.any():
        return np.full(len(device), -1)
    small &= (events.device_phase == FORWARD) | (events.device_phase == BACKWARD)
    small &= ~trace.named(device, "^triton|multi_tensor") & ~layout_transposes(events)
    goes_on = small[1:] & small[:-1] & (device.track[1:] == device.track[:-1])
    run = np.cumsum(np.append(False, ~goes_on))
    # One kernel over and over is a loop over separate tensors, which no compiler joins.
    varied = np.bincount(run[1:][goes_on & (np.diff(device.name) != 0)], minlength=len(device)) > 0
    return np.where((np.bincount(run)[run] >= _SHORTEST_RUN) & varied[run], run, -1)


def setting_up(events: Attribution) -> Array:
    """The runtime calls of the first step that can do once-only work, such as loading a kernel.

    Where no steps are marked, any can. Of the launches, only each kernel's first loads it.
    """
    trace, host, device = events.trace, events.trace.host, events.trace.device
    calls = trace.api_calls(_SETS_UP) & (host.kind == Kind.RUNTIME)
    if len(events.steps):
        calls &= host.start < events.steps.end[0]
    rows = np.flatnonzero(at(calls, device.launch, False))
    first = np.full(len(trace.names), np.iinfo(np.int64).max)
    np.minimum.at(first, device.name[rows], events.launch_time[rows])
    calls[device.launch[rows[events.launch_time[rows] > first[device.name[rows]]]]] = False
    setting: Array = calls & ~graph_launches(trace)
    return setting


def repeated_compilation(events: Attribution) -> Array:
    """The compilations after the first step, or all of them if none came later."""
    rows = events.compile_rows
    late = events.steps.at_time(events.trace.host.start[rows]) > 0
    found = np.zeros(len(events.trace.host), bool)
    found[rows[late] if late.any() else rows] = True
    return found
