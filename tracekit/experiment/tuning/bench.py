"""Checks and times variants of a script."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from tracekit.compare.rounds import orders
from tracekit.compare.statistics import Process
from tracekit.compare.tuned import Difference
from tracekit.experiment.tuning import sameness
from tracekit.experiment.tuning.project import Project
from tracekit.experiment.tuning.trials import OutOfTimeError, Ran, TrialError, Trials
from tracekit.record.trial.ahead import may_set_variables
from tracekit.record.trial.messages import TRACED_STEPS, Report, Results, Trial
from tracekit.remedies.edits import Edit
from tracekit.remedies.unit import Remedy

_SAMPLED_STEPS = 5
_WARMUPS = 2  # After the first step, which is never timed.
_BLOCKS = 4
_MOST_TIMED = 5000
# The share of the budget for which a process is timed, within these bounds in seconds.
_TIMED_SHARE, _TIMED_SECONDS = 1 / 400, (0.2, 1.0)
# Workers get ahead during a slow first step, and hide a slow loader until their queue has drained.
# So a run warms up for this many lengths of the queue, and is timed for twice as many.
_QUEUES, _QUEUES_TO_CONFIRM = 2, 4
_LONGEST_WINDOW = 5  # Times the usual one.
# A trial has hung when it takes this many times the original's time, and a while more.
_HUNG_FACTOR, _HUNG_SECONDS = 5, 15
_SLOW_SHARE = 0.6  # Of the budget, for one that compiles, has a larger batch, or is trusted.


@dataclass
class Variant:
    """The script with some edits. `seconds` is how long its latest process took."""

    edits: list[Edit]
    checked: Ran
    step_us: float
    seconds: float
    compiles: bool


class Window(NamedTuple):
    warmups: int
    timed: int

    @property
    def steps(self) -> int:
        return 1 + self.warmups + self.timed


class Bench:
    """`until` is the time by which the work in hand must end.

    `starved` has, for each run of the unedited script, the share of it spent waiting for a core.
    `seconds` is how long the latest one took.
    """

    def __init__(self, trials: Trials, project: Project, surveyed: Ran, budget: float) -> None:
        self.trials, self.project = trials, project
        self.survey = project.script.survey
        self.until = math.inf
        self.starved, self.seconds = [surveyed.report.starved], surveyed.seconds
        self._surveyed, self._budget = surveyed, budget
        self._timed_us = 1e6 * min(max(budget * _TIMED_SHARE, _TIMED_SECONDS[0]), _TIMED_SECONDS[1])
        self._sampled_steps = min(_SAMPLED_STEPS, surveyed.report.steps - TRACED_STEPS)
        self._traces = True
        self._longest = 0.0  # Of the runs that are known not to hang, in seconds.
        self._varied: dict[bool, list[Results]] = {False: [], True: []}
        self._turns = orders(random.Random())
        if not may_set_variables(source.text for source in project.script.sources.values()):
            trials.load_ahead(surveyed.report)

    def original(self) -> Variant:
        """It ran in the survey, so if it fails now, what tracekit has added since is left out."""
        try:
            original = self.check([])
        except TrialError:
            if not self.trials.load_nothing_ahead():
                if not self._traces:
                    raise
                self._traces = False  # It may have a profiler of its own.
            return self.original()
        for runs in self._varied.values():
            runs.append(original.checked.report.results)
        return original

    def run(
        self, edits: Sequence[Edit], trial: Trial, may_be_slow: bool = False, **settings: object
    ) -> Ran:
        trial.texts, trial.loop = self.project.texts(edits), self.survey.loop
        surveyed, seconds, _ = self._surveyed
        # A few steps on batches that workers had ready say little of the later ones.
        step = seconds / surveyed.steps if surveyed.workers else step_of(surveyed, fmean) / 1e6
        limit = _HUNG_SECONDS + _HUNG_FACTOR * max(seconds + trial.steps * step, self._longest)
        if may_be_slow or self.survey.is_compiled:
            limit = max(limit, self._budget * _SLOW_SHARE)
        ran = self.trials.run(trial, self.until, limit, **settings)
        if not edits:
            self.starved.append(ran.report.starved)
            self.seconds = ran.seconds
        return ran

    def check(self, edits: list[Edit], compiles: bool = False) -> Variant:
        """A first run, which samples the results, finds the peak and fills the compiler's cache."""
        trial = Trial(steps=self._sampled_steps, samples=True, traces=self._traces)
        ran = self.run(edits, trial, compiles)
        if ran.report.steps < self._sampled_steps:
            raise TrialError(f"the script ended after {ran.report.steps} of its steps")
        seconds = ran.seconds - ran.report.compile_us / 1e6 / 2  # The cache spares much of it.
        return Variant(edits, ran, step_of(self._surveyed.report), seconds, compiles)

    def differences(self, before: Variant, after: Variant, remedy: Remedy) -> list[Difference]:
        """The original's own spread is measured only if rounding does not explain them."""
        least = sameness.LOWER_PRECISION if remedy.lowers_precision else sameness.ROUNDING
        results = before.checked.report.results, after.checked.report.results
        found = sameness.differences(*results, least)
        for redraws in dict.fromkeys((False, remedy.redraws)):
            if sameness.excessive(found):
                found = sameness.differences(*results, least, self._varied_runs(redraws), redraws)
        return found

    def _varied_runs(self, redraws: bool) -> list[Results]:
        runs, nudge = self._varied[redraws], sameness.nudge_for(self.survey)
        while len(runs) <= sameness.VARIED_RUNS:
            seed = len(runs)
            trial = Trial(steps=self._sampled_steps, samples=True)
            trial.nudge, trial.redraw = (nudge, seed), seed if redraws else None
            runs.append(self.run([], trial).report.results)
        return runs

    def rounds(
        self, before: Variant, after: Variant, confirming: bool = False
    ) -> Iterator[tuple[list[Process], list[Process]]]:
        """Times the two in turns, and gives all their processes after each turn."""
        sides, processes = (before, after), (list[Process](), list[Process]())
        windows = self._windows(sides, _QUEUES_TO_CONFIRM if confirming else _QUEUES)
        # A loader's workers deliver in bursts, so that no part of a window stands for the whole.
        blocks = 1 if any(side.checked.report.workers for side in sides) else _BLOCKS
        while True:
            if time.monotonic() + before.seconds + after.seconds > self.until and processes[0]:
                raise OutOfTimeError
            for at in next(self._turns):
                is_trusted, trial = sides[at] is before, Trial(steps=windows[at].steps)
                ran = self.run(sides[at].edits, trial, is_trusted or sides[at].compiles)
                self._longest = max(self._longest, ran.seconds)
                processes[at].append(_process(ran.report, windows[at], blocks))
                sides[at].seconds, sides[at].step_us = ran.seconds, processes[at][-1].mean_us
            yield processes

    def _windows(self, sides: Sequence[Variant], queues: int) -> list[Window]:
        """The same steps on each side where that is affordable, since their shapes may vary."""
        longest_us = self._timed_us * _LONGEST_WINDOW
        usual = math.ceil(self._timed_us / max(side.step_us for side in sides))
        usual = min(max(usual, _BLOCKS), _MOST_TIMED)
        own = []
        for side in sides:
            queue = side.checked.report.queue
            lengths = min(max(int(longest_us / (3 * max(queue, 1) * side.step_us)), 1), queues)
            own.append(Window(_WARMUPS + lengths * queue, max(usual, 2 * lengths * queue)))
        common = max(own)
        return [
            common if common.steps * side.step_us <= longest_us else window
            for side, window in zip(sides, own, strict=True)
        ]


def step_of(report: Report, average: Callable[[list[float]], float] = median) -> float:
    steady = [us for us in report.step_us if us is not None]
    return max(average(steady), 1e-3) if steady else math.inf


def _process(report: Report, window: Window, blocks: int) -> Process:
    """A script that ends early is warmed up for a third of what it has."""
    ended_early = report.steps < window.steps
    warmups = min(window.warmups, math.ceil(len(report.step_us) / 3)) if ended_early else None
    times = [us for us in report.step_us[warmups or window.warmups :] if us is not None]
    if not times:
        raise TrialError("it compiles anew in every step" if report.step_us else "it has no steps")
    size = max(len(times) // blocks, 1)
    means = [fmean(times[at : at + size]) for at in range(0, len(times) - size + 1, size)]
    return Process(min(means), fmean(times))
