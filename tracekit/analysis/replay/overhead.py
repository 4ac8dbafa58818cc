"""Takes the profiler's own cost out of the host's time, going by unprofiled timings."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracekit.analysis.attribution import DATA, NO_PHASE, OTHER
from tracekit.analysis.replay.causes import LONG_PAUSE_NS, Cause
from tracekit.analysis.replay.graph import Graph
from tracekit.analysis.timing import UPDATE, StepTiming, median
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
    """What is shortened. Each is tried only if those before cannot explain the difference.

    Beside a device there is only the first. On a CPU, fresh pages slow the work itself too.
    """

    CALLS = 0  # Each of the profiler's calls gives up the same time, or phases take their own.
    ALIKE = 1  # Phases that communicate were slowed as the others were.
    WORK = 2  # Work that no phase's timings tell of.
    WAITS = 3  # That, and loading and long pauses, which nothing should have slowed.
    EVERYTHING = 4

    @property
    def start(self) -> "Cut":
        """What has been taken off when it begins. The last three stages exclude each other."""
        if self == Stage.CALLS:
            return Cut(self, 0)
        return Cut(Stage(min(self - 1, Stage.ALIKE)), 1)


class Cut(NamedTuple):
    """A stage, and the share taken of the most that it can take."""

    stage: Stage
    share: float


class _Phases(NamedTuple):
    """With `speed`, the `timed` pieces take as long as their phases did without the profiler.

    `communicating` are those of phases whose timings hold waiting, and so tell nothing. `slower`
    is the share of the timed ones that the profiler's calls do not explain.
    """

    speed: Array
    timed: Array
    communicating: Array
    slower: float


class Overhead:
    def __init__(self, graph: Graph, causes: Array, timing: StepTiming) -> None:
        self._graph, self._causes = graph, causes
        self.unprofiled_step, first = timing.step_us.median * 1000, graph.points.first_on_device
        self._time = np.maximum(graph.recorded(slice(0, first)), 1).astype(np.float32)
        self._most = _MOST_COST_NS * _profiler_calls(graph) / self._time
        self._most[(causes[:first] == Cause.COMMUNICATION) | (causes[:first] == Cause.UNKNOWN)] = 0
        on_cpu = first == len(graph.points)
        self.stages = list(Stage) if on_cpu else [Stage.CALLS]
        self._phases = self._from_phases(timing) if on_cpu else None

    @property
    def has_phases(self) -> bool:
        return self._phases is not None

    def speed(self, cut: Cut) -> Array:
        """The factor for each piece's time."""
        phases, of_calls = self._phases, cut.share if cut.stage == Stage.CALLS else 1
        speed = phases.speed.copy() if phases else self._without_calls(of_calls)
        if phases and cut.stage >= Stage.ALIKE:
            share = cut.share if cut.stage == Stage.ALIKE else 1
            speed[phases.communicating] *= 1 - share * phases.slower
        if cut.stage >= Stage.WORK:
            kept = self._causes == Cause.UNKNOWN
            if phases and cut.stage < Stage.EVERYTHING:
                kept |= phases.timed
            if cut.stage == Stage.WORK:
                kept |= self._waits
            speed[~kept] *= 1 - cut.share * _MOST_SHRINKING
        return speed

    def _without_calls(self, share: float) -> Array:
        speed = np.ones(len(self._graph.points), np.float32)
        np.maximum(1 - share * self._most, _LEAST_LEFT, out=speed[: len(self._most)])
        return speed

    @cached_property
    def _waits(self) -> Array:
        waits: Array = (self._causes == Cause.PYTHON) & (self._time >= LONG_PAUSE_NS)
        waits |= self._causes == Cause.DATA
        return waits

    def _from_phases(self, timing: StepTiming) -> _Phases | None:
        """A step that waits, for a loader or for ranks, hides the cost that its phases show."""
        events, phase = self._graph.events, _phase_of_pieces(self._graph)
        if len(timing.phase_us) < 2:  # A step with no phases is all called forward.
            return None
        step = events.steps.steady_at(self._graph.points.time - 1) + 1

        def usual(pieces: Array, speed: Array | float = 1) -> float:
            time = (self._time * speed)[pieces]
            return median(sum_by(step[pieces], time, events.steps.count + 1)[1:])

        # Reading the clock at each change of phase costs a little too.
        took = {name: one.median * 1000 for name, one in timing.phase_us.items() if name != UPDATE}
        scale = min(self.unprofiled_step / max(sum(took.values()), 1), 1)
        wanted: list[tuple[Array, float]] = []
        timed, communicating = np.zeros((2, len(phase)), bool)
        for number, name in enumerate(events.phase_names):
            if number in (DATA, OTHER) or name not in took:
                continue
            work, waits = (phase == number) & ~self._waits, (phase == number) & self._waits
            if (self._causes[work] == Cause.COMMUNICATION).any():
                communicating |= work & (self._causes != Cause.COMMUNICATION)
            elif usual(work) and (time := took[name] * scale - usual(waits)) > 0:
                wanted.append((work, time))
                timed |= work
        if not wanted:
            return None
        total = sum(time for _, time in wanted)

        def left(share: float) -> float:
            return usual(timed, self._without_calls(share)) - total

        ends = (0, max(left(0), 0)), (1, left(1))
        share = 1 if ends[1][1] >= 0 else _root(left, *ends, _CLOSE_ENOUGH * total)
        speed = self._without_calls(share)
        before = usual(timed, speed)
        for work, time in wanted:
            factor = min(time, usual(work)) / usual(work, speed)
            speed[work] *= max(factor, 1 - _MOST_SHRINKING)
        return _Phases(speed, timed, communicating, max(1 - usual(timed, speed) / before, 0))


def _phase_of_pieces(graph: Graph) -> Array:
    """Of the thread that runs the model. A pause between two pieces of one phase is that one's."""
    phase, lane = np.full(len(graph.points), NO_PHASE), graph.points.threads[graph.threads.caller]
    own = at(graph.events.phase, graph.points.owner[lane], NO_PHASE)
    known, pauses = np.flatnonzero(own != NO_PHASE), np.flatnonzero(own == NO_PHASE)
    around, place = np.r_[NO_PHASE, own[known], NO_PHASE], np.searchsorted(known, pauses)
    own[pauses] = np.where(around[place] == around[place + 1], around[place], NO_PHASE)
    phase[lane] = own
    return phase


def fit(
    step: Callable[[Cut], float], stages: Sequence[Stage], wanted: float, *, has_phases: bool
) -> Cut | None:
    """The cut with which a replay's `step` takes the wanted time, or None if none is needed."""
    tolerance, excess = _CLOSE_ENOUGH * wanted, step(Stage.CALLS.start) - wanted
    if excess <= tolerance:
        return Stage.CALLS.start if has_phases else None
    for stage in stages:

        def left(share: float, stage: Stage = stage) -> float:
            return step(Cut(stage, share)) - wanted

        if (least := left(1)) <= 0:
            return Cut(stage, _root(left, (0, excess), (1, least), tolerance))
        if stage < Stage.WORK:
            excess = least
    return stages[-1].start if len(stages) > 1 else Cut(Stage.CALLS, 1)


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
