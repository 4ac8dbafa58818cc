"""Catches module calls without changing which code runs.

Hooks will not do: they switch off the fused transformer path, and torch.compile warns of them,
traces them and guards on them. Instead a descriptor stands in for the first thing that calling
a module looks up. It sits on classes, so no copy or saved file of a model holds it.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from tracekit.record import internals
from tracekit.record.internals import MODULE_CALL
from tracekit.record.watch.stand_ins import StandIn

Call = Callable[..., Any]
Namer = Callable[[nn.Module], str | None]


class ThreadState(threading.local):
    in_model = False
    ignores_regions = False
    mark: str | None = None  # The innermost that is open.


class _Descriptor:
    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A class that is pickled whole gets what torch's own have here."""
        return type(None), ()


class _Bound(_Descriptor, property):
    """Gives a function bound to the module, and runs no Python to do so."""


class ModuleCalls(_Descriptor):
    """Hands each model call to `around`, and annotates every call that `namer` has a name for."""

    def __init__(self, around: Callable[[object, Call, Any, Any], Any]) -> None:
        self.namer: Namer | None = None
        self.latest: Callable[[], nn.Module | None] = lambda: None  # With its wrapper, if any.
        self.thread = ThreadState()
        self.sees_everything = True
        self.watches_layers = True  # Which compiled code might then see.
        self._around = around
        self._diverted: Call = self.call
        self._stand_ins = [StandIn(nn.Module, MODULE_CALL, self)]
        self._has_state: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()

    def choose(self, everything: bool) -> None:
        """While off, choose all modules, or only the classes of the models seen so far."""
        models = [module for module, is_model in self._has_state.items() if is_model]
        self.sees_everything = everything or not models
        classes = (nn.Module,) if self.sees_everything else tuple(set(map(type, models)))
        self._stand_ins = [StandIn(kind, MODULE_CALL, self) for kind in classes]
        self.watches_layers = self.sees_everything or any(
            isinstance(layer, classes) and layer is not model
            for model in models
            for layer in model.modules()
        )

    def divert(self, call: Call | None) -> None:
        """Have outermost calls go to `call`, which may hand them back to this class's."""
        self._diverted, direct = call or self.call, None
        if call and not self.watches_layers:
            direct = _Bound(partial(MethodType, call), self.__set__)
        for stand_in in self._stand_ins:
            stand_in.swap(direct)

    def on(self) -> None:
        for stand_in in self._stand_ins:
            stand_in.on()

    def off(self) -> None:
        for stand_in in self._stand_ins:
            stand_in.off()

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        if self.namer is None and self.thread.in_model:
            return module.__dict__.get(MODULE_CALL)
        return MethodType(self._diverted, module)

    def __set__(self, module: nn.Module, compiled: object) -> None:
        vars(module)[MODULE_CALL] = compiled

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_being_traced():
            return internals.call_of(module)(*args, **kwargs)
        if self.thread.in_model or not self._is_model(module) or internals.in_backward():
            return self._marked(module, *args, **kwargs)
        self.latest = weakref.ref(module)
        return self._around(
            internals.unwrapped(module), partial(self._marked, module), args, kwargs
        )

    def _marked(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        name = self.namer and self.namer(module)
        if name is None:
            return internals.call_of(module)(*args, **kwargs)
        thread, mark = self.thread, internals.open_mark(name)
        outer, thread.mark = thread.mark, name
        try:
            return internals.call_of(module)(*args, **kwargs)
        finally:
            thread.mark = outer
            internals.close_mark(mark)

    def _is_model(self, module: nn.Module) -> bool:
        """Losses and transforms are modules too, but have no weights."""
        known = self._has_state.get(module)
        if known is None:
            known = self._has_state[module] = not internals.is_replica(module) and (
                next(module.parameters(), None) is not None
                or isinstance(module, torch.jit.ScriptModule)
                # A quantized layer keeps its weights packed, and not as parameters.
                or any(".quantized." in type(member).__module__ for member in module.modules())
            )
        return known
