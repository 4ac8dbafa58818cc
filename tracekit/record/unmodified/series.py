"""What becomes of a loop's steps, in turn: warm-up, trace, count of cost, and timing."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Protocol

import torch
from torch.utils._python_dispatch import _pop_mode, _push_mode

from tracekit.record.machine import device_in_use
from tracekit.record.model.cost import counting_cost
from tracekit.record.model.modules import Discovered, mark_modules, resident
from tracekit.record.options import Options
from tracekit.record.session import Session
from tracekit.record.timing import FEWEST_SAMPLES
from tracekit.record.unmodified.laps import Laps
from tracekit.store.case import ModelCost, Resident

WARMUPS = 3
PATIENCE_IN_CALLS = 256
_COUNTING_ATTEMPTS = 3


class Owner(Protocol):
    def conclude_discovery(self) -> Discovered: ...

    def watch_outermost(self) -> None:
        """Called after another watcher has joined, whose work must lie within the steps."""

    def store_trace(self) -> None: ...


class Series:
    """The steps of one leader. With no session they are only timed.

    `provisional` steps are model calls, which an optimizer's steps may yet outrank.
    """

    def __init__(
        self, owner: Owner, session: Session | None, options: Options, provisional: bool
    ) -> None:
        self.warmups = options.warmups or WARMUPS
        self.boundaries: list[int] = []
        self.discovered: Discovered | None = None
        self.resident: list[Resident] = []
        self.cost: ModelCost | None = None
        self.traced: Laps | None = None
        self.timed: Laps | None = None
        self._owner = owner
        self._session = session
        self._options = options
        self.provisional = provisional
        self._around_call: Callable[[], AbstractContextManager[object]] = nullcontext
        self._calls = 0
        self._fewest_calls = float("inf")
        self._stages = self._run()

    def advance(self) -> bool:
        """Take note that a step has ended. True when no more are needed."""
        if self.traced is not None:
            self._fewest_calls = min(self._fewest_calls, self._calls)
        done = next(self._stages, True)
        self._calls = 0
        return bool(done)

    def model_call(self) -> AbstractContextManager[object]:
        self._calls += 1
        return self._around_call()

    def close(self) -> None:
        self._around_call = nullcontext
        self._stages.close()

    def _run(self) -> Generator[None, None, None]:
        """Resumed at the end of each step, so each `yield` lets one step run."""
        for _ in range(self.warmups - 1):
            self._boundary()
            yield
        if self._session:
            yield from self._trace(self._session)
        else:
            self.discovered = self._owner.conclude_discovery()
        assert self.discovered
        if self.provisional and self.discovered.optimizers:
            yield from self._await_optimizer()
        if self._session:
            self._owner.store_trace()
            yield from self._count(self.discovered)
        self.timed = Laps(device_in_use(self.discovered))
        self.timed.mark()
        for _ in range(self._options.samples or FEWEST_SAMPLES):
            yield
            self.timed.mark()

    def _boundary(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        if self._session:
            with self._session.boundary() as number:
                meanwhile()
            self.boundaries.append(number)

    def _trace(self, session: Session) -> Iterator[None]:
        with ExitStack() as marks:
            with session.boundary() as number:
                self.discovered = self._owner.conclude_discovery()
                marks.enter_context(mark_modules(self.discovered))
                self._owner.watch_outermost()
                self.resident = resident(self.discovered)
                self.traced = Laps(device_in_use(self.discovered))
                self.traced.wait()
                self.traced.mark()
            self.boundaries.append(number)
            for _ in range(self._options.steps):
                yield
                self._boundary(self.traced.mark)

    def _await_optimizer(self) -> Iterator[None]:
        """Gradients may be accumulating, or an evaluation may come before the training."""

        @contextmanager
        def sparing_the_profiler() -> Iterator[None]:
            Session.record_operators(torch.is_grad_enabled())
            try:
                yield
            finally:
                Session.record_operators(True)

        self._around_call = sparing_the_profiler
        for _ in range(PATIENCE_IN_CALLS):
            yield
        self._around_call = nullcontext

    def _count(self, discovered: Discovered) -> Iterator[None]:
        for _ in range(_COUNTING_ATTEMPTS):
            with counting_cost(discovered) as cost, self._counting_calls_only():
                self._owner.watch_outermost()
                yield
            if self._calls <= self._fewest_calls:  # Or the step held an evaluation as well.
                self.cost = cost
                return

    @contextmanager
    def _counting_calls_only(self) -> Iterator[None]:
        """A dispatch mode must not cross the edge of an `inference_mode` block, as a step may."""
        if not self.provisional and not torch.is_inference_mode_enabled():
            yield
            return
        mode = _pop_mode()

        @contextmanager
        def counting() -> Iterator[None]:
            _push_mode(mode)
            try:
                yield
            finally:
                _pop_mode()

        self._around_call = counting
        try:
            yield
        finally:
            self._around_call = nullcontext
            _push_mode(mode)
