"""What the rules look at, and what they return."""

from msgspec import Struct

from tracekit.analysis.attribution import Attribution, microseconds
from tracekit.analysis.device import Device
from tracekit.analysis.idle import Gaps
from tracekit.analysis.memory import Memory
from tracekit.analysis.timing import StepTiming
from tracekit.trace.arrays import Intervals, covered
from tracekit.wording import duration


class Finding(Struct, kw_only=True):
    """The saving is the most that the remedy could bring, over the whole recording. `share` is
    that saving's part of the recorded time or of the peak, and ranks the findings."""

    id: str
    message: str
    remedy: str
    saving_us: float | None = None
    saving_bytes: int | None = None
    share: float


class Evidence(Struct, frozen=True):
    events: Attribution
    gaps: Gaps
    device: Device
    memory: dict[str, Memory]
    timing: StepTiming | None

    @property
    def recorded_ns(self) -> int:
        start, end = self.events.extent
        return max(end - start, 1)

    @property
    def steps(self) -> int:
        """For thresholds only: without steps, the recording counts as one."""
        return self.events.steps.whole or 1

    def exposed(self, intervals: Intervals) -> int:
        """How much of the intervals no device work hides."""
        start, end = intervals
        return int((end - start - covered(self.events.busy, start, end)).sum())

    def amount(self, nanoseconds: float) -> str:
        """A time, per step if there are steps, with its share of the recording."""
        time = duration(nanoseconds / 1000 / self.steps)
        each = " a step" if len(self.events.steps) else ""
        return f"{time}{each} ({min(nanoseconds / self.recorded_ns, 1):.0%})"

    def finding(
        self, id: str, saving: float, least: float, message: str, remedy: str
    ) -> Finding | None:
        """A finding, if the saving is at least that share of the recording."""
        share = min(saving / self.recorded_ns, 1)
        if share < least:
            return None
        return Finding(
            id=id, message=message, remedy=remedy, saving_us=microseconds(saving), share=share
        )
