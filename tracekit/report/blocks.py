"""A report as headings, paragraphs and tables, laid out as text, Markdown or an HTML fragment.

Blocks hold raw text. Each layout escapes it in its own way.
"""

import os
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, TypeVar

from tracekit.report.escape import markdown, printable
from tracekit.wording import shortened

UNKNOWN = "-"
CODE = "code"
"""The title of a column of source lines. They are cut at the end, and names in the middle."""
_GAP = "  "
_NARROWEST_NAME = 26
_NARROWEST_CODE = 18
# Figures have three digits and a few units, so this many hold all that a long table repeats.
_CELLS_REMEMBERED = 20_000
_Row = TypeVar("_Row")


@dataclass
class Heading:
    text: str


@dataclass
class Paragraph:
    """In text it follows the block before it directly, unless it stands `apart`.

    A `caption` stands apart too, and the table after it follows directly.
    """

    text: str
    item: bool = False
    apart: bool = False
    caption: bool = False


@dataclass
class Command:
    """The words are quoted for a shell already."""

    words: list[str]

    @property
    def text(self) -> str:
        return " ".join(self.words)


@dataclass
class Table:
    """The first `labels` columns are text and name the row; the others are aligned right."""

    header: list[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1


Block = Heading | Paragraph | Command | Table


def table(
    rows: Iterable[_Row], columns: Mapping[str, Callable[[_Row], str | None]], labels: int = 1
) -> list[Block]:
    """A table without the columns that are unknown in every row; nothing if there are no rows."""
    rows = list(rows)
    return table_of({title: list(map(cell, rows)) for title, cell in columns.items()}, labels)


def table_of(columns: dict[str, list[str | None]], labels: int = 1) -> list[Block]:
    """The same, from each column's cells."""
    kept = {title: cells for title, cells in columns.items() if any(c is not None for c in cells)}
    labels = sum(title in kept for title in list(columns)[:labels])
    filled = ([UNKNOWN if c is None else c for c in cells] for cells in kept.values())
    body = list(zip(*filled, strict=True))
    return [Table(list(kept), body, labels)] if body else []


def as_text(blocks: Sequence[Block], width: int = 80) -> str:
    return "\n".join(text_lines(blocks, width))


def text_lines(blocks: Sequence[Block], width: int = 80) -> Iterator[str]:
    for previous, block in zip([None, *blocks], blocks, strict=False):
        if previous and not _follows_directly(previous, block):
            yield ""
        if isinstance(block, Table):
            yield from _table_lines(block, width)
        elif isinstance(block, Heading):
            title = _wrapped(block.text, width)
            yield from (*title, "=" * max(map(_width, title), default=0))
        elif isinstance(block, Command):
            yield from _continued(block.words, width)
        else:
            yield from _wrapped(block.text, width, "- " if block.item else "")


def _follows_directly(previous: Block, block: Block) -> bool:
    if isinstance(previous, Heading) or (isinstance(previous, Paragraph) and previous.caption):
        return True
    if isinstance(block, Paragraph):
        return not (block.apart or block.caption)
    return isinstance(block, Command)


def _continued(words: list[str], width: int) -> list[str]:
    """Lines that a shell joins again. A word too long for one is left to the terminal to wrap."""
    lines = [" "]
    for word in map(printable, words):
        if lines[-1].strip() and _width(f"{lines[-1]} {word} \\") > width:
            lines[-1] += " \\"
            lines.append("   " if _width(f"    {word} \\") <= width else "")
        lines[-1] += f" {word}"
    return lines


def _wrapped(text: str, width: int, bullet: str = "") -> list[str]:
    # A no-break space keeps a number on one line with its unit.
    text = printable(text)
    for unit in ("µs", "ms", "KiB", "MiB", "GiB"):
        text = text.replace(f" {unit}", f"\xa0{unit}")
    indents: dict[str, Any] = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    lines = textwrap.wrap(text, width, break_on_hyphens=False, **indents)
    return [line.replace("\xa0", " ") for line in lines]


def _table_lines(block: Table, width: int) -> Iterator[str]:
    """Names are shortened to fit. Columns that still do not fit go in a further table."""
    columns = [
        _Column([title, *map(itemgetter(index), block.rows)], is_code=title == CODE)
        for index, title in enumerate(block.header)
    ]
    widths = [column.width for column in columns]
    labels = list(range(block.labels))
    narrowest = [_NARROWEST_CODE if title == CODE else _NARROWEST_NAME for title in block.header]
    least = min(sum(min(widths[i] + len(_GAP), narrowest[i]) for i in labels), width * 2 // 3)
    groups: list[list[int]] = [[]]
    for index in range(block.labels, len(columns)):
        needed = least + sum(widths[i] + len(_GAP) for i in groups[-1]) + widths[index]
        if groups[-1] and needed > width:
            groups.append([])
        groups[-1].append(index)
    for number, group in enumerate(groups):
        shown = {index: widths[index] for index in labels + group}
        for _ in range(sum(shown.values()) + len(_GAP) * (len(shown) - 1) - width):
            shown[max(labels or group, key=shown.__getitem__)] -= 1
        if number:
            yield ""
        cells = [columns[i].fitted(room, is_label=i in labels) for i, room in shown.items()]
        yield from map(str.rstrip, map(_GAP.join, zip(*cells, strict=True)))


class _Column:
    """Most columns are plain: each character takes one place, so no cell needs a closer look."""

    def __init__(self, cells: list[str], *, is_code: bool) -> None:
        self._is_code = is_code
        whole = "".join(cells)
        self._plain = whole.isprintable() and _is_narrow(whole)
        self._cells = cells if self._plain else list(map(printable, cells))
        self.width = max(map(len if self._plain else _width, self._cells))

    def fitted(self, room: int, *, is_label: bool) -> Iterable[str]:
        if self._plain and room >= self.width:
            return map(str.ljust if is_label else str.rjust, self._cells, repeat(room))
        if is_label and self._is_code:
            return (_fitted(shortened(cell, max(room, 1)), room, True) for cell in self._cells)
        if is_label:
            return _names(self._cells, room)
        return (_fitted(cell, room, False) for cell in self._cells)


def _names(names: list[str], room: int) -> list[str]:
    """Names that would be cut to the same text show where they differ instead."""
    plainly = [_fitted(name, room, True) for name in names]
    if len(set(plainly)) == len(set(names)):
        return plainly
    del plainly
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(_fitted(name, room, True), []).append(name)
    cut = {}
    for text, group in alike.items():
        if len(group) == 1:
            cut[group[0]] = text
            continue
        head = room // 3
        # A little of what they share leads up to the difference.
        start = max(len(os.path.commonprefix(group)) - head // 2, head)  # noqa: RUF071
        apart = [f"{name[:head]}…{name[start:]}" for name in group]
        apart = [shortened(name, max(room, 1)) for name in apart]
        if len(set(apart)) < len(group):
            apart = [f"{name} #{number}" for number, name in enumerate(group, 1)]
        cut |= {name: _fitted(short, room, True) for name, short in zip(group, apart, strict=True)}
    return [cut[name] for name in names]


def _is_narrow(text: str) -> bool:
    return text.isascii() or all(_width(letter) == 1 for letter in set(text))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _fitted(text: str, room: int, left: bool) -> str:
    """Both ends of a name tell, so the middle is what goes."""
    whole, keep = text, room - 1
    while _width(text) > room and keep >= 0:
        text = whole[: keep // 2] + "…" + whole[len(whole) - (keep + 1) // 2 :]
        keep -= 1
    padding = " " * (room - _width(text))
    return text + padding if left else padding + text


def as_markdown(blocks: Sequence[Block]) -> str:
    return "\n".join(markdown_lines(blocks))


def markdown_lines(blocks: Sequence[Block]) -> Iterator[str]:
    cell = lru_cache(_CELLS_REMEMBERED)(_markdown_cell)
    for index, block in enumerate(blocks):
        if index:
            yield ""
        if isinstance(block, Table):
            rule = [":--" if i < block.labels else "--:" for i in range(len(block.header))]
            rows = chain([map(cell, block.header), rule], (map(cell, row) for row in block.rows))
            yield from (f"| {' | '.join(row)} |" for row in rows)
        elif isinstance(block, Heading):
            yield f"### {markdown(block.text)}"
        elif isinstance(block, Command):
            yield f"    {printable(block.text)}"
        else:
            yield ("- " if block.item else "") + markdown(block.text)


def _markdown_cell(text: str) -> str:
    content = text.lstrip(" ")
    return "&nbsp;" * (len(text) - len(content)) + markdown(content)


def as_html(blocks: Sequence[Block]) -> str:
    import html

    def element(tag: str, text: str, style: str = "") -> str:
        return f'<{tag} style="{style}">{html.escape(printable(text))}</{tag}>'

    def row(tag: str, cells: Sequence[str], labels: int) -> str:
        styles = ["text-align:left;white-space:pre"] * labels + ["text-align:right"] * len(cells)
        return f"<tr>{''.join(map(element, [tag] * len(cells), cells, styles))}</tr>"

    parts = []
    for block in blocks:
        if isinstance(block, Table):
            body = "".join(row("td", cells, block.labels) for cells in block.rows)
            parts.append(f"<table>{row('th', block.header, block.labels)}{body}</table>")
        else:
            tag = {Heading: "h4", Paragraph: "p", Command: "pre"}[type(block)]
            parts.append(element(tag, block.text))
    # Without these classes, Jupyter would typeset what stands between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
