"""The operator table in columns. A trace may have a million names, and a report shows a few."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import overload

import numpy as np
from msgspec import Struct

from tracekit.trace.arrays import Array

COMPILED_CODE = ("## Call CompiledFxGraph", "Torch-Compiled Region")
"""How the names of torch.compile's wrappers start."""
_ROWS_AT_A_TIME = 1000


class Operator(Struct, gc=False, omit_defaults=True):
    """Device times are None when the trace has no device work."""

    name: str
    kind: str
    calls: int
    self_host_us: float
    total_host_us: float
    self_device_us: float | None
    total_device_us: float | None
    input_shapes: str | None = None


class OperatorTable(Sequence[Operator]):
    """`columns` are named as `Operator`'s fields, and one that is unknown throughout is absent.

    Indexing, slicing and iterating make the rows.
    """

    def __init__(self, columns: dict[str, Array] | None = None) -> None:
        self.columns = columns or {}

    def __len__(self) -> int:
        return len(self.columns.get("name", ()))

    @overload
    def __getitem__(self, index: int) -> Operator: ...
    @overload
    def __getitem__(self, index: slice) -> list[Operator]: ...
    def __getitem__(self, index: int | slice) -> Operator | list[Operator]:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self[chosen : chosen + 1][0]
        cells = (
            self.columns[name][index].tolist()
            if name in self.columns
            else repeat(None, len(chosen))
            for name in Operator.__struct_fields__
        )
        return list(map(Operator, *cells))

    def __iter__(self) -> Iterator[Operator]:
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            yield from self[start : start + _ROWS_AT_A_TIME]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def take(self, rows: Array) -> "OperatorTable":
        """Those with these numbers, or under this mask."""
        return OperatorTable({name: column[rows] for name, column in self.columns.items()})

    def matching(self, pattern: str) -> "OperatorTable":
        """Those whose name has the regular expression in it, whatever its case."""
        found = map(re.compile(pattern, re.IGNORECASE).search, self.columns.get("name", ()))
        return self.take(np.fromiter(map(bool, found), bool))

    def sorted_by(self, name: str) -> "OperatorTable":
        """Names ascend and figures descend. An unknown column leaves the order as it is."""
        if (column := self.columns.get(name)) is None:
            return self
        return self.take(np.argsort(column if name == "name" else -column, kind="stable"))

    @cached_property
    def compiled_code(self) -> "OperatorTable":
        """The wrappers, whose self time is that of compiled kernels with no operator."""
        found = map(str.startswith, self.columns.get("name", ()), repeat(COMPILED_CODE))
        return self.take(np.fromiter(found, bool))
