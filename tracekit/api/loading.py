"""`tracekit.load`: a summary whose tables are pandas DataFrames."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tracekit.analysis.hardware import Peaks
from tracekit.errors import FileError, TracekitError
from tracekit.report import blocks, data, text
from tracekit.store.discover import Found, Skipped, Source, discover
from tracekit.store.files import Location
from tracekit.summary import Options, Summary, cache, combine
from tracekit.summary.captures import with_captures
from tracekit.summary.reduce import Reduced, by_trace, reduce_all
from tracekit.summary.tables import TABLES, columns, in_columns, table
from tracekit.summary.trace import Analysed

if TYPE_CHECKING:
    from pandas import DataFrame

    from tracekit.api.frames import Columns


def load(
    *paths: Location | Iterable[Location],
    all_runs: bool = False,
    peak_tflops: float | None = None,
    peak_gbps: float | None = None,
    scheduler: str | None = None,
) -> "Loaded":
    """Read traces, folders or URLs. Raises if none can be read; `skipped` lists the others."""
    flat = [p for path in paths for p in ([path] if isinstance(path, str | Path) else path)]
    found = discover(flat, all_runs=all_runs, whole_runs=True)
    options = Options(by_shape=True, peaks=Peaks(peak_tflops, peak_gbps))
    if scheduler:
        reduce = partial(reduce_all, options=options, for_job=True, scheduler=scheduler)
    else:
        reduce = partial(cache.reduced, options=options)
    if not scheduler and (read := cache.small_traces(found.sources)):
        loaded: Loaded = _SummarizedLater(found, read, options)
    else:
        loaded = Loaded(found, with_captures(found.sources, reduce))
    if not len(loaded):
        for skipped in sorted(loaded._summary.skipped, key=lambda skipped: not skipped.error):
            raise FileError(skipped.path, skipped.reason)
        raise TracekitError(" ".join(["There is no trace to load.", *map(str, found.remarks)]))
    return loaded


class Loaded:
    """One or more traces. Each name in `tables` is an attribute that gives a DataFrame.

    Indexing and iterating give the single traces.
    """

    tables = (*TABLES, "events", "allocations", "skipped")

    def __init__(self, found: Found, results: list[Reduced | Skipped]) -> None:
        self._found, self._results = found, results

    @cached_property
    def _summary(self) -> Summary:
        return combine(self._found, self._results)

    @cached_property
    def _read(self) -> list[tuple[Source, Reduced]]:
        return by_trace(self._found.sources, self._results)

    def __getattr__(self, name: str) -> "DataFrame":
        if name not in TABLES:
            raise AttributeError(f"No table {name!r}. There are: {', '.join(self.tables)}.")
        if parts := in_columns(self._summary, name):
            from tracekit.api.frames import joined_parts

            return joined_parts(parts)
        return _frame(table(self._summary, name), columns(name))

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.tables})

    def __len__(self) -> int:
        return len(self._read)

    def __getitem__(self, index: int | slice) -> "Loaded":
        chosen = self._read[index] if isinstance(index, slice) else [self._read[index]]
        return Loaded(Found([source for source, _ in chosen]), [result for _, result in chosen])

    def __iter__(self) -> Iterator["Loaded"]:
        return (self[index] for index in range(len(self)))

    @property
    def skipped(self) -> "DataFrame":
        return _frame(msgspec.to_builtins(self._summary.skipped), Skipped.__struct_fields__)

    @cached_property
    def events(self) -> "DataFrame":
        """Every span of every trace."""
        from tracekit.api.frames import event_columns

        return self._stacked(event_columns)

    @cached_property
    def allocations(self) -> "DataFrame":
        """Every memory event of every trace."""
        from tracekit.api.frames import allocation_columns

        return self._stacked(allocation_columns)

    def to_dict(self) -> dict[str, Any]:
        """What `summarize --format json --by-shape` prints."""
        plain: dict[str, Any] = data.as_builtins(self._summary)
        return plain

    def _stacked(self, columns_of: Callable[[Analysed], "Columns"]) -> "DataFrame":
        from tracekit.api.frames import stacked

        sources = [source for source, _ in self._read]
        return stacked(sources, [columns_of(cache.analysed(source)) for source in sources])

    def __repr__(self) -> str:
        return blocks.as_text(text.problems(self._summary) + text.report(self._summary))

    def _repr_html_(self) -> str:
        return blocks.as_html(text.problems(self._summary) + text.report(self._summary))


class _SummarizedLater(Loaded):
    """Holds many small traces. Their events need no summary, which takes longer than reading."""

    def __init__(self, found: Found, read: list[Analysed | Skipped], options: Options) -> None:
        self._traces = [one for one in read if isinstance(one, Analysed)]
        skipped = found.skipped + [one for one in read if isinstance(one, Skipped)]
        self._found = replace(found, sources=[one.source for one in self._traces], skipped=skipped)
        self._options = options

    @cached_property
    def _results(self) -> list[Reduced | Skipped]:  # type: ignore[override]
        return [*cache.reduced_later(self._traces, self._options)]

    def __len__(self) -> int:
        return len(self._traces)

    def _stacked(self, columns_of: Callable[[Analysed], "Columns"]) -> "DataFrame":
        from tracekit.api.frames import stacked
        from tracekit.summary.pool import for_each

        sources = self._found.sources
        return stacked(sources, for_each(lambda at: columns_of(self._traces[at]), sources))


def _frame(rows: list[dict[str, Any]], if_empty: Iterable[str]) -> "DataFrame":
    import pandas as pd

    frame = pd.DataFrame(rows, columns=None if rows else list(if_empty))
    # A column that is unknown throughout would otherwise hold objects, and refuse arithmetic.
    unknown = [name for name in frame if str(name).endswith("_us") and frame[name].isna().all()]
    return frame.astype(dict.fromkeys(unknown, float))
