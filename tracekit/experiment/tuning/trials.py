"""Running trials: each in a process of its own, isolated, and forked from one that has torch."""

import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import psutil

from tracekit.errors import TracekitError, UsageError
from tracekit.record.isolator import Isolated, Isolator
from tracekit.record.messages import Job, Planned, Reply, Stopped, Unforkable
from tracekit.record.options import Options
from tracekit.record.plan import Plan, PlannedCase
from tracekit.record.privacy import without_identity
from tracekit.record.settings import misfit
from tracekit.record.source import Program, declares_scenarios, preloadable_imports
from tracekit.record.trial.messages import (
    OUTPUT_FILE,
    REPORT_FILE,
    REQUEST_FILE,
    TRACE_FILE,
    Report,
    Trial,
)
from tracekit.record.workers import Workers
from tracekit.remedies.survey import Site
from tracekit.trace.read import read_trace

# A trial is ended once the machine has less than this share of its memory left.
_LAST_MEMORY = 0.03
_OUTPUT_SHOWN = 4000
_READS_INPUT = re.compile(rb"\bstdin\b|\bfileinput\b|(?<![\w.])input\(")
_NO_MEMORY = "ran out of memory"
_OWN_IMPORTS = ["import tracekit.record.trial.main", "import tracekit.record.trial.probe"]


class OutOfTimeError(Exception):
    """The time that there was for this has been spent."""


class TrialError(Exception):
    """`site` is in the edited text, and `output` is the end of what the script printed."""

    def __init__(self, reason: str, site: Site | None = None, output: str = "") -> None:
        super().__init__(reason)
        self.reason, self.site, self.output = reason, site, output

    @property
    def is_scripts_own(self) -> bool:
        """Whether the script raised it, and not for want of memory."""
        return self.site is not None and self.reason != _NO_MEMORY


class Ran(NamedTuple):
    """`peak_bytes` are of tensors, on the accelerator if there is one."""

    report: Report
    seconds: float
    peak_bytes: int | None = None


class Trials:
    """`trace` is the first trace that a trial made, and `case` the scenario's that is run."""

    def __init__(
        self, program: Program, options: Options, isolator: Isolator | None, scratch: Path
    ) -> None:
        self.options = options
        self.plan: Plan | None = None
        self.trace: Path | None = None
        self.is_scenario = declares_scenarios(program.path)
        self._program, self._isolator, self._scratch = program, isolator, scratch
        self._stdin = _kept_input(program.path, scratch)
        self._preload = preloadable_imports(program.path)
        self._workers = Workers(self._preload, options.directory)
        self._loads_ahead = False
        self._ahead: list[str] = []

    @property
    def case(self) -> PlannedCase | None:
        return self.plan.cases[0] if self.plan else None

    def close(self) -> None:
        self._workers.close()

    def load_ahead(self, surveyed: Report) -> None:
        """From now on, what a trial has imported is loaded before the next one is forked."""
        if self._workers.preload is not None:
            self._loads_ahead, self._ahead = True, [*_OWN_IMPORTS, *surveyed.imports]

    def load_nothing_ahead(self) -> bool:
        """Whether anything was."""
        if not self._loads_ahead:
            return False
        self._loads_ahead, self._ahead = False, []
        self.close()
        self._workers = Workers(self._preload, self.options.directory)
        return True

    def choose_case(self, until: float) -> None:
        options = self.options
        if not self.is_scenario:
            if options.settings or options.scenarios or options.size:
                raise UsageError("--set, --scenario and --size are for scenarios. Use `-- ARGS`.")
            return
        if options.arguments:
            raise UsageError("Scenarios take no arguments after `--`. Use --set NAME=VALUE.")
        reply = self._run_job(options, None, until, lambda: None)
        if isinstance(reply, Stopped):
            kind = UsageError if reply.exit_code == UsageError.exit_code else TracekitError
            raise kind(f"{self._program.path}: {reply.details or reply.reason}")
        assert isinstance(reply, Planned)
        self.plan, self.options = reply.plan, reply.options
        for name in set(dict(options.settings)) - set(self.plan.parameters):
            raise UsageError(f"--set {name}: that name is unknown.")
        for setting, labels in self.plan.misfits.items():
            if setting not in self.plan.fits:
                raise misfit(setting, labels)
        if not self.plan.cases:
            raise UsageError(f"{self._program.path}: has no such case. Check --scenario and --set.")

    def run(
        self, trial: Trial, until: float, limit: float | None = None, **settings: object
    ) -> Ran:
        """One that takes longer than `limit` seconds has hung. `settings` are the scenario's."""
        options = self.options
        if self.case:
            options = self._narrowed(self.case, settings)
        limit = options.time_limit or limit
        began = cache(time.monotonic)  # First asked once the server has loaded, and has forked.

        def must_stop() -> Stopped | None:
            memory = psutil.virtual_memory()
            if memory.available < _LAST_MEMORY * memory.total:
                return Stopped("failed", _NO_MEMORY)
            if time.monotonic() - began() > (limit or math.inf):
                return Stopped("failed", f"had not finished after {limit:.0f} s")
            return None

        with self._folder(trial) as folder:
            reply = self._run_job(options, folder, until, must_stop)
            report = _report_in(folder, reply)
            self._ahead = report.imports if self._loads_ahead else []
            seconds, peak = time.monotonic() - began(), report.device_peak_bytes
            if (trace := folder / TRACE_FILE).exists():
                peak = peak or _peak_on_the_cpu(trace, report.held_bytes)
                self.trace = self.trace or trace.rename(self._scratch / TRACE_FILE)
            return Ran(report, seconds, peak)

    def _narrowed(self, case: PlannedCase, settings: dict[str, object]) -> Options:
        kept = [pair for pair in self.options.settings if pair[0] not in settings]
        chosen = (*kept, *((name, str(value)) for name, value in settings.items()))
        return msgspec.structs.replace(self.options, settings=chosen, scenarios=(case.scenario,))

    @contextmanager
    def _folder(self, trial: Trial) -> Iterator[Path]:
        folder = self._scratch / "trial"
        folder.mkdir()
        try:
            request = msgspec.structs.replace(trial, stdin=self._stdin)
            (folder / REQUEST_FILE).write_bytes(msgspec.json.encode(request))
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _run_job(
        self,
        options: Options,
        folder: Path | None,
        until: float,
        must_stop: Callable[[], Stopped | None],
    ) -> Reply:
        too_late = Stopped("skipped", "out of time")

        def run(isolated: Isolated | None) -> Reply:
            job = Job(
                script=str(self._program.path.absolute()),
                module=self._program.module,
                options=msgspec.structs.replace(options, time_limit=None),
                case=self.case.name if self.case else None,
                variables=_variables(options),
                preloaded=self._workers.preload is not None,
                entrance=isolated.entrance if isolated else None,
                trial=str(folder) if folder else None,
                ahead=self._ahead,
            )
            self._ahead = []
            try:
                return self._workers.run(
                    job,
                    on_stage=lambda stage: None,
                    on_stop=lambda stopped: None,
                    stopped_elsewhere=lambda: too_late if time.monotonic() > until else must_stop(),
                    refusal=isolated.refusal if isolated else lambda: None,
                )
            except BaseException:
                self.close()  # Before its view of the files is taken away.
                raise

        while time.monotonic() < until:
            if self._isolator:
                writable, own = [folder] if folder else [], [self._program.path, Path.cwd()]
                with self._isolator.isolate(writable, own) as isolated:
                    reply = run(isolated)
                    if isolated.must_repeat():
                        continue
            else:
                reply = run(None)
            if isinstance(reply, Unforkable):
                if not self.load_nothing_ahead():
                    self.close()
                    self._workers = Workers(None, options.directory)
            elif reply is not too_late:
                return reply
        raise OutOfTimeError


def _variables(options: Options) -> dict[str, str]:
    """Isolation covers files alone, so the commonest tracker is told not to log every trial."""
    variables = {"WANDB_MODE": "disabled"}
    return variables | {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else variables


def _kept_input(script: Path, scratch: Path) -> str | None:
    """Every trial reads the whole of this process's standard input, if the script reads any."""
    if not _READS_INPUT.search(script.read_bytes()) or sys.__stdin__ is None or os.isatty(0):
        return None
    with (scratch / "input").open("wb") as kept, os.fdopen(0, "rb", closefd=False) as given:
        shutil.copyfileobj(given, kept)
    return kept.name


def _report_in(folder: Path, reply: Reply) -> Report:
    """A trial sends no reply of its own, so `reply` says how its process ended."""
    assert isinstance(reply, Stopped)
    report = Report(error=reply.details or reply.reason.removesuffix(", in start-up"))
    if (folder / REPORT_FILE).exists() and not reply.details:
        report = msgspec.json.decode((folder / REPORT_FILE).read_bytes(), type=Report)
    if report.error is None:
        return report
    output = ""
    if (folder / OUTPUT_FILE).exists():
        output = (folder / OUTPUT_FILE).read_text(errors="replace")[-_OUTPUT_SHOWN:]
    reason = _NO_MEMORY if report.out_of_memory else without_identity(report.error)
    raise TrialError(reason, report.error_site, output)


def _peak_on_the_cpu(path: Path, held_at_end: int | None) -> int | None:
    """Counted back from the end, since the profiler misses the freeing of blocks older than it."""
    try:
        trace = read_trace(path)
    except TracekitError:
        return None
    if held_at_end is None or "cpu" not in trace.memory_devices:
        return None
    memory = trace.memory
    on_cpu = (memory.device == trace.memory_devices.index("cpu")) & ~memory.failed
    totals = np.cumsum(memory.size[on_cpu])
    return held_at_end + int(totals.max() - totals[-1]) if len(totals) else held_at_end
