"""Each step's host time by phase."""

import numpy as np

from tracekit.analysis.attribution import NO_PHASE, Attribution
from tracekit.trace.arrays import covered, sum_by, union

BETWEEN = "between operators"


def step_phases(events: Attribution, most: int) -> dict[str, list[float]]:
    """Microseconds on all threads, for the first `most` steps, and when no phase was running."""
    host, names = events.trace.host, events.phase_names
    start, end = events.steps.start[:most], events.steps.end[:most]
    step = events.steps.at_time(host.start)
    rows = (step >= 0) & (step < most) & (events.phase != NO_PHASE)
    rows &= ~events.under_other_threads_mark
    cell = events.phase[rows].astype(np.int64) * len(start) + step[rows]
    times = sum_by(cell, host.self_time[rows], len(names) * len(start))
    running = union(*map(np.concatenate, zip(*events.phase_intervals, strict=True)))
    between = end - start - covered(running, start, end)
    table = np.append(times, between).reshape(len(names) + 1, len(start))
    return dict(zip([*names, BETWEEN], (table / 1000).tolist(), strict=True))
