"""What recording a script comes to, whichever kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from tracekit.record.messages import Stopped
from tracekit.record.options import Options
from tracekit.record.plan import Plan, PlannedCase
from tracekit.record.ranks import Team
from tracekit.record.save import case_folder
from tracekit.store.case import CASE_FILE, Case, Outcome, Timing, read_stored
from tracekit.store.runs import RunWriter, replace_file


class Recorder(ABC):
    """Records one script into a new run under `folder`, one fresh process a call.

    The caller sets the order, so the cases of several recorders can be interleaved.
    """

    def __init__(self, script: Path, folder: Path, options: Options, team: Team) -> None:
        self.script = script
        self.options = options
        self.on_stage: Callable[[str], None] = lambda stage: None
        self._folder = folder.absolute()
        self._team = team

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

    def _append_timings(self, case: PlannedCase, timings: list[Timing]) -> None:
        path = self.folder_of(case) / CASE_FILE
        stored = read_stored(path, Case)
        stored.timings += timings
        replace_file(path, stored)
