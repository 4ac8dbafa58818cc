"""Reads a replay's length and its steps off the graph's points."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tracekit.analysis.replay.graph import Graph
from tracekit.analysis.replay.points import ORIGIN
from tracekit.analysis.timing import median
from tracekit.trace.arrays import Array

# Steps are uneven if the mean one's gain differs from the median's by this share of a step.
_UNEVEN = 0.05


class Times(Struct, frozen=True):
    """From the first event's start to the last one's end, and each steady step."""

    start: int
    end: int
    steps: Array

    @property
    def total(self) -> int:
        return self.end - self.start


def median_step(ranks: Sequence[Times]) -> float:
    """As in a report's headline, and of a job the mean of its ranks'. Without steps it is 0."""
    steps = [median(one.steps) for one in ranks if len(one.steps)]
    return sum(steps) / max(len(steps), 1)


def uneven_means(before: Sequence[Times], after: Sequence[Times]) -> tuple[float, float] | None:
    """The mean step before and after, if the median misses what only some steps pay.

    What the first alone pays is left out, as a long run pays it once.
    """
    if not (usual := median_step(before)) or any(len(one.steps) < 3 for one in before):
        return None
    old, new = (
        float(np.mean([one.steps[1:].mean() for one in ranks])) for ranks in (before, after)
    )
    return (old, new) if old and abs(new / old - median_step(after) / usual) >= _UNEVEN else None


class Clock:
    """`points` are those whose times `read` needs.

    A step's edge counts as passed when the host has passed it and the work issued before it is
    done. So a host that runs ahead of its GPU does not make steps look short. As recorded, the
    steps are those of `step_periods`.
    """

    def __init__(self, graph: Graph) -> None:
        points, steps, lanes = graph.points, graph.events.steps, graph.working_lanes
        first = np.array([lane.start for lane in lanes] or [ORIGIN])
        last = np.array([lane.stop - 1 for lane in lanes] or [ORIGIN])
        # Threads that only poll are not replayed, but their events count as first and last.
        self._head = int(points.time[first].min() - points.time[min(1, len(points) - 1) :].min())
        self._tail = int(points.time.max() - points.time[last].max())
        edges = np.append(steps.start[steps.steady], steps.end[steps.steady])
        passed = [np.zeros(len(edges), np.int64)]
        if len(edges):
            lane = points.threads[graph.threads.lead]
            passed[0] += lane.start + (np.searchsorted(points.time[lane], edges, "right") - 1).clip(
                0
            )
        self._beyond = edges - points.time[passed[0]]
        for lane in points.streams.values():
            rows = slice(
                *((edge - points.first_on_device) // 2 for edge in (lane.start, lane.stop))
            )
            count = np.searchsorted(graph.issued[rows], edges)
            if graph.issued[rows.stop - 1] >= 0:  # Without launches, nothing ties it to a step.
                passed.append(np.where(count > 0, lane.start + 2 * count - 1, ORIGIN))
        self._lanes, self._rows = len(first), len(passed)
        self.points = np.concatenate([first, last, *passed])
        self._queued = self._lead = self._rest = np.zeros(0, np.int64)
        if steps.count:
            self._fit_to_periods(graph)

    def _fit_to_periods(self, graph: Graph) -> None:
        """A step that was queued behind work of no step begins `_lead` before its own work does."""
        events, time = graph.events, graph.points.time
        device, steady = events.trace.device, events.steps.steady
        start, end = (edge[steady] for edge in events.step_periods)
        began, _ = self._passed(time[self.points]).max(axis=0).reshape(2, -1)
        queued, rows = [], []
        for step in np.flatnonzero(start > began).tolist():
            if len(own := np.flatnonzero(events.device_step == steady.start + step)):
                queued.append(step)
                rows.append(own[device.start[own].argmin()])
        work = graph.points.begin(np.array(rows, np.int64))
        self._queued = np.array(queued, np.int64)
        self._lead = time[work] - start[self._queued]
        self.points = np.append(self.points, work)
        self._rest = end - start - self._steps(time[self.points])

    def _passed(self, times: Array) -> Array:
        """When the host, and then each stream, passed the steps' starts and their ends."""
        own = times[2 * self._lanes : len(times) - len(self._queued)]
        passed = own.reshape(self._rows, -1).copy()
        passed[0] += self._beyond
        return passed

    def _steps(self, times: Array) -> Array:
        passed, queued = self._passed(times), self._queued
        began, ended = passed.max(axis=0).reshape(2, -1)
        entered, left = passed[0].reshape(2, -1)
        own_work = times[len(times) - len(queued) :] - self._lead
        latest = np.minimum(own_work, (ended - (left - entered))[queued])
        began[queued] = np.maximum(began[queued], latest)
        steps: Array = ended - began
        return steps

    def read(self, times: Array) -> Times:
        first, last = times[: 2 * self._lanes].reshape(2, -1)
        steps = np.maximum(self._steps(times) + self._rest, 0)
        return Times(int(first.min()) - self._head, int(last.max()) + self._tail, steps)
