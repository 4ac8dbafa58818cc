"""The recording of a loop that someone else runs, which never gets in its way."""

import math
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter_ns
from typing import ClassVar

from tracekit.errors import TracekitError
from tracekit.record import internals
from tracekit.record.devices import accelerators_in_use, main_device
from tracekit.record.history.clock import Lap, StepClock
from tracekit.record.history.gauges import memory_gauge
from tracekit.record.history.generation import Generating
from tracekit.record.history.keeper import History, HistoryFile
from tracekit.record.live.case import LiveCase
from tracekit.record.live.driver import SETTLING_STEPS, LiveDriver
from tracekit.record.live.graphs import LiveGraphs
from tracekit.record.live.schedule import Schedule
from tracekit.record.live.shortcut import PlainSteps
from tracekit.record.live.steps import Evidence, StepFinder
from tracekit.record.options import Options
from tracekit.record.out_of_memory.failures import Failures
from tracekit.record.phases import PhaseClock
from tracekit.record.source_notes import SourceNotes
from tracekit.record.trace_pass import ATTEMPTS
from tracekit.record.watch.activities import Activity, Listener
from tracekit.record.watch.watch import Watch
from tracekit.store.case import Timing, Trigger

_ACCEPTED = {
    None: {Evidence.MODEL, Evidence.BACKWARD, Evidence.OPTIMIZER},
    "training": {Evidence.BACKWARD, Evidence.OPTIMIZER},
    "inference": {Evidence.MODEL},
    "none": set(),
}
# Writing the history takes under 1% of a step this long, so it need not wait for the passes.
_UNMOVED_BY_A_WRITE_US = 100_000
# Quick steps are kept many at a time, though never so many that a short run would lose its detail.
_STEPS_KEPT_SINGLY, _MOST_PUT_OFF_SHARE = 256, 1 / 16


class LiveRecording:
    """Fills `case` from `begin` until `finish`. `on_measured` hears of each step after the passes.

    Its own failures end it and are left in `case`; they never reach the loop.
    """

    running: ClassVar["weakref.WeakSet[LiveRecording]"] = weakref.WeakSet()

    def __init__(self, case: LiveCase, options: Options, began_ns: int) -> None:
        self.on_measured: Callable[[], None] | None = None
        self.finder = StepFinder(self._step_ended, _ACCEPTED[options.loop])
        self._watch = Watch(self._fail)
        self._source = SourceNotes(options, lambda: self._step)
        self._clock = StepClock(self._note_raised)
        self._driver = LiveDriver(
            self._watch, self.finder, self._clock, case, options, self._guarded
        )
        self._shortcut = PlainSteps(
            self._watch, self.finder, self._clock, self._step_ended, self._fail
        )
        self._failures = Failures(case)
        self._generating = Generating(self._clock.now_ns, lambda: self._driver.tracer is not None)
        self._graphs = LiveGraphs(
            self._driver, self.finder, self._clock, self._shortcut, self._fail
        ).watch
        self._case, self._options, self._began_ns = case, options, began_ns
        self._file: HistoryFile | None = None
        self._history: History | None = None
        self._schedule: Schedule | None = None
        self._trains = self._is_measured = self._was_profiled = False
        self._compile_us, self._rivals_seen = 0.0, 0
        self._stage = 0
        self._passes_step: float = math.inf

    @classmethod
    def begin(
        cls, case: LiveCase, options: Options, as_region: bool, began_ns: int
    ) -> "LiveRecording | None":
        """With `as_region`, profile from now on, in case no step ever comes.

        The script or the block began at `began_ns`, by `perf_counter_ns`.
        """
        try:
            live = cls(case, options, began_ns)
        except Exception as error:
            case.fail(error)
            return None
        live._start(as_region or options.loop == "none")
        return live

    def _start(self, as_region: bool) -> None:
        self.running.add(self)
        case = self._case
        with self._guarded():
            # The finder comes last, as the others must have heard of a step before it ends.
            listeners: list[Listener] = [self._driver, self._clock, self.finder]
            if case.wants_trace:
                self._file = HistoryFile(case.folder, case.script, case.scenario, self._began_ns)
                self._schedule = Schedule(case.run)
                listeners[1:1] = self._failures, self._generating
            self._watch.listeners = tuple(listeners)
            self._watch.__enter__()
            self._source.on()
            self._driver.tracing.rivals.on()
            self._graphs.__enter__()
            if as_region:
                self._driver.open_region()

    def finish(self, failure: str | None = None, may_train: bool = False) -> None:
        """Store what there is, if the loop ended too soon. `failure` says what cut it short."""
        if self in self.running:
            self._conclude(failure, may_train)
        with suppress(Exception):
            self._driver.tracing.give_up_stranded()

    def _conclude(self, failure: str | None, may_train: bool) -> None:
        driver = self._driver
        with self._guarded():
            self._keep_put_off(self._rivals_have_run())
            driver.stop()
            driver.keep_unfinished(failure, at_end=True)
            self._failures.finish()
        with self._guarded():
            if self._history and self in self.running:
                self._history.finish()
        if self in self.running:
            with self._guarded():
                self._case.may_train &= may_train or self.finder.has_trained or failure is not None
                self._case.conclude(driver.measured, driver.step, failure, driver.obstacle)
        self._end()

    def end_step(self) -> None:
        if self in self.running and self._options.loop != "none":
            try:
                self.finder.end_step()
            except Exception as error:
                self._fail(error)

    def note_uncaught(self, error: BaseException) -> None:
        """Call it while the traceback still keeps the failing frames' tensors alive."""
        self._note_raised(None, error)

    def _note_raised(self, activity: Activity | None, error: BaseException) -> None:
        if self._file and self in self.running and self._failures.is_out_of_memory(error):
            with self._guarded():
                self._failures.note(error, activity, self._step, self.finder.activities)

    # Each step

    @property
    def _step(self) -> int:
        return self._driver.step + len(self._clock.put_off)

    def _step_ended(self, afresh: bool) -> None:
        """Most steps of a long run need nothing but this, so it is kept short."""
        driver, profiled = self._driver, self._rivals_have_run()
        if afresh:
            self._trains = self.finder.evidence > Evidence.MODEL
            self._compile_us = 0.0
        lap = self._clock.lap(afresh, self._trains)
        if self._clock.put_off:
            self._keep_put_off(profiled)
        compile_us = max(self._case.compile_us() - self._compile_us, 0)
        self._compile_us += compile_us
        driver.step = step = 1 if afresh else driver.step + 1
        self._generating.awaits_step = True
        if self.finder.stage != self._stage:
            self._stage = self.finder.stage
            with self._guarded():
                driver.change_leader()
        if afresh or driver.work or step >= self._passes_step:
            with self._guarded():
                self._work_on(lap, afresh, compile_us, profiled)
        elif self._history:
            self._history.add(lap, compile_us, profiled)
            self._shortcut.consider(self._history.generating)
        if (schedule := self._schedule) and self._history:
            now_ns = perf_counter_ns()
            if now_ns >= schedule.look_due_ns or step >= schedule.next_step:
                self._do_chores(schedule, self._history, lap, now_ns)
            if self._shortcut.is_taken and step >= _STEPS_KEPT_SINGLY and not self.on_measured:
                due = min(step * (1 + _MOST_PUT_OFF_SHARE), self._passes_step, schedule.next_step)
                self._clock.make_room(int(due) - step - 1, schedule.look_due_ns - now_ns)
        if self.on_measured and self._is_measured:
            self.on_measured()

    def _rivals_have_run(self) -> bool:
        """Since the last call."""
        rivals = self._driver.tracing.rivals
        have_run = self._was_profiled or rivals.seen != self._rivals_seen
        self._was_profiled, self._rivals_seen = bool(rivals.running), rivals.seen
        return have_run

    def _keep_put_off(self, profiled: bool) -> None:
        put_off, self._clock.put_off = self._clock.put_off, []
        self._driver.step += len(put_off)
        if self._history:
            self._history.add_put_off(put_off, profiled)

    def _work_on(self, lap: Lap, afresh: bool, compile_us: float, profiled: bool) -> None:
        self._shortcut.leave()
        driver, (step_us, _, evaluation_us, _) = self._driver, lap
        driver.last_step_was_ordinary = not (evaluation_us or compile_us or profiled)
        driver.last_step_held_evaluation = bool(evaluation_us) and not (compile_us or profiled)
        driver.tracing.step_seconds = step_us / 1e6
        disturbed = bool(driver.tracer) or self._waits_for_phases()
        driver.tracing.step_ended()
        if afresh:
            self._count_afresh(step_us)
        if self._history:
            self._history.expect_loader(*self.finder.loader_workers)
            self._history.add(lap, compile_us, disturbed or profiled)
        if driver.step >= self._passes_step:
            self._passes_step = math.inf
            driver.start(driver.passes())
        driver.advance()
        self.finder.settled = driver.step > driver.cold_steps
        self._failures.step_ended()
        if self.finder.settled:
            self._stop_listening(self._failures)
        if not driver.work and self._passes_step == math.inf:
            self._is_measured = True
            self._ask_to_trace_again()

    def _waits_for_phases(self) -> bool:
        """Timing phases waits for a GPU several times a step."""
        is_timing = any(isinstance(other, PhaseClock) for other in self._watch.listeners)
        return is_timing and bool(accelerators_in_use())

    def _count_afresh(self, first_call_us: float) -> None:
        driver = self._driver
        driver.count_afresh(first_call_us)
        self._is_measured = False
        self._passes_step = driver.warmups - SETTLING_STEPS if driver.starts_late else math.inf
        if self.finder.has_trained:
            self._stop_listening(self._generating)
        if self._file and self._schedule:
            gauge = memory_gauge(main_device([p for m in driver.models for p in m.parameters()]))
            self._history = History(
                self._file, self._clock, gauge, self._trains, driver.cold_steps, self._schedule.want
            )
            self._history.generating = None if self.finder.has_trained else self._generating

    def _stop_listening(self, listener: Listener) -> None:
        self._watch.listeners = tuple(o for o in self._watch.listeners if o is not listener)

    def _ask_to_trace_again(self) -> None:
        """A lone process has done so by itself. Ranks must agree on the steps first."""
        driver = self._driver
        if (
            self._schedule
            and driver.measured
            and not driver.measured.passes.tracing.steps_are_chosen
        ):
            passes = driver.measured.passes
            is_last = driver.may_repeat or passes.tracing.attempts >= ATTEMPTS
            if not passes.timing.trace_is_typical and not is_last:
                self._schedule.want(None)

    def _do_chores(self, schedule: Schedule, history: History, lap: Lap, now_ns: int) -> None:
        driver, step = self._driver, self._driver.step
        is_measuring = driver.work and step > driver.cold_steps
        if is_measuring and lap[0] < _UNMOVED_BY_A_WRITE_US and step < schedule.next_step:
            return
        with self._guarded():
            steps_needed = SETTLING_STEPS + self._options.steps
            is_free = not driver.work and step + steps_needed < self._passes_step
            schedule.look(step, max(lap[0], 1) / 1e6, now_ns, is_free)
            if step >= schedule.next_step and (appointment := schedule.take(step, is_free)):
                self._trace(appointment.trigger, history)
            history.write_if_due()

    def _trace(self, trigger: Trigger | None, history: History) -> None:
        driver = self._driver
        self._shortcut.leave()
        history.mark("trace", driver.step + SETTLING_STEPS)
        if trigger:
            step_us, loops = history.recent_rounds()
            driver.start(driver.trace_further(trigger, Timing(step_us=step_us, loops=loops)))
        else:
            driver.start(driver.trace_again())
        driver.advance()

    # Ending

    def _end(self) -> None:
        self.running.discard(self)
        self._graphs.__exit__()
        self._schedule, self._passes_step = None, math.inf
        for undo in (
            self._shortcut.leave,
            self._driver.stop,
            self._driver.tracing.close,
            self._watch.__exit__,
            self._source.off,
        ):
            with suppress(Exception):
                undo()
        self._watch.listeners = ()

    def _fail(self, error: Exception) -> None:
        if self in self.running:
            self._end()
            self._case.fail(error)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._driver.tracing.busy(), self._clock.paused():
                yield
        except Exception as error:
            self._fail(error)

    @classmethod
    def make_way_for_another(cls) -> None:
        for outer in list(cls.running):
            outer.finish("tracekit.recording() began")
        if internals.profiler_is_on():
            raise TracekitError(
                "A profiler is already running. Use tracekit.recording() outside it."
            )

    @classmethod
    def _before_fork(cls) -> None:
        for recording in list(cls.running):
            recording._driver.tracing.before_fork()

    @classmethod
    def _leave_child_alone(cls) -> None:
        """A forked process, such as a loader's worker, inherits what it has no part in."""
        for recording in list(cls.running):
            # Closing these would wait for the device, or end the parent's talk with other ranks.
            _inherited.append((recording._driver.work, recording._schedule))
            recording._driver.work = None
            recording._driver.tracing.disown()
            recording._end()


_inherited: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LiveRecording._before_fork, after_in_child=LiveRecording._leave_child_alone
    )
