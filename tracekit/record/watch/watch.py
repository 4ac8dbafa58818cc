"""Tells listeners what a loop does: model calls, backward passes, updates and batches."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tracekit.marks import phase_listeners
from tracekit.record import internals
from tracekit.record.internals import CompiledCall
from tracekit.record.watch.activities import NO_ARGUMENTS, Activity, Arguments, Listener, Shortcut
from tracekit.record.watch.calls import Call, ModuleCalls, Namer
from tracekit.record.watch.regions import Regions, referred_to
from tracekit.record.watch.stand_ins import StandIn
from tracekit.record.watch.untold import Untold
from tracekit.record.watch.updates import Updates


def _raise(error: Exception) -> None:
    raise error


class Watch:
    """While compiled code runs it steps aside, so that neither the compiler nor its guards see it.

    Only the latest watch that is open is on. A listener's errors go to `on_error`.
    """

    _open: ClassVar[list["Watch"]] = []

    def __init__(self, on_error: Callable[[Exception], None] = _raise) -> None:
        internals.check()
        self.listeners: tuple[Listener, ...] = ()
        self._on_error = on_error
        self._calls = ModuleCalls(self._model_call)
        self._regions = Regions(
            self._calls.thread, self._enter_region, self._leave_region, on_error
        )
        self._region_sources: dict[int, tuple[object, Optimizer | None]] = {}
        self._steps: weakref.WeakKeyDictionary[Any, Callable[[], Optimizer | None]]
        self._steps = weakref.WeakKeyDictionary()
        self._updates = Updates(self._began, self._ended)
        self._is_on = self._times_phases = False
        self._is_aside = True
        self._scaler = self._tap(torch.amp.GradScaler, "step", Activity.SCALED_UPDATE, source=1)
        self._clearing = self._tap(Optimizer, "zero_grad", Activity.CLEARING)
        self._backward = self._tap(*internals.BACKWARD, Activity.BACKWARD)
        self._batches = self._tap(*internals.NEXT_BATCH, Activity.BATCH)
        self._epochs = self._tap(DataLoader, "__iter__", Activity.EPOCH)

    def __enter__(self) -> "Watch":
        if self._open:
            self._open[-1].switch(False)
        self._open.append(self)
        self.switch(True)
        return self

    def __exit__(self, *error: object) -> None:
        if self in self._open:
            self.switch(False)
            self._open.remove(self)
            if self._open:
                self._open[-1].switch(True)

    @property
    def in_model(self) -> bool:
        return self._calls.thread.in_model

    @property
    def in_compiled_code(self) -> bool:
        return threading.get_ident() in self._regions.wrappers

    def open_mark(self) -> str | None:
        """The name of the innermost module's mark on this thread."""
        return self._calls.thread.mark

    def take_updated(self) -> list[int]:
        """The ids of the optimizers whose `step` was told of since the last call."""
        updated = list(self._updates.updated)
        self._updates.updated.clear()
        return updated

    def take_shortcut(self, shortcut: Shortcut, leader: object) -> bool:
        """Call it as `leader` ends a step. False if that is a model whose call was not seen."""
        untold = Untold(shortcut, self._calls, self._updates, self._raised, self._step_back)
        if isinstance(leader, Optimizer):
            self._calls.divert(untold.model_calls())
            self._updates.divert(shortcut, leader)
            self._backward.swap_around(untold.backward)
            self._scaler.swap_around(untold.scaled_update)
        else:
            called = self._calls.latest()
            if called is None or internals.unwrapped(called) is not leader:
                return False
            self._calls.divert(untold.model_calls(called))
        self._batches.swap_around(untold.batches)
        return True

    def leave_shortcut(self) -> None:
        """Go back to telling the listeners of everything."""
        self._calls.divert(None)
        self._updates.divert(None)
        for tap in (self._backward, self._scaler, self._batches):
            tap.swap()

    def mark_modules(self, namer: Namer | None) -> None:
        """Annotate module calls. Updates are then told of once their annotation has closed."""
        self._calls.namer = namer
        self._updates.wait_for_return = namer is not None

    def watch_all_modules(self, everything: bool) -> None:
        """With False, watch only the models seen so far. Their layers then run at full speed."""
        if everything or self._calls.sees_everything:
            self._step_aside()
            self._calls.choose(everything)
            self._step_back()

    @contextmanager
    def timing_phases(self, clock: Listener) -> Iterator[None]:
        """The clock hears everything first, and also of `zero_grad` and `tracekit.phase`."""
        self._time_phases(True)
        self.listeners = (clock, *self.listeners)
        try:
            yield
        finally:
            self.listeners = tuple(other for other in self.listeners if other is not clock)
            self._time_phases(False)

    def _time_phases(self, wanted: bool) -> None:
        self._step_aside()
        self._times_phases = wanted
        self._step_back()

    def switch(self, on: bool) -> None:
        if on == self._is_on:
            return
        self._is_on = on
        if on:
            self._step_back()
        else:
            self._step_aside()
        taps: list[StandIn | Regions] = [self._backward, self._batches, self._epochs, self._regions]
        for tap in taps:
            if on:
                tap.on()
            else:
                tap.off()

    def _step_aside(self) -> None:
        if self._is_aside:
            return
        self._is_aside = True
        self._calls.off()
        self._scaler.off()
        if self._times_phases:
            self._clearing.off()
            phase_listeners.clear()
        self._updates.off()

    def _step_back(self) -> None:
        if not (self._is_on and self._is_aside) or self._regions.wrappers:
            return
        self._is_aside = False
        self._calls.on()
        self._scaler.on()
        if self._times_phases:
            self._clearing.on()
            phase_listeners.append(self._phase_changed)
        self._updates.on()

    def _began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        try:
            for listener in self.listeners:
                listener.began(activity, source, arguments)
        except Exception as error:
            self._on_error(error)

    def _ended(self, activity: Activity, source: Any, result: Any = None) -> None:
        try:
            for listener in self.listeners:
                listener.ended(activity, source, result)
        except Exception as error:
            self._on_error(error)

    def _raised(self, activity: Activity, source: Any, raised: BaseException) -> None:
        try:
            for listener in self.listeners:
                listener.raised(activity, source, raised)
        except Exception as error:
            self._on_error(error)

    def _tap(self, owner: Any, name: str, activity: Activity, source: int = 0) -> StandIn:
        """Tell of each call of a function. Its argument number `source` is the activity's."""
        set_compiler = internals.set_frame_compiler

        def wrap(original: Call) -> Call:
            def tapped(*args: Any, **kwargs: Any) -> Any:
                # After a graph break the compiler is on, and would take the listeners' frames.
                compiler = set_compiler(None)
                try:
                    subject = args[source] if source < len(args) else kwargs.get("optimizer")
                    self._began(activity, subject, (args, kwargs))
                    set_compiler(compiler)
                    try:
                        result = original(*args, **kwargs)
                    except BaseException as error:
                        set_compiler(None)
                        self._raised(activity, subject, error)
                        raise
                    set_compiler(None)
                    self._ended(activity, subject, result)
                    return result
                finally:
                    set_compiler(compiler)

            internals.never_compile(tapped)
            return tapped

        return StandIn.around(owner, name, wrap)

    def _phase_changed(self, name: str, entered: bool) -> None:
        if entered:
            self._began(Activity.PHASE, name, NO_ARGUMENTS)
        else:
            self._ended(Activity.PHASE, name)

    def _model_call(self, model: object, call: Call, args: Any, kwargs: Any) -> Any:
        thread = self._calls.thread
        self._began(Activity.MODEL, model, (args, kwargs))
        thread.in_model = True
        try:
            result = call(*args, **kwargs)
        except BaseException as error:
            thread.in_model = False
            self._step_back()
            self._raised(Activity.MODEL, model, error)
            raise
        thread.in_model = False
        if self._is_aside:
            self._step_back()
        self._ended(Activity.MODEL, model, result)
        return result

    def _enter_region(self, call: CompiledCall) -> None:
        self._step_aside()
        try:
            for listener in self.listeners:
                listener.compiled_code_began(call)
            if self.in_model or internals.in_backward():
                return
            source = getattr(call.function, "__self__", call.function)
            optimizer = self._optimizer_of(call, source)
        except Exception as error:
            self._on_error(error)
            return
        self._region_sources[threading.get_ident()] = source, optimizer
        if source is not optimizer:
            self._began(Activity.MODEL, source, (call.arguments, {}))
        self._calls.thread.in_model = True

    def _leave_region(self) -> None:
        try:
            for listener in self.listeners:
                listener.compiled_code_ended()
        except Exception as error:
            self._on_error(error)
        outermost = self._region_sources.pop(threading.get_ident(), None)
        if outermost is None:
            # Between the compiled blocks of one model there is nothing to see but marks.
            if self._calls.namer or not self.in_model:
                self._step_back()
            return
        source, optimizer = outermost
        self._calls.thread.in_model = False
        self._step_back()
        if source is not optimizer:
            self._ended(Activity.MODEL, source)
        if optimizer is not None:
            self._began(Activity.UPDATE, optimizer, NO_ARGUMENTS)
            self._ended(Activity.UPDATE, optimizer)

    def _optimizer_of(self, call: CompiledCall, source: Any) -> Optimizer | None:
        """The optimizer that a compiled function is taken to step: the last that it refers to."""
        if source not in self._steps:
            found = [o for o in referred_to(call) if isinstance(o, Optimizer)]
            self._steps[source] = weakref.ref(found[-1]) if found else lambda: None
        return self._steps[source]()
