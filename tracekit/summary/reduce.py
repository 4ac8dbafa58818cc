"""Reduces each file by itself to a small result: here, on the local cores, or on a Dask cluster."""

import posixpath
from collections.abc import Generator, Iterable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from tracekit.errors import FileError
from tracekit.store.discover import Skipped, Source
from tracekit.store.files import displayable
from tracekit.summary.trace import Analysed, Options, TraceSummary
from tracekit.trace.decode import Detail
from tracekit.trace.empty import empty_trace
from tracekit.trace.merged_ranks import file_and_rank
from tracekit.trace.parallel import Progress
from tracekit.trace.read import read_ranks

if TYPE_CHECKING:
    from tracekit.analysis.ranks.digest import Digest

_FOR_COLLECTIVES: Detail = "without shapes"


class Reduced(Struct, frozen=True):
    """`ranks` is filled for a merged file, whose own `summary` is that of its first rank."""

    summary: TraceSummary
    digest: "Digest | None"
    ranks: "tuple[tuple[Source, Reduced], ...]" = ()


def reduce_trace(
    source: Source,
    options: Options,
    for_job: bool,
    processes: int | None = None,
    progress: Progress | None = None,
) -> Reduced | Skipped:
    details: Detail = options.details or options.by_shape or (for_job and _FOR_COLLECTIVES)
    read = partial(analyse, source, processes=processes, progress=progress)
    try:
        traces = read(details=details)
        first = next(traces)
        if first.source is source:
            traces.close()
            return reduce_analysed(first, options)
        # Collectives are matched by their details, which nothing asked for until now.
        every = chain([first], traces) if details else read(details=_FOR_COLLECTIVES)
        ranks = tuple((one.source, reduce_analysed(one, options)) for one in every)
    except FileError as error:
        error.path = source.path
        return Skipped.of(error, named=source.named)
    return replace(ranks[0][1], ranks=ranks)


def analyse(
    source: Source,
    *,
    details: Detail,
    processes: int | None = None,
    progress: Progress | None = None,
) -> Generator[Analysed, None, None]:
    """The file's trace, or each rank of a merged file with a source of its own."""
    location = source.read_from or source.path
    if source.is_untraced:
        yield Analysed(source, empty_trace(location))
        return
    for trace in read_ranks(location, details=details, processes=processes, progress=progress):
        if trace.path == location:
            yield Analysed(source, trace)
        else:
            rank = trace.path.removeprefix(location)
            read_from = source.read_from and trace.path
            yield Analysed(replace(source, path=source.path + rank, read_from=read_from), trace)


def reduce_analysed(analysed: Analysed, options: Options) -> Reduced:
    digest = rank_digest(analysed)
    return Reduced(analysed.summary(options), digest)


def rank_digest(analysed: Analysed) -> "Digest | None":
    """None for a trace that is no rank of a job."""
    source, rank = analysed.source, analysed.trace.rank
    if rank is None or analysed.trace.world_size == 1:
        return None
    from tracekit.analysis.ranks.digest import digest

    file, merged_rank = file_and_rank(source.path)
    recording = None
    if merged_rank is not None:
        recording = file
    elif source.case:
        recording = posixpath.dirname(posixpath.dirname(file))
    return digest(analysed.events, displayable(source.path), rank, recording)


def by_trace(
    sources: Iterable[Source], results: Iterable[Reduced | Skipped]
) -> list[tuple[Source, Reduced]]:
    """Each trace that was read, with every rank of a merged file as a trace of its own."""
    return [
        pair
        for source, result in zip(sources, results, strict=True)
        if isinstance(result, Reduced)
        for pair in result.ranks or [(source, result)]
    ]


def reduce_all(
    sources: list[Source],
    options: Options,
    *,
    for_job: bool,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> list[Reduced | Skipped]:
    """A result for each source, in order."""
    reduce = partial(reduce_trace, options=options, for_job=for_job)
    report = progress or (lambda share: None)
    if scheduler:
        from tracekit.summary.cluster import reduce_on_cluster

        return reduce_on_cluster(partial(reduce, processes=1), sources, scheduler, report)
    if len(sources) > 1:
        from tracekit.summary.pool import reduce_in_pool, worthwhile_workers

        if (workers := worthwhile_workers(sources)) > 1:
            return reduce_in_pool(
                lambda at: reduce(sources[at], processes=1), sources, workers, report
            )

    def step(index: int, share: float) -> None:
        report((index + share) / len(sources))

    return [reduce(source, progress=partial(step, index)) for index, source in enumerate(sources)]
