"""Timing the steps of someone else's loop without holding it up."""

import itertools
import time
from typing import Any

import torch


class Laps:
    """The times between calls of `mark`.

    On a GPU these are events in its queue: waiting for it at every step would undo the overlap
    with data loading that the loop really has.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def __len__(self) -> int:
        return max(len(self._marks) - 1, 0)

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def mark(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append(torch.cuda.current_stream(self._device).record_event(event))
        else:
            self._marks.append(time.perf_counter_ns())

    def times_us(self) -> list[float]:
        pairs = itertools.pairwise(self._marks)
        if self._device.type == "cuda":
            self.wait()
            return [start.elapsed_time(end) * 1000 for start, end in pairs]
        return [(end - start) / 1000 for start, end in pairs]
