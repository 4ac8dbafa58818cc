"""Tries each remedy on top of those kept so far, and then measures the set afresh."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median_low
from typing import NamedTuple

from tracekit.compare import statistics
from tracekit.compare.statistics import CONFIDENCE, TOLERANCE, Estimate, Processes
from tracekit.compare.tuned import Gain, Outcome, Tried, percent
from tracekit.experiment.tuning import sameness
from tracekit.experiment.tuning.bench import Bench, Variant
from tracekit.experiment.tuning.project import code_of
from tracekit.experiment.tuning.trials import OutOfTimeError, TrialError
from tracekit.remedies.edits import Edit
from tracekit.remedies.unit import Proposal, Remedy
from tracekit.wording import size

# The numbers of turns after which a remedy may be kept, and those after which a set may be settled.
_LOOKS = (3, 4, 6, 8, 12)
_LOOKS_TO_CONFIRM = (4, 8, 16)
# The looks share the error, and only one end of an interval can keep a remedy.
_CONFIDENCE_OF_A_LOOK = 1 - 2 * (1 - CONFIDENCE) / len(_LOOKS)
_WORTH_A_CHANGE = 0.97
# So few turns give so rough a ratio that only next to no gain ends the trial.
_FEW_TURNS, _WORTH_MORE_TURNS = 3, 0.99
_WORTH_A_SECOND_TRY = 0.9  # The step, against what it was when the remedy had its try.
_TURNS_KEPT_TO_CONFIRM = 6
_FULLEST_DEVICE = 0.95
_MOST_KEPT_TO_CONFIRM = 0.4  # Of the time that there is.
NO_TIME = "the budget ran out"


class Candidate(NamedTuple):
    """`tried` is filled in as the search goes."""

    remedy: Remedy
    proposals: list[Proposal]
    tried: Tried


class Search:
    """Begins from `start`. `gain` is up to date whenever this is interrupted."""

    def __init__(self, bench: Bench, start: Variant, gain: Gain, tell: Callable[[str], None]):
        self.best = self._start = start
        self.gain = gain
        self.ran_out = False
        self._bench, self._tell = bench, tell
        self._kept: dict[str, tuple[Tried, list[Edit]]] = {}
        self._tried_at: dict[str, float] = {}
        self._show()

    def run(self, candidates: Sequence[Candidate], until: float) -> None:
        most_reserved = (until - time.monotonic()) * _MOST_KEPT_TO_CONFIRM
        for candidate in self._in_turn(candidates):
            turn = self._start.seconds + self.best.seconds
            reserved = min(_TURNS_KEPT_TO_CONFIRM * turn, most_reserved) if self._kept else 0
            self._bench.until = until - reserved
            self._try_all(candidate)
            self._tried_at[candidate.remedy.id] = self.gain.ratio
            self._show()
        if self._kept:
            self._bench.until = until
            self._confirm()

    def _in_turn(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """A remedy that promised a gain and gave none gets another try once the step is shorter.

        That comes before compiling, which makes trials slow, and again after it.
        """
        for compiles in (False, True):
            yield from (one for one in candidates if one.remedy.compiles == compiles)
            for candidate in candidates:
                remedy, _, tried = candidate
                if tried.outcome != "no gain" or tried.reason or not tried.predicted_ratio:
                    continue
                is_shorter = self.gain.ratio <= _WORTH_A_SECOND_TRY * self._tried_at[remedy.id]
                if is_shorter and tried.predicted_ratio <= _WORTH_A_CHANGE:
                    yield candidate

    def _try_all(self, candidate: Candidate) -> None:
        """The best of a remedy's proposals stands for it."""
        remedy, proposals, tried = candidate
        last_was_kept = False
        is_promising = (tried.predicted_ratio or 0) <= _WORTH_A_CHANGE
        for proposal in proposals:
            if proposal.goes_further and not last_was_kept:
                continue
            is_worth_another = is_promising and tried.outcome != "changes results"
            if not (proposal is proposals[0] or proposal.goes_further or is_worth_another):
                continue
            attempt = Tried(id=remedy.id)
            others = self._edits(without=(remedy.id, remedy.replaces))
            edits = [*others, *proposal.edits]
            try:
                last_was_kept = self._try(candidate, proposal, edits, attempt)
            except TrialError as error:
                where = self._bench.project.place(error.site, edits) if error.site else None
                reason = f"{where}, {error.reason}" if where else error.reason
                attempt.outcome, attempt.reason, last_was_kept = "failed", reason, False
            except OutOfTimeError:
                attempt = Tried(id=remedy.id, reason=NO_TIME)
                last_was_kept = False
                self.ran_out |= remedy.id not in self._tried_at
            if tried.outcome == "not tried":
                _take(tried, attempt, "outcome", "reason", "ratio", "interval", *_EVIDENCE)
            if attempt.outcome != "not tried":
                self._tell(f"{remedy.id}: {_in_brief(attempt)}")

    def _try(
        self, candidate: Candidate, proposal: Proposal, edits: list[Edit], attempt: Tried
    ) -> bool:
        """Whether the best variant now has these edits."""
        bench, remedy = self._bench, candidate.remedy
        if set(edits) == set(self.best.edits):
            attempt.outcome, attempt.reason = "no gain", "a kept remedy makes this change"
            return True
        # One slow run of the original must not keep the first remedy from its try.
        if self._tried_at and time.monotonic() + _LOOKS[0] * 2 * self.best.seconds > bench.until:
            raise OutOfTimeError
        self._tell(f"{remedy.id}: trying {proposal.label}".rstrip())
        variant = bench.check(edits, remedy.compiles or self.best.compiles)
        variant.step_us = self.best.step_us
        if remedy.compiles and not variant.checked.report.compile_us:
            return _rejected(attempt, "no gain", "torch found nothing to compile")
        attempt.peak_bytes = variant.checked.peak_bytes
        attempt.differences = bench.differences(self.best, variant, remedy)
        if beyond := sameness.excessive(attempt.differences):
            worst = beyond[0]
            reason = f"the {worst.quantity} differ by {percent(worst.found)}"
            return _rejected(attempt, "changes results", f"{reason}, {_beyond(worst.allowed)}")
        room = bench.survey.device_bytes
        peak, peak_before = attempt.peak_bytes or 0, self.best.checked.peak_bytes or 0
        if room and peak > max(_FULLEST_DEVICE * room, peak_before):
            return _rejected(attempt, "failed", f"takes {size(peak)} of the GPU's {size(room)}")
        found = self._measure(variant, attempt)
        if not _helps(found):
            return _rejected(attempt, "no gain", None)
        attempt.outcome = "kept"
        if remedy.compiles:
            compile_us = variant.checked.report.compile_us - self._start.checked.report.compile_us
            attempt.compile_us = max(compile_us, 0)
        self._keep(candidate, proposal, variant, attempt, found)
        return True

    def _measure(self, variant: Variant, attempt: Tried) -> Estimate:
        """Until the variant surely helps, or is unlikely to help enough."""
        for before, after in self._bench.rounds(self.best, variant):
            turns, is_hopeless = len(before), _is_hopeless(before, after)
            if is_hopeless or turns in _LOOKS:
                found = statistics.estimate(before, after, _CONFIDENCE_OF_A_LOOK, interleaved=True)
                attempt.ratio = found.ratio
                attempt.interval = found.interval if turns >= _LOOKS[0] else None
                if _helps(found) or turns == _LOOKS[-1] or (is_hopeless and not found.uneven):
                    break
        return found

    def _keep(
        self,
        candidate: Candidate,
        proposal: Proposal,
        variant: Variant,
        attempt: Tried,
        found: Estimate,
    ) -> None:
        remedy, _, tried = candidate
        assert found.interval
        ratio, interval = found.ratio, found.interval
        for name in (remedy.id, remedy.replaces):
            if name in self._kept:  # It was measured against the one that it replaces.
                former, _ = self._kept.pop(name)
                assert former.ratio and former.interval
                ratio, interval = ratio * former.ratio, _product(interval, former.interval)
                _drop(former, "no gain", f"{remedy.id} does better")
        _take(tried, attempt, "outcome", "reason", *_EVIDENCE)
        _credit(tried, ratio, interval, found.after_us)
        self._kept[remedy.id], self.best = (tried, proposal.edits), variant
        gain = self.gain
        gain.before_us = gain.before_us if gain.ratio < 1 else found.before_us
        gain.ratio *= found.ratio
        gain.interval = _product(gain.interval, found.interval)
        self._show()

    def _confirm(self) -> None:
        """In processes that had no part in the choice, which favours lucky ones."""
        self._tell("measuring the kept remedies afresh")
        gain, found, turns = self.gain, None, 0
        try:
            for before, after in self._bench.rounds(self._start, self.best, confirming=True):
                if (turns := len(before)) >= _LOOKS[0]:
                    found = statistics.estimate(before, after, CONFIDENCE, interleaved=True)
                    if turns in _LOOKS_TO_CONFIRM and _is_settled(found, turns):
                        break
        except OutOfTimeError:
            self.ran_out |= not (found and _helps(found))
        except TrialError as error:
            self._give_up("failed", f"when run again, {error.reason}")
            return
        if not (found and found.interval):
            return
        if not _helps(found) and (turns == _LOOKS_TO_CONFIRM[-1] or found.ratio > _WORTH_A_CHANGE):
            self._give_up("no gain", "its gain did not hold when measured afresh")
            return
        gain.ratio, gain.interval, gain.before_us = found.ratio, found.interval, found.before_us
        gain.confirmed = _helps(found)
        if len(self._kept) == 1:
            ((tried, _),) = self._kept.values()
            _credit(tried, found.ratio, found.interval, found.after_us)
        self._show()

    def _give_up(self, outcome: Outcome, reason: str) -> None:
        for tried, _ in self._kept.values():
            _drop(tried, outcome, reason)
        self._kept, self.best = {}, self._start
        self.gain.ratio, self.gain.interval = 1.0, (1.0, 1.0)
        self._show()

    def _edits(self, without: Sequence[str | None]) -> list[Edit]:
        kept = (edits for name, (_, edits) in self._kept.items() if name not in without)
        return [*self._start.edits, *(edit for edits in kept for edit in edits)]

    def _show(self) -> None:
        gain, project = self.gain, self._bench.project
        if not self._kept:
            gain.before_us = self._start.step_us
        gain.after_us = gain.before_us and gain.before_us * gain.ratio
        gain.peak_bytes_before = self._start.checked.peak_bytes
        gain.peak_bytes_after = self.best.checked.peak_bytes
        gain.patch = project.patch(self.best.edits)
        for tried, edits in self._kept.values():
            tried.edits = project.pastes(edits, self.best.edits)
            tried.change = code_of(tried.edits)


_EVIDENCE = ("differences", "peak_bytes", "compile_us")


def usual_runs(remedies: int) -> int:
    """To check and time so many remedies, and to confirm a set."""
    return remedies * (1 + 2 * _LOOKS[1]) + 2 * _TURNS_KEPT_TO_CONFIRM


def _take(tried: Tried, attempt: Tried, *fields: str) -> None:
    for field in fields:
        setattr(tried, field, getattr(attempt, field))


def _credit(tried: Tried, ratio: float, interval: tuple[float, float], after_us: float) -> None:
    tried.ratio, tried.interval = ratio, interval
    if tried.compile_us is not None:
        tried.pays_off_after_steps = math.ceil(tried.compile_us / (after_us / ratio - after_us))


def _drop(kept: Tried, outcome: Outcome, reason: str) -> None:
    """The figures for which it was kept go with it."""
    kept.outcome, kept.reason = outcome, reason
    kept.ratio = kept.interval = kept.pays_off_after_steps = None


def _rejected(attempt: Tried, outcome: Outcome, reason: str | None) -> bool:
    attempt.outcome, attempt.reason = outcome, reason
    return False


def _helps(found: Estimate) -> bool:
    is_faster = statistics.verdict(found.interval, TOLERANCE) == "faster"
    return is_faster and found.ratio <= _WORTH_A_CHANGE


def _is_hopeless(before: Processes, after: Processes) -> bool:
    """Whether most turns show too little gain. One never does: the machine may have stalled."""
    ratios = [new.quickest_us / old.quickest_us for old, new in zip(before, after, strict=True)]
    enough = _WORTH_MORE_TURNS if len(ratios) <= _FEW_TURNS else _WORTH_A_CHANGE
    return len(ratios) > 1 and median_low(ratios) > enough


def _is_settled(found: Estimate, turns: int) -> bool:
    assert found.interval
    is_precise = found.interval[1] <= found.ratio * (1 + TOLERANCE)
    if turns == _LOOKS_TO_CONFIRM[0]:
        return is_precise
    return turns == _LOOKS_TO_CONFIRM[-1] or _helps(found) or found.ratio > _WORTH_A_CHANGE


def _product(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    return one[0] * other[0], one[1] * other[1]


def _beyond(allowed: float) -> str:
    return f"and the original's own spread allows {percent(allowed)}"


def _in_brief(attempt: Tried) -> str:
    speed = f", {1 / attempt.ratio:.2f}×" if attempt.ratio else ""
    return attempt.outcome + speed + (f" ({attempt.reason})" if attempt.reason else "")
