"""Figures for other programs: JSON and CSV."""

import csv
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import msgspec

from tracekit.report.escape import spreadsheet

_ROWS_IN_A_BATCH = 2000


def as_builtins(value: Any) -> Any:
    """Dictionaries and lists. A table that is held in columns becomes its rows."""
    return msgspec.to_builtins(value, enc_hook=list)


def as_json(value: Any) -> bytes:
    return b"".join(json_pieces(value))


def json_pieces(value: Any) -> Iterator[bytes]:
    """A long table in columns first leaves a mark, and its rows are then written in batches."""
    mark = os.urandom(16).hex()
    long_tables: list[Sequence[Any]] = []

    def rows_or_mark(table: Sequence[Any]) -> object:
        if len(table) <= _ROWS_IN_A_BATCH:
            return table[:]
        long_tables.append(table)
        return mark

    *pieces, last = _indented(value, rows_or_mark).split(f'"{mark}"'.encode())
    for before, table in zip(pieces, long_tables, strict=True):
        line = before[before.rfind(b"\n") + 1 :]
        newline = b"\n" + b" " * (len(line) - len(line.lstrip()))
        yield before
        for start in range(0, len(table), _ROWS_IN_A_BATCH):
            rows = _indented(table[start : start + _ROWS_IN_A_BATCH]).strip(b"[]").rstrip()
            yield (b"," if start else b"[") + rows.replace(b"\n", newline)
        yield newline + b"]"
    yield last + b"\n"


def _indented(value: Any, encode_others: Callable[[Any], object] | None = None) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=encode_others), indent=1)


def csv_pieces(parts: Sequence[Mapping[str, Any]]) -> Iterator[bytes]:
    """Each part is a table in numpy columns, and all have the same ones."""
    yield _lines([map(spreadsheet, parts[0])]).encode()
    for part in parts:
        for start in range(0, len(next(iter(part.values()))), _ROWS_IN_A_BATCH):
            batch = (column[start : start + _ROWS_IN_A_BATCH].tolist() for column in part.values())
            yield _lines(zip(*map(_cells, batch), strict=True)).encode()


def as_csv(rows: Iterable[dict[str, Any]], if_empty: Sequence[str] = ()) -> str:
    """An unknown figure is an empty cell. Only a batch of the rows is held at a time."""
    columns: dict[str, None] = {}
    batches: list[tuple[str, int]] = []
    remaining = iter(rows)
    while batch := list(islice(remaining, _ROWS_IN_A_BATCH)):
        columns |= dict.fromkeys(chain.from_iterable(batch))
        cells = [_cells([row.get(name) for row in batch]) for name in columns]
        batches.append((_lines(zip(*cells, strict=True)), len(columns)))
    header = _lines([map(spreadsheet, columns or if_empty)])
    # Rows that came before a column did get empty cells. No cell holds a line break.
    padded = (text.replace("\n", "," * (len(columns) - had) + "\n") for text, had in batches)
    return "".join([header, *padded])


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _cells(column: list[Any]) -> Iterable[Any]:
    types = set(map(type, column))
    if types <= {int, float, type(None)}:
        return column
    if types == {str}:  # Such as the trace's path, which is the same in row after row.
        return map({text: spreadsheet(text) for text in set(column)}.get, column)
    return map(_cell, column)


def _cell(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float) else spreadsheet(str(value))
