"""Noticing where steps end in code that knows nothing of tracekit."""

import enum
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.optim import Optimizer

from tracekit.record.model.calls import Region, Watcher

_MOST_SOURCES = 1000


class Evidence(enum.IntEnum):
    """What can end a step. Each kind outranks those before it."""

    NOTHING = 0
    MODEL = 1
    OPTIMIZER = 2
    USER = 3


class Listener(Protocol):
    def model_call(self) -> AbstractContextManager[object]:
        """Is entered around each top-level call of a model."""

    def step_ended(self, first: bool) -> None:
        """`first` says that steps are now counted afresh, on better evidence."""


class StepFinder(Watcher):
    """Ends a step when the leading optimizer has stepped or, with none, the leading model returned.

    The leader is the one that appeared last, so a step holds a whole round of two optimizers, or
    of an encoder and a decoder. Once `settled`, only better evidence changes the leader.
    """

    def __init__(self, listener: Listener) -> None:
        self.evidence = Evidence.NOTHING
        self.settled = False
        self._listener = listener
        self._thread = threading.get_ident()
        self._known: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._leader = 0
        self._in_model = False
        self._in_compiled_code = False
        self._stepped_in_compiled_code: Optimizer | None = None

    def notice(self, evidence: Evidence, source: object) -> None:
        if evidence < self.evidence:
            return
        first = evidence > self.evidence
        if first:
            self.evidence, self.settled = evidence, False
            self._known.clear()
        if self._known.get(id(source)) is not source:
            # Where every step makes a new model or optimizer, each takes over from the last.
            succeeds = self._leader not in self._known or len(self._known) > _MOST_SOURCES
            self._known[id(source)] = source
            if succeeds or not self.settled:
                self._leader = id(source)
                first = first or not succeeds
        if id(source) == self._leader:
            self._listener.step_ended(first)

    def module_call(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        # Losses and transforms are modules too, but hold no state.
        if not self._at_top_level() or not _has_state(module):
            return call()
        with self._model_call(module):
            return call()

    @contextmanager
    def compiled_call(self, region: Region) -> Iterator[None]:
        at_top_level = self._at_top_level()
        self._in_compiled_code = True
        try:
            if at_top_level:
                with self._model_call(getattr(region.function, "__self__", region.function)):
                    yield
            else:
                yield
        finally:
            self._in_compiled_code = False

    def optimizer_stepped(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """A post-hook. It runs inside the optimizer's annotation, so the step ends on return."""
        if torch.compiler.is_compiling() or self._in_compiled_code:
            self._stepped_in_compiled_code = optimizer
            return
        stepping = sys._getframe(1)
        if not self._on_the_loop() or _is_nested(stepping):
            return
        if sys.getprofile() is not None:  # cProfile holds the only hook on returns.
            self.notice(Evidence.OPTIMIZER, optimizer)
            return

        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if event == "return" and frame is stepping:
                sys.setprofile(None)
                self.notice(Evidence.OPTIMIZER, optimizer)

        sys.setprofile(on_event)

    @contextmanager
    def _model_call(self, model: object) -> Iterator[None]:
        self._in_model = True
        try:
            with self._listener.model_call():
                yield
        finally:
            self._in_model = False
        optimizer, self._stepped_in_compiled_code = self._stepped_in_compiled_code, None
        if optimizer is None:
            self.notice(Evidence.MODEL, model)
        else:
            self.notice(Evidence.OPTIMIZER, optimizer)

    def _on_the_loop(self) -> bool:
        """The profiler belongs to one thread, and cannot be stopped in these two places."""
        if threading.get_ident() != self._thread or torch._C._current_graph_task_id() != -1:
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def _at_top_level(self) -> bool:
        return not self._in_model and self._on_the_loop()


class RegionWatcher(Watcher):
    """The finder's view of compiled calls.

    A step must end outside all other watchers' work. That takes the last watcher for module
    calls, and the first for compiled regions.
    """

    def __init__(self, finder: StepFinder) -> None:
        self._finder = finder

    def compiled_region(self, region: Region) -> AbstractContextManager[object]:
        return self._finder.compiled_call(region)


# A compiled optimizer runs its hooks with the compiler on.
eval_frame.skip_code(StepFinder.optimizer_stepped.__code__)


def _has_state(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or isinstance(module, torch.jit.ScriptModule)


def _is_nested(stepping: FrameType) -> bool:
    """Whether this optimizer was stepped by another, or by its own subclass."""
    frame = stepping.f_back
    while frame is not None and frame.f_code is not stepping.f_code:
        frame = frame.f_back
    return frame is not None
