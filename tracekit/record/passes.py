"""The passes that every loop goes through: warm-up, timing, phases and trace.

They run nothing themselves, and yield the number of steps that they need next. So a scenario's
worker and the watch on someone else's loop drive the same sequence.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import fmean

import torch

from tracekit.record import internals
from tracekit.record.devices import Laps, wait_for
from tracekit.record.driver import Driver
from tracekit.record.machine import others_cpu_us, waits_for_a_core_ns
from tracekit.record.options import Options
from tracekit.record.phases import PhaseClock, Sample, by_phase
from tracekit.record.timing import FEWEST_SAMPLES, Pace, Steps, Stopwatch
from tracekit.record.trace_pass import TracePass, marked_step
from tracekit.store.case import Timing

_FEWEST_ROUNDS = 3
_SLOW_STEP_US = 250_000
_UNMOVED_BY_CLOCK_READS_US = 100_000  # Of a traced step, which may be four times a plain one.
_SETTLING_STEPS = 20
_IDLE_SHARE = 0.5  # Of one core. The ticks of a few processes can be off by nearly that much.


class Passes:
    """`timing` is filled in as the steps come, so it is of use wherever the loop ends."""

    def __init__(self, driver: Driver, options: Options) -> None:
        self.timing = Timing(step_us=[])
        self.timed: tuple[int, int] | None = None
        self.tracing = TracePass(driver, options, self.timing)
        self._recompiled = False
        self._pace = Pace(0, 1, options.samples or FEWEST_SAMPLES)
        self._driver = driver
        self._options = options
        self._accelerators: list[torch.device] = []
        self._stopwatch = Stopwatch(lambda: wait_for(self._accelerators), agree=driver.agree)
        self._quickest_us = math.inf

    def run(self) -> Steps[None]:
        """Timing comes first where the loop allows, as CUPTI slows launches even after a trace."""
        yield from self._warm_up()
        if self._driver.endless:
            order = [self._time, self._time_phases, self._trace]
        else:
            order = [self._trace, self._time_passing_steps, self._trace, self._time_phases]
        for one_pass in order:
            yield from one_pass()

    @property
    def warnings(self) -> list[str]:
        said = []
        if self._recompiled:
            said.append(
                "torch.compile recompiled during the timed steps, which include that time. "
                "Raise --warmups, or run with TORCH_LOGS=recompiles to see why."
            )
        return said + self.tracing.warnings

    def _warm_up(self) -> Steps[None]:
        driver = self._driver
        driver.announce("warm-up")
        self._accelerators = driver.accelerators()
        while driver.step < driver.warmups:
            if not driver.endless:
                yield from marked_step(driver)
                continue
            start = self._stopwatch.read_ns()
            yield 1
            self._accelerators = driver.accelerators()
            spent_us = (self._stopwatch.read_ns() - start) / 1000
            self.timing.first_call_us = self.timing.first_call_us or spent_us
            self._quickest_us = min(self._quickest_us, spent_us)
        self.timing.compile_us = internals.compile_us() or None
        self._quickest_us = driver.agree(self._quickest_us if driver.warmups else 0)

    def _time(self) -> Steps[None]:
        driver = self._driver
        driver.announce("timing")
        self._accelerators = driver.accelerators()
        compiled_us = internals.compile_us()
        pace = yield from self._stopwatch.calibrating(self._quickest_us, self._options.samples)
        self._pace, self.timing.loops, first = pace, pace.loops, driver.step
        with self._noting_starvation():
            # With nothing to wait for, a few clock reads cannot show in so long a step.
            if not self._accelerators and pace.step_us > _SLOW_STEP_US and not compiled_us:
                samples = yield from self._sample_phases(give_up=False)
                self.timing.step_us = [sum(sample.values()) for sample in samples]
            else:
                for _ in range(pace.samples):
                    self.timing.step_us.append((yield from self._stopwatch.timing(pace.loops)))
        self.timed = first, driver.step - 1
        self._recompiled = internals.compile_us() > compiled_us

    def _time_phases(self) -> Steps[None]:
        can_wait = self._driver.endless or not self._options.stop_early
        if self._driver.wants_trace and can_wait and not self.timing.phase_us:
            self._driver.announce("phase timing")
            self._driver.watch.watch_all_modules(self._driver.endless)
            yield from self._sample_phases(give_up=self._driver.endless)

    def _sample_phases(self, give_up: bool) -> Steps[list[Sample]]:
        """With `give_up`, a step that shows no phase is all forward, and is not run again."""
        samples: list[Sample] = []
        with self._phase_clock() as clock:
            for _ in range(self._pace.samples):
                clock.start()
                yield self._pace.loops
                if self._driver.was_ordinary:
                    samples.append(clock.lap(self._pace.loops))
                    self.timing.phase_us = by_phase(samples)
                if give_up and not self._driver.agree(clock.saw_phases):
                    self.timing.phase_us = {"forward": self.timing.step_us}
                    break
                self._driver.watch.watch_all_modules(False)
        return samples

    def _time_passing_steps(self) -> Steps[None]:
        """Time the steps of a loop that will not wait, leaving out those that are not ordinary.

        A loader's workers have batches ready after any pause, and then deliver in rounds. So those
        batches are let pass, and a sample is the mean of a round.
        """
        driver = self._driver
        driver.watch.watch_all_modules(False)
        self._accelerators = driver.accelerators()
        traced_us = min(self.timing.profiled_step_us, default=0)
        with_phases = not self._accelerators and traced_us > _UNMOVED_BY_CLOCK_READS_US
        workers, ready = driver.loader_workers
        loops = max(workers, 1)
        samples = self._options.samples or max(math.ceil(FEWEST_SAMPLES / loops), _FEWEST_ROUNDS)
        wanted = max(ready, 1) + samples * loops  # The step after a trace finds the caches cold.
        laps = Laps(self._accelerators, waiting=False)
        first, phases = driver.step, []
        ordinary: list[int] = []
        evaluating: list[int] = []
        with self._phase_clock(with_phases) as clock, self._noting_starvation(laps):
            try:
                clock.start()
                laps.mark()
                for index in range(2 * wanted if driver.may_repeat else wanted):
                    yield 1
                    laps.mark()
                    phases.append(clock.lap(1) if with_phases else {})
                    if driver.was_ordinary:
                        ordinary.append(index)
                    elif driver.held_evaluation:
                        evaluating.append(index)
                    if len(ordinary) == wanted:
                        break
            finally:
                kept = (ordinary[1:] or ordinary or list(range(len(phases))))[-samples * loops :]
                times = laps.times_us()
                self._keep_rounds(kept, loops, times, phases)
                if len(evaluating) > 1 and kept:  # A lone one says nothing of how often they come.
                    extra_us = sum(
                        times[index] - fmean(self.timing.step_us) for index in evaluating
                    )
                    self.timing.passed_over_us = max(extra_us, 0) / len(times)
                self.timed = (first + kept[0], first + kept[-1]) if kept else None

    def _keep_rounds(
        self, kept: list[int], loops: int, times: list[float], phases: list[Sample]
    ) -> None:
        """A loop that ended before two whole rounds gives single steps."""
        self.timing.loops = loops = loops if len(kept) >= 2 * loops else 1
        rounds = [kept[at : at + loops] for at in range(len(kept) % loops, len(kept), loops)]
        self.timing.step_us = [fmean(times[index] for index in group) for group in rounds]
        self.timing.phase_us = {
            name: [fmean(spent[index] for index in group) for group in rounds]
            for name, spent in by_phase(phases).items()
            if any(spent[index] for index in kept)
        }
        self.tracing.judge()

    @contextmanager
    def _phase_clock(self, listening: bool = True) -> Iterator[PhaseClock]:
        clock = PhaseClock(self._stopwatch.read_ns)
        with self._driver.watch.timing_phases(clock) if listening else nullcontext():
            yield clock

    @contextmanager
    def _noting_starvation(self, laps: Laps | None = None) -> Iterator[None]:
        """A wait behind the loader's own workers is part of the step, and not the machine's."""
        others_us = others_cpu_us() if self._driver.loader_workers[0] else None
        before = waits_for_a_core_ns()
        try:
            yield
        finally:
            waits = [ns - before.get(thread, 0) for thread, ns in waits_for_a_core_ns().items()]
            timed_us = (
                sum(laps.times_us()) if laps else sum(self.timing.step_us) * self.timing.loops
            )
            if others_us is not None and others_cpu_us() - others_us < _IDLE_SHARE * timed_us:
                self.timing.starved_share = 0.0
            elif waits and timed_us:
                self.timing.starved_share = min(max(waits) / 1000 / timed_us, 1.0)

    def _trace(self) -> Steps[None]:
        """The profiler sets itself up on first use, and upsets malloc for ten steps or so."""
        affordable = int(_SLOW_STEP_US / max(self._quickest_us, 1))
        yield from self.tracing.run(settling_steps=max(min(affordable, _SETTLING_STEPS), 1))
