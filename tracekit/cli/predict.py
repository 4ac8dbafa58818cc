"""`tracekit predict`."""

from collections.abc import Callable
from pathlib import Path

import click

from tracekit.cli import output as out
from tracekit.cli.summarize import _tune_process as tune_process

_FORMATS = ("text", "json", "markdown")


class _Command(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from tracekit.analysis.replay.changes import CHANGES

        with formatter.section("Named changes"):
            formatter.write_dl([(name, change.description) for name, change in CHANGES.items()])


def _factor_option(
    *names: str, help: str, of: str = "REGEX", example: str = "gemm"
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def factors(context: object, option: object, texts: tuple[str, ...]) -> list[tuple[str, float]]:
        found = []
        for text in texts:
            name, _, factor = text.rpartition("=")
            try:
                found.append((name, float(factor)))
            except ValueError:
                name = ""
            if not name:
                raise click.BadParameter(f"{text!r} is not {of}=FACTOR, such as '{example}=0.5'.")
        return found

    return click.option(*names, multiple=True, metavar=f"{of}=FACTOR", callback=factors, help=help)


@click.command("predict", cls=_Command)
@click.argument("paths", nargs=-1, required=True)
@_factor_option(
    "--line",
    "lines",
    of="FILE:N",
    example="train.py:25",
    help="Multiply the time of a line of your code, with its backward work and its kernels. "
    "Repeatable.",
)
@_factor_option(
    "--module",
    "modules",
    of="PATH_OR_CLASS",
    example="encoder",
    help="The same, for a module with its children, or for all modules of a class.",
)
@_factor_option(
    "--scale",
    help="Multiply the time of the kernels, copies, operators and annotations that match, with all "
    "that they call and launch, but not their backward work. Repeatable.",
)
@_factor_option("--scale-host", help="The same, for their time on the host alone.")
@_factor_option("--scale-device", help="The same, for their time on the device alone.")
@click.option(
    "--change",
    "changes",
    multiple=True,
    metavar="NAME",
    help="A named change; see below. Repeatable.",
)
@click.option(
    "--rank",
    "ranks",
    multiple=True,
    type=int,
    metavar="N",
    help="Change only this rank. Repeatable.",
)
@click.option("--keep-overhead", is_flag=True, help="Leave the profiler's own cost in.")
@out.format_option_among(_FORMATS)
@out.output_option
def command(
    paths: tuple[str, ...],
    lines: list[tuple[str, float]],
    modules: list[tuple[str, float]],
    scale: list[tuple[str, float]],
    scale_host: list[tuple[str, float]],
    scale_device: list[tuple[str, float]],
    changes: tuple[str, ...],
    ranks: tuple[int, ...],
    keep_overhead: bool,
    form: str | None,
    output: Path | None,
) -> None:
    """Replay a trace with changes, and say what they would gain.

    PATHS are one trace, or the ranks of one job.
    """
    tune_process()
    from tracekit.analysis.replay.scaling import Scale
    from tracekit.report import blocks, data
    from tracekit.report import prediction as text
    from tracekit.summary.prediction import Request, predict
    from tracekit.summary.scales import Factor

    form = out.chosen_format(form, output, _FORMATS)
    scales = (
        *(Scale(*each) for each in scale),
        *(Scale(*each, "host") for each in scale_host),
        *(Scale(*each, "device") for each in scale_device),
    )
    request = Request(
        scales=scales,
        lines=tuple(Factor(*each) for each in lines),
        modules=tuple(Factor(*each) for each in modules),
        changes=changes,
        ranks=frozenset(ranks) or None,
        keep_overhead=keep_overhead,
    )
    out.refuse_overwriting(output, paths)
    with out.progress_bar("Reading") as progress:
        prediction = predict(paths, request, progress)
    if form == "json":
        out.emit(data.as_json(prediction), output)
    elif form == "markdown":
        out.emit(blocks.as_markdown(text.report(prediction)), output)
    else:
        out.emit(blocks.as_text(text.report(prediction), out.width()), output)
    out.tell(text.warnings(prediction))
