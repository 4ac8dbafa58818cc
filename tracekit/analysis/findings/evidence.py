"""What the rules look at, and what they return."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import BACKWARD, Attribution, microseconds
from tracekit.analysis.device import Device
from tracekit.analysis.findings.blame import Blame, of_change
from tracekit.analysis.idle import Gaps
from tracekit.analysis.lines.causes import LineMap
from tracekit.analysis.memory import Memory
from tracekit.analysis.replay.changes import CHANGES
from tracekit.analysis.replay.clock import Times, median_step, uneven_means
from tracekit.analysis.replay.graph import Change
from tracekit.analysis.replay.replayer import Replayer
from tracekit.analysis.timing import StepTiming
from tracekit.store.case import Case
from tracekit.trace.arrays import Array, Intervals, covered
from tracekit.trace.kinds import DATA_LOADER_PREFIX
from tracekit.wording import duration

# Below this much a step, a host cost is mostly the profiler's own.
NOTICEABLE_NS = 500_000
# A remedy that is predicted to save less than this is not worth a change.
_LEAST_SHARE = 0.02
_LEAST_SHARE_OF_WASTE = 0.001

StepBasis = Literal["median", "mean"]


class Finding(Struct, kw_only=True):
    """A saving of time is predicted by a replay, and is of the whole recording. `share` is its part
    of a step or of the peak, and ranks the findings. `change` is the name that `predict` knows.
    `line` is the one of the user's that the message names, such as "train.py:25". A step's saving
    is the median step's, as in `predict`, or the mean step's where only some steps pay."""

    id: str
    message: str
    remedy: str
    line: str | None = None
    change: str | None = None
    saving_us: float | None = None
    step_saving_us: float | None = None
    step_basis: StepBasis | None = None
    saving_bytes: int | None = None
    share: float


class Loss(Struct, frozen=True):
    """Nanoseconds lost in the whole recording, and in its steady steps."""

    whole: float
    steady: float

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.whole + other.whole, self.steady + other.steady)

    def __mul__(self, factor: float) -> "Loss":
        return Loss(self.whole * factor, self.steady * factor)


class Evidence(Struct, frozen=True, dict=True):
    """Figures for a step are means over the steady steps and over the GPUs, as in the step table.
    A trace that marks no steps is one step. `variables` are of the recorded environment."""

    events: Attribution
    gaps: Gaps
    device: Device
    memory: dict[str, Memory]
    timing: StepTiming | None
    variables: Mapping[str, str]
    replayer: Replayer
    lines: LineMap | None = None
    case: Case | None = None

    @property
    def steps(self) -> int:
        return self.events.steps.count or 1

    @cached_property
    def trains(self) -> bool:
        return bool((self.events.inferred_phase == BACKWARD).any())

    @cached_property
    def has_loader_workers(self) -> bool:
        return bool(self.events.starting(f"{DATA_LOADER_PREFIX}#_MultiProcessing").any())

    @cached_property
    def _device_windows(self) -> Intervals:
        """The steady steps' times on the device, then all the time after compiling."""
        steps = self.events.steps
        start, end = self.events.step_windows if len(steps) else (steps.start, steps.end)
        since = start[steps.first] if steps.first else 0
        until = self.events.extent[1]
        return np.append(start[steps.steady], since), np.append(end[steps.steady], until)

    @cached_property
    def steady_ns(self) -> int:
        """How long the steady steps take, or else the whole recording."""
        steps, (first, last) = self.events.steps, self.events.extent
        if not len(steps):
            return max(last - first, 1)
        return max(int(self.events.step_time[steps.steady].sum()), 1)

    @cached_property
    def _fills_the_queue(self) -> bool:
        """Whether the first steady step alone finds the device idle, as the host then runs ahead.
        What it waits for once, later steps have hidden."""
        steps = self.events.steps
        behind = (self.events.step_periods[0] - steps.start)[steps.steady] > NOTICEABLE_NS
        return len(behind) > 1 and not behind[0] and bool(behind[1:].all())

    def on_host(self, time: Array, lost: Array) -> Loss:
        """The sum of losses, each in the step that holds its time on the host."""
        steps = self.events.steps
        since = steps.start[steps.first] if steps.first else 0
        return Loss(float(lost[time >= since].sum()), float(lost[steps.steady_at(time) >= 0].sum()))

    def on_device(self, lost_in: Callable[[Array, Array], Array]) -> Loss:
        """From a function that gives the mean GPU's loss in each of some windows of time."""
        *in_steps, whole = lost_in(*self._device_windows).tolist()
        return Loss(whole, sum(in_steps) if in_steps else whole)

    def in_gaps(self, time: Array, lost: Array) -> Loss:
        """The mean GPU's share of losses, each in the step that holds its time on the device."""
        order = np.argsort(time, kind="stable")
        before = np.append(0, np.cumsum(lost[order])) / self.gaps.gpus.count

        def lost_in(start: Array, end: Array) -> Array:
            first, last = np.searchsorted(time[order], [start, end])
            between: Array = before[last] - before[first]
            return between

        return self.on_device(lost_in)

    def exposed(self, start: Array, end: Array) -> Loss:
        """How much of the host's intervals no device work hides."""
        lost = end - start - covered(self.events.busy, start, end)
        if not self._fills_the_queue:
            return self.on_host(start, lost)
        later = np.where(self.events.steps.steady_at(start) == 0, 0, lost)
        return self.on_host(start, later) * (self.steps / (self.steps - 1))

    def alone(self, rows: Array, hidden_by: Array) -> Loss:
        """How long those device rows run with none of the others beside them."""
        time = self.gaps.gpus.time
        return self.on_device(
            lambda *window: (time(rows | hidden_by, *window) - time(hidden_by, *window)).mean(
                axis=0
            )
        )

    def could_take(self, rows: Array, share: float) -> bool:
        """A quick test, before those device rows are placed in the steps."""
        device = self.events.trace.device
        return bool((device.end[rows] - device.start[rows]).sum() >= share * self.steady_ns)

    def share(self, loss: Loss) -> float:
        return min(loss.steady / self.steady_ns, 1)

    def amount(self, loss: Loss) -> str:
        """A time, for a step if there are steps, with its share."""
        step = "a traced step" if self.timing else "a step"  # The report leads with the timed one.
        each = f" {step}" if len(self.events.steps) else ""
        return f"{duration(loss.steady / 1000 / self.steps)}{each} ({self.share(loss):.0%})"

    def finding(
        self,
        id: str,
        change: str,
        message: str,
        remedy: str,
        *,
        narrowed: Change | None = None,
        least: float = _LEAST_SHARE,
        of_a_step: bool = True,
        blame: Callable[[Blame], Blame] = lambda found: found,
    ) -> Finding | None:
        """A finding, if a replay with the named change saves at least that share.

        `narrowed` is the part of that change that the remedy stands for, if not all of it.
        The line named is that with the most of the change, unless `blame` knows better.
        """
        made = narrowed or CHANGES[change].make(self.replayer)
        if made.is_empty:
            return None
        before, after = self.replayer.before, self.replayer.after(made)
        basis, (old, new) = _compared(before, after, of_a_step=of_a_step)
        if (share := max(old - new, 0) / max(old, 1)) < least:
            return None
        blamed = blame(of_change(self.lines, self.gaps, self.replayer.graph, made))
        return Finding(
            id=id,
            message=message + blamed.sentence,
            line=blamed.line,
            remedy=remedy,
            change=change,
            saving_us=microseconds(before.total - after.total),
            step_saving_us=microseconds(old - new) if basis else None,
            step_basis=basis,
            share=share,
        )

    def waste(self, id: str, change: str, message: str, remedy: str) -> Finding | None:
        """A finding on kernels that are plainly wasteful, even while something else hides most."""
        found = self.finding(id, change, message, remedy, least=_LEAST_SHARE_OF_WASTE)
        if found and found.share < 2 * _LEAST_SHARE:
            found.remedy += " It gains more once these kernels bound the step."
        return found


def _compared(
    before: Times, after: Times, *, of_a_step: bool
) -> tuple[StepBasis | None, tuple[float, float]]:
    """The times that a saving lies between: a step's, or else the recording's."""
    if not (of_a_step and len(before.steps)):
        return None, (before.total, after.total)
    old, new = median_step([before]), median_step([after])
    means = uneven_means([before], [after])
    if means and means[1] / means[0] < new / old:
        return "mean", means
    return "median", (old, new)
