"""Standing in for an attribute of torch for a while, and acting once a module is imported."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import update_wrapper
from types import FunctionType, ModuleType
from typing import Any

_ABSENT = object()


class StandIn:
    """Can be switched on and off. Whoever has replaced the attribute since is left in place."""

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._original = vars(owner).get(name, _ABSENT)
        self._usual = replacement

    @classmethod
    def around(cls, owner: Any, name: str, wrap: Callable[[Any], Any]) -> "StandIn":
        """`wrap` is given the original function, and returns its replacement."""
        return cls(owner, name, _wrapped(getattr(owner, name), wrap))

    def swap(self, replacement: Any = None) -> None:
        """Stand in with this from now on, or with None as at first."""
        was_on = vars(self._owner).get(self._name) is self._replacement
        self._replacement = replacement or self._usual
        if was_on:
            setattr(self._owner, self._name, self._replacement)

    def swap_around(self, wrap: Callable[[Any], Any]) -> None:
        self.swap(_wrapped(self._original, wrap))

    def on(self) -> None:
        if vars(self._owner).get(self._name, _ABSENT) is self._original:
            setattr(self._owner, self._name, self._replacement)

    def off(self) -> None:
        if vars(self._owner).get(self._name) is not self._replacement:
            return
        if self._original is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)


def _wrapped(original: Any, wrap: Callable[[Any], Any]) -> Any:
    replacement = wrap(original)
    if isinstance(original, FunctionType):
        update_wrapper(replacement, original)
    return replacement


class AfterImport:
    """Calls `callback` once `name` has been imported, which may be at once."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False
        if name in sys.modules:
            callback()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path:
                self.cancel()
                self._callback()

        loader.exec_module = execute_then_call
        return spec
