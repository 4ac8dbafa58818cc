"""Recording a loop that someone else runs, without ever getting in its way."""

import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tracekit.errors import TracekitError
from tracekit.record.model.calls import watching
from tracekit.record.model.modules import Discovered, discovering
from tracekit.record.options import Options
from tracekit.record.session import Session
from tracekit.record.unmodified.live_case import LiveCase
from tracekit.record.unmodified.series import PATIENCE_IN_CALLS, Series
from tracekit.record.unmodified.steps import Evidence, RegionWatcher, StepFinder


class LiveRecording:
    """Fills `case` from `start` until it has enough, or until `finish`.

    Its own failures end it and are left in `case`; they never reach the loop.
    """

    running: ClassVar["weakref.WeakSet[LiveRecording]"] = weakref.WeakSet()

    def __init__(self, case: LiveCase, options: Options) -> None:
        self._case = case
        self._options = options
        self._finder = StepFinder(self)
        self._hook, self._watch, self._region_watch = ExitStack(), ExitStack(), ExitStack()
        self._discovery: ExitStack | None = None
        self._discovered = Discovered()
        self._session: Session | None = None
        self._series: Series | None = None
        self._first_call: int | None = None
        self._calls_without_gradients = 0

    def start(self, *, profile_now: bool = True) -> None:
        """Without `profile_now`, profiling waits for `profile`, a model call or a step."""
        self.running.add(self)
        self._hook.enter_context(register_optimizer_step_post_hook(self._finder.optimizer_stepped))
        self._watch_models()
        if profile_now:
            self.profile()

    def profile(self) -> None:
        if self in self.running and self._case.wants_trace and self._session is None:
            cuda = self._options.device != "cpu" and torch.cuda.is_available()
            self._session = Session(cuda, on_rival=self._make_way)

    def step(self) -> None:
        """End a step here. Once this is called, optimizers and models no longer end steps."""
        self._finder.notice(Evidence.USER, self)

    def finish(self, failure: str | None = None) -> None:
        """Store what there is, if the loop ended too soon. `failure` says what cut it short."""
        if self not in self.running:
            return
        with self._guarded():
            if self._series:
                self._series.close()
            if self._session:
                if failure and not self._series:
                    raise TracekitError(f"No step had ended when {failure}.")
                self.store_trace(failure)
            if self._series:
                self._case.store_timing(self._series)
        self._end()

    def model_call(self) -> AbstractContextManager[object]:
        if self._first_call is None and self._finder.evidence is Evidence.NOTHING:
            with self._guarded():
                self.profile()
                if self._session:
                    with self._session.boundary() as self._first_call:
                        pass
        self._calls_without_gradients += not torch.is_grad_enabled()
        if self._calls_without_gradients > PATIENCE_IN_CALLS:
            self.finish()  # Training is over, and what follows must not be slowed.
            if self._options.stop_early:
                raise SystemExit(0)
        return self._series.model_call() if self._series else nullcontext()

    def step_ended(self, first: bool) -> None:
        if self not in self.running:
            return
        self._calls_without_gradients = 0
        done = False
        with self._guarded():
            if first:
                self._begin_series()
            if self._series and self._series.advance():
                self._case.store_timing(self._series)
                self._series, done = None, True
                self._watch.close()
                self._region_watch.close()
        if done and self._finder.evidence is not Evidence.MODEL:  # Or an optimizer may yet come.
            self._end()
        if self._options.stop_early and (done or self not in self.running):
            raise SystemExit(0)

    def conclude_discovery(self) -> Discovered:
        if self._discovery:
            self._discovery.close()
            self._discovery = None
        return self._discovered

    def watch_outermost(self) -> None:
        self._watch.close()
        self._watch.enter_context(watching(self._finder))

    def store_trace(self, failure: str | None = None) -> None:
        assert self._session
        self._finder.settled = True
        self._case.store_trace(
            self._session, self._series, self._first_call, self.conclude_discovery(), failure
        )
        self._session = self._first_call = None
        self._case.counts_all_cpu_memory = False  # Of any later session.

    def _watch_models(self) -> None:
        self._region_watch.close()
        self._region_watch.enter_context(watching(RegionWatcher(self._finder)))
        if self._discovery is None:
            self._discovery = ExitStack()
            self._discovered = self._discovery.enter_context(discovering())
        self.watch_outermost()

    def _begin_series(self) -> None:
        if self._series:
            self._series.close()
        self.profile()
        self._watch_models()
        provisional = self._finder.evidence is Evidence.MODEL
        self._series = Series(self, self._session, self._options, provisional)

    def _make_way(self) -> None:
        self.finish("the script started a profiler of its own")

    def _end(self) -> None:
        self.running.discard(self)
        with suppress(Exception), ExitStack() as undo:
            undo.callback(self._hook.close)
            undo.callback(self._watch.close)
            undo.callback(self._region_watch.close)
            undo.callback(self.conclude_discovery)
            if self._session:
                undo.callback(self._session.stop)
            if self._series:
                undo.callback(self._series.close)
        self._session = self._series = None
        self._discovered = Discovered()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end()
            self._case.fail(error)

    @classmethod
    def _leave_child_alone(cls) -> None:
        """A forked process, such as a loader's worker, inherits what it has no part in."""
        for recording in list(cls.running):
            if recording._session:
                recording._session.disown()
            recording._session = None
            recording._end()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LiveRecording._leave_child_alone)
