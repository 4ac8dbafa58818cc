"""`tracekit summarize`."""

import atexit
import gc
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tracekit.cli import output as out
from tracekit.errors import TracekitError, UsageError

if TYPE_CHECKING:
    from tracekit.report.sections.view import View
    from tracekit.store.discover import Source
    from tracekit.summary import Summary

_SECTIONS = (
    "findings",
    "path",
    "history",
    "phases",
    "lines",
    "operators",
    "modules",
    "memory",
    "device",
    "kernels",
    "efficiency",
    "cases",
    "ranks",
)
_WITH_DETAILS = {"modules", "device", "kernels", "efficiency", "ranks"}
_SORTS = {
    "self-device": "self_device_us",
    "total-device": "total_device_us",
    "self-host": "self_host_us",
    "total-host": "total_host_us",
    "calls": "calls",
    "name": "name",
}
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_M_ARENA_MAX = -8  # from malloc.h


class _Sections(click.Choice):  # type: ignore[type-arg]
    """One section, or several with commas between them, as a report's hint lists them."""

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        choose = super().convert
        return ",".join(choose(name.strip(), param, ctx) for name in value.split(","))


@click.command("summarize")
@click.argument("paths", nargs=-1, required=True)
@out.format_option
@out.output_option
@click.option(
    "--show",
    multiple=True,
    type=_Sections([*_SECTIONS, "all"]),
    metavar="SECTION",
    help=f"Give a section in full, for every trace: {', '.join(_SECTIONS)} or all. Repeat it, "
    "or use commas.",
)
@click.option(
    "--sort",
    type=click.Choice(_SORTS),
    metavar="COLUMN",
    help=f"Order operators by {', '.join(_SORTS)}.  [default: self time]",
)
@click.option("--filter", "match", metavar="REGEX", help="Keep operators whose name matches.")
@click.option("--by-shape", is_flag=True, help="Give operators a row for each input shape.")
@click.option("--top", type=click.IntRange(0), metavar="N", help="Rows in a table; 0 for all.")
@click.option("--unfold", is_flag=True, help="List repeated blocks of modules one by one.")
@click.option(
    "--table",
    default="operators",
    metavar="NAME",
    help="What CSV holds: operators, traces, samples, modules, kernels, findings and more.",
)
@click.option("--all-runs", is_flag=True, help="Include each script's older runs.")
@click.option("--peak-tflops", type=float, metavar="N", help="The device's peak TFLOP/s.")
@click.option("--peak-gbps", type=float, metavar="N", help="Its memory bandwidth in GB/s.")
@click.option("--scheduler", metavar="ADDRESS", help="Read the files on this Dask cluster.")
def command(
    paths: tuple[str, ...],
    form: str | None,
    output: Path | None,
    show: tuple[str, ...],
    sort: str | None,
    match: str | None,
    by_shape: bool,
    top: int | None,
    unfold: bool,
    table: str,
    all_runs: bool,
    peak_tflops: float | None,
    peak_gbps: float | None,
    scheduler: str | None,
) -> None:
    """Say what bounds a step, which lines and operators cost most, and what to fix.

    PATHS are traces (.json or .json.gz), memory snapshots (.pickle), folders of them, URLs such
    as s3://bucket/job, or - for standard input.
    """
    _tune_process()
    from tracekit.analysis.hardware import Peaks
    from tracekit.report import text
    from tracekit.report.sections.view import View
    from tracekit.summary import Options, summarize

    form = out.chosen_format(form, output)
    named = [name for names in show for name in names.split(",")]
    sections = frozenset((*_SECTIONS, "all") if "all" in named else named)
    if unfold and not sections:
        sections = frozenset({"modules"})
    table = _checked_table(table, by_shape) if form == "csv" else table
    options = Options(
        details=form not in ("text", "markdown") or bool(sections & _WITH_DETAILS),
        by_shape=by_shape or table == "operators_by_shape" or form == "html",
        sort=_SORTS[sort] if sort else None,
        match=_checked_pattern(match),
        peaks=Peaks(peak_tflops, peak_gbps),
    )
    in_full = text.shown_in_full if form in ("text", "markdown") and not sections else None
    lone = None
    with out.progress_bar("Reading") as progress:
        if form == "html" and not scheduler:
            from tracekit.viewer import html

            summary, lone = html.read(paths, options, all_runs=all_runs, progress=progress)
        else:
            summary = summarize(
                paths,
                options,
                all_runs=all_runs,
                scheduler=scheduler,
                progress=progress,
                in_full=in_full,
            )
    unreadable = [skipped.path for skipped in summary.skipped if skipped.error]
    out.refuse_overwriting(output, [*paths, *unreadable, *(trace.path for trace in summary.traces)])
    tuned = _tunings(summary) if form == "html" else set()
    if summary.traces or tuned or form == "json":
        view = View(sections, top, unfold, (*paths, "--all-runs") if all_runs else paths)
        out.emit(_render(summary, form, view, table, lone), output)
    summary.skipped = [skipped for skipped in summary.skipped if skipped.path not in tuned]
    out.tell(text.problems(summary))
    has_errors = any(skipped.error for skipped in summary.skipped)
    if not (summary.traces or tuned or has_errors):
        notes = " ".join(summary.notes)
        raise TracekitError(f"No trace in {', '.join(paths)}. {notes}".strip())
    raise SystemExit(int(has_errors if tuned else summary.failed))


def _tunings(summary: "Summary") -> set[str]:
    """The skipped files that hold results of `tune`, which a page shows."""
    from tracekit.viewer import tunings

    return set(tunings.among(summary.skipped))


def _tune_process() -> None:
    """Spare a short process what it has no use for. Together that is a third of a small run."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if sys.platform == "linux":
        import ctypes

        # A second thread would get a heap of its own, and leave the first one's free space unused.
        with suppress(AttributeError):  # Only glibc has this.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _checked_pattern(pattern: str | None) -> str | None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise UsageError(f"--filter is not a regular expression ({error}).") from error
    return pattern


def _checked_table(name: str, by_shape: bool) -> str:
    from tracekit.summary.tables import TABLES

    if name not in TABLES:
        raise UsageError(f"There is no table {name!r}. Choose from: {', '.join(TABLES)}.")
    return "operators_by_shape" if by_shape and name == "operators" else name


def _render(
    summary: "Summary", form: str, view: "View", table: str, lone: "Source | None"
) -> str | bytes | Iterable[bytes]:
    from tracekit.report import blocks, data, text

    if form == "text":
        return out.in_pieces(blocks.text_lines(text.report(summary, view), out.width()))
    if form == "markdown":
        report = text.report(summary, view) + text.problems(summary)
        return out.in_pieces(blocks.markdown_lines(report))
    if form == "json":
        return data.json_pieces(summary)
    if form == "html":
        from tracekit.viewer import html

        return html.render(summary, lone=lone)
    from tracekit.summary import tables

    if parts := tables.in_columns(summary, table):
        return data.csv_pieces(parts)
    return data.as_csv(tables.rows(summary, table), tables.columns(table))
