"""Recording a script that knows nothing of tracekit."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import msgspec

from tracekit.errors import TracekitError
from tracekit.record.folders import scratch_file
from tracekit.record.forks import Forked, Forks
from tracekit.record.isolator import Isolated, Isolator
from tracekit.record.messages import Fork, ScriptJob, ScriptReport, Stopped
from tracekit.record.options import Options
from tracekit.record.plan import Plan, PlannedCase
from tracekit.record.privacy import storable_message
from tracekit.record.processes import explain_exit, family, kill, python_command
from tracekit.record.ranks import Team
from tracekit.record.recorder import Recorder
from tracekit.record.source import Program
from tracekit.record.standard_input import input_for
from tracekit.store.case import CASE_FILE, RUN_FILE, Run, Timing, read_stored
from tracekit.store.history import HISTORY_FILE, StoredHistory
from tracekit.store.runs import RunWriter, folder_name, replace_file

_SECONDS_TO_TIDY_UP = 10


class ScriptRecorder(Recorder):
    """The script is one case. `exit_code` is that of its latest process, as a shell gives it."""

    def __init__(
        self,
        program: Program,
        folder: Path,
        options: Options,
        team: Team,
        isolator: Isolator | None,
    ) -> None:
        super().__init__(program, folder, options, team, isolator)
        self.exit_code = 0
        self._forks: Forks | None = None
        self._early_timings: list[Timing] = []
        self._never_trains = False

    @cached_property
    def plan(self) -> Plan:
        if self.options.device == "cuda":
            from tracekit.record.machine import choose_device

            choose_device("cuda")
        stem = self.program.name.rpartition(".")[2] if self.program.module else self.script.stem
        return Plan([PlannedCase(name=folder_name(stem), scenario=stem)])

    def start_from(self, forks: Forks) -> None:
        """Fork the isolated runs. The recording must have a seed, or all would draw alike."""
        self._forks = forks
        forks.prepare(self._variables(), self.options.directory)

    def record(self, case: PlannedCase) -> Stopped | None:
        report, mishap = self._run(case, self.options, self.run)
        if not report.finished:
            _note_killed(self.folder_of(case) / HISTORY_FILE)
        (outcome,) = read_stored(self.run.folder / RUN_FILE, Run).cases
        if (self.folder_of(case) / CASE_FILE).exists():
            unpooled = self._add_to_case(case, self._early_timings)
            self._early_timings = []
            return mishap or _problem_in(report) or unpooled
        if outcome.status in ("failed", "skipped") and outcome.reason and not mishap:
            return Stopped(outcome.status, outcome.reason, report.problem or "")
        too_soon = Stopped("failed", "the script ended before it could be recorded")
        stopped = mishap or _problem_in(report) or too_soon
        if not mishap and not report.finished:
            stopped = Stopped("skipped", "the script never imported torch, or ended by os._exit")
        self._note(case, stopped)
        return stopped

    def add_timing(self, case: PlannedCase) -> Stopped | None:
        """May come before `record`, so that it finds the files as the real run will."""
        options = msgspec.structs.replace(self.options, stop_early=True, output_to_stderr=True)
        report, mishap = self._run(case, options, None)
        if mishap or not report.timing:
            too_few = Stopped("failed", "the script has no steps to time after its warm-up")
            return mishap or _problem_in(report) or too_few
        if (self.folder_of(case) / CASE_FILE).exists():
            return self._add_to_case(case, [report.timing])
        self._early_timings.append(report.timing)
        return None

    def close(self) -> None:
        """No process outlives the call that started it."""

    def _run(
        self, case: PlannedCase, options: Options, run: RunWriter | None
    ) -> tuple[ScriptReport, Stopped | None]:
        """The script's report, and what went wrong with its process."""
        if self._never_trains and options.stop_early and options.loop is None:
            options = msgspec.structs.replace(options, loop="inference")  # It need not wait again.
        with scratch_file("report.json") as path:
            folder, started = (str(run.folder), run.started) if run else (None, "")
            job = ScriptJob(options, case.name, folder, started, str(path), self._is_module)
            writable = [path.parent, run.folder] if run else [path.parent]
            start = partial(self._supervise, job)
            mishap, refusal = self._run_process(start, options.stop_early, writable)
            if self._forks and _too_late(job).exists():
                self._forks.load_nothing_ahead()
                return self._run(case, options, run)
            report = ScriptReport(finished=False)
            if path.exists():
                report = msgspec.json.decode(path.read_bytes(), type=ScriptReport)
        if report.timing and (loop := report.timing.loop) and not mishap:
            self._never_trains = loop.kind == "model" and not loop.may_train
        return report, refusal or mishap

    @property
    def _is_module(self) -> bool:
        return self.program.module is not None

    def _variables(self) -> dict[str, str]:
        return os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if self.options.device == "cpu" else {})

    def _supervise(self, job: ScriptJob, isolated: Isolated | None) -> Stopped | None:
        options, variables = job.options, self._variables() | self._team.begin_job()
        script = self.program.module or (
            self.script.absolute() if options.directory else self.script
        )
        arguments = (msgspec.json.encode(job).decode(), str(script), *options.arguments)
        command = python_command("tracekit.record.script_main", *arguments)
        repeated = options.output_to_stderr
        at_terminal = not repeated and _is_in_the_foreground()
        with input_for(keep=repeated or isolated is not None, may_ask=not repeated) as stdin:
            try:
                forked = None
                if self._forks and isolated and repeated:
                    request = Fork(arguments, isolated.entrance, str(_too_late(job)))
                    forked = self._forks.start(request, variables, options.directory, stdin)
                process = forked or subprocess.Popen(
                    isolated.command(command) if isolated else command,
                    env=variables,
                    cwd=options.directory,
                    stdin=stdin,
                    stdout=sys.__stderr__ if repeated else None,
                    start_new_session=not at_terminal,
                )
            except OSError as error:
                raise TracekitError(f"The script cannot be started ({error}).") from error
            with _passing_on_signals(process, at_terminal, to_group=not isolated):
                code, mishap = _wait(process, options.time_limit)
        self.exit_code = code if code >= 0 else 128 - code
        return Stopped("failed", mishap) if mishap else None


def _too_late(job: ScriptJob) -> Path:
    return Path(job.report).with_name("too-late")


def _note_killed(history: Path) -> None:
    if history.exists():
        replace_file(
            history, msgspec.structs.replace(read_stored(history, StoredHistory), killed=True)
        )


def _problem_in(report: ScriptReport) -> Stopped | None:
    if not report.problem:
        return None
    return Stopped("failed", storable_message(report.problem), report.problem)


def _wait(
    process: "subprocess.Popen[bytes] | Forked", time_limit: float | None
) -> tuple[int, str | None]:
    try:
        code = process.wait(time_limit)
    except subprocess.TimeoutExpired:
        everyone = family(process.pid)
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_TIDY_UP)
        kill(everyone + family(process.pid))
        process.wait()
        return 1, f"the script passed the time limit of {time_limit:g} s"
    return code, f"the script {explain_exit(code)}" if code else None


def _is_in_the_foreground() -> bool:
    with suppress(OSError, AttributeError), Path("/dev/tty").open() as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@contextmanager
def _passing_on_signals(
    process: "subprocess.Popen[bytes] | Forked", at_terminal: bool, to_group: bool
) -> Iterator[None]:
    """The script gets each signal once: a terminal sends it Ctrl-C by itself.

    An isolated script's supervisor passes signals on, so its group must not get them too.
    """

    def pass_on(number: int, frame: object) -> None:
        with suppress(ProcessLookupError):
            if to_group and not at_terminal and number in (signal.SIGINT, signal.SIGTERM):
                os.killpg(process.pid, number)
            elif number != signal.SIGINT or not at_terminal:
                process.send_signal(number)

    with ExitStack() as restore:
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            with suppress(AttributeError, ValueError):  # Not on this system, or in this thread.
                number = getattr(signal, name)
                if signal.getsignal(number) is not signal.SIG_IGN:
                    restore.callback(signal.signal, number, signal.signal(number, pass_on))
        yield
