"""From a script's declarations and the user's choices to the list of cases."""

import ast
import enum
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from tracekit.errors import TracekitError, UsageError
from tracekit.record.options import Options
from tracekit.record.private import without_identity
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
    """A script's cases, with every name that `--set` and `--scenario` could refer to."""

    cases: list[PlannedCase]
    parameters: list[str] = []
    scenarios: list[str] = []


class Call(NamedTuple):
    """How to start a planned case."""

    function: Callable[..., Any]
    arguments: dict[str, Any]


def plan(namespace: Mapping[str, Any], options: Options) -> tuple[Plan, dict[str, Call]]:
    """Plan the scenarios among a script's globals. The calls are keyed by case name."""
    functions = _scenarios(namespace)
    cases: list[PlannedCase] = []
    calls: list[Call] = []
    parameters: dict[str, None] = {}
    for name, function in functions.items():
        if options.scenarios and name not in options.scenarios:
            continue
        declared: Declaration = function.declaration
        _check(name, function, declared)
        rows, values = _resolve(declared, options.settings, options.size == "small")
        parameters |= dict.fromkeys([*rows[0], *values])
        count = len(rows) * math.prod(len(v) for v in values.values() if isinstance(v, list))
        if len(cases) + count > MOST_CASES:
            raise TracekitError(
                f"{name} brings the script to {len(cases) + count:,} cases, and the limit is "
                f"{MOST_CASES:,}. Narrow its axes with --set NAME=VALUE."
            )
        axes = list(rows[0]) + [key for key, value in values.items() if isinstance(value, list)]
        baseline = describe(declared.baseline or None)
        for arguments in _combinations(rows, values):
            params = describe(arguments)
            cases.append(PlannedCase(scenario=name, params=params, axes=axes, baseline=baseline))
            calls.append(Call(function, arguments))
    names = case_folder_names([(c.scenario, {a: c.params[a] for a in c.axes}) for c in cases])
    for position, (case, name) in enumerate(zip(cases, names, strict=True)):
        case.name, case.position = name, position
    return Plan(cases, list(parameters), list(functions)), dict(zip(names, calls, strict=True))


def describe(value: Any) -> Any:
    """A parameter as JSON that is the same in every process, and names no one."""
    match value:
        case enum.Enum():
            return value.name
        case None | bool() | int():
            return value
        case float():
            return float(value) if math.isfinite(value) else str(value)
        case list() | tuple():
            return [describe(item) for item in value]
        case set() | frozenset():
            return sorted(map(describe, value), key=str)
        case Mapping():
            return {str(describe(key)): describe(item) for key, item in value.items()}
        case functools.partial():
            return [describe(part) for part in (value.func, value.args, value.keywords) if part]
    if getattr(value, "ndim", None) == 0:
        return describe(value.item())
    text = str(getattr(value, "__name__", value))
    return without_identity(re.sub(r" at 0x[0-9a-fA-F]+", "", text))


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
    declared: Declaration, settings: Sequence[tuple[str, str]], small: bool
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows = [dict(row) for row in declared.rows] or [{}]
    values = {**declared.values, **(declared.small if small else {})}
    for key, value in declared.values.items():
        if isinstance(value, list):
            values[key] = _as_list(values[key])
    overrides: dict[str, list[Any]] = {}
    for key in dict.fromkeys(key for key, _ in settings if key in values or key in rows[0]):
        is_axis = key in rows[0] or isinstance(values[key], list)
        texts = [text for name, text in settings if name == key]
        choices = _choices(declared, key)
        chosen = _distinct([v for text in texts for v in _read(key, text, choices, is_axis)])
        if key in values:
            values[key] = chosen if is_axis or len(chosen) > 1 else chosen[0]
        elif all(value in [row[key] for row in rows] for value in chosen):
            rows = [row for row in rows if row[key] in chosen]
        else:
            overrides[key] = chosen
    for key, chosen in overrides.items():
        rows = _distinct([{**row, key: value} for row in rows for value in chosen])
    return rows, values


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def _read(key: str, text: str, choices: list[Any], is_axis: bool) -> list[Any]:
    """The values that one `--set` gives. The declared ones show what kind is meant."""
    for choice in choices:
        label = str(describe(choice))
        if text in (label, str(choice), label.removeprefix("torch.")):
            return [choice]
    if not is_axis and isinstance(choices[0], str):
        return [text]
    if "," in text and text[0] not in "([{" and not isinstance(choices[0], tuple):
        parts = filter(None, map(str.strip, text.split(",")))
        if found := [value for part in parts for value in _read(key, part, choices, is_axis)]:
            return found
    value = _literal(text)
    kinds = {type(choice) for choice in choices}
    if type(value) is int and float in kinds and int not in kinds:
        value = float(value)
    if type(value) is list:
        value = tuple(value)
    if type(value) in kinds - {str} or (not is_axis and (value is None or type(None) in kinds)):
        return [value]
    if not is_axis and (sibling := _sibling(choices[0], text)) is not None:
        return [sibling]
    declared = ", ".join(dict.fromkeys(str(describe(choice)) for choice in choices))
    raise UsageError(f"--set {key}={text} does not fit that parameter, which has: {declared}.")


def _literal(text: str) -> Any:
    try:
        is_word = text.lower() in ("true", "false", "none")
        return ast.literal_eval(text.capitalize() if is_word else text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _sibling(declared: Any, text: str) -> Any:
    """Another object from the same family: `bfloat16` for `torch.float32`, say."""
    kind = type(declared)
    if isinstance(declared, enum.Enum):
        return getattr(kind, text, None)
    if hasattr(declared, "__fspath__"):
        return kind(text)
    found = getattr(inspect.getmodule(kind), text.rpartition(".")[2], None)
    return found if type(found) is kind and kind.__module__ != "builtins" else None


def _combinations(rows: list[dict[str, Any]], values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for row, *chosen in itertools.product(rows, *map(_as_list, values.values())):
        yield {**row, **dict(zip(values, chosen, strict=True))}
