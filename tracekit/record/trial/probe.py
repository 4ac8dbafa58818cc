"""Counts and times a trial's steps, and ends it when it has shown what was asked."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from tracekit.record import internals
from tracekit.record.devices import Laps, accelerators_in_use, profiled_accelerator, wait_for
from tracekit.record.history.gauges import Starvation
from tracekit.record.live.hints import may_go_on_to_train
from tracekit.record.live.steps import Evidence, StepFinder
from tracekit.record.machine import seed_everything
from tracekit.record.messages import Job
from tracekit.record.objects import live_instances
from tracekit.record.session import Session
from tracekit.record.timing import Step
from tracekit.record.trial.messages import TRACE_FILE, TRACED_STEPS, Report, Trial
from tracekit.record.trial.results import Sampler
from tracekit.record.trial.surveyor import Surveyor
from tracekit.record.watch.activities import Activity, Arguments, Listener
from tracekit.record.watch.watch import Watch
from tracekit.remedies.survey import LoopKind

_SEED = 0
_STEPS_TO_SETTLE = 3
_ANY_LOOP = {Evidence.MODEL, Evidence.BACKWARD, Evidence.OPTIMIZER}


class Probe(Listener):
    def __init__(self, job: Job, trial: Trial, end: Callable[[], NoReturn]) -> None:
        self._trial, self._end = trial, end
        self._is_scenario = job.case is not None
        self._seeks_training = trial.loop is None and job.options.loop != "inference"
        self._trace_file = Path(job.trial or "", TRACE_FILE)
        self._report = Report()
        self._laps: Laps | None = None
        self._starvation: Starvation | None = None
        self._compile_us: list[float] = []
        self._warm_at = 0.0
        self._waiting_until: float | None = None
        self._session: Session | None = None
        self._traced = 0
        seed_everything(_SEED)
        self._watch = Watch()
        self._finder = StepFinder(self._step_ended, _accepted(job, trial))
        self._sampler = Sampler(trial) if trial.samples else None
        self._surveyor = Surveyor(job.script) if trial.loop is None else None
        self._observers: list[Sampler | Surveyor]
        self._observers = [one for one in (self._sampler, self._surveyor) if one]
        self._listeners: list[Listener] = [*self._observers, self._finder]
        self._watch.listeners = (self,)
        self._watch.__enter__()
        os.register_at_fork(after_in_child=lambda: self._watch.switch(False))

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        if activity is Activity.EPOCH and source.num_workers > self._report.workers:
            self._report.workers = source.num_workers
            self._report.queue = source.num_workers * (source.prefetch_factor or 0)
        for listener in self._listening():
            listener.began(activity, source, arguments)

    def ended(self, activity: Activity, source: Any, result: Any) -> None:
        for listener in self._listening():
            listener.ended(activity, source, result)

    def raised(self, activity: Activity, source: Any, error: BaseException) -> None:
        for listener in self._listening():
            listener.raised(activity, source, error)

    def compiled_code_began(self, call: internals.CompiledCall) -> None:
        for listener in self._listeners:
            listener.compiled_code_began(call)

    def _listening(self) -> list[Listener]:
        """The compiler runs backward passes of its own, on tensors that have no values."""
        return [] if internals.is_being_traced() else self._listeners

    def scenario_began(self, generator: Any) -> None:
        if self._surveyor:
            self._surveyor.scenario = generator

    def drive(self, step: Step) -> NoReturn:
        while True:
            result = step()
            if self._sampler:
                self._sampler.returned(result)
            self._step_ended(afresh=False)

    def _step_ended(self, afresh: bool) -> None:
        trial, report = self._trial, self._report
        if self._session:
            self._traced += 1
            if self._traced == TRACED_STEPS:
                self._end()
            return
        if afresh or not self._laps:
            self._laps = Laps(accelerators_in_use(), waiting=False)
            self._starvation = Starvation()
            self._compile_us, self._waiting_until, report.steps = [], None, 0
        self._laps.mark()
        self._compile_us.append(internals.compile_us())
        report.steps += 1
        for observer in self._observers:
            observer.step_ended(afresh)
        if report.steps == min(_STEPS_TO_SETTLE, trial.steps):
            self._settle()
        has_run_long_enough = not trial.seconds or time.monotonic() - self._warm_at > trial.seconds
        if report.steps >= trial.steps and has_run_long_enough and not self._may_train_later():
            self._listeners = [self._finder]
            if not (trial.traces and self._begin_trace()):
                self._end()

    def _settle(self) -> None:
        self._warm_at = time.monotonic()
        self._finder.settled = True
        if self._observers:
            return
        if self._is_scenario:
            self._watch.switch(False)
        else:
            self._watch.watch_all_modules(False)

    def _may_train_later(self) -> bool:
        """A loop with no optimizer may be an evaluation, or gradients being accumulated."""
        evidence = self._finder.evidence
        if self._is_scenario or not self._seeks_training or evidence is Evidence.OPTIMIZER:
            return False
        if self._waiting_until is None:
            signs = may_go_on_to_train(has_backward=evidence is Evidence.BACKWARD)
            self._waiting_until = time.monotonic() + (self._trial.patience if signs else 0)
        return time.monotonic() < self._waiting_until

    def _begin_trace(self) -> bool:
        if not internals.profiler_is_on():
            self._session = Session(profiled_accelerator())
        return self._session is not None

    def report(self) -> Report:
        report = self._report
        report.starved = self._starvation.share() if self._starvation else 0.0
        self._watch.switch(False)
        wait_for(accelerators_in_use())
        if self._session and self._session.is_ours and self._traced == TRACED_STEPS:
            self._session.stop(self._trace_file)
            report.held_bytes = _held_bytes()
        report.steps += self._traced
        if self._laps:
            totals = self._compile_us
            spans = zip(self._laps.times_us(), totals, totals[1:], strict=False)
            report.step_us = [us if before == after else None for us, before, after in spans]
        report.compile_us = internals.compile_us()
        if torch.cuda.is_initialized():
            gpus = range(torch.cuda.device_count())
            report.device_peak_bytes = max(map(torch.cuda.max_memory_allocated, gpus)) or None
            report.device_reserved_bytes = max(map(torch.cuda.max_memory_reserved, gpus)) or None
        if self._sampler:
            report.results = self._sampler.results(self._finder.has_trained)
        if self._surveyor and report.steps:
            loop = "scenario" if self._is_scenario else self._finder.evidence.name.lower()
            report.survey = self._surveyor.survey(cast(LoopKind, loop))
        return report


def _accepted(job: Job, trial: Trial) -> set[Evidence]:
    if job.case is not None:
        return set()
    if trial.loop:
        return {Evidence[trial.loop.upper()]}
    if job.options.loop == "inference":
        return {Evidence.MODEL}
    return _ANY_LOOP - {Evidence.MODEL} if job.options.loop == "training" else _ANY_LOOP


def _held_bytes() -> int:
    """Of the CPU's tensors that Python can reach."""
    sizes = {}
    for tensor in _live_tensors():
        with suppress(RuntimeError, NotImplementedError, ValueError):  # It has no storage.
            if tensor.device.type == "cpu":
                storage = tensor.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
    sizes.pop(0, None)
    return sum(sizes.values())


def _live_tensors() -> Iterator[Tensor]:
    for item in live_instances(Tensor):
        if type(item) in (Tensor, torch.nn.Parameter):
            yield item
            if item.is_leaf and item.grad is not None:
                yield item.grad
