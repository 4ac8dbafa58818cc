"""The passes that a scenario's step goes through: warm-up, timing, phases, trace and cost."""

import gc
from collections.abc import Callable

import torch
from torch._dynamo.utils import calculate_time_spent
from torch.profiler import record_function

from tracekit.record.cost import count_cost
from tracekit.record.modules import discover, mark_modules, resident
from tracekit.record.options import Options
from tracekit.record.phases import PhaseClock
from tracekit.record.private import storable_error
from tracekit.record.profiler import new_profiler
from tracekit.record.timing import WARMUPS, Pace, Step, Stopwatch
from tracekit.store.case import ModelCost, Resident, Timing
from tracekit.trace.kinds import STEP_PREFIX

_SLOW_STEP_US = 250_000
_SETTLING_US = 20_000
_MOST_SETTLING_STEPS = 50


class Measurement:
    """Runs one step through the passes, and holds what they found."""

    def __init__(
        self,
        step: Step,
        device: torch.device,
        stopwatch: Stopwatch,
        options: Options,
        announce: Callable[[str], None],
    ) -> None:
        self.timing = Timing(step_us=[])
        self.model: ModelCost | None = None
        self.resident: list[Resident] = []
        self.warnings: list[str] = []
        self._step = step
        self._on_gpu = device.type == "cuda"
        self._stopwatch = stopwatch
        self._options = options
        self._announce = announce
        self._quickest_us = 0.0

    def warm_up(self) -> None:
        """The first call, the other warm-ups, and more where they are too brief to settle."""
        self._announce("warm-up")
        count = self._options.warmups or WARMUPS
        times = [self._stopwatch.time(self._step) for _ in range(count)]
        self.timing.first_call_us = times[0]
        self.timing.compile_us = compile_us() or None
        self._quickest_us = self._stopwatch.agree(min(times))
        if self._options.warmups is None:
            settling = int(_SETTLING_US / max(self._quickest_us, 1))
            for _ in range(count, min(settling, _MOST_SETTLING_STEPS)):
                self._step()

    def time(self) -> None:
        self._announce("timing")
        self._sample(self._calibrate(), self._stopwatch.time)

    def time_and_trace(self, path: str, before_trace: Callable[[], None]) -> None:
        """Every pass, in the order in which none disturbs another.

        CUPTI slows launches even after a trace has ended, so a GPU is timed first. The CPU's
        memory count holds only while a profiler is on, so there the trace follows the warm-up.
        """
        if self._on_gpu:
            self._time_with_phases()
        self._announce("tracing")
        discovered = discover(self._step)
        with mark_modules(discovered):
            self._trace(path, lambda: resident(discovered), before_trace)
        if not self._on_gpu:
            self._time_with_phases()
        self._announce("counting")
        try:
            self.model = count_cost(self._step, discovered)
        except Exception as error:
            cause = storable_error(error)
            self.warnings.append(f"The model's cost is unknown, as counting it failed ({cause}).")

    def _calibrate(self) -> Pace:
        pace = self._stopwatch.calibrate(self._step, self._quickest_us, self._options.samples)
        self.timing.loops = pace.loops
        return pace

    def _sample(self, pace: Pace, time: Callable[[Step, int], float]) -> None:
        compiled_us = compile_us()
        self.timing.step_us = [time(self._step, pace.loops) for _ in range(pace.samples)]
        if compile_us() > compiled_us:
            self.warnings.append(
                "torch.compile recompiled during the timed steps, which include that time. "
                "Raise --warmups, or run with TORCH_LOGS=recompiles to see why."
            )

    def _time_with_phases(self) -> None:
        self._announce("timing")
        pace = self._calibrate()
        clock = PhaseClock(self._stopwatch)
        if not self._on_gpu and pace.step_us > _SLOW_STEP_US and not compile_us():
            # With nothing to synchronise, a few clock reads cannot show in so long a step.
            with clock.listening():
                self._sample(pace, clock.time)
            self.timing.phase_us = clock.phase_us(pace.samples)
            return
        self._sample(pace, self._stopwatch.time)
        self._announce("phase timing")
        with clock.listening():
            clock.time(self._step, pace.loops)  # Looks for phases, and takes any recompilation.
            if not self._stopwatch.agree(clock.saw_phases):
                self.timing.phase_us = {"forward": self.timing.step_us}
                return
            for _ in range(pace.samples):
                clock.time(self._step, pace.loops)
        self.timing.phase_us = clock.phase_us(pace.samples)

    def _trace(
        self, path: str, take_stock: Callable[[], list[Resident]], before_trace: Callable[[], None]
    ) -> None:
        profiler = new_profiler(cuda=self._on_gpu)
        if self._on_gpu:
            profiler.prepare_trace()
        # Settles what the profiler and the marks set up on first use.
        if self._on_gpu or self._quickest_us < _SLOW_STEP_US or compile_us():
            self._stopwatch.time(self._step)
        gc.collect()
        self.resident = take_stock()
        self._stopwatch.agree(0)  # Ranks begin together, so none seems to wait for another.
        before_trace()
        if not self._on_gpu:
            profiler.prepare_trace()
        profiler.start_trace()
        try:
            self._run_traced_steps()
        finally:
            profiler.stop_trace()
        profiler.export_chrome_trace(path)

    def _run_traced_steps(self) -> None:
        numbers = iter(range(self._options.steps))

        def marked_step() -> None:
            with record_function(f"{STEP_PREFIX}{next(numbers)}"):
                self._step()

        # As in the timing pass, the host runs ahead of the GPU within a sample.
        loops = self.timing.loops
        for first in range(0, self._options.steps, loops):
            count = min(loops, self._options.steps - first)
            self.timing.profiled_step_us.append(self._stopwatch.time(marked_step, count))


def compile_us() -> float:
    """How long torch.compile has worked in this process."""
    return calculate_time_spent().get("total_wall_time", 0) * 1e6
