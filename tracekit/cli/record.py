"""`tracekit record`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracekit.cli.output import tell, width
from tracekit.cli.recording import (
    COUNT,
    WithScriptArguments,
    ending_tidily,
    given,
    recording_options,
)
from tracekit.errors import TracekitError, UsageError
from tracekit.report.escape import printable
from tracekit.wording import counted

if TYPE_CHECKING:
    from tracekit.record.messages import Stopped
    from tracekit.record.plan import PlannedCase
    from tracekit.record.recorder import Recorder
    from tracekit.record.scripts import ScriptRecorder
    from tracekit.record.source import Program

_SIGNALLED = 128  # A shell adds this to the number of the signal that ended a process.


@click.command("record", cls=WithScriptArguments)
@click.argument(
    "scripts",
    metavar="SCRIPT...",
    nargs=-1,
    type=click.Path(dir_okay=False, path_type=Path),
)
@click.option(
    "-m", "modules", metavar="MODULE", multiple=True, help="A script to run as `python -m` would."
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="traces",
    help="Where runs are kept.  [default: traces]",
)
@recording_options
@click.option(
    "--processes", metavar="N", type=COUNT, default=1, help="Time each case in N processes."
)
@click.option("--steps", metavar="N", type=COUNT, default=3, help="Steps to trace.  [default: 3]")
@click.option(
    "--from-step",
    metavar="N",
    type=click.IntRange(min=0),
    help="Trace a script from this step on, counting from 0.",
)
@click.option("--stop-early", is_flag=True, help="End an unmodified script once it is recorded.")
def command(
    scripts: Sequence[Path], modules: Sequence[str], out: Path, processes: int, **choices: Any
) -> None:
    """Time and trace scenarios, or an unmodified script.

    Each case of a scenario runs in a fresh process. Any other script runs as it would under
    python, while a few of its steps are recorded.
    """
    from tracekit.experiment.isolation import isolator_for
    from tracekit.record.options import Options
    from tracekit.record.origin import script_folders
    from tracekit.record.runner import check_choices, open_recorder
    from tracekit.record.source import Program, find_module

    if not scripts and not modules:
        raise click.UsageError("Name a SCRIPT, or a module with -m.")
    programs = [*map(Program, scripts), *(find_module(name, Path.cwd()) for name in modules)]
    options = Options(**given(choices))
    isolator = isolator_for(options) if processes > 1 or options.stop_early else None
    with ending_tidily("Interrupted. The cases that had finished are kept."), ExitStack() as stack:
        recorders = [
            stack.enter_context(open_recorder(program, folder, options, isolator))
            for program, folder in script_folders(programs, out).items()
        ]
        planned = [recorder for recorder in recorders if _can_plan(recorder)]
        if planned == recorders:
            check_choices(recorders, options)
        with_cases = [recorder for recorder in planned if recorder.plan.cases]
        code = _record_all(with_cases, processes, out, _tune_command(programs, options.arguments))
    sys.exit(code or int(planned != recorders))


def _can_plan(recorder: "Recorder") -> bool:
    """A script that cannot even be imported does not hold up the others."""
    try:
        return recorder.plan is not None
    except UsageError:
        raise
    except TracekitError as error:
        _tell(f"Error: {error}")
        return False


def _tune_command(programs: list["Program"], arguments: tuple[str, ...]) -> tuple[str, ...]:
    """The script's arguments are not repeated, since they may hold a secret."""
    path, module = programs[0]
    script = ("-m", module) if module else (str(path),)
    return ("tracekit", "tune", *script, *(("--", "ARGS") if arguments else ()))


def _record_all(
    recorders: list["Recorder"], processes: int, out: Path, tune: tuple[str, ...]
) -> int:
    from tracekit.record.ranks import join_team
    from tracekit.record.scripts import ScriptRecorder

    team = join_team()
    runs, failures, script_code = [], 0, 0
    for recorder in recorders:
        runs.append(recorder.run.folder)
        if isinstance(recorder, ScriptRecorder):
            sound = _record_script(recorder, processes, alone=team.size == 1)
            script_code = script_code or recorder.exit_code or int(not sound)
            if recorder.exit_code and team.size > 1:
                return recorder.exit_code  # At once, so that torchrun ends the other ranks.
            if recorder.exit_code > _SIGNALLED:  # A signal was meant for the whole command.
                break
        else:
            failures += _record_scenarios(recorder, processes, leads=team.rank == 0)
        recorder.close()
    team.wait_for_all()
    if team.rank == 0:
        has_script = any(isinstance(recorder, ScriptRecorder) for recorder in recorders)
        can_tune = has_script and len(recorders) == team.size == 1 and not script_code
        _summarize(runs, out, [tune] if can_tune else [], to_stderr=has_script)
        if failures:
            _tell(f"Error: {counted(failures, 'case')} failed; see above.")
    team.wait_for_all()
    return script_code or int(failures > 0)


def _tell(text: str) -> None:
    erase_progress = "\r\033[K" if sys.stderr.isatty() else ""
    click.echo(erase_progress + "\n".join(map(printable, text.split("\n"))), err=True)


def _tell_why(case: "PlannedCase", stopped: "Stopped") -> None:
    separator = "\n" if "\n" in stopped.details else " "
    _tell(f"{case.name} {stopped.status}:{separator}{stopped.details or stopped.reason}")


def _record_script(recorder: "ScriptRecorder", processes: int, alone: bool) -> bool:
    """The real run comes last, so that the others find the files as it does."""
    (case,) = recorder.plan.cases
    sound = True
    for _ in range(processes - 1):
        if stopped := recorder.add_timing(case):
            _tell_why(case, stopped)
            sound = False
            if alone:
                break
        if recorder.exit_code:
            return False
    if recorder.exit_code > _SIGNALLED:
        return False
    if stopped := recorder.record(case):
        _tell_why(case, stopped)
    return sound and (stopped is None or stopped.status == "skipped")


def _record_scenarios(recorder: "Recorder", processes: int, leads: bool) -> int:
    """Round after round over the cases, so that a slow spell is spread among them.

    Returns the number that failed. Ranks that do not lead show only their own tracebacks.
    """
    turns = [(turn, case) for turn in range(processes) for case in recorder.plan.cases]
    drawn = leads and sys.stderr.isatty()
    ended: dict[str, str] = {}
    bar: Any = click.progressbar(
        length=len(turns),
        file=sys.stderr,
        hidden=not drawn,
        width=10,
        show_eta=False,
        show_pos=True,
        update_min_steps=0,
        item_show_func=lambda text: text and printable(text)[-56:],
    )

    def show(case: str, stage: str) -> None:
        bar.update(0, f"{case}: {stage}")

    with bar:
        for number, (turn, case) in enumerate(turns, 1):
            if case.name not in ended:
                if leads and not drawn:
                    click.echo(printable(f"[{number}/{len(turns)}] {case.name}"), err=True)
                recorder.on_stage = partial(show, case.name)
                recorder.on_stage("starting")
                if stopped := recorder.add_timing(case) if turn else recorder.record(case):
                    ended[case.name] = stopped.status
                    if leads or stopped.details:
                        _tell_why(case, stopped)
            bar.update(1, "")
    return list(ended.values()).count("failed")


def _summarize(
    runs: list[Path], out: Path, commands: list[tuple[str, ...]], *, to_stderr: bool
) -> None:
    """A script's standard output stays its own, so its summary goes to standard error."""
    from tracekit.report import text
    from tracekit.report.sections.view import View
    from tracekit.store.case import CASE_FILE
    from tracekit.store.history import HISTORY_FILE
    from tracekit.summary import Options, summarize

    filled = (run for run in runs if any(run.rglob(CASE_FILE)) or any(run.rglob(HISTORY_FILE)))
    runs = [out / run.relative_to(out.absolute()) for run in filled]
    if not runs:
        return
    summary = summarize(runs, Options(details=False))
    # Each failure has been told as it happened.
    summary.notes = [str(note) for note in summary.remarks if note.id != "cases-failed"]
    board = ("tensorboard", "--logdir", str(out))
    view = View(arguments=tuple(map(str, runs)), commands=(*commands, board))
    if any(trace.traced for trace in summary.traces):
        click.echo("Recorded.", err=True)
    tell(text.problems(summary))
    report, title, rest = text.render(summary, view, width()).rpartition("\nNext")
    click.echo(report, err=to_stderr)
    click.echo(title.lstrip() + rest, err=True)
