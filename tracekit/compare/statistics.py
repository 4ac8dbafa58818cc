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
FEWEST_PROCESSES = 2
_TRIM = 0.2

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
    best = _trimmed(quickest(before), quickest(after), confidence)
    if best.interval is None:
        return best
    mean = _trimmed([*map(fmean, before)], [*map(fmean, after)], confidence)
    assert mean.interval
    (low, high), (mean_low, mean_high) = best.interval, mean.interval
    if mean_low <= high * (1 + TOLERANCE) and mean_high >= low / (1 + TOLERANCE):
        return best
    if interleaved:
        return replace(mean, uneven=True)
    return replace(best, interval=(min(low, mean_low), max(high, mean_high)), uneven=True)


def _trimmed(before: list[float], after: list[float], confidence: float) -> Estimate:
    """Yuen's test on log times: Welch's, without the fifth of the processes at either end."""
    logs = np.log(before), np.log(after)
    if min(len(before), len(after)) < FEWEST_PROCESSES:
        return Estimate(math.exp(np.median(logs[0])), math.exp(np.median(logs[1])), None)
    from scipy import stats  # A second to import, which bare traces need not pay.

    centres = [math.exp(stats.trim_mean(side, _TRIM)) for side in logs]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Equal values have no spread.
        test = stats.ttest_ind(logs[1], logs[0], equal_var=False, trim=_TRIM)
        low, high = np.exp(np.clip(test.confidence_interval(confidence), -30, 30)).tolist()
    if math.isnan(low):
        low = high = centres[1] / centres[0]
    return Estimate(centres[0], centres[1], (low, high))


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
