"""Figures for other programs: JSON and CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import msgspec

from tracekit.report.escape import spreadsheet


def as_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


def as_csv(rows: list[dict[str, Any]], if_empty: Sequence[str] = ()) -> str:
    """An unknown figure is an empty cell."""
    columns = list(dict.fromkeys(name for row in rows for name in row)) or if_empty
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(spreadsheet, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float) else spreadsheet(str(value))
