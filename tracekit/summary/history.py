"""A run's history, with what follows from it: the steady state, slowdowns and periodic stalls."""

import time
from typing import Literal

from msgspec import structs

from tracekit.analysis.periods import PeriodicStall, period_of, periodic_stalls
from tracekit.analysis.timing import STARVED_SHARE
from tracekit.store.history import Level, StoredHistory

# Fewer steps than this say no more than those that were timed.
_FEWEST_STEADY_STEPS = 16
_SLOWER = 1.2
# A slowdown that came to an end counts if it held for this much of the run, and this long.
_LASTING_SHARE, _LASTING_US = 0.1, 5e6
_SECONDS_OF_SILENCE = 30


class History(StoredHistory, kw_only=True):
    """`steady` is the level at which most steps ran, and `slowdowns` are those that lasted.

    A run is "stopped" if it has neither ended nor written for long: it was killed, or it hangs.
    """

    state: Literal["ended", "running", "stopped"]
    total_us: float
    steady: Level | None
    slowdowns: list[Level]
    periodic_stalls: list[PeriodicStall]
    evaluation_period_steps: int | None

    @property
    def waiting_share(self) -> float:
        """How much of a steady step is a wait for a core, if that is enough to matter, or 0."""
        share = self.steady.starved_us / (self.steady.step_us or 1) if self.steady else 0
        return share if share > STARVED_SHARE else 0


def history_of(stored: StoredHistory) -> History:
    steady = max(stored.levels, key=lambda level: level.steps, default=None)
    marks = sorted(stored.marks, key=lambda mark: mark.step)
    evaluations = [mark.step for mark in marks if mark.kind == "evaluation"]
    return History(
        **structs.asdict(structs.replace(stored, marks=marks)),
        state=state_of(stored),
        total_us=sum(structs.astuple(stored.spent)),
        steady=steady if steady and steady.steps >= _FEWEST_STEADY_STEPS else None,
        slowdowns=_lasting_slowdowns(stored.levels),
        periodic_stalls=periodic_stalls(stored.stalls, stored.steps),
        evaluation_period_steps=period_of(evaluations, stored.steps)[0] or None,
    )


def state_of(stored: StoredHistory) -> Literal["ended", "running", "stopped"]:
    if stored.ended:
        return "ended"
    if stored.killed:
        return "stopped"
    pauses = [*stored.step_us, *(mark.us or 0 for mark in stored.marks)]
    longest_us = max([*pauses, *(stall.lost_us for stall in stored.stalls)], default=0)
    patience = _SECONDS_OF_SILENCE + 2 * longest_us / 1e6
    return "running" if time.time() - stored.written < patience else "stopped"


def _lasting_slowdowns(levels: list[Level]) -> list[Level]:
    total_us = sum(level.steps * level.step_us for level in levels)
    lasting = []
    for index, level in enumerate(levels):
        if (before_us := level.own_before_us) and level.own_us >= _SLOWER * before_us:
            stayed = all(later.own_us >= _SLOWER * before_us for later in levels[index:])
            if stayed or level.steps * level.step_us >= max(_LASTING_SHARE * total_us, _LASTING_US):
                lasting.append(level)
    return lasting
