"""From a script's declarations and the user's choices to the list of cases."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from tracekit.errors import TracekitError
from tracekit.record.options import Options
from tracekit.record.settings import Settings, describe, distinct
from tracekit.scenario import Declaration
from tracekit.store.runs import case_folder_names

MOST_CASES = 10_000


class PlannedCase(Struct, kw_only=True):
    """A case's identity, as stored. `name` is its folder."""

    name: str = ""
    scenario: str
    params: dict[str, Any] = {}
    axes: list[str] = []
    baseline: dict[str, Any] | None = None
    position: int = 0


class Plan(Struct):
    """A script's cases, with what `--set` and `--scenario` could refer to and did."""

    cases: list[PlannedCase]
    parameters: list[str] = []
    scenarios: list[str] = []
    fits: set[str] = set()
    misfits: dict[str, list[str]] = {}


class Call(NamedTuple):
    """How to start a planned case."""

    function: Callable[..., Any]
    arguments: dict[str, Any]


def plan(namespace: Mapping[str, Any], options: Options) -> tuple[Plan, dict[str, Call]]:
    """Plan the scenarios among a script's globals. The calls are keyed by case name."""
    functions = _scenarios(namespace)
    cases: list[PlannedCase] = []
    calls: list[Call] = []
    parameters: list[str] = []
    settings = Settings(options.settings)
    for name, function in functions.items():
        if options.scenarios and name not in options.scenarios:
            continue
        declared: Declaration = function.declaration
        _check(name, function, declared)
        rows, values = _resolve(declared, settings, options.size == "small")
        together = list(declared.rows[0]) if declared.rows else []
        parameters += [*together, *values]
        count = len(rows) * math.prod(len(v) for v in values.values() if isinstance(v, list))
        if len(cases) + count > MOST_CASES:
            raise TracekitError(
                f"{name} brings the script to {len(cases) + count:,} cases, and the limit is "
                f"{MOST_CASES:,}. Narrow its axes with --set NAME=VALUE."
            )
        axes = together + [key for key, value in values.items() if isinstance(value, list)]
        baseline = describe(declared.baseline or None)
        for arguments in _combinations(rows, values):
            params = describe(arguments)
            cases.append(PlannedCase(scenario=name, params=params, axes=axes, baseline=baseline))
            calls.append(Call(function, arguments))
    names = case_folder_names([(c.scenario, {a: c.params[a] for a in c.axes}) for c in cases])
    for position, (case, name) in enumerate(zip(cases, names, strict=True)):
        case.name, case.position = name, position
    planned = Plan(cases, parameters, list(functions), settings.fits, settings.misfits)
    return planned, dict(zip(names, calls, strict=True))


def _scenarios(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in namespace.items()
        if inspect.isfunction(value) and isinstance(vars(value).get("declaration"), Declaration)
    }


def _check(name: str, function: Callable[..., Any], declared: Declaration) -> None:
    def refuse(problem: str) -> TracekitError:
        return TracekitError(f"scenario {name}: {problem}")

    if not inspect.isgeneratorfunction(inspect.unwrap(function)):
        raise refuse("it has no `yield`. Set up, then `yield step`, the function to measure.")
    rows = declared.rows or ({},)
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise refuse("its positional arguments must be dicts with the same keys.")
    names = [*rows[0], *declared.values]
    if len({*names, "device"}) <= len(names):
        raise refuse("a parameter is declared twice, or is called `device`. Rename it.")
    for key, value in [*declared.values.items(), *declared.small.items()]:
        if key not in declared.values:
            raise refuse(f"`small` names {key}, which is not among its keyword parameters.")
        if isinstance(value, list) and not value:
            raise refuse(f"the axis {key} is empty. Give it a value.")
    for key, value in (declared.baseline or {}).items():
        if key not in names or describe(value) not in describe(_choices(declared, key)):
            raise refuse(f"its baseline {key}={value} is none of its cases. Name a declared value.")
    signature = inspect.signature(function)
    try:
        signature.bind(**dict.fromkeys(names + ["device"] * ("device" in signature.parameters)))
    except TypeError as error:
        raise refuse(f"its arguments differ from those given to @scenario ({error}).") from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choices(declared: Declaration, key: str) -> list[Any]:
    """Every value declared for a parameter, at either size."""
    tables = [*declared.rows, declared.values, declared.small]
    return [value for table in tables if key in table for value in _as_list(table[key])]


def _resolve(
    declared: Declaration, settings: Settings, small: bool
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows = [dict(row) for row in declared.rows] or [{}]
    values = {**declared.values, **(declared.small if small else {})}
    for key, value in declared.values.items():
        if isinstance(value, list):
            values[key] = _as_list(values[key])
    overrides: dict[str, list[Any]] = {}
    names = [*rows[0], *values]
    for key in filter(names.__contains__, settings.names):
        is_axis = key not in values or isinstance(values[key], list)
        chosen = settings.values(key, _choices(declared, key), is_axis)
        if key in values:
            values[key] = chosen if is_axis or len(chosen) > 1 else chosen[0]
        elif all(value in [row[key] for row in rows] for value in chosen):
            rows = [row for row in rows if row[key] in chosen]
        else:
            overrides[key] = chosen
    for key, chosen in overrides.items():
        rows = distinct([{**row, key: value} for row in rows for value in chosen])
    return rows, values


def _combinations(rows: list[dict[str, Any]], values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for row, *chosen in itertools.product(rows, *map(_as_list, values.values())):
        yield {**row, **dict(zip(values, chosen, strict=True))}
