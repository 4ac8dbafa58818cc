"""`tracekit tune`."""

import signal
import sys
import time
from pathlib import Path
from typing import Any

import click

from tracekit.cli import output as out
from tracekit.cli.recording import WithScriptArguments, ending_tidily, given, running_options
from tracekit.errors import UsageError
from tracekit.report.escape import printable

_FORMATS = ("text", "json", "markdown", "diff")


class _Command(WithScriptArguments):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from tracekit.remedies import REMEDIES

        with formatter.section("Remedies"):
            formatter.write_dl([(name, remedy.advice) for name, remedy in REMEDIES.items()])


@click.command("tune", cls=_Command)
@click.argument("script", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("-m", "module", metavar="MODULE", help="A script to run as `python -m` would.")
@click.option(
    "--budget", metavar="SECONDS", type=float, help="How long it may take.  [default: 600]"
)
@click.option("--fit", metavar="SIZE", help="Also find the largest batch that fits, as in 24GiB.")
@click.option("--only", metavar="REMEDY", multiple=True, help="Try only this remedy. Repeatable.")
@click.option("--skip", metavar="REMEDY", multiple=True, help="Leave this one out. Repeatable.")
@running_options
@out.format_option_among(_FORMATS)
@out.output_option
def command(
    script: Path | None,
    module: str | None,
    budget: float | None,
    fit: str | None,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    form: str | None,
    output: Path | None,
    **choices: Any,
) -> None:
    """Try remedies on a script or a scenario, and prove which ones pay.

    It prints the lines to paste, and never edits your files. Ctrl-C gives the results so far.
    """
    from tracekit.experiment import tuning
    from tracekit.record.source import Program, find_module
    from tracekit.report import data
    from tracekit.report import tuning as report

    if (script is None) == (module is None):
        raise click.UsageError("Name one SCRIPT, or a module with -m.")
    if not form and output and output.suffix in (".diff", ".patch"):
        form = "diff"
    form = out.chosen_format(form, output, _FORMATS)
    program = Program(script) if script else find_module(module or "", Path.cwd())
    if output and output.suffix == ".py":
        raise UsageError(f"{output}: tune writes a report, and never a script. Name another file.")
    out.refuse_overwriting(output, [str(program.path)])
    began = time.monotonic()

    def tell(message: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        click.echo(f"[{minutes}:{seconds:02}] {printable(message)}", err=True)

    request = tuning.Request(
        budget=tuning.BUDGET_SECONDS if budget is None else budget,
        fit=None if fit is None else tuning.bytes_in(fit),
        only=only,
        skip=skip,
        choices=given(choices),
        tell=tell,
    )
    with ending_tidily("Interrupted."):
        result = tuning.tune(program, request)
    if form == "json":
        out.emit(data.as_json(result), output)
    elif form == "diff":
        out.emit(result.patch.encode(), output)
        if output:  # A patch does not say what it gains.
            out.emit(report.as_text(result, out.width()), None)
    else:
        text = (
            report.as_markdown(result)
            if form == "markdown"
            else report.as_text(result, out.width())
        )
        out.emit(text, output)
    if output:
        empty = (
            ", which is empty: no remedy was kept" if form == "diff" and not result.patch else ""
        )
        click.echo(printable(f"Wrote {output}{empty}."), err=True)
    if result.stopped == "interrupted":
        sys.exit(128 + signal.SIGINT)
