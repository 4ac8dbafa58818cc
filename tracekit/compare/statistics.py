"""From each process's clock readings to a ratio, its interval and a verdict."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracekit.compare.model import Verdict

CONFIDENCE = 0.95
TOLERANCE = 0.05
_FEWEST_PROCESSES = 2
_WIDEST_LOG = 30  # JSON has no infinity.
_TRIM = 0.2
_TRIM_OF_PAIRS = 0.3  # A pair is spoilt if either of its processes is.
_MANY_PAIRS = 10


class Process(NamedTuple):
    """One process's step time. Other load only ever adds time, so the quickest has least of it."""

    quickest_us: float
    mean_us: float


Processes = Sequence[Process]


@dataclass(frozen=True)
class Estimate:
    """Step times before and after. `uneven` says that the means contradict the quickest samples."""

    before_us: float
    after_us: float
    interval: tuple[float, float] | None
    uneven: bool = False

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
    paired = interleaved and len(before) == len(after)
    quickest = [p.quickest_us for p in before], [p.quickest_us for p in after]
    best = _of_values(*quickest, confidence, paired)
    if best.interval is None:
        return best
    mean = _of_values([p.mean_us for p in before], [p.mean_us for p in after], confidence, paired)
    assert mean.interval
    (low, high), (mean_low, mean_high) = best.interval, mean.interval
    if mean_low <= high * (1 + TOLERANCE) and mean_high >= low / (1 + TOLERANCE):
        return best
    if interleaved:
        return replace(mean, uneven=True)
    return replace(best, interval=(min(low, mean_low), max(high, mean_high)), uneven=True)


def _of_values(
    before: list[float], after: list[float], confidence: float, paired: bool
) -> Estimate:
    """Yuen's test on log times, which is Welch's without the processes at either extreme.

    Paired, it tests each turn's log ratio against zero: a slow spell covers both, and cancels.
    """
    old, new = np.log(before), np.log(after)
    fewest = min(len(old), len(new))
    if fewest < _FEWEST_PROCESSES:
        return Estimate(math.exp(np.median(old)), math.exp(np.median(new)), None)
    from scipy import stats  # A second to import, which bare traces need not pay.

    level, trim = stats.trim_mean(old, _TRIM), _TRIM
    if paired:
        old, new = np.zeros(fewest), new - old
        trim = _TRIM_OF_PAIRS if fewest >= _MANY_PAIRS else _TRIM
    change = stats.trim_mean(new, trim) - stats.trim_mean(old, trim)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Equal values have no spread.
        test = stats.ttest_ind(new, old, equal_var=False, trim=trim)
        bounds = np.nan_to_num(test.confidence_interval(confidence), nan=change)
    low, high = np.exp(np.clip(bounds, -_WIDEST_LOG, _WIDEST_LOG)).tolist()
    return Estimate(math.exp(level), math.exp(level + change), (low, high))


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


def processes_to_settle(found: Estimate, processes: int, tolerance: float) -> int:
    """Roughly how many a side would give a verdict, if the ratio and the spread stay as seen."""
    assert found.interval
    reach = math.log(found.interval[1] / found.interval[0]) / 2
    change = abs(math.log(found.ratio))
    room = max(change, math.log1p(tolerance) - change, 1e-3)
    # Student's factor falls steeply over the first few processes, so they overstate the need.
    shrinking = {2: 0.2, 3: 0.6, 4: 0.8, 5: 0.6}.get(processes, 1)
    return max(math.ceil(processes * (shrinking * reach / room) ** 2), 2 * processes)
