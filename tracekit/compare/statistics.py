"""From each process's clock readings to a ratio, its interval and a verdict."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from tracekit.compare.model import Verdict

CONFIDENCE = 0.95
TOLERANCE = 0.05
_FEWEST_PROCESSES = 2
_WIDEST_LOG = 30  # JSON has no infinity.
_TRIM = 0.2
_TRIM_OF_PAIRS = 0.3  # A pair is spoilt if either of its processes is.
_FEWEST_TO_TRIM = 5

Samples = Sequence[Sequence[float]]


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


def quickest(processes: Samples) -> list[float]:
    """One value for each process. Other load only ever adds time, so the least has least of it."""
    return [min(samples) for samples in processes]


def confidence_of_each(cases: int, looks: int = 1) -> float:
    """Bonferroni's correction, which holds however the cases and the looks are correlated."""
    return 1 - (1 - CONFIDENCE) / (max(cases, 1) * looks)


def estimate(before: Samples, after: Samples, confidence: float, interleaved: bool) -> Estimate:
    """Compare the processes' quickest samples, unless their means surely tell another story.

    That happens when only some steps changed, or when one side ran on a busier machine.
    Interleaving rules out the second.
    """
    compare = _paired if interleaved and len(before) == len(after) else _unpaired
    best = compare(quickest(before), quickest(after), confidence)
    if best.interval is None:
        return best
    mean = compare([*map(fmean, before)], [*map(fmean, after)], confidence)
    assert mean.interval
    (low, high), (mean_low, mean_high) = best.interval, mean.interval
    if mean_low <= high * (1 + TOLERANCE) and mean_high >= low / (1 + TOLERANCE):
        return best
    if interleaved:
        return replace(mean, uneven=True)
    return replace(best, interval=(min(low, mean_low), max(high, mean_high)), uneven=True)


def _unpaired(before: list[float], after: list[float], confidence: float) -> Estimate:
    """Yuen's test on log times: Welch's, without the fifth of the processes at either end."""
    old, new = np.log(before), np.log(after)
    if min(len(old), len(new)) < _FEWEST_PROCESSES:
        return Estimate(math.exp(np.median(old)), math.exp(np.median(new)), None)
    from scipy import stats  # A second to import, which bare traces need not pay.

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Equal values have no spread.
        test = stats.ttest_ind(new, old, equal_var=False, trim=_TRIM)
        bounds = test.confidence_interval(confidence)
    return _from_logs(stats.trim_mean(old, _TRIM), stats.trim_mean(new, _TRIM), bounds)


def _paired(before: list[float], after: list[float], confidence: float) -> Estimate:
    """The trimmed mean of each turn's log ratio. A slow spell covers both, and so cancels."""
    if (count := len(before)) < _FEWEST_PROCESSES:
        return _unpaired(before, after, confidence)
    from scipy import stats

    old, changes = np.log(before), np.log(after) - np.log(before)
    cut = int(_TRIM_OF_PAIRS * count) if count >= _FEWEST_TO_TRIM else 0
    share = (cut + 1e-9) / count  # scipy rounds share × count down.
    bounds = stats.mstats.trimmed_mean_ci(changes, (share, share), alpha=1 - confidence)
    level = stats.trim_mean(old, _TRIM)
    return _from_logs(level, level + np.mean(bounds), bounds)


def _from_logs(before: float, after: float, bounds: Sequence[float]) -> Estimate:
    known = np.nan_to_num(bounds, nan=after - before)
    low, high = np.exp(np.clip(known, -_WIDEST_LOG, _WIDEST_LOG)).tolist()
    return Estimate(math.exp(before), math.exp(after), (low, high))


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
