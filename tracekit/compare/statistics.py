"""From each process's clock readings to a ratio, its interval and a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tracekit.compare.model import Verdict
from tracekit.trace.arrays import Array

CONFIDENCE = 0.95
TOLERANCE = 0.05
# One process cannot show how much processes differ, so an allowance stands in. It is halfway, in
# log time, between no change and a twofold one, which makes the two mistakes equally unlikely.
ALLOWANCE = math.sqrt(2)
# The standard deviation of a process's log time at which two of them stay within the allowance
# 19 times in 20. It comes to 0.125.
ASSUMED_SPREAD = math.log(ALLOWANCE) / (NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(2))
_MOST_WORTH_TIMING = 200
_MEDIAN_DEVIATION = NormalDist().inv_cdf(0.75)  # of a normal variable, in standard deviations
_WIDEST_LOG = 30  # JSON has no infinity.
_TRIM = 0.2
_TRIM_OF_PAIRS = 0.3  # A pair is spoilt if either of its processes is.
_MANY_PAIRS = 10


class Process(NamedTuple):
    """One process's step time. Other load only ever adds time, so the quickest has least of it.

    `luck` is the quickest sample's standard error in log time, and `luck_of_draw` the same where
    steps have random shapes. `unhindered_us` is the mean less all waiting for a core. Where
    that stands in for the quickest sample of a starved process, `with_waits_us` is the whole mean.
    """

    quickest_us: float
    mean_us: float
    luck: float = 0.0
    luck_of_draw: float = 0.0
    unhindered_us: float = math.inf
    with_waits_us: float | None = None


Processes = Sequence[Process]


@dataclass(frozen=True)
class Estimate:
    """Step times before and after. `uneven` says that the means contradict the quickest samples.

    `degrees` are those of freedom, and None where the spread between processes is assumed.
    """

    before_us: float
    after_us: float
    interval: tuple[float, float] | None
    uneven: bool = False
    degrees: float | None = None

    @property
    def ratio(self) -> float:
        return self.after_us / self.before_us


def confidence_of_each(cases: int, looks: int = 1) -> float:
    """Bonferroni's correction, which holds however the cases and the looks are correlated.

    Repeated looks get half the error: they use the far tails, where trimming is a little hopeful.
    """
    return 1 - (1 - CONFIDENCE) / (max(cases, 1) * (2 * looks if looks > 1 else 1))


def estimate(before: Processes, after: Processes, confidence: float, interleaved: bool) -> Estimate:
    """Compare the processes' quickest samples, unless their means surely tell another story.

    That happens when only some steps changed, or when one side ran on a busier machine.
    Interleaving rules out the second.
    """
    if min(len(before), len(after)) == 1:
        return _with_allowance(before, after, confidence)
    paired = interleaved and len(before) == len(after)
    quickest = [p.quickest_us for p in before], [p.quickest_us for p in after]
    best = _of_values(*quickest, confidence, paired)
    mean = _of_values([p.mean_us for p in before], [p.mean_us for p in after], confidence, paired)
    assert best.interval and mean.interval
    (low, high), (mean_low, mean_high) = best.interval, mean.interval
    if mean_low <= high * (1 + TOLERANCE) and mean_high >= low / (1 + TOLERANCE):
        return best
    if interleaved:
        return replace(mean, uneven=True)
    return replace(best, interval=(min(low, mean_low), max(high, mean_high)), uneven=True)


def _with_allowance(before: Processes, after: Processes, confidence: float) -> Estimate:
    """For a side with one process. What the readings show of noise can only widen the interval."""
    old, new = (np.log([process.quickest_us for process in side]) for side in (before, after))
    seen = max(np.median(abs(side - np.median(side))) for side in (old, new)) / _MEDIAN_DEVIATION
    variance = sum(
        (max(ASSUMED_SPREAD, seen) ** 2 + np.median([process.luck for process in side]) ** 2)
        / len(side)
        for side in (before, after)
    )
    reach = NormalDist().inv_cdf((1 + confidence) / 2) * math.sqrt(variance)
    change = np.median(new) - np.median(old)
    low, high = change - reach - _waiting(after), change + reach + _waiting(before)
    old_mean, new_mean = (np.median([p.mean_us for p in side]) for side in (before, after))
    of_means = math.log(new_mean / old_mean)
    bounds = np.clip([min(low, of_means), max(high, of_means)], -_WIDEST_LOG, _WIDEST_LOG)
    return Estimate(
        math.exp(np.median(old)),
        math.exp(np.median(new)),
        (math.exp(bounds[0]), math.exp(bounds[1])),
        uneven=not low <= of_means <= high,
    )


def _waiting(side: Processes) -> float:
    """How much of the quickest samples, in log time, may still be a wait for a core."""
    excess = [max(process.quickest_us / process.unhindered_us, 1) for process in side]
    return math.log(np.median(excess))


def _of_values(
    before: list[float], after: list[float], confidence: float, paired: bool
) -> Estimate:
    """Yuen's test on log times, which is Welch's without the processes at either extreme.

    Paired, it tests each turn's log ratio against zero: a slow spell covers both, and cancels.
    """
    from scipy.special import stdtrit  # Its `stats` has the whole test, but a second's import.

    old, new = np.log(before), np.log(after)
    level = _trimmed(old, _TRIM)
    if paired:
        parts = [_trimmed(new - old, _TRIM_OF_PAIRS if len(old) >= _MANY_PAIRS else _TRIM)]
        change = parts[0].mean
    else:
        parts = [level, _trimmed(new, _TRIM)]
        change = parts[1].mean - level.mean
    variance = sum(part.variance for part in parts)
    degrees = 1.0  # Where all values are equal.
    if variance:
        degrees = 1 / sum((part.variance / variance) ** 2 / part.degrees for part in parts)
    reach = stdtrit(degrees, (1 + confidence) / 2) * math.sqrt(variance)
    bounds = np.clip([change - reach, change + reach], -_WIDEST_LOG, _WIDEST_LOG)
    low, high = np.exp(bounds).tolist()
    before_us, after_us = math.exp(level.mean), math.exp(level.mean + change)
    return Estimate(before_us, after_us, (low, high), degrees=degrees)


class _Trimmed(NamedTuple):
    """A trimmed mean, with the variance of that mean and its degrees of freedom."""

    mean: float
    variance: float
    degrees: int


def _trimmed(values: Array, share: float) -> _Trimmed:
    aside = int(share * len(values))
    kept = np.sort(values)[aside : len(values) - aside]
    winsorized = np.clip(values, kept[0], kept[-1])
    variance = winsorized.var() * len(values) / (len(kept) * (len(kept) - 1))
    return _Trimmed(float(kept.mean()), float(variance), len(kept) - 1)


def verdict(interval: tuple[float, float] | None, tolerance: float) -> Verdict:
    if interval is None:
        return "inconclusive"
    low, high = interval
    if 1 - tolerance <= low and high <= 1 + tolerance:
        return "same"
    return "slower" if low > 1 else "faster" if high < 1 else "inconclusive"


def exceeds(interval: tuple[float, float], percent: float, tolerance: float) -> bool | None:
    """Whether the time is worse by more than `percent`. None if the interval cannot tell.

    An excess within the tolerance passes, or a change near the limit could never be judged.
    """
    limit = 1 + percent / 100
    if interval[0] > limit:
        return True
    return False if interval[1] <= limit + tolerance else None


def processes_to_settle(
    found: Estimate, processes: int, tolerance: float, confidence: float = CONFIDENCE
) -> int | None:
    """How many a side would give a verdict, if the ratio and the spread stay as seen.

    The standard error falls with the root of their number, and Student's factor with the degrees
    of freedom. It is at least twice as many, and None if more than are worth timing.
    """
    from scipy.special import stdtrit

    assert found.interval and found.degrees
    quantile = (1 + confidence) / 2
    reach = math.log(found.interval[1] / found.interval[0]) / 2
    error = reach / stdtrit(found.degrees, quantile)
    change = abs(math.log(found.ratio))
    room = max(change, math.log1p(tolerance) - change)
    for more in range(2 * processes, _MOST_WORTH_TIMING + 1):
        degrees = found.degrees * (more - 1) / (processes - 1)
        if stdtrit(degrees, quantile) * error * math.sqrt(processes / more) < room:
            return more
    return None
