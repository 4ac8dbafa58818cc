"""What recording a script comes to, whichever kind it is."""

import copy
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from tracekit.record.folders import case_folder
from tracekit.record.isolator import Isolated, Isolator
from tracekit.record.messages import Stopped
from tracekit.record.options import Options
from tracekit.record.origin import origin_of
from tracekit.record.plan import Plan, PlannedCase
from tracekit.record.ranks import Team
from tracekit.record.source import Program
from tracekit.store.case import CASE_FILE, Case, Outcome, Timing, read_stored
from tracekit.store.runs import RunWriter, replace_file

Result = TypeVar("Result")

_REPEATING = "tracekit: starting {} again, with another way of keeping it from your files."
_ENDS_OF_STEPS = {
    "scenario": "a scenario's steps",
    "optimizer": "optimizer steps",
    "backward": "backward passes",
    "model": "model calls",
    "user": "steps that the script marks",
}


class Recorder(ABC):
    """Records one script into a new run under `folder`, one fresh process a call.

    The caller sets the order, so the cases of several recorders can be interleaved. `isolator`
    keeps from the user's files each further process, and with `stop_early` the first one too.
    """

    def __init__(
        self,
        program: Program,
        folder: Path,
        options: Options,
        team: Team,
        isolator: Isolator | None,
    ) -> None:
        self.program = program
        self.script = program.path
        self.options = options
        self.on_stage: Callable[[str], None] = lambda stage: None
        self._folder = folder.absolute()
        self._team = team
        self._isolator = isolator

    @property
    @abstractmethod
    def plan(self) -> Plan:
        """The script's cases. Raises where it cannot be recorded at all."""

    @abstractmethod
    def record(self, case: PlannedCase) -> Stopped | None:
        """Time, trace and store a case. The result says why not, if it was skipped or failed."""

    @abstractmethod
    def add_timing(self, case: PlannedCase) -> Stopped | None:
        """Time a recorded case in one more process, with no trace."""

    @abstractmethod
    def close(self) -> None:
        """End every process that this recorder started."""

    @cached_property
    def run(self) -> RunWriter:
        """The run, begun on first use. Every rank has the same one."""
        return self._team.start_run(self._folder, [case.name for case in self.plan.cases])

    def apart(self, folder: Path, options: Options) -> "Recorder":
        """A recorder of the same plan into another run. It shares this one's loaded processes."""
        other = copy.copy(self)
        other._folder, other.options = folder.absolute(), options
        vars(other).pop("run", None)
        return other

    def folder_of(self, case: PlannedCase) -> Path:
        return case_folder(self.run.folder, case.name)

    def _note(self, case: PlannedCase, stopped: Stopped | None, save: bool = True) -> None:
        self.run.outcomes[case.name] = Outcome(
            case=case.name,
            status=stopped.status if stopped else "recorded",
            reason=stopped.reason if stopped else None,
        )
        if save:
            self.run.save()

    def _add_to_case(self, case: PlannedCase, timings: list[Timing]) -> Stopped | None:
        """What its own process could not know. Timings of another kind of loop are a failure."""
        path = self.folder_of(case) / CASE_FILE
        stored = read_stored(path, Case)
        stored.origin = origin_of(self.script, self._folder.parent)
        stopped = None
        for timing in timings:
            if stored.loop and timing.loop and timing.loop.kind != stored.loop.kind:
                one, other = (_ENDS_OF_STEPS[loop.kind] for loop in (stored.loop, timing.loop))
                reason = f"one process measured {one} and another {other}, which cannot be pooled"
                stopped = Stopped("failed", f"{reason}. Choose the loop with --loop.")
            else:
                stored.timings.append(timing)
        replace_file(path, stored)
        return stopped

    def _run_process(
        self, run: Callable[[Isolated | None], Result], isolate: bool, writable: Sequence[Path]
    ) -> tuple[Result, Stopped | None]:
        """The result of `run`, and why the isolator stopped its process, if it did."""
        if not isolate or self._isolator is None:
            return run(None), None
        job = self._team.gather(uuid.uuid4().hex, str)[0] if self._team.size > 1 else None
        users_own = [self.script, Path.cwd()]
        while True:
            with self._isolator.isolate(writable, users_own, job) as isolated:
                result = run(isolated)
                if not isolated.must_repeat():
                    return result, isolated.refusal()
            print(_REPEATING.format(self.program.name), file=sys.stderr)
