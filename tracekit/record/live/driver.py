"""Drives passes from the steps of a loop that someone else runs."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from tracekit.record import internals
from tracekit.record.devices import accelerators_in_use
from tracekit.record.driver import Driver
from tracekit.record.history.clock import StepClock
from tracekit.record.live.case import LiveCase, Measured
from tracekit.record.live.steps import Evidence, StepFinder
from tracekit.record.live.tracing import HELD_BY_ANOTHER_THREAD, RIVAL, LiveTracing
from tracekit.record.options import Options
from tracekit.record.passes import Passes
from tracekit.record.ranks import rank_and_size
from tracekit.record.timing import Steps
from tracekit.record.trace_pass import trace_steps
from tracekit.record.tracer import Capture, Tracer
from tracekit.record.watch.activities import Activity, Arguments, Listener
from tracekit.record.watch.watch import Watch
from tracekit.store.case import Timing, Trigger

WARMUPS = 3
# Traces that start in the midst of a run begin this many steps ahead of those that they keep.
SETTLING_STEPS = 2
_STARTS_A_STEP = (Activity.MODEL, Activity.BACKWARD, Activity.UPDATE)
_MOST_TRACED_EVALUATION_CALLS = 16


class LiveDriver(Driver, Listener):
    """Runs one piece of `work` at a time, and listens to the loop only while it has any.

    `guarded` goes around whatever it does outside `advance`. `obstacle` last got in a trace's way.
    """

    endless = False

    def __init__(
        self,
        watch: Watch,
        finder: StepFinder,
        clock: StepClock,
        case: LiveCase,
        options: Options,
        guarded: Callable[[], AbstractContextManager[None]],
    ) -> None:
        asked = WARMUPS if options.warmups is None else options.warmups
        self.warmups = asked if options.from_step is None else options.from_step
        self.cold_steps = min(asked, self.warmups)
        self.starts_late = self.warmups > self.cold_steps + SETTLING_STEPS + 1
        self.watch = watch
        self.tracing = LiveTracing(watch, finder, self.interrupt)
        self.work: Steps[None] | None = None
        self.measured: Measured | None = None
        self.obstacle: str | None = None
        self.last_step_was_ordinary, self.last_step_held_evaluation = True, False
        self.models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._finder, self._clock, self._case = finder, clock, case
        self._options, self._guarded = options, guarded
        self._awaited = 0
        self._further: tuple[Trigger, Timing] | None = None

    # What the passes ask

    @property
    def tracer(self) -> Tracer | None:
        return self.tracing.tracer

    @property
    def wants_trace(self) -> bool:
        return self._case.wants_trace

    @property
    def may_repeat(self) -> bool:
        return rank_and_size() is None

    @property
    def held_evaluation(self) -> bool:
        return self.last_step_held_evaluation

    @property
    def was_ordinary(self) -> bool:
        return self.last_step_was_ordinary

    @property
    def loader_workers(self) -> tuple[int, int]:
        return self._finder.loader_workers

    def accelerators(self) -> list[torch.device]:
        return accelerators_in_use(p for model in self.models for p in model.parameters())

    def open_tracer(self) -> bool:
        if self.tracing.is_blocked:
            return False
        self.tracing.open(self.step)
        return self.tracer is not None

    def take_tracer(self) -> Tracer | None:
        return self.tracing.take()

    def keep(self, capture: Capture) -> None:
        self._case.store(capture, self.measured)

    # Work

    def start(self, work: Steps[None]) -> None:
        """It goes as far as it can at the next `advance`."""
        self.stop()
        self.work, self._awaited = work, 1
        if self not in self.watch.listeners:
            self.watch.listeners = (self, *self.watch.listeners)

    def stop(self) -> None:
        work, self.work = self.work, None
        if work:
            work.close()

    def advance(self) -> None:
        """A step has ended."""
        self._awaited -= 1
        if self.work and not self._awaited:
            self._awaited = next(self.work, 0)
            if not self._awaited:
                self.work = None
                self.watch.listeners = tuple(o for o in self.watch.listeners if o is not self)
                self.watch.watch_all_modules(False)

    def count_afresh(self, first_call_us: float) -> None:
        """The first step has ended, or what went before has turned out to be part of it."""
        self.stop()
        self.watch.watch_all_modules(True)
        passes, finder = Passes(self, self._options), self._finder
        passes.timing.first_call_us = first_call_us
        self.measured = Measured(passes, finder.evidence, finder.leader_name, finder.optimizers)
        if self.starts_late or self._further:
            self._further = None
            if tracer := self.take_tracer():
                tracer.abandon()
        if self.starts_late:
            self.start(self._let_steps_pass(self.cold_steps + 1))
            return
        if self.tracer and self.tracer.first_step == 0:
            self.tracer.merge_steps()
        elif self.tracer:
            self.tracer.count_from(1)
        self.start(self.passes())

    def change_leader(self) -> None:
        """Another optimizer has taken over, and its steps must not be pooled with those so far."""
        assert self.measured
        if not self._further and (tracer := self.take_tracer()):
            tracer.abandon()
        if self.measured.passes.timing.profiled_step_us:
            self._case.note_later_stage(self.step - 1, self._finder.leader_name)
            if self.work and not self._further:
                self.start(self._let_steps_pass(1))
                self._case.store_timing(self.measured)
        else:
            passes, evidence, *_ = self.measured
            self.measured = Measured(passes, evidence, self._finder.leader_name)

    def _let_steps_pass(self, count: int) -> Steps[None]:
        yield count

    def passes(self) -> Steps[None]:
        assert self.measured
        if self.wants_trace and not self.tracer:
            self.open_tracer()
        yield from self.measured.passes.run()
        self._case.store_timing(self.measured)

    def trace_again(self) -> Steps[None]:
        """In place of the first trace, on steps that all ranks have agreed on."""
        assert self.measured
        tracing = self.measured.passes.tracing
        tracing.attempts += 1
        self.open_tracer()
        if traced := (yield from trace_steps(self, self._options.steps, SETTLING_STEPS)):
            tracing.accept(traced)
            self._case.store_timing(self.measured)

    def trace_further(self, trigger: Trigger, timing: Timing) -> Steps[None]:
        """Beside the first trace. `timing` has the steps just before."""
        assert self.measured
        if not self.open_tracer():
            return
        self._further = trigger, timing
        traced = yield from trace_steps(self, self._options.steps, SETTLING_STEPS)
        self._further = None
        if traced:
            timing.profiled_step_us = traced.step_us
            self._case.store_further(traced.capture, self.measured, trigger, timing)

    # Following the loop

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        if activity not in _STARTS_A_STEP:
            return
        finder, clock = self._finder, self._clock
        if isinstance(source, torch.nn.Module):
            self.models.add(source)
        if clock.first_step_ns is None and self._traces_from_the_start:
            with self._guarded():
                self._open_at_first_step()
        in_training = finder.evidence > Evidence.MODEL and finder.is_between_activities
        if self.tracer and in_training and clock.unusual_calls > _MOST_TRACED_EVALUATION_CALLS:
            self.interrupt("an evaluation began")

    @property
    def _traces_from_the_start(self) -> bool:
        return self.wants_trace and self._options.loop != "none" and not self.starts_late

    def _open_at_first_step(self) -> None:
        """A loop may end after any step, so even the warm-up is traced."""
        if self.tracer and self.tracer.session.is_ours:
            self.tracer.count_from(0)
        elif not self.tracing.take():
            self.open_tracer()

    # Traces that no pass asked for

    def open_region(self) -> None:
        """Profile from now on, in case no step ever comes."""
        if self.wants_trace and not self.starts_late and not self.tracing.is_blocked:
            self.tracing.open(0, bounded=self._options.loop != "none")
            if not torch.cuda.is_initialized():
                internals.when_cuda_starts(self._reopen_region)

    def _reopen_region(self) -> None:
        """A profiler with CUDA would have started the driver, fixing the choice of GPUs."""
        if not self._finder.activities and (tracer := self.tracing.take()):
            with self._guarded():
                tracer.abandon()
                self.tracing.open(0, bounded=self._options.loop != "none", accelerator="cuda")

    def interrupt(self, reason: str) -> None:
        if not self._further and (self.tracer or reason in (RIVAL, HELD_BY_ANOTHER_THREAD)):
            self.obstacle = reason
        with self._guarded():
            self.keep_unfinished(reason, at_end=False)

    def keep_unfinished(self, reason: str | None, at_end: bool) -> None:
        """The steps so far are better than nothing, should no more come."""
        if (tracer := self.tracing.take()) is None:
            return
        evidence = self._finder.evidence
        # A lone call's loss, and whatever else belongs to it, come after it.
        is_lone_call = evidence is Evidence.MODEL and self.step == 1 and at_end
        if evidence is Evidence.NOTHING or is_lone_call:
            tracer.merge_steps()
        else:
            tracer.make_do(drop_first=self.warmups > 0)
        if self._further and self.measured:
            if capture := tracer.finish():
                self._case.store_further(capture, self.measured, *self._further)
        elif not self._case.would_store(tracer.steps, tracer.is_warm, self.measured):
            tracer.abandon()
        elif capture := tracer.finish(as_region=evidence is Evidence.NOTHING):
            self._case.store(capture, self.measured, reason)
