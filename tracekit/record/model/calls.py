"""Watches module calls without changing which code runs.

Hooks will not do: they switch off the fused transformer path, and torch.compile warns of them,
traces them and guards on them. Instead the watch stands in for `Module._compiled_call_impl`,
the first thing that calling a module looks up. It steps aside for as long as a compiled region
runs, so neither the compiler nor its guards ever see it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch._dynamo import eval_frame

_SLOT = "_compiled_call_impl"


class Region(NamedTuple):
    """A call of compiled code. `settings` are Inductor's, and empty with another backend."""

    function: object
    args: object
    settings: dict[str, Any]


class Watcher:
    """Override what is of interest, and pass an instance to `watching`."""

    def module_call(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """Stands in for a module call outside compiled regions. `call()` carries it out."""
        return call()

    def compiled_region(self, region: Region) -> AbstractContextManager[object]:
        """Is entered for as long as a compiled function or module runs."""
        return nullcontext()


class _Interceptor:
    """A descriptor, so that it also comes before the value that `Module.compile` stores."""

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self._set_eval_frame = eval_frame._maybe_set_eval_frame
        self._region_frame: FrameType | None = None
        self._region = ExitStack()

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        return None if module is None else partial(self._call, module)

    def __set__(self, module: nn.Module, compiled: object) -> None:
        vars(module)[_SLOT] = compiled

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(vars(module).get(_SLOT) or module._call_impl, *args, **kwargs)
        for watcher in self.watchers:
            call = partial(watcher.module_call, module, call)
        return call()

    def add(self, watcher: Watcher) -> None:
        self.watchers = [*self.watchers, watcher]
        self._update()

    def remove(self, watcher: Watcher) -> None:
        self.watchers = [other for other in self.watchers if other is not watcher]
        self._region.close()  # The watch may end inside a region, as in an optimizer's hook.
        if not self.watchers:
            self._region_frame = None
        self._update()

    def _update(self) -> None:
        setattr(nn.Module, _SLOT, self if self.watchers and not self._region_frame else None)
        switch = self._switch_compiler if self.watchers else self._set_eval_frame
        vars(eval_frame)["_maybe_set_eval_frame"] = switch

    def _switch_compiler(self, callback: Any) -> Any:
        """torch.compile's wrapper calls this from one frame, before and after the function."""
        caller = sys._getframe(1)
        if self._region_frame is None and callback is not None:
            self._enter_region(caller)
        previous = self._set_eval_frame(callback)
        if caller is self._region_frame and callback is None:
            self._leave_region()
        return previous

    def _enter_region(self, wrapper: FrameType) -> None:
        variables = wrapper.f_locals
        settings = getattr(variables.get("self"), "compiler_config", None) or {}
        region = Region(variables.get("fn"), variables.get("args"), settings)
        for watcher in self.watchers:
            self._region.enter_context(watcher.compiled_region(region))
        self._region_frame = wrapper
        self._update()

    def _leave_region(self) -> None:
        self._region_frame = None
        self._region.close()
        self._update()


# This one frame starts while the compiler is on, and must not be compiled.
eval_frame.skip_code(_Interceptor._switch_compiler.__code__)
_interceptor = _Interceptor()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Show `watcher` the module calls of every thread. Watches may overlap in any order."""
    _interceptor.add(watcher)
    try:
        yield
    finally:
        _interceptor.remove(watcher)
