"""A trace ready to be replayed, with the profiler's own cost taken out where it is known."""

from functools import cached_property

import numpy as np

from tracekit.analysis import waste
from tracekit.analysis.attribution import Attribution
from tracekit.analysis.replay.causes import piece_causes
from tracekit.analysis.replay.clock import Clock, Times
from tracekit.analysis.replay.graph import Change, Graph, Outline
from tracekit.analysis.replay.overhead import Cut, Overhead, fit
from tracekit.analysis.replay.path import Path
from tracekit.analysis.replay.solver import Solution, solve
from tracekit.analysis.timing import FEWEST_TIMED, StepTiming, median
from tracekit.trace.arrays import Array


class Replayer:
    def __init__(self, events: Attribution, timing: StepTiming | None = None) -> None:
        self.events, self.timing = events, timing

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.events)

    @cached_property
    def causes(self) -> Array:
        return piece_causes(self.graph)

    def path(self) -> Path:
        return Path(self.graph, self.causes)

    def unprofiled_path(self) -> Path | None:
        """Without the profiler's cost, where that is known, another chain may be the longest."""
        if self.speed is None:
            return None
        return Path(self.graph, self.causes, self.solved())

    @cached_property
    def setting_up(self) -> Array:
        return waste.setting_up(self.events)

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.graph)

    @cached_property
    def recorded(self) -> Times:
        return self.clock.read(self.graph.points.time[self.clock.points])

    @cached_property
    def before(self) -> Times:
        """With no change, and without the profiler."""
        return self.recorded if self.speed is None else self.after(None)

    @cached_property
    def _outline(self) -> Outline:
        return self.graph.outline(self.clock.points)

    def after(self, change: Change | None) -> Times:
        return self._replay(change, self.speed)

    def _replay(self, change: Change | None, speed: Array | None) -> Times:
        solution = solve(self.graph.network(self._outline, change, speed))
        return self.clock.read(solution.time(self._outline.wanted))

    def solved(self) -> Solution:
        """The unchanged replay, with the time of every point."""
        everything = self.graph.outline(np.arange(len(self.graph.points)))
        return solve(self.graph.network(everything, None, self.speed))

    @cached_property
    def overhead(self) -> Overhead | None:
        """None without enough timed steps, or without traced ones to hold to them."""
        timing = self.timing
        if not timing or timing.step_us.samples < FEWEST_TIMED or not self.events.steps.count:
            return None
        return Overhead(self.graph, self.causes, timing)

    @cached_property
    def speed(self) -> Array | None:
        """What each piece's time is multiplied by to take the profiler out, if that is known."""
        if (overhead := self.overhead) is None:
            return None

        def step(cut: Cut) -> float:
            return median(self._replay(None, overhead.speed(cut)).steps)

        cut = fit(step, overhead.stages, overhead.unprofiled_step, has_phases=overhead.has_phases)
        return cut and overhead.speed(cut)
