"""Each step's host time by phase."""

import numpy as np

from tracekit.analysis.attribution import NO_PHASE, Attribution
from tracekit.trace.arrays import sum_by

BETWEEN = "between operators"


def step_phases(events: Attribution, most: int) -> dict[str, list[float]]:
    """Microseconds on all threads, for the first `most` steps. What has no phase is the time of
    steps and annotations themselves, mostly spent in Python."""
    host, names = events.trace.host, [*events.phase_names, BETWEEN]
    steps = min(len(events.steps), most)
    step = events.steps.at_time(host.start)
    rows = (step >= 0) & (step < steps) & ~events.under_other_threads_mark
    phase = np.where(events.phase == NO_PHASE, len(names) - 1, events.phase).astype(np.int64)
    times = sum_by(phase[rows] * steps + step[rows], host.self_time[rows], len(names) * steps)
    return dict(zip(names, (times.reshape(len(names), steps) / 1000).tolist(), strict=True))
