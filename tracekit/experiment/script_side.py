"""A side of a comparison that is a script, and is recorded on the spot."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from tracekit.compare.matching import Identity
from tracekit.compare.sides import Measured, Side, read_side, timed_processes
from tracekit.compare.statistics import Process
from tracekit.experiment.revisions import Script
from tracekit.record.forks import Forks
from tracekit.record.isolator import Isolator
from tracekit.record.messages import Stopped
from tracekit.record.opening import Opening, opening_of
from tracekit.record.options import Options
from tracekit.record.plan import PlannedCase
from tracekit.record.runner import open_recorder
from tracekit.record.scripts import ScriptRecorder
from tracekit.record.source import Program
from tracekit.record.timing import FEWEST_SAMPLES
from tracekit.store.case import CASE_FILE, Case, read_stored
from tracekit.store.discover import Skipped

# A further trace needs timings only to tell whether it is typical.
_SAMPLES_BESIDE_A_TRACE = 3


class ScriptSide:
    """Runs a script's cases one process at a time, and remembers those that cannot go on."""

    def __init__(
        self,
        name: str,
        script: Script,
        folder: Path,
        options: Options,
        isolator: Isolator | None,
        stack: ExitStack,
        tell: Callable[[str], None],
    ) -> None:
        self.name = name
        self._script = script
        self._tell = tell
        self._stopped: dict[str, Stopped] = {}
        self._timed: set[str] = set()
        self._unrecorded: list[str] = []
        directory = str(script.directory) if script.directory else None
        options = msgspec.structs.replace(
            options, directory=directory, stop_early=True, output_to_stderr=True
        )
        program = Program(script.path, script.module)
        with self._environment():
            self.recorder = stack.enter_context(open_recorder(program, folder, options, isolator))

    def identities(self) -> list[Identity]:
        with self._environment():
            return [self._identity(case) for case in self.recorder.plan.cases]

    def narrow(self, positions: list[int]) -> list[PlannedCase]:
        """Leave out all the other cases, before the run begins."""
        plan = self.recorder.plan
        others = (case for at, case in enumerate(plan.cases) if at not in positions)
        self._unrecorded = [self._identity(case).in_full for case in others]
        plan.cases = [plan.cases[position] for position in positions]
        return plan.cases

    def time(self, case: PlannedCase) -> bool:
        """One more process, and whether it went well. A case's first also traces."""
        act = self.recorder.add_timing if case.name in self._timed else self.recorder.record
        self._timed.add(case.name)
        with self._environment():
            stopped = act(case)
        if stopped:
            self._stopped[case.name] = stopped
            if stopped.details:
                self._tell(f"{self.name}: {case.name} {stopped.status}:\n{stopped.details}")
        return stopped is None

    def processes(self, case: PlannedCase) -> list[Process]:
        return timed_processes(read_stored(self.recorder.folder_of(case) / CASE_FILE, Case))

    def sample_briefly(self) -> None:
        """Against another script: a scenario's further samples do not bring its processes any
        closer together, and their time is better spent on more processes."""
        options = self.recorder.options
        if options.samples is None and not isinstance(self.recorder, ScriptRecorder):
            self.recorder.options = msgspec.structs.replace(options, samples=FEWEST_SAMPLES)

    def opening(self) -> Opening | None:
        """None where the runs are not for `Forks` to start."""
        recorder = self.recorder
        if not isinstance(recorder, ScriptRecorder) or recorder.options.seed is None:
            return None
        return opening_of(recorder.program, self._script.directory or Path.cwd())

    def start_from(self, forks: Forks) -> None:
        assert isinstance(self.recorder, ScriptRecorder)
        with self._environment():
            self.recorder.start_from(forks)

    def trace(self, case: PlannedCase, folder: Path) -> list[Measured]:
        """Trace a case anew, in a run of its own under `folder`. Nothing, if that fails."""
        options = msgspec.structs.replace(
            self.recorder.options, samples=_SAMPLES_BESIDE_A_TRACE, keep_freed_memory=True
        )
        recorder = self.recorder.apart(folder, options)
        with self._environment():
            stopped = recorder.record(case)
        return [] if stopped else read_side(recorder.folder_of(case)).cases

    def side(self, kept: bool) -> Side:
        cases = read_side(self.recorder.run.folder).cases if self._timed else []
        side = Side(self.name, cases, unrecorded=self._unrecorded)
        for case in cases:
            case.path = case.path if kept else None
        for name, why in self._stopped.items():
            reason = f"{name} {why.status}: {why.reason}"
            if self._script.directory and why.status == "failed":
                reason += " (a revision has only the files that git tracks)"
            side.skipped.append(Skipped(self.name, reason, error=why.status == "failed"))
        return side

    def _identity(self, case: PlannedCase) -> Identity:
        unmodified = isinstance(self.recorder, ScriptRecorder)
        return Identity(case.name, self._script.path.name, case.scenario, case.params, unmodified)

    @contextmanager
    def _environment(self) -> Iterator[None]:
        """A recorder's processes inherit the variables of the moment."""
        previous = {name: os.environ.get(name) for name in self._script.variables}
        os.environ.update(self._script.variables)
        try:
            yield
        finally:
            for name, value in previous.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
