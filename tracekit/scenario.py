"""What a scenario script imports: `scenario`, `phase` and `skip`. Torch is not imported here."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn, TypeVar, overload

from tracekit.marks import PHASE_PREFIX

Function = TypeVar("Function", bound=Callable[..., Any])

_NOTHING = nullcontext()
_always_mark = False


class Declaration(NamedTuple):
    """The arguments of `@scenario`, which it leaves on the function as `declaration`."""

    rows: tuple[Mapping[str, Any], ...]
    values: Mapping[str, Any]
    baseline: Mapping[str, Any] | None
    small: Mapping[str, Any]


class Skipped(BaseException):
    """Raised by `skip`. Not an `Exception`, so that a scenario's own handlers let it pass."""


@overload
def scenario(function: Function, /) -> Function: ...
@overload
def scenario(
    *rows: Mapping[str, Any],
    baseline: Mapping[str, Any] | None = None,
    small: Mapping[str, Any] | None = None,
    **values: Any,
) -> Callable[[Function], Function]: ...
def scenario(*rows: Any, baseline: Any = None, small: Any = None, **values: Any) -> Any:
    """Declare a generator that sets up, yields the step to measure, and tears down.

    Lists are axes and other values constants; each combination is a case. `rows` are dicts of
    values that vary together, and form one more axis. `baseline` names the axis values that
    speed-ups refer to. `small` replaces values where there is no GPU.
    """
    if len(rows) == 1 and callable(rows[0]):
        return scenario(baseline=baseline, small=small, **values)(rows[0])

    def declare(function: Any) -> Any:
        function.declaration = Declaration(rows, values, baseline, small or {})
        return function

    return declare


def skip(reason: str) -> NoReturn:
    """Leave this case out, and say why."""
    raise Skipped(reason)


def phase(name: str) -> AbstractContextManager[object]:
    """Count a block as the phase `name`, whatever would have been inferred.

    It marks the block under any profiler, and does nothing otherwise or in compiled code.
    """
    torch = sys.modules.get("torch")
    # Asked first, so that compiled code holds no guard on the state below.
    if torch is None or torch.compiler.is_compiling():
        return nullcontext()
    if _always_mark or torch.autograd._profiler_enabled():
        mark: AbstractContextManager[object] = torch.profiler.record_function(PHASE_PREFIX + name)
        return mark
    return _NOTHING


@contextmanager
def marking_phases() -> Iterator[None]:
    """Make `phase` mark its blocks with no profiler on, for the pass that times them."""
    global _always_mark
    _always_mark = True
    try:
        yield
    finally:
        _always_mark = False
