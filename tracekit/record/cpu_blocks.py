"""The tensor memory that the CPU holds, found by looking and not by profiling its allocation.

Torch counts CPU memory only while a profiler is on, and one that ran through a long set-up would
take gigabytes.
"""

import heapq
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from tracekit.record import internals
from tracekit.record.cut import FREED_PREFIX
from tracekit.record.model.modules import storages
from tracekit.record.objects import live_instances

_ALIGNMENT = 64  # Of every block from torch's CPU allocator.
_MOST_FOLLOWED = 2000


class CpuBlocks:
    """`sizes` has the bytes at each address that torch's allocator gave out and is in use.

    The profiler does not report the freeing of a block older than itself, so for as long as this
    object lives, that of the largest is marked in the trace.
    """

    def __init__(self) -> None:
        found: dict[int, torch.UntypedStorage] = {}
        with internals.without_subclass_hooks():
            for tensor in _live_tensors():
                for storage in storages(tensor):
                    if storage.device.type == "cpu":
                        found[storage.data_ptr()] = storage
        mapped = _MappedFiles()
        # Loading a file, or taking a NumPy view, leaves the allocator's blocks unresizable too.
        self.sizes = {
            address: storage.nbytes()
            for address, storage in found.items()
            if address % _ALIGNMENT == 0
            and not storage.is_shared()
            and (storage.resizable() or address not in mapped)
        }
        largest = heapq.nlargest(_MOST_FOLLOWED, self.sizes, key=self.sizes.__getitem__)
        self._followed = [weakref.ref(found[a], partial(_mark_freed, a)) for a in largest]

    def stop_following(self) -> None:
        self._followed.clear()


def _mark_freed(address: int, reference: object) -> None:
    internals.close_mark(internals.open_mark(f"{FREED_PREFIX}{address}"))


internals.never_compile(_mark_freed)


def _live_tensors() -> Iterator[Tensor]:
    """Those that Python can see, their gradients, and what their graphs have saved."""
    pending: list[Any] = []
    for tensor in live_instances(Tensor):
        yield tensor
        with suppress(RuntimeError):  # A view whose base has changed refuses to tell.
            if tensor.grad_fn is not None:
                pending.append(tensor.grad_fn)
            elif tensor.grad is not None:
                yield tensor.grad
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield from internals.saved_tensors(node)
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            yield leaf
        with suppress(RuntimeError):
            sources = {source for source, _ in node.next_functions if source is not None} - seen
            seen |= sources
            pending += sources


class _MappedFiles:
    def __init__(self) -> None:
        self._spans: list[tuple[int, ...]] | None = None

    def __contains__(self, address: int) -> bool:
        if self._spans is None:
            self._spans = []
            with suppress(AttributeError, psutil.Error):  # Not every system tells.
                self._spans = sorted(
                    tuple(int(edge, 16) for edge in region.addr.split("-"))
                    for region in psutil.Process().memory_maps(grouped=False)
                    if region.path.startswith("/")
                )
        at = bisect_right(self._spans, address, key=lambda span: span[0])
        return at > 0 and address < self._spans[at - 1][-1]
