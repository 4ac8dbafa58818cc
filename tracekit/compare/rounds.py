"""In which order two scripts are timed, and when there have been enough processes and traces."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tracekit.compare import statistics
from tracekit.compare.changes import Reading, time_changes
from tracekit.compare.costs import StepCosts
from tracekit.compare.statistics import Processes

LOOKS = (6, 12, 24, 48)
_AGREEING_TURNS = 3


def orders(chance: random.Random) -> Iterator[tuple[int, int]]:
    """Which side goes first in each turn: each once in two turns, so that drift cancels, and
    shuffled, so that nothing periodic falls in step."""
    while True:
        yield from chance.sample([(0, 1), (1, 0)], 2)


def is_explained(before: Sequence[StepCosts], after: Sequence[StepCosts]) -> bool:
    """Whether the operator that changed most overall also did so in enough single turns."""

    def leader(old: StepCosts, new: StepCosts) -> list[str]:
        quickest = Reading(quickest=True)
        changes = time_changes(old.operators, new.operators, (quickest, quickest))
        return [change.name for change in changes[:1]]

    overall = leader(before[0].with_further(before[1:]), after[0].with_further(after[1:]))
    return list(map(leader, before, after)).count(overall) >= _AGREEING_TURNS


@dataclass(frozen=True)
class Goal:
    """What the timings of `cases` cases, looked at up to `looks` times, are to settle."""

    cases: int
    looks: int
    tolerance: float
    fail_above: float | None

    def is_met(self, before: Processes, after: Processes) -> bool:
        if not (before and after):  # More processes would have no timings either.
            return True
        confidence = statistics.confidence_of_each(self.cases, self.looks)
        interval = statistics.estimate(before, after, confidence, interleaved=True).interval
        if interval is None or statistics.verdict(interval, self.tolerance) == "inconclusive":
            return False
        limit = self.fail_above
        return limit is None or statistics.exceeds(interval, limit, self.tolerance) is not None
