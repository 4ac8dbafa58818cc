"""Numbers and names as they read in warnings, findings and reports."""

from collections import Counter
from collections.abc import Iterable

_LONGEST_NAME = 80


def counted(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("ch", "ss")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def shortened(name: str, most: int) -> str:
    return name if len(name) <= most else name[: most - 1] + "…"


def commonest(names: Iterable[str]) -> str:
    """The few most frequent names, for a message."""
    ranked = sorted(Counter(names).items(), key=lambda item: (-item[1], item[0]))
    shown = [shortened(name, _LONGEST_NAME) for name, _ in ranked[:3]]
    return ", ".join(shown) + (f" and {len(ranked) - 3:,} more" if len(ranked) > 3 else "")


def module_name(path: str, parent: str | None, kind: str | None) -> str:
    """A bare position such as `2` says too little without its parent and its class."""
    is_position = parent and (path.isdigit() or path == "*")
    return (f"{parent}.{path}" if is_position else path) + module_class(path, kind)


def module_class(path: str, kind: str | None) -> str:
    """What follows a module's name. A root is named by its class already."""
    return f" ({kind})" if kind and not path.startswith(kind) else ""


def role_name(role: str) -> str:
    """Of memory that is alive at a peak. Beside a column `before`, that word would mislead."""
    return "allocated earlier" if role == "before" else role


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= scale * 0.9995:
            return f"{three_digits(microseconds / scale)} {unit}"
    return f"{three_digits(microseconds)} µs"


def size(count: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(count) >= scale:
            return f"{three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def three_digits(value: float) -> str:
    decimals = 0 if abs(value) >= 99.95 or not value else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{decimals}f}"
