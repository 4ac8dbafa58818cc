"""Notices when compiled code starts and stops running, so that the watch can step aside."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tracekit.record import internals
from tracekit.record.internals import CompiledCall
from tracekit.record.watch.calls import ThreadState
from tracekit.record.watch.stand_ins import AfterImport, StandIn


class Regions:
    """Calls `entered` and `left` around each outermost compiled call that is not ignored."""

    def __init__(
        self,
        thread: ThreadState,
        entered: Callable[[CompiledCall], None],
        left: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.wrappers: dict[int, FrameType] = {}
        self._thread = thread
        self._entered, self._left, self._on_error = entered, left, on_error
        self._stand_in: StandIn | None = None
        self._waiting: AfterImport | None = None

    def on(self) -> None:
        self._waiting = AfterImport(internals.COMPILER, self._stand_in_for_switch)

    def off(self) -> None:
        self.wrappers.clear()
        if self._waiting:
            self._waiting.cancel()
        if self._stand_in:
            self._stand_in.off()

    def _stand_in_for_switch(self) -> None:
        try:
            self._stand_in = StandIn.around(*internals.compiler_switch(), self._switch)
        except Exception as error:
            self._on_error(error)
        else:
            self._stand_in.on()

    def _switch(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def switch(callback: Any) -> Any:
            if self._thread.ignores_regions:
                return original(callback)
            # With no compiler on, the frames that start from here stay out of its hands.
            previous = internals.set_frame_compiler(None)
            try:
                self._follow(internals.calling_frame(), callback)
            finally:
                original(callback)
            return previous

        internals.never_compile(switch)
        return switch

    def _follow(self, caller: FrameType, callback: Any) -> None:
        thread = threading.get_ident()
        wrapper = self.wrappers.get(thread)
        if wrapper is None and callback is not None:
            self.wrappers[thread] = caller
            self._entered(internals.compiled_call(caller))
        elif wrapper is caller and callback is None:
            del self.wrappers[thread]
            self._left()


def referred_to(call: CompiledCall) -> Iterator[nn.Module | Optimizer]:
    """The modules and optimizers of a compiled call, in which no call can be seen."""
    function = call.function
    values = [getattr(function, "__self__", function), *internals.leaves(call.arguments)]
    if inspect.isfunction(function):
        with suppress(ValueError):  # A closure's variable may not be assigned yet.
            variables = inspect.getclosurevars(function)
            values += [*variables.nonlocals.values(), *variables.globals.values()]
    for value in values:
        # `torch.compile(optimizer.step)` wraps a bound method, or a scheduler's wrapper of one.
        if inspect.ismethod(value):
            value = value.__self__
        elif type(value) is weakref.ref:
            value = value()
        if isinstance(value, nn.Module | Optimizer):
            yield value
