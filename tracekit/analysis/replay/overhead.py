"""Takes the profiler's own cost out of the host's time, going by unprofiled timings."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracekit.analysis.attribution import BACKWARD
from tracekit.analysis.replay.causes import LONG_PAUSE_NS, Cause
from tracekit.analysis.replay.graph import Graph
from tracekit.analysis.timing import StepTiming, median
from tracekit.trace.arrays import Array, at, sum_by

# The profiler works at each start and end of an event, for some microseconds. With shapes, stacks
# and memory on a slow machine that can reach this much, but it is never all that a piece holds.
_MOST_COST_NS = 10_000
# The mark of a module runs Python hooks. On a small MLP it cost as much as this many events.
_MODULE_MARK = 25
_LEAST_LEFT = 0.2
# Beyond this, the traced steps did other work than the timed ones.
_MOST_SHRINKING = 0.8
_FITTING_ROUNDS = 10
_CLOSE_ENOUGH = 0.002


class Stage(IntEnum):
    """What is shortened. Each is tried only if the one before cannot explain the difference."""

    CALLS = 0  # Each of the profiler's calls gives up the same time.
    BACKWARD = 1  # On a CPU, fresh pages slow the work too. Backward's own timings say how much.
    WORK = 2  # All other work is taken to have been slowed alike.
    EVERYTHING = 3  # So are loading and long pauses, though they mostly wait.

    @property
    def start(self) -> "Cut | None":
        """What has been taken off when it begins. The last two stages exclude each other."""
        return None if self == Stage.CALLS else Cut(Stage(min(self - 1, Stage.BACKWARD)), 1)


class Cut(NamedTuple):
    """A stage, and the share taken of the most that it can take."""

    stage: Stage
    share: float


class Overhead:
    def __init__(self, graph: Graph, causes: Array, timing: StepTiming) -> None:
        self._graph, self._causes, self._timing = graph, causes, timing
        self.unprofiled_step, first = timing.step_us.median * 1000, graph.points.first_on_device
        self._time = np.maximum(graph.recorded(slice(0, first)), 1).astype(np.float32)
        self._most = _MOST_COST_NS * _profiler_calls(graph) / self._time
        self._most[(causes[:first] == Cause.COMMUNICATION) | (causes[:first] == Cause.UNKNOWN)] = 0
        # Beside a device, the rest is the device's, which is as recorded.
        self.stages = list(Stage) if first == len(graph.points) else [Stage.CALLS]

    def speed(self, cut: Cut) -> Array:
        """The factor for each piece's time."""
        if cut.stage == Stage.CALLS:
            speed = np.ones(len(self._graph.points), np.float32)
            np.maximum(1 - cut.share * self._most, _LEAST_LEFT, out=speed[: len(self._most)])
            return speed
        speed, causes = self.speed(Cut(Stage.CALLS, 1)), self._causes
        backward, slower = self._backward
        speed[backward] *= 1 - slower * (cut.share if cut.stage == Stage.BACKWARD else 1)
        if cut.stage == Stage.BACKWARD:
            return speed
        kept = causes == Cause.UNKNOWN
        if cut.stage == Stage.WORK:
            kept |= backward | (causes == Cause.DATA)
            kept |= (causes == Cause.PYTHON) & (self._time >= LONG_PAUSE_NS)
        speed[~kept] *= 1 - cut.share * _MOST_SHRINKING
        return speed

    @cached_property
    def _backward(self) -> tuple[Array, float]:
        """Its pieces, and the share of their time that its timings lack. It has no pieces here if
        it was not timed, or if it communicates, since then its timings hold waiting."""
        events, points = self._graph.events, self._graph.points
        pieces = at(events.phase == BACKWARD, points.owner, False)
        timed = self._timing.phase_us.get("backward")
        if not timed or (self._causes[pieces] == Cause.COMMUNICATION).any():
            return np.zeros(len(pieces), bool), 0
        step = events.steps.steady_at(points.time[pieces] - 1)
        time = (self._time * self.speed(Cut(Stage.CALLS, 1)))[pieces]
        traced = median(sum_by(step + 1, time, events.steps.count + 1)[1:])
        return pieces, min(max(1 - timed.median * 1000 / max(traced, 1), 0), _MOST_SHRINKING)


def fit(
    step: Callable[[Cut], float], stages: Sequence[Stage], traced: float, wanted: float
) -> Cut | None:
    """The cut with which a replay's `step` takes the wanted time, if the traced one took longer."""
    tolerance, excess = _CLOSE_ENOUGH * wanted, traced - wanted
    if excess <= tolerance:
        return None
    for stage in stages:

        def left(share: float, stage: Stage = stage) -> float:
            return step(Cut(stage, share)) - wanted

        if (least := left(1)) <= 0:
            return Cut(stage, _root(left, (0, excess), (1, least), tolerance))
        if stage < Stage.WORK:
            excess = least
    return Cut(min(stages[-1], Stage.BACKWARD), 1)


def _profiler_calls(graph: Graph) -> Array:
    """How much of the profiler's work falls into each of the host's pieces."""
    points, modules = graph.points, graph.events.module_calls
    calls = np.ones(points.first_on_device, np.float32)
    if modules is None:
        return calls
    for track, lane in points.threads.items():
        own = modules.spans.track == track
        edges = np.append(modules.spans.start[own], modules.spans.end[own])
        piece = lane.start + np.searchsorted(points.time[lane], edges)
        np.add.at(calls, piece[piece < lane.stop], _MODULE_MARK)
    return calls


def _root(
    falling: Callable[[float], float],
    low: tuple[float, float],
    high: tuple[float, float],
    tolerance: float,
) -> float:
    """Where a function crosses 0 between two of its points, by the Illinois method."""
    (kept, at_kept), (latest, at_latest) = low, high
    for _ in range(_FITTING_ROUNDS):
        if abs(at_latest) < tolerance:
            break
        guess = latest - at_latest * (latest - kept) / (at_latest - at_kept)
        at_guess = falling(guess)
        if at_guess * at_latest < 0:
            kept, at_kept = latest, at_latest
        else:
            at_kept /= 2
        latest, at_latest = guess, at_guess
    return latest
