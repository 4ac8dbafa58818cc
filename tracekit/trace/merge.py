"""Joins the decoded parts of a file, giving names and tracks numbers that ignore file order."""

import re
from collections import Counter
from itertools import count

import numpy as np
from msgspec import Struct

from tracekit.store.names import each_without_secrets
from tracekit.trace.arrays import Array, at
from tracekit.trace.decode import Columns, Group, Part
from tracekit.trace.kinds import Kind

Process = int | str
Track = tuple[Process, int | str]

_COLUMNS = {
    "host": "duration external_id correlation sequence in_backward finished detail",
    "device": "duration correlation detail",
    "frames": "duration",
    "memory": "index size address allocated reserved device_type device_id",
    "points": "id",
    "markers": "duration correlation wait_stream wait_correlation",
}
_EMPTY_TYPES = {"in_backward": bool, "finished": bool, "label": np.int32}
_WINDOWS_PATH = r"[^()]*[\b\f\n\r\t][^()]*\.py(?=\(\d+\))"
_BACK_TO_LETTERS = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


class Merged(Struct):
    """Raw tables with `name`, `track` and `kind` columns. `unused` counts spans by category.

    `uncategorised` are the tracks of processes that give no span a category, where others do.
    """

    names: list[str]
    tracks: list[Track]
    details: list[bytes]
    tables: dict[str, Columns]
    unused: Counter[tuple[Kind, str]]
    process_names: dict[Process, str]
    track_names: dict[int, str]
    uncategorised: list[int]


def keep(table: Columns, rows: Array) -> None:
    """Select or reorder rows in place, a column at a time so that few copies are alive."""
    for name, column in table.items():
        table[name] = column[rows] if rows.dtype == bool else column.take(rows)


def take_out(table: Columns, wanted: Array) -> Columns:
    """Remove the wanted rows, and return them."""
    taken = {name: column[wanted] for name, column in table.items()}
    keep(table, ~wanted)
    return taken


def merge(parts: list[Part]) -> Merged:
    """Takes the columns out of the parts as it goes."""
    groups = [group for part in parts for group in part.groups]
    details = _renumber(parts)
    kinds = np.frombuffer(b"".join(part.kinds for part in parts), np.uint8)
    group_of = np.concatenate([part.group_numbers for part in parts])
    names, name_of = _numbered_names(parts, kinds)
    places = {place: _track(*place) for place in {group[1:] for group in groups}}
    tracks = sorted(set(places.values()), key=_track_order)
    track_index = dict(zip(tracks, count(), strict=False))
    track_of = np.array([track_index[places[group[1:]]] for group in groups], np.int32)
    of_label: Columns = {"name": name_of, "track": track_of.take(group_of), "kind": kinds}
    tables = {}
    for name, columns in _COLUMNS.items():
        table = {column: _joined(parts, name, column) for column in ["start", *columns.split()]}
        label = _joined(parts, name, "label")
        if "detail" in table and not details:
            table["detail"] = np.full(len(label), -1, np.int8)
        tables[name] = table | {column: values.take(label) for column, values in of_label.items()}
    unused: Counter[tuple[Kind, str]] = Counter()
    for index, times in Counter(_joined(parts, "unused", "label").tolist()).items():
        unused[Kind(kinds[index]), str(groups[group_of[index]][0])] += times
    titles = [(*place, title) for part in parts for place, title in part.titles.items()]
    threads = {_track(p, thread): title for p, thread, title in titles if thread is not None}
    return Merged(
        names,
        tracks,
        details,
        tables,
        unused,
        process_names={number_in(p): title for p, thread, title in titles if thread is None},
        track_names={i: threads[track] for i, track in enumerate(tracks) if track in threads},
        uncategorised=_uncategorised(groups, tracks),
    )


def _numbered_names(parts: list[Part], kinds: Array) -> tuple[list[str], Array]:
    """The different names in order, and each label's place among them."""
    texts = [text for part in parts for text in part.names]
    for index in np.flatnonzero(kinds == Kind.FRAME).tolist():
        texts[index] = _frame_name(texts[index])
    written = np.fromiter(each_without_secrets(texts), object, len(texts))
    order = np.argsort(written, kind="stable")
    in_order = written[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = in_order[1:] != in_order[:-1]
    place = np.empty(len(order), np.int32)
    place[order] = np.cumsum(is_new) - 1
    return in_order[is_new].tolist(), place


def _uncategorised(groups: list[Group], tracks: list[Track]) -> list[int]:
    """Torch's export without Kineto has no categories at all, and those spans are operators."""
    processes = {pid for category, pid, _ in groups if category and isinstance(category, str)}
    known = set(map(number_in, processes))
    return [index for index, (process, _) in enumerate(tracks) if known and process not in known]


def _renumber(parts: list[Part]) -> list[bytes]:
    """Make the parts' label, group and detail numbers refer to the joined lists."""
    details: dict[bytes, int] = {}
    first_label = first_group = 0
    for part in parts:
        numbers = np.array([details.setdefault(x, len(details)) for x in part.details], np.int32)
        part.group_numbers = part.group_numbers + first_group
        for table in part.tables.values():
            table["label"] = table["label"] + first_label
            if "detail" in table:
                table["detail"] = at(numbers, table["detail"], -1)
        first_label += len(part.names)
        first_group += len(part.groups)
    return list(details)


def _joined(parts: list[Part], table: str, column: str) -> Array:
    found = [
        part.tables[table].pop(column) for part in parts if column in part.tables.get(table, ())
    ]
    if not found:
        return np.empty(0, _EMPTY_TYPES.get(column, np.int64))
    return found[0] if len(found) == 1 else np.concatenate(found)


def _frame_name(name: str) -> str:
    r"""Unescaped Windows paths such as `torch\nn\functional.py` are valid JSON by accident."""
    if name.isprintable() or not (path := re.match(_WINDOWS_PATH, name)):
        return name
    return path[0].translate(_BACK_TO_LETTERS) + name[path.end() :]


def _track(process: int | str, thread: int | str) -> Track:
    """Old traces write the same thread as 25738 and "25738", and streams as "stream 7"."""
    return number_in(process), number_in(thread)


def number_in(value: int | str) -> int | str:
    found = isinstance(value, str) and re.fullmatch(r"(?:stream )?(-?\d{1,20})", value)
    return int(found[1]) if found else value


def _track_order(track: Track) -> list[tuple[bool, int | str]]:
    return [(isinstance(value, str), value) for value in track]
