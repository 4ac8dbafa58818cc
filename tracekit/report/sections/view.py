"""What a report is asked to show."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct

from tracekit.report.blocks import Block, Paragraph

_Row = TypeVar("_Row")


class View(Struct, frozen=True):
    """`show` names the sections to give in full; with none, the report is one screen.

    `top` limits tables' rows, and 0 lifts every limit. `arguments` are what makes `summarize` read
    the same traces again, and `commands` are further ones to offer.
    """

    show: frozenset[str] = frozenset()
    top: int | None = None
    unfold: bool = False
    arguments: tuple[str, ...] = ()
    commands: tuple[tuple[str, ...], ...] = ()

    def first(self, rows: Sequence[_Row], usual: int | None = None) -> Sequence[_Row]:
        most = usual if self.top is None else self.top or None
        return rows if most is None else rows[:most]


def more(shown: Sequence[object], rows: Sequence[object], how: str = "--top 0") -> list[Block]:
    rest = len(rows) - len(shown)
    return [Paragraph(f"… {rest:,} more ({how})")] if rest else []


def out_of(title: str, shown: Sequence[object], rows: Sequence[object]) -> str:
    """The title of a table's first column, which counts what is left out at the cost of no line."""
    return f"{title} ({len(shown):,} of {len(rows):,})" if len(shown) < len(rows) else title
