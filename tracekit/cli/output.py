"""Where a command's results, warnings and progress go."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import click

from tracekit.errors import UsageError
from tracekit.report.blocks import Block, Paragraph
from tracekit.report.escape import printable
from tracekit.store.archives import container_by_name
from tracekit.store.names import is_url, without_secrets
from tracekit.store.writing import replacing

FORMATS = ("text", "json", "csv", "markdown", "html")
_SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html"}
_QUIET_SECONDS = 0.5
_LINES_IN_A_PIECE = 2000


def format_option_among(formats: Sequence[str]) -> Callable[[Any], Any]:
    described = "[default: by the suffix of --output, else text]"
    return click.option("--format", "form", type=click.Choice(formats), help=described)


format_option = format_option_among(FORMATS)


def output_path(text: str | None) -> Path | None:
    """None is standard output."""
    if text is None or text == "-":
        return None
    if is_url(text):
        raise UsageError(f"{text}: is a URL. Write to a local file or to `-`, and upload that.")
    return Path(text)


def _report_path(context: object, option: object, text: str | None) -> Path | None:
    """Checked before any work is done, since that may take minutes."""
    if (output := output_path(text)) is not None:
        from tracekit.trace.edit.protect import refuse_run_files, refuse_traces

        refuse_run_files(output)
        refuse_traces(output)
        if container_by_name(output.name):
            raise UsageError(
                f"{output}: names an archive that tracekit does not write. End the name in .gz, "
                "or write to `-` and pack that."
            )
    return output


output_option = click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True, readable=False),
    callback=_report_path,
    help="Write to this file, or with - to standard output.",
)


def chosen_format(form: str | None, output: Path | None, among: Sequence[str] = FORMATS) -> str:
    name = output.name.lower().removesuffix(".gz") if output else ""
    if (form := form or _SUFFIXES.get(Path(name).suffix, "text")) not in among:
        command = click.get_current_context().command.name
        raise UsageError(f"{output}: {command} writes no {form}. Give --format {', '.join(among)}.")
    return form


def width() -> int:
    if not _is_terminal(sys.stdout):
        return 80
    import shutil

    return max(shutil.get_terminal_size().columns, 40)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def refuse_overwriting(output: Path | None, inputs: Iterable[str]) -> None:
    if output:
        from tracekit.trace.edit.protect import refuse_inputs

        refuse_inputs(output, inputs)


def emit(result: str | bytes | Iterable[bytes], output: Path | None) -> None:
    """Pieces are written as they come, so that a long result is never held whole."""
    if isinstance(result, str):
        result = f"{result.rstrip()}\n".encode()
    with ExitStack() as stack:
        file: Any = stack.enter_context(replacing(output))
        if output and output.suffix.lower() == ".gz":
            import gzip

            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0))
        for piece in [result] if isinstance(result, bytes) else result:
            file.write(piece)


def in_pieces(lines: Iterator[str]) -> Iterator[bytes]:
    while batch := list(islice(lines, _LINES_IN_A_PIECE)):
        yield "\n".join([*batch, ""]).encode()


def tell(problems: list[Block]) -> None:
    """One line each, unwrapped, so that paths can be copied and messages searched for."""
    for problem in problems:
        if isinstance(problem, Paragraph):
            click.echo(printable(without_secrets(problem.text)), err=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Takes shares of 1. The bar appears only in a terminal, and only if the work takes a while."""
    began = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def update(share: float) -> None:
            if not bars and time.monotonic() - began > _QUIET_SECONDS and _is_terminal(sys.stderr):
                bars.append(
                    stack.enter_context(click.progressbar(length=100, label=label, file=sys.stderr))
                )
            for bar in bars:
                bar.update(int(share * 100) - bar.pos)

        yield update
        if bars:
            update(1)
