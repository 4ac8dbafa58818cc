"""Figures as table cells. An unknown figure stays None."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tracekit import wording
from tracekit.analysis.timing import Spread
from tracekit.trace.arrays import Array


def each(figures: Array, write: Callable[[Any], str | None]) -> list[str | None]:
    """A long column's cells. Rounded figures repeat, and those that read alike share a string."""
    distinct, place = np.unique(figures, return_inverse=True)
    known: dict[str | None, str | None] = {}
    texts = (known.setdefault(text, text) for text in map(write, distinct.tolist()))
    cells: list[str | None] = np.fromiter(texts, object, len(distinct)).take(place).tolist()
    return cells


def time(microseconds: float | None) -> str | None:
    return None if microseconds is None else wording.duration(microseconds)


def size(count: float | None) -> str | None:
    return None if count is None else wording.size(count)


def peak(count: int | None, above_start: bool | None) -> str | None:
    """A peak that counts from the start of the recording has a plus sign."""
    return f"+{size(count)}" if above_start and count is not None else size(count)


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def times(factor: float | None) -> str | None:
    return None if factor is None else f"{wording.three_digits(factor)}×"


def count(number: int | None) -> str | None:
    return None if number is None else f"{number:,}"


def metric(number: float | None, unit: str = "") -> str | None:
    if number is None:
        return None
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= scale * 0.9995:
            return f"{wording.three_digits(number / scale)} {prefix}{unit}"
    return f"{number:.0f} {unit}".rstrip()


def spread(samples: Spread | None) -> str | None:
    """Mean ± standard deviation, both in the mean's unit."""
    if samples is None:
        return None
    if samples.std is None:
        return wording.duration(samples.mean)
    mean, unit = wording.duration(samples.mean).split()
    scale = {"µs": 1, "ms": 1e3, "s": 1e6}[unit]
    std = samples.std / scale
    decimals = len(mean.partition(".")[2])
    if 0 < std < 0.5 / 10**decimals:  # It would read as 0.
        decimals += 1
    return f"{samples.mean / scale:.{decimals}f} ± {std:.{decimals}f} {unit}"


def values(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items())


def listed(parts: Mapping[str, str | None]) -> str:
    """Such as "compute 3 ms, idle 1 ms", without the unknown ones."""
    return ", ".join(f"{name.replace('_', ' ')} {v}" for name, v in parts.items() if v is not None)


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """Such as "0-3, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [str(low) if low == high else f"{low}-{high}" for low, high in runs[:most]]
    return ", ".join([*shown, "…"] if len(runs) > most else shown)
