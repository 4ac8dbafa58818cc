"""Where a command's results, warnings and progress go."""

import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from tracekit.errors import UsageError
from tracekit.report.blocks import Block, Paragraph
from tracekit.report.escape import printable
from tracekit.store.files import replacing

FORMATS = ("text", "json", "csv", "markdown", "html")
_SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html"}
_QUIET_SECONDS = 0.5

format_option = click.option(
    "--format",
    "form",
    type=click.Choice(FORMATS),
    help="[default: by the suffix of --output, else text]",
)
output_option = click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file."
)


def chosen_format(form: str | None, output: Path | None) -> str:
    return form or _SUFFIXES.get(output.suffix.lower() if output else "", "text")


def width() -> int:
    return max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else 80


def refuse_overwriting(output: Path | None, inputs: Iterable[str]) -> None:
    if output and output.exists() and output.resolve() in {Path(path).resolve() for path in inputs}:
        raise UsageError(f"{output}: is one of the inputs. Choose another file for the output.")


def emit(result: str | bytes, output: Path | None) -> None:
    data = result if isinstance(result, bytes) else f"{result.rstrip()}\n".encode()
    if output:
        with replacing(output) as file:
            file.write(data)
    else:
        click.echo(data, nl=False)


def tell(problems: list[Block]) -> None:
    """One line each, unwrapped, so that paths can be copied and messages searched for."""
    for problem in problems:
        if isinstance(problem, Paragraph):
            click.echo(printable(problem.text), err=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Takes shares of 1. The bar appears only in a terminal, and only if the work takes a while."""
    began = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def update(share: float) -> None:
            if not bars and time.monotonic() - began > _QUIET_SECONDS and sys.stderr.isatty():
                bars.append(
                    stack.enter_context(click.progressbar(length=100, label=label, file=sys.stderr))
                )
            for bar in bars:
                bar.update(int(share * 100) - bar.pos)

        yield update
        if bars:
            update(1)
